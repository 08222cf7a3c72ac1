"""The classifier's own settings."""

from dataclasses import dataclass

from megalite.config import flag
from megalite.specs import Values

DEFAULT_SPLIT = "9,1"
CRITERIA = {"loss": "loss", "accuracy": "accuracy", "f1": "macro F1", "mcc": "MCC", "auroc": "AUROC", "auprc": "AUPRC"}


@dataclass(frozen=True, kw_only=True)
class ClassifierSettings:
    """classifier"""

    frozen_layers: int | None = flag(None, "freeze the embeddings and this many layers", least=0, in_recipe=True)
    pooling: str = flag("cls", "what the head reads", choices=("cls", "mean"), in_recipe=True)
    task: str | None = flag(None, "class takes the labels for classes even if they look measured", choices=("class",))
    keep_ends: bool = flag(False, "cut an over-long sequence in the middle, not at the end")
    class_weights: bool = flag(False, "weight the loss so that each class counts alike", in_recipe=True)
    select_by: str = flag(
        "mcc",
        "the validation figure that picks the model",
        choices=("loss", "accuracy", "f1", "mcc", "auroc", "auprc"),
        in_recipe=True,
    )
    labels: list[str] | None = None  # the classes, from the training set or the checkpoint
    splits_by_hash: bool = True  # False in a run that 0.1.0 began, which shuffled each class


def derive(values: Values) -> Values:
    return {"max_position_embeddings": max(1024, values["seq_length"])}
