"""Named sets of defaults, each for one kind of model. `tiny` is the script's own."""

from typing import Any


def _size(layers: int, hidden: int, heads: int) -> dict[str, Any]:
    return {"num_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}


_MSA = {"model_type": "msa", "max_tokens": 16384, "max_length": 1024, "lr": 1e-4}
_BERT = {"model_type": "bert", "seq_length": 512, "max_position_embeddings": 512, "lr": 1e-4}

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {},
    "paper": _MSA | _size(12, 768, 12),
    "1b": _MSA | _size(14, 2048, 16),
    "base": _BERT | _size(12, 768, 12),
    "large": _BERT | _size(24, 1024, 16),
    "dialogue": {
        **{"model_type": "aft", "num_layers": 3, "hidden_size": 256, "seq_length": 31, "hidden_dropout": 0.1},
        **{"global_batch_size": 256, "micro_batch_size": 64, "train_iters": 10000, "weight_decay": 1e-3},
        # hidden^-0.5 * max(step, 5000)^-0.5
        **{"lr": (256 * 5000) ** -0.5, "lr_decay_style": "inverse-square-root", "lr_warmup_iters": 0},
        **{"lr_hold_iters": 5000, "clip_grad": 1.0},
    },
}


def presets_for(model: str | None) -> list[str]:
    return [name for name, preset in PRESETS.items() if model is None or preset.get("model_type", model) == model]
