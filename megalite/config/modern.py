"""What the models' `--modern` sets share. docs/modern.md has the experiments that chose them."""

from megalite.specs import Values

_TUNED_WIDTH = 64


def muon_recipe(values: Values, rate: float) -> Values:
    """`rate` is the best at the tuned width. A wider model's is lower, so that an update's spectral norm stays."""
    scaled = rate * (_TUNED_WIDTH / values["hidden_size"]) ** 0.5
    return {"optimizer": "muon", "lr": float(f"{scaled:.2g}"), "muon_momentum": 0.9, "adam_beta2": 0.95}
