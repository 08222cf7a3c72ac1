"""BERT and ESM-2 in Hugging Face's format, without `transformers`."""

import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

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
from megalite.data.tokenizing import choose_tokenizer
from megalite.files import atomic_folder, hub_folder, read_json, write_file
from megalite.messages import UserError, notice
from megalite.model.bert.network import BertStage
from megalite.model.bert.sentence_transformers import make_pooling_files, read_pooling
from megalite.model.bert.settings import EncoderSettings
from megalite.tokenizer import restore_tokenizer
from megalite.tokenizer.export import tokenizer_files
from megalite.tokenizer.fast import describe_pretrained

TheirConfig = dict[str, Any]  # config.json

_DROPOUTS = {"hidden_dropout": "hidden_dropout_prob", "attention_dropout": "attention_probs_dropout_prob"}
_SIZES = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "max_position_embeddings": "max_position_embeddings",
    "padded_vocab_size": "vocab_size",
    "layernorm_epsilon": "layer_norm_eps",
}
_CONFIG_DEFAULTS = {"hidden_act": "gelu", "is_decoder": False, "position_embedding_type": "absolute"}
_ESM_FORM = {"position_embedding_type": "rotary", "emb_layer_norm_before": False}
_LACKING = {"normalization": "RMSNorm", "swiglu": True, "qk_layernorm": True}
_CONTACT_HEAD = "esm.contact_head.regression"
_LAYER = r"layers\.(\d+)\."
_NAMES = {
    "bert": {
        _LAYER + r"mixer\.qkv": r"bert.encoder.layer.\1.attention.self.{}",
        _LAYER + r"mixer\.out": r"bert.encoder.layer.\1.attention.output.dense",
        _LAYER + r"mixer_norm": r"bert.encoder.layer.\1.attention.output.LayerNorm",
        _LAYER + r"mlp\.up": r"bert.encoder.layer.\1.intermediate.dense",
        _LAYER + r"mlp\.down": r"bert.encoder.layer.\1.output.dense",
        _LAYER + r"mlp_norm": r"bert.encoder.layer.\1.output.LayerNorm",
        r"tokens": "bert.embeddings.word_embeddings",
        r"embedding\.positions": "bert.embeddings.position_embeddings",
        r"embedding\.types": "bert.embeddings.token_type_embeddings",
        r"embedding\.norm": "bert.embeddings.LayerNorm",
        r"head\.dense": "cls.predictions.transform.dense",
        r"head\.norm": "cls.predictions.transform.LayerNorm",
        r"head": "cls.predictions",
        r"output": "cls.predictions.decoder",
        r"pooler": "bert.pooler.dense",
        r"binary": "cls.seq_relationship",
        r"classes|residue_classes": "classifier",
    },
    "esm": {
        _LAYER + r"mixer\.qkv": r"esm.encoder.layer.\1.attention.self.{}",
        _LAYER + r"mixer\.out": r"esm.encoder.layer.\1.attention.output.dense",
        _LAYER + r"mixer_norm": r"esm.encoder.layer.\1.attention.LayerNorm",
        _LAYER + r"mlp\.up": r"esm.encoder.layer.\1.intermediate.dense",
        _LAYER + r"mlp\.down": r"esm.encoder.layer.\1.output.dense",
        _LAYER + r"mlp_norm": r"esm.encoder.layer.\1.LayerNorm",
        r"tokens": "esm.embeddings.word_embeddings",
        r"norm": "esm.encoder.emb_layer_norm_after",
        r"head\.dense": "lm_head.dense",
        r"head\.norm": "lm_head.layer_norm",
        r"head": "lm_head",
        r"output": "lm_head.decoder",
        r"pooler": "classifier.dense",
        r"classes": "classifier.out_proj",
        r"residue_classes": "classifier",
    },
}


class HuggingFaceConverter(Converter):
    def recognizes(self, source: str) -> bool:
        return not (Path(source).is_file() or source.endswith(".pt"))

    def import_model(self, source: str, run: Path) -> None:
        config = _read_config(source)
        family = config["model_type"]
        tokenizer = describe_pretrained(source)
        tokens = restore_tokenizer(tokenizer).vocab_size
        if tokens > config["vocab_size"]:
            raise UserError(
                f"{source}: its tokenizer has {tokens} tokens, and its model {config['vocab_size']}. Check the files."
            )
        tensors = _read_tensors(source, family)
        values = _translate_config(config, tensors) | dict(read_pooling(source))
        settings = resolve(values | {"model_type": "bert", "saved_tokenizer": tokenizer})
        write_import(run, BertStage, settings, tensors, _make_renaming(family, settings), source)
        regression = Regression.from_tensors(tensors, _CONTACT_HEAD)
        if regression:
            regression.save(run, 0)

    def explain_no_export(self, model: SavedModel) -> str | None:
        flags = model["flags"]
        blocks = name_blocks(flags, _LACKING)
        if blocks:
            return f"transformers' BERT and ESM-2 have no {blocks}"
        form = flags["bert_norm"], flags["position_embedding_type"]
        if form == ("post", "learned_absolute") and not flags["token_dropout"]:
            return None
        if form == ("pre", "rope") and not (flags["num_tokentypes"] or model["task"].get("sentence_task")):
            return None
        return (
            "transformers has BERT (post-norm, learned positions) and ESM-2 (pre-norm, rotary positions, no segments, "
            "no binary head), and this is neither"
        )

    def describe_head(self, family: str, settings: Settings, weights: Weights) -> TheirConfig:
        task = "PreTraining" if "binary.weight" in weights else "MaskedLM"
        return {"architectures": [f"{family.title()}For{task}"]}

    def prepare_weights(self, weights: Weights, settings: Settings) -> Weights:
        return weights

    def make_code_files(self, settings: Settings) -> dict[str, bytes]:
        return {}

    def export_model(self, checkpoint: Checkpoint, output: Path) -> None:
        settings = settings_in(checkpoint)
        network = settings.network
        encoder = settings[EncoderSettings]
        family = "bert" if encoder.bert_norm == "post" else "esm"
        tokenizer = choose_tokenizer(settings)
        weights = with_zero_biases(self.prepare_weights(read_weights(checkpoint), settings))

        config = {"model_type": family, "pad_token_id": tokenizer.pad, **self.describe_head(family, settings, weights)}
        config |= {theirs: getattr(network, ours) for ours, theirs in _SIZES.items()}
        config |= {theirs: checkpoint.state["recipe"][ours] for ours, theirs in _DROPOUTS.items()}
        if family == "bert":
            weights.setdefault("embedding.types.weight", torch.zeros(2, network.hidden_size))
            config |= {"hidden_act": "gelu", "type_vocab_size": len(weights["embedding.types.weight"])}
        else:
            config |= _ESM_FORM | {"token_dropout": encoder.token_dropout, "mask_token_id": tokenizer.mask}
        tensors = _make_renaming(family, settings).to_theirs(weights)
        if "output.weight" in weights:
            config["tie_word_embeddings"] = False
            if family == "bert":  # untied, it reads the bias under another name
                tensors["cls.predictions.decoder.bias"] = weights["head.bias"]
        if family == "esm":
            tensors |= _make_esm_extras(checkpoint, settings)

        files = tokenizer_files(tokenizer, network.seq_length, segments=family == "bert") | make_pooling_files(settings)
        files |= self.make_code_files(settings)
        files["config.json"] = json.dumps(config, indent=1).encode()
        files["model.safetensors"] = safetensors.torch.save(tensors, {"format": "pt"})
        with atomic_folder(output) as folder:
            for name, content in files.items():
                write_file(folder / name, content)


def _make_renaming(family: str, settings: Settings) -> Renaming:
    return Renaming(_NAMES[family], ("query", "key", "value"), settings.network.num_attention_heads)


def _make_esm_extras(checkpoint: Checkpoint, settings: Settings) -> Weights:
    """The contact head, and the rotary frequencies that the model came with."""
    regression = Regression.of(checkpoint)
    tensors: Weights = {}
    if regression.fitted_on is None:
        notice("this checkpoint has no contact head, so transformers' predict_contacts will have random weights.")
    else:
        tensors |= regression.to_tensors(_CONTACT_HEAD)
    frequencies = settings[EncoderSettings].rotary_frequencies
    if frequencies:
        for layer in range(settings.network.num_layers):
            tensors[f"esm.encoder.layer.{layer}.attention.self.rotary_embeddings.inv_freq"] = torch.tensor(frequencies)
    return tensors


def _read_config(source: str) -> TheirConfig:
    config = {"model_type": "bert", "layer_norm_eps": 1e-12}
    config |= read_json(hub_folder(source, ["config.json"]) / "config.json")
    if config["model_type"] not in _NAMES:
        raise UserError(f"{source} is a {config['model_type']} model. megalite imports BERT and ESM-2.")
    needed = _CONFIG_DEFAULTS | (_ESM_FORM if config["model_type"] == "esm" else {})
    for name, value in needed.items():
        if (config.get(name) or _CONFIG_DEFAULTS.get(name, False)) != value:
            raise UserError(f"{source} has {name} {config.get(name)}, and megalite needs {value}. Use BERT or ESM-2.")
    missing = set(_SIZES.values()) - config.keys()
    if missing:
        raise UserError(f"{source}: config.json has no {min(missing)}. Give a BERT's or an ESM-2's folder.")
    return config


def _translate_config(config: TheirConfig, tensors: Weights) -> dict[str, Any]:
    values = {ours: config[theirs] for ours, theirs in _SIZES.items()}
    values |= {ours: config.get(theirs, 0.1) for ours, theirs in _DROPOUTS.items()}
    values["seq_length"] = min(1024, config["max_position_embeddings"])
    table = tensors.get(f"{config['model_type']}.embeddings.word_embeddings.weight")
    output = tensors.get("cls.predictions.decoder.weight", tensors.get("lm_head.decoder.weight"))
    values["untie_embeddings_and_output_weights"] = table is not None and output is not None and not table.equal(output)
    if config["model_type"] == "bert":
        return values | {"num_tokentypes": config.get("type_vocab_size", 2), "sentence_task": "nsp"}
    return values | {
        "bert_norm": "pre",
        "position_embedding_type": "rope",
        "num_tokentypes": 0,
        "token_dropout": config.get("token_dropout", False),
        "rotary_frequencies": next((one.tolist() for name, one in tensors.items() if "inv_freq" in name), None),
    }


def _read_tensors(source: str, family: str) -> Weights:
    files = sorted(hub_folder(source, ["model*.safetensors"]).glob("model*.safetensors"))
    files = files or sorted(hub_folder(source, ["pytorch_model*.bin"]).glob("pytorch_model*.bin"))
    if not files:
        raise UserError(f"{source} has no model.safetensors or pytorch_model.bin. Check the name or the folder.")
    tensors: Weights = {}
    for file in files:
        try:
            tensors |= load_torch_file(file) if file.suffix == ".bin" else safetensors.torch.load_file(file)
        except safetensors.SafetensorError as error:
            raise UserError(f"{file} is damaged ({error}). Copy or download it again.") from None

    # A bare encoder has no prefix, and old files call a norm's weights gamma and beta.
    changes = {
        r"^(embeddings|encoder|pooler|contact_head)\.": family + r".\1.",
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
    }
    for old, new in changes.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    if "cls.predictions.decoder.bias" in tensors:  # in an untied BERT, this is the one that counts
        tensors["cls.predictions.bias"] = tensors["cls.predictions.decoder.bias"]
    return tensors
