"""What a checkpoint's `state.json` holds."""

from typing import Any, NotRequired, TypedDict

from megalite.optim.optimizer import OptimizerState
from megalite.tokenizer import Description


class SavedModel(TypedDict):
    kind: str | None  # None for a module of a script's own
    flags: dict[str, Any]  # the settings that decide its shape
    task: dict[str, Any]  # those that fine-tuning may change


class SavedState(TypedDict):
    version: NotRequired[int]  # the writer adds it
    iteration: int
    criterion: float | None  # its validation result, if it has one; lower is better
    model: SavedModel
    recipe: dict[str, Any]
    tokenizer: Description | None
    # An imported model has none of these:
    optimizer: OptimizerState | None
    progress: NotRequired[dict[str, Any]]
    layout: NotRequired[dict[str, int]]
