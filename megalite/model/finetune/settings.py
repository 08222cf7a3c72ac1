"""The settings of fine-tuning."""

from dataclasses import dataclass

from megalite.config import flag
from megalite.formats.numbers import DECIMAL_MARKS
from megalite.specs import Values

DEFAULT_SPLIT = "9,1"


@dataclass(frozen=True, kw_only=True)
class ClassifierSettings:
    """fine-tuning"""

    task: str | None = flag(
        None,
        "a class, numbers, several labels, or a label for each residue (default: by the labels)",
        choices=("class", "regression", "multilabel", "token"),
    )
    label_separator: str | None = flag(None, "what stands between the labels in one cell, for multilabel")
    label_file: str | None = flag(None, "a label for each residue, matched by id", metavar="FASTA")
    mask_file: str | None = flag(None, "for each residue, 1 if its label counts and else 0", metavar="FASTA")
    decimal_mark: str | None = flag(None, "of the numbers (default: detected)", choices=tuple(DECIMAL_MARKS))
    alignments: str | None = flag(
        None, "fine-tune an MSA model: a folder with an alignment for each id, or one for all rows", metavar="PATH"
    )
    lora_rank: int | None = flag(None, "freeze the encoder, and train adapters of this rank", least=1)
    lora_alpha: float = flag(None, "the adapters are scaled by this over the rank (default: twice the rank)", least=0)
    frozen_layers: int | None = flag(None, "freeze the embeddings and this many layers", least=0, in_recipe=True)
    pooling: str = flag("cls", "what the head reads of a sequence", choices=("cls", "mean"), in_recipe=True)
    keep_ends: bool = flag(False, "cut an over-long sequence in the middle, not at the end")
    class_weights: bool = flag(False, "weight the loss so that each class counts alike", in_recipe=True)
    select_by: str | None = flag(
        None,
        "the validation figure that picks the model (default: mcc; by task, spearman, auprc or accuracy)",
        choices=("loss", "accuracy", "f1", "mcc", "auroc", "auprc", "fmax", "spearman", "pearson", "rmse"),
        in_recipe=True,
    )
    # From the training set, or from the checkpoint:
    labels: list[str] | None = None  # the names of the head's outputs
    target_means: list[float] | None = None  # for regression, whose head works in standard units
    target_spreads: list[float] | None = None
    splits_by_hash: bool = True  # False in a run that 0.1.0 began, which shuffled each class


def derive(values: Values) -> Values:
    derived = {"max_position_embeddings": max(1024, values["seq_length"])}
    return derived | {"lora_alpha": 2.0 * values["lora_rank"]} if values["lora_rank"] else derived


def imply(values: Values) -> Values:
    """Scripts have always found a string in `label_column`."""
    columns = values["label_column"]
    return {"label_column": columns[0]} if isinstance(columns, list) and len(columns) == 1 else {}
