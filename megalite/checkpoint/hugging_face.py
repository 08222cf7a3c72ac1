"""BERT and ESM-2 in Hugging Face's format, without `transformers`."""

import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from megalite.checkpoint.convert import Weights, config_of, load_torch_file, read_weights, to_theirs, write_import
from megalite.checkpoint.folder import Checkpoint
from megalite.config import Config
from megalite.data.sources import tokenizer_of
from megalite.files import hub_folder, read_json
from megalite.messages import UserError
from megalite.tokenizer import restore_tokenizer
from megalite.tokenizer.export import tokenizer_files
from megalite.tokenizer.fast import describe_pretrained

_LETTERS = ("query", "key", "value")
_DROPOUTS = {"hidden_dropout": "hidden_dropout_prob", "attention_dropout": "attention_probs_dropout_prob"}
_SIZES = {
    "num_layers": "num_hidden_layers",
    "ffn_hidden_size": "intermediate_size",
    "padded_vocab_size": "vocab_size",
    "layernorm_epsilon": "layer_norm_eps",
    **{name: name for name in ("hidden_size", "num_attention_heads", "max_position_embeddings")},
}


def _names(family: str) -> dict[str, str]:
    ours, theirs, bert = r"layers\.(\d+)\.", family + r".encoder.layer.\1.", family == "bert"
    head = "cls.predictions" if bert else "lm_head"
    return {
        ours + r"mixer\.qkv": theirs + "attention.self.{}",
        ours + r"mixer\.out": theirs + "attention.output.dense",
        ours + "mixer_norm": theirs + ("attention.output.LayerNorm" if bert else "attention.LayerNorm"),
        ours + r"mlp\.up": theirs + "intermediate.dense",
        ours + r"mlp\.down": theirs + "output.dense",
        ours + "mlp_norm": theirs + ("output.LayerNorm" if bert else "LayerNorm"),
        "tokens": f"{family}.embeddings.word_embeddings",
        r"embedding\.positions": "bert.embeddings.position_embeddings",
        r"embedding\.types": "bert.embeddings.token_type_embeddings",
        r"embedding\.norm": "bert.embeddings.LayerNorm",
        "norm": "esm.encoder.emb_layer_norm_after",
        r"head\.dense": head + (".transform.dense" if bert else ".dense"),
        r"head\.norm": head + (".transform.LayerNorm" if bert else ".layer_norm"),
        "head": head,
        "pooler": "bert.pooler.dense" if bert else "classifier.dense",
        "binary": "cls.seq_relationship",
        "classes": "classifier" if bert else "classifier.out_proj",
    }


def _read_tensors(source: str) -> Weights:
    folder = hub_folder(source, ["model*.safetensors"])
    if not (files := sorted(folder.glob("model*.safetensors"))):
        files = sorted(hub_folder(source, ["pytorch_model*.bin"]).glob("pytorch_model*.bin"))
    if not files:
        raise UserError(f"{source} has no model.safetensors or pytorch_model.bin. Check the name or the folder.")
    tensors: Weights = {}
    for file in files:
        try:
            tensors |= load_torch_file(file) if file.suffix == ".bin" else safetensors.torch.load_file(file)
        except safetensors.SafetensorError as error:
            raise UserError(f"{file} is damaged ({error}). Copy or download it again.") from None
    return tensors


def _in_todays_names(tensors: Weights, family: str) -> Weights:
    """A bare encoder has no prefix, and old files call a norm's weights gamma and beta."""
    changes = {r"^(embeddings|encoder|pooler)\.": family + r".\1.", r"\.gamma$": ".weight", r"\.beta$": ".bias"}
    for old, new in changes.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    return tensors


def import_hugging_face(source: str, run: Path) -> None:
    about = read_json(hub_folder(source, ["config.json"]) / "config.json")
    family = about.get("model_type", "bert")
    if family not in ("bert", "esm"):
        raise UserError(f"{source} is a {family} model. megalite imports BERT and ESM-2.")
    needed = {"hidden_act": "gelu", "is_decoder": False, "position_embedding_type": "absolute"}
    needed |= {"position_embedding_type": "rotary", "emb_layer_norm_before": False} if family == "esm" else {}
    for name, value in needed.items():
        if (about.get(name) or ("absolute" if name == "position_embedding_type" else value)) != value:
            raise UserError(f"{source} has {name} {about.get(name)}, and megalite needs {value}. Use BERT or ESM-2.")
    about.setdefault("layer_norm_eps", 1e-12)
    for name in sorted(set(_SIZES.values()) - about.keys()):
        raise UserError(f"{source}: config.json has no {name}. Give a BERT's or an ESM-2's folder.")
    tokenizer, tensors = describe_pretrained(source), _in_todays_names(_read_tensors(source), family)
    table = tensors.get(f"{family}.embeddings.word_embeddings.weight")
    output = tensors.get("cls.predictions.decoder.weight", tensors.get("lm_head.decoder.weight", table))
    if table is not None and output is not None and not torch.equal(table, output):
        raise UserError(f"{source} has an output layer that is not its embedding, and megalite ties the two.")
    if (size := restore_tokenizer(tokenizer).vocab_size) > about["vocab_size"]:
        raise UserError(
            f"{source}: its tokenizer has {size} tokens, and its model {about['vocab_size']}. Check the files."
        )
    flags = {ours: about[theirs] for ours, theirs in _SIZES.items()}
    flags |= {ours: about.get(theirs, 0.1) for ours, theirs in _DROPOUTS.items()}
    flags["seq_length"] = min(1024, about["max_position_embeddings"])
    if family == "bert":
        flags["num_tokentypes"] = about.get("type_vocab_size", 2)
        flags["sentence_task"] = "nsp"  # a head that may be absent
    else:
        flags |= {"bert_norm": "pre", "position_embedding_type": "rope", "num_tokentypes": 0}
        flags["token_dropout"] = about.get("token_dropout", False)
        flags["rotary_frequencies"] = next((one.tolist() for name, one in tensors.items() if "inv_freq" in name), None)
    config = Config(**flags, model_type="bert", saved_tokenizer=tokenizer)
    write_import(run, config, tensors, _names(family), _LETTERS, source)


def why_not_exportable(model: dict[str, Any]) -> str | None:
    """`model` is what a checkpoint records of it."""
    if model["kind"] not in ("bert", "classifier"):
        return None
    settings = model["flags"] | model["task"]
    if settings.get("pooling") == "mean":
        return "transformers' classifiers read [CLS], and --pooling is mean"
    form = settings["bert_norm"], settings["position_embedding_type"]
    if form == ("post", "learned_absolute") and not settings["token_dropout"]:
        return None
    if form == ("pre", "rope") and not (settings["num_tokentypes"] or settings.get("sentence_task")):
        return None
    return (
        "transformers has BERT (post-norm, learned positions) and ESM-2 (pre-norm, rotary positions, no segments, no "
        "binary head), and this is neither"
    )


def export_hugging_face(checkpoint: Checkpoint, folder: Path) -> None:
    if why := why_not_exportable(checkpoint.state["model"]):
        raise UserError(f"{checkpoint.path} cannot be exported: {why}. Use it through megalite's own commands.")
    config, weights = config_of(checkpoint), read_weights(checkpoint)
    family, tokenizer = "bert" if config.bert_norm == "post" else "esm", tokenizer_of(config)
    task = "SequenceClassification" if config.labels else "PreTraining" if "binary.weight" in weights else "MaskedLM"
    about: dict[str, Any] = {"model_type": family, "architectures": [f"{family.title()}For{task}"]}
    about |= {theirs: getattr(config, ours) for ours, theirs in _SIZES.items()} | {"pad_token_id": tokenizer.pad}
    about |= {theirs: checkpoint.state["recipe"][ours] for ours, theirs in _DROPOUTS.items()}
    if family == "bert":
        weights.setdefault("embedding.types.weight", torch.zeros(2, config.hidden_size))
        about |= {"hidden_act": "gelu", "type_vocab_size": len(weights["embedding.types.weight"])}
    else:
        about |= {"position_embedding_type": "rotary", "emb_layer_norm_before": False}
        about |= {"token_dropout": config.token_dropout, "mask_token_id": tokenizer.mask}
    if config.labels:
        about["id2label"] = dict(enumerate(config.labels))
        about["label2id"] = {label: index for index, label in enumerate(config.labels)}
    files = tokenizer_files(tokenizer, config.seq_length, segments=family == "bert")
    files["config.json"] = json.dumps(about, indent=1).encode()
    tensors = to_theirs(weights, _names(family), config.num_attention_heads, _LETTERS)
    for layer in range(config.num_layers) if config.rotary_frequencies else []:
        name = f"esm.encoder.layer.{layer}.attention.self.rotary_embeddings.inv_freq"
        tensors[name] = torch.tensor(config.rotary_frequencies)
    files["model.safetensors"] = safetensors.torch.save(tensors, {"format": "pt"})
    for name, content in files.items():
        (folder / name).write_bytes(content)
