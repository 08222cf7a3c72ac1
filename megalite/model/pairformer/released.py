"""To and from the authors' files: `model_cuex.bin`, `contact.bin` and `confind_contact.bin`, in one folder."""

import re
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from megalite.checkpoint.convert import Converter, Weights, load_torch_file, read_weights, settings_in, write_weights
from megalite.checkpoint.folder import Checkpoint
from megalite.checkpoint.regression import Regression
from megalite.checkpoint.state import SavedModel
from megalite.config import Settings
from megalite.config.settings import resolve
from megalite.files import atomic_folder
from megalite.messages import UserError, notice
from megalite.model.pairformer.network import PairformerStage
from megalite.model.pairformer.settings import CHOICE, PRESETS, PairformerSettings
from megalite.mpu.grid import alone
from megalite.tokenizer import ProteinTokenizer

_MODEL_FILE = "model_cuex.bin"
_HEAD_FILES = {"contact_head": "contact.bin", "confind_contact_head": "confind_contact.bin"}
_EPSILON = 1e-5

# Applied in this order. Those of our tensors that get the same name are the halves of theirs, first to last.
_RENAMES = {
    r"^tokens\.": "msa_init_proj.",
    r"^embedding\.table": "relative_position_encoding.out_embedder.weight",
    r"^embedding\.bond": "token_bond_to_pairwise_feat.1.weight",
    r"^head\.norm": "lm_head.init_ln",
    r"^head\.out_norm": "lm_head.pre_logit_norm",
    r"^head\.(out\.)?": "lm_head.",
    r"contact_head\.norm": "contact_head.init_ln",
    r"averaging\.norm": "averaging.msa_to_values_and_gates.0",
    r"averaging\.(values|gates)": "averaging.msa_to_values_and_gates.1",
    r"averaging\.pair_norm": "averaging.pairwise_repr_to_attn.0",
    r"averaging\.logits": "averaging.pairwise_repr_to_attn.1",
    r"averaging\.out": "averaging.to_out.1",
    r"mlp\.(up|gate)": "fn.ff.0",
    r"mlp\.down": "fn.ff.2",
    r"outer\.(left|right)": r"outer.to_\1_hidden",
    r"outer\.(up|gate)": "outer.to_pairwise_repr",
    r"query_bias\.([qk])\w+_norm": r"\1_norm",
    r"query_bias\.(lambda_)": r"\1",
    r"query_bias\.([qk])\w+": r"\1_proj",
    r"(going|coming)\.norm": r"\1.norm_in",
    r"(going|coming)\.[ab]_gate": r"\1.g_in",
    r"(going|coming)\.[ab]\.": r"\1.p_in.",
    r"(going|coming)\.out_scale": r"\1.norm_out.weight",
    r"(going|coming)\.out_shift": r"\1.norm_out.bias",
    r"(going|coming)\.out\.": r"\1.p_out.",
    r"(going|coming)\.gate": r"\1.g_out",
    r"^layers\.\d+\.final\.averaging": "core_stack.final_msa_pwa",
    r"^layers\.\d+\.final\.transition": "core_stack.final_msa_transition",
    r"^(layers\.\d+)\.residues\.averaging": r"core_stack.\1.0",
    r"^(layers\.\d+)\.residues\.transition": r"core_stack.\1.1",
    r"^(layers\.\d+)\.outer": r"core_stack.\1.2.opm",
    r"^(layers\.\d+)\.(outgoing|incoming)": r"core_stack.\1.3.tri_mult_\2",
    r"^(layers\.\d+)\.transition": r"core_stack.\1.3.pairwise_transition",
}
_TABLES = ("tokens.weight", "embedding.table", "embedding.bond")  # theirs are linear maps, so transposed


def their_name(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _group_names(model: PairformerStage) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name, _ in model.named_parameters():
        groups[their_name(name)].append(name)
    return groups


def _make_empty(settings: Settings) -> PairformerStage:
    with alone(), torch.device("meta"):
        return PairformerStage(config=settings)


def to_theirs(model: PairformerStage, weights: Weights) -> Weights:
    theirs = {}
    for name, ours in _group_names(model).items():
        tensor = torch.cat([weights[one] for one in ours])
        theirs[name] = tensor.T.contiguous() if ours[0] in _TABLES else tensor
    return theirs


class ReleasedConverter(Converter):
    def recognizes(self, source: str) -> bool:
        return (Path(source) / _MODEL_FILE).exists() or Path(source).name == _MODEL_FILE

    def import_model(self, source: str, run: Path) -> None:
        folder = Path(source) if Path(source).is_dir() else Path(source).parent
        theirs = _read_state_dict(folder / _MODEL_FILE)
        for name in _HEAD_FILES.values():
            if (folder / name).exists():
                theirs |= _read_state_dict(folder / name)
        model = _make_empty(_find_settings(theirs, source))
        size = model.settings[PairformerSettings].pair_size
        has_contacts = "contact_head.weight" in theirs and bool(theirs["contact_head.weight"].any())
        theirs = {**_make_head("contact_head", size), **_make_head("confind_contact_head", size), **theirs}

        expected = to_theirs(model, dict(model.named_parameters()))
        weights: Weights = {}
        for name, ours in _group_names(model).items():
            if name not in theirs or theirs[name].shape != expected[name].shape:
                found = f"is {list(theirs[name].shape)}" if name in theirs else "is missing"
                raise UserError(
                    f"{source}: {name} {found}, and should be {list(expected[name].shape)}. Check the files."
                )
            tensor = theirs[name].T if ours[0] in _TABLES else theirs[name]
            weights |= {one: part.float().contiguous() for one, part in zip(ours, tensor.chunk(len(ours)), strict=True)}
        write_weights(run, model, weights)

        if has_contacts:
            weight = weights["contact_head.weight"][0]
            bias = weight @ weights["contact_head.norm.bias"] + weights["contact_head.bias"]
            Regression((weight * weights["contact_head.norm.weight"]).tolist(), bias.item()).save(run, 0)
        else:
            notice(f"{folder} has no contact head in contact.bin. Fit one with megalite fit-contacts.")

    def explain_no_export(self, model: SavedModel) -> str | None:
        if model["flags"]["layernorm_epsilon"] == _EPSILON:
            return None
        return f"the authors' LayerNorm has the epsilon {_EPSILON}"

    def export_model(self, checkpoint: Checkpoint, output: Path) -> None:
        settings = settings_in(checkpoint)
        own = settings[PairformerSettings]
        weights = read_weights(checkpoint)
        if not own.query_bias:  # with no queries, their model weighs the rows equally too
            weights |= {name: torch.zeros_like(one) for name, one in weights.items() if ".query_norm." in name}
        theirs = to_theirs(_make_empty(settings), weights)

        regression = Regression.of(checkpoint)
        if checkpoint.state["optimizer"] is not None:
            theirs |= _make_head("contact_head", own.pair_size) | _make_head("confind_contact_head", own.pair_size)
            notice("no ConFind head belongs to these weights, so confind_contact.bin has zeros.")
        if regression.fitted_on:
            theirs |= _make_head("contact_head", own.pair_size) | regression.to_tensors("contact_head")
        elif regression.fitted_on is None:
            notice("no contact head belongs to these weights, so contact.bin has zeros. See fit-contacts.")

        files: dict[str, Weights] = defaultdict(dict)
        for name, tensor in theirs.items():
            files[_HEAD_FILES.get(name.partition(".")[0], _MODEL_FILE)][name] = tensor
        with atomic_folder(output) as folder:
            for name, tensors in files.items():
                torch.save(tensors, folder / name)


def _make_head(name: str, size: int) -> Weights:
    """One that gives every pair a half."""
    norm = {f"{name}.init_ln.weight": torch.ones(size), f"{name}.init_ln.bias": torch.zeros(size)}
    return norm | {f"{name}.weight": torch.zeros(1, size), f"{name}.bias": torch.zeros(1)}


def _read_state_dict(path: Path) -> Weights:
    tensors = load_torch_file(path)
    if not (isinstance(tensors, dict) and all(isinstance(one, Tensor) for one in tensors.values())):
        raise UserError(f"{path} is no state dict of MSA Pairformer. Use the released file.")
    return tensors


def _find_settings(theirs: Weights, source: str) -> Settings:
    try:
        heads, pair_size = theirs["core_stack.final_msa_pwa.pairwise_repr_to_attn.1.weight"].shape
        hidden, width = theirs["core_stack.final_msa_transition.fn.ff.2.weight"].shape
    except (KeyError, ValueError):
        raise UserError(f"{source}: {_MODEL_FILE} lacks MSA Pairformer's last block. Use the released file.") from None
    layers = {name.split(".")[2] for name in theirs if name.startswith("core_stack.layers.")}
    sizes = {"hidden_size": hidden, "ffn_hidden_size": width, "pair_size": pair_size, "num_attention_heads": heads}
    identity = {"model_type": PairformerStage.kind, "saved_tokenizer": ProteinTokenizer().describe()}
    return resolve({**PRESETS["pairformer"], **CHOICE, **sizes, **identity, "num_layers": max(1, len(layers))})
