"""AFT's own settings, and its presets."""

from dataclasses import dataclass

from megalite.config import flag
from megalite.config.modern import muon_recipe
from megalite.specs import Values


@dataclass(frozen=True, kw_only=True)
class AFTSettings:
    """Attention Free Transformer"""

    aft_variant: str = flag("local", "which position biases", choices=("simple", "local", "full"))
    aft_window: int = flag(32, "AFT-local learns biases for this many positions back", least=1)
    aft_bias_rank: int = flag(64, "the biases are u v^T, with this inner size", least=1)
    frequency_penalty: float = flag(
        0.0, "how much less the commonest token's loss counts", least=0, below=1, in_recipe=True
    )
    score_reply_only: bool = flag(False, "take no loss on a pair's prompt", in_recipe=True)
    sample_interval: int | None = flag(None, "steps between sample replies to a held-out prompt", least=1)
    dialogue: bool = False  # the model trains on pairs, so a prompt ends with [SOS]

    def count_biased(self, positions: int) -> int:
        """How far back the biases reach, in a model that takes so many positions."""
        return {"simple": 0, "local": self.aft_window, "full": positions}[self.aft_variant]


PRESETS = {
    "dialogue": {
        "num_layers": 3,
        "hidden_size": 256,
        "seq_length": 31,
        "hidden_dropout": 0.1,
        "global_batch_size": 256,
        "micro_batch_size": 64,
        "train_iters": 10000,
        "weight_decay": 1e-3,
        "clip_grad": 1.0,
        # The rate is hidden^-0.5 * max(step, 5000)^-0.5.
        "lr": (256 * 5000) ** -0.5,
        "lr_decay_style": "inverse-square-root",
        "lr_warmup_iters": 0,
        "lr_hold_iters": 5000,
    },
}


def derive(values: Values) -> Values:
    return {"max_position_embeddings": values["seq_length"]}


def modern(values: Values) -> Values:
    return muon_recipe(values, rate=2e-2)
