"""Named sets of defaults. `tiny` is the fields' own."""

from typing import Any

_FULL_SIZE_MSA = {"max_tokens": 16384, "max_length": 1024, "lr": 1e-4}

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {},
    "paper": {"num_layers": 12, "hidden_size": 768, "num_attention_heads": 12, **_FULL_SIZE_MSA},
    "1b": {"num_layers": 14, "hidden_size": 2048, "num_attention_heads": 16, **_FULL_SIZE_MSA},
}
