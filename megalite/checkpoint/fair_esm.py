"""The MSA Transformer in the form of fair-esm's released files."""

import argparse
import re
from pathlib import Path

import torch
import torch.nn.functional as F

from megalite.checkpoint.convert import Weights, config_of, load_torch_file, read_weights, to_theirs, write_import
from megalite.checkpoint.folder import Checkpoint
from megalite.checkpoint.regression import Regression
from megalite.config import Config
from megalite.data.msa_dataset import FAIR_ESM_SHIFT
from megalite.files import atomic_file
from megalite.messages import UserError
from megalite.tokenizer.protein import TOKENS, ProteinTokenizer

_ALPHABET = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *"LAGVSERTIDPKQNFYMHWCXBUZO", "|", "-", "<null_1>", "[MASK]"]
_THEIR_IDS = [_ALPHABET.index(token) for token in (*TOKENS, "<null_1>")]  # of each row of our table; | has their "."
_BY_TOKEN, _LETTERS, _ROWS = ("embed_tokens.weight", "lm_head.bias"), ("q", "k", "v"), 1024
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
_SIZES = {
    "num_layers": "layers",
    "hidden_size": "embed_dim",
    "ffn_hidden_size": "ffn_embed_dim",
    "num_attention_heads": "attention_heads",
    "max_position_embeddings": "max_positions",
}


def _swapped(name: str) -> str:
    """The released files call the rows columns, and the columns rows."""
    return name.replace("row", "column") if "row" in name else name.replace("column", "row")


def _regression_file(path: Path) -> Path:
    return path.with_name(f"{path.stem}-contact-regression.pt")


def import_fair_esm(path: Path, run: Path) -> None:
    saved = load_torch_file(path)
    args = vars(saved["args"]) if isinstance(saved, dict) and isinstance(saved.get("args"), argparse.Namespace) else {}
    args = {name.removeprefix("encoder_"): value for name, value in args.items()}
    if args.get("arch") != "msa_transformer" or not args.keys() >= set(_SIZES.values()) or "model" not in saved:
        raise UserError(
            f"{path} is not one of fair-esm's MSA Transformer files. For ESM-2, give its Hugging Face name."
        )
    prefix = re.compile(r"^encoder\.(sentence_encoder\.)?")
    tensors = {_swapped(prefix.sub("", name)): tensor for name, tensor in saved["model"].items()}
    for name in _BY_TOKEN:
        if name in tensors and len(tensors[name]) == len(_ALPHABET):
            tensors[name] = tensors[name][_THEIR_IDS]
    rows = tensors.get("msa_position_embedding", torch.zeros(1, _ROWS, 1, 1))
    tensors["msa_position_embedding"] = rows[0, :, 0].expand(-1, args["embed_dim"])  # the first release's is 1 wide
    flags = {ours: args[theirs] for ours, theirs in _SIZES.items()}
    flags |= {"max_row_embeddings": rows.shape[1], "fake_input": True, "padded_vocab_size": len(_ALPHABET)}
    flags |= {"max_length": args["max_positions"], "max_tokens": 16384}
    config = Config(**flags, model_type="msa", saved_tokenizer=ProteinTokenizer().describe())
    write_import(run, config, tensors, _NAMES, _LETTERS, str(path))
    if _regression_file(path).exists():
        tensors |= load_torch_file(_regression_file(path))["model"]
    if (weights := tensors.get("contact_head.regression.weight")) is not None:
        Regression(weights.flatten().tolist(), tensors["contact_head.regression.bias"].item()).save(run, 0)


def export_fair_esm(checkpoint: Checkpoint, path: Path) -> None:
    config = config_of(checkpoint)
    if config.layernorm_epsilon != 1e-5:
        raise UserError(f"fair-esm's LayerNorm has the epsilon 1e-5, and {checkpoint.path} {config.layernorm_epsilon}.")
    tensors: Weights = to_theirs(read_weights(checkpoint), _NAMES, config.num_attention_heads, _LETTERS)
    for name, unused in zip(_BY_TOKEN, (0.0, -1e4), strict=True):  # a token that we lack takes no probability
        ours = tensors[name]
        tensors[name] = ours.new_full((len(_ALPHABET), *ours.shape[1:]), unused)
        tensors[name][_THEIR_IDS[: len(ours)]] = ours
    tensors["lm_head.weight"], rows = tensors["embed_tokens.weight"], tensors["msa_position_embedding"]
    tensors["msa_position_embedding"] = F.pad(rows, (0, 0, 0, _ROWS - len(rows)))[None, :, None]
    if not config.fake_input:
        tensors["embed_positions.weight"] = tensors["embed_positions.weight"].roll(FAIR_ESM_SHIFT, 0)
    args = argparse.Namespace(arch="msa_transformer", embed_positions_msa=True, max_tokens=16384)
    vars(args).update({theirs: getattr(config, ours) for ours, theirs in _SIZES.items()})
    vars(args).update(dropout=0.1, attention_dropout=0.1, activation_dropout=0.1)
    model = {
        "encoder." + "sentence_encoder." * ("lm_head" not in name) + _swapped(name): one
        for name, one in tensors.items()
    }
    regression = Regression.of(checkpoint)
    contacts = {"weight": torch.tensor([regression.weights]), "bias": torch.tensor([regression.bias])}
    with atomic_file(path) as file, atomic_file(_regression_file(path)) as beside:
        torch.save({"args": args, "model": model}, file)
        torch.save({"model": {f"contact_head.regression.{name}": one for name, one in contacts.items()}}, beside)
