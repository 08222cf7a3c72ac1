"""The MSA Transformer in the form of fair-esm's released files."""

import argparse
import re
from pathlib import Path

import torch
import torch.nn.functional as F

from megalite.checkpoint.convert import (
    Converter,
    Renaming,
    Weights,
    load_torch_file,
    name_blocks,
    read_weights,
    settings_in,
    with_zero_biases,
    write_import,
)
from megalite.checkpoint.folder import Checkpoint
from megalite.checkpoint.regression import Regression
from megalite.checkpoint.state import SavedModel
from megalite.config.settings import Settings, resolve
from megalite.files import atomic_file
from megalite.formats.proteins import TOKENS
from megalite.messages import UserError
from megalite.model.msa.network import MSAStage
from megalite.model.msa.settings import FAIR_ESM_SHIFT, MSASettings
from megalite.tokenizer import ProteinTokenizer

_ALPHABET = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *"LAGVSERTIDPKQNFYMHWCXBUZO", "|", "-", "<null_1>", "[MASK]"]
_THEIR_IDS = [_ALPHABET.index(token) for token in (*TOKENS, "<null_1>")]  # of each row of our table; | has their "."
_BY_TOKEN = {"embed_tokens.weight": 0.0, "lm_head.bias": -1e4}  # for a token that we lack: it takes no probability
_ROW_TABLE = "msa_position_embedding"
_ROWS = 1024
_MAX_TOKENS = 16384
_NAMES = {
    r"layers\.(\d+)\.(row|column)_norm": r"layers.\1.\2_self_attention.layer_norm",
    r"layers\.(\d+)\.(row|column)\.out": r"layers.\1.\2_self_attention.layer.out_proj",
    r"layers\.(\d+)\.(row|column)\.qkv": r"layers.\1.\2_self_attention.layer.{}_proj",
    r"layers\.(\d+)\.mlp_norm": r"layers.\1.feed_forward_layer.layer_norm",
    r"layers\.(\d+)\.mlp\.up": r"layers.\1.feed_forward_layer.layer.fc1",
    r"layers\.(\d+)\.mlp\.down": r"layers.\1.feed_forward_layer.layer.fc2",
    r"tokens": "embed_tokens",
    r"embedding\.positions": "embed_positions",
    r"embedding\.rows\.weight": "msa_position_embedding",
    r"embedding\.norm": "emb_layer_norm_before",
    r"norm": "emb_layer_norm_after",
    r"head\.norm": "lm_head.layer_norm",
    r"head": "lm_head",
}
_LACKING = {
    "normalization": "RMSNorm",
    "swiglu": True,
    "qk_layernorm": True,
    "untie_embeddings_and_output_weights": True,
    "position_embedding_type": "rope",
    "relative_position_bias": True,
}
_SIZES = {
    "num_layers": "layers",
    "hidden_size": "embed_dim",
    "ffn_hidden_size": "ffn_embed_dim",
    "num_attention_heads": "attention_heads",
    "max_position_embeddings": "max_positions",
}


class FairEsmConverter(Converter):
    def recognizes(self, source: str) -> bool:
        return Path(source).is_file() or source.endswith(".pt")

    def import_model(self, source: str, run: Path) -> None:
        sizes, tensors = _read_file(Path(source))
        for name in _BY_TOKEN:
            if name in tensors and len(tensors[name]) == len(_ALPHABET):
                tensors[name] = tensors[name][_THEIR_IDS]
        rows = tensors.get(_ROW_TABLE, torch.zeros(1, _ROWS, 1, 1))
        tensors[_ROW_TABLE] = rows[0, :, 0].expand(-1, sizes["hidden_size"])  # the first release's is 1 wide
        settings = resolve(
            {
                **sizes,
                "model_type": "msa",
                "max_row_embeddings": rows.shape[1],
                "max_length": sizes["max_position_embeddings"],
                "max_tokens": _MAX_TOKENS,
                "fake_input": True,
                "padded_vocab_size": len(_ALPHABET),
                "saved_tokenizer": ProteinTokenizer().describe(),
            }
        )
        write_import(run, MSAStage, settings, tensors, _make_renaming(settings), source)

        if _regression_file(Path(source)).exists():
            tensors |= load_torch_file(_regression_file(Path(source)))["model"]
        regression = Regression.from_tensors(tensors, "contact_head.regression")
        if regression:
            regression.save(run, 0)

    def explain_no_export(self, model: SavedModel) -> str | None:
        blocks = name_blocks(model["flags"], _LACKING)
        return blocks and f"fair-esm's model has no {blocks}"

    def export_model(self, checkpoint: Checkpoint, output: Path) -> None:
        settings = settings_in(checkpoint)
        network = settings.network
        if output.suffix != ".pt":
            raise UserError(f"--output {output}: fair-esm loads a file that ends in .pt. Name one.")
        if network.layernorm_epsilon != 1e-5:
            raise UserError(
                f"fair-esm's LayerNorm has the epsilon 1e-5, and {checkpoint.path} {network.layernorm_epsilon}."
            )
        args = argparse.Namespace(
            arch="msa_transformer",
            embed_positions_msa=True,
            max_tokens=_MAX_TOKENS,
            dropout=0.1,
            attention_dropout=0.1,
            activation_dropout=0.1,
            **{theirs: getattr(network, ours) for ours, theirs in _SIZES.items()},
        )
        model = {}
        for name, tensor in _convert_weights(with_zero_biases(read_weights(checkpoint)), settings).items():
            prefix = "encoder." if "lm_head" in name else "encoder.sentence_encoder."
            model[prefix + _swap_rows_and_columns(name)] = tensor
        with atomic_file(output) as file, atomic_file(_regression_file(output)) as beside:
            torch.save({"args": args, "model": model}, file)
            torch.save({"model": Regression.of(checkpoint).to_tensors("contact_head.regression")}, beside)


def _read_file(path: Path) -> tuple[dict[str, int], Weights]:
    """The model's sizes under our names, and its tensors."""
    saved = load_torch_file(path)
    has_args = isinstance(saved, dict) and isinstance(saved.get("args"), argparse.Namespace)
    args = {name.removeprefix("encoder_"): value for name, value in vars(saved["args"]).items()} if has_args else {}
    if args.get("arch") != "msa_transformer" or not args.keys() >= set(_SIZES.values()) or "model" not in saved:
        raise UserError(
            f"{path} is not one of fair-esm's MSA Transformer files. For ESM-2, give its Hugging Face name."
        )
    prefix = re.compile(r"^encoder\.(sentence_encoder\.)?")
    tensors = {_swap_rows_and_columns(prefix.sub("", name)): tensor for name, tensor in saved["model"].items()}
    return {ours: args[theirs] for ours, theirs in _SIZES.items()}, tensors


def _convert_weights(weights: Weights, settings: Settings) -> Weights:
    tensors = _make_renaming(settings).to_theirs(weights)
    for name, filler in _BY_TOKEN.items():
        ours = tensors[name]
        tensors[name] = ours.new_full((len(_ALPHABET), *ours.shape[1:]), filler)
        tensors[name][_THEIR_IDS[: len(ours)]] = ours
    tensors["lm_head.weight"] = tensors["embed_tokens.weight"]
    rows = tensors[_ROW_TABLE]
    tensors[_ROW_TABLE] = F.pad(rows, (0, 0, 0, _ROWS - len(rows)))[None, :, None]
    if not settings[MSASettings].fake_input:
        tensors["embed_positions.weight"] = tensors["embed_positions.weight"].roll(FAIR_ESM_SHIFT, 0)
    return tensors


def _make_renaming(settings: Settings) -> Renaming:
    return Renaming(_NAMES, ("q", "k", "v"), settings.network.num_attention_heads)


def _swap_rows_and_columns(name: str) -> str:
    """The released files call the rows columns, and the columns rows."""
    return name.replace("row", "column") if "row" in name else name.replace("column", "row")


def _regression_file(path: Path) -> Path:
    return path.with_name(f"{path.stem}-contact-regression.pt")
