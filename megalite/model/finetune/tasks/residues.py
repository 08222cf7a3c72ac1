"""One class for each residue, written as a string as long as the sequence."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from megalite.data.samples import UNSCORED
from megalite.formats.examples import LIST_MARK, Example
from megalite.formats.numbers import is_number
from megalite.messages import UserError, count
from megalite.model.bert.framing import Encoded
from megalite.model.finetune.tasks.base import Source, name_file
from megalite.model.finetune.tasks.classes import Classes
from megalite.specs import Values

_SHORTEST_TELLING = 8  # residues. A class's name may be as long as a shorter peptide by chance.


def looks_per_residue(examples: Sequence[Example]) -> bool:
    fitting = [one.label for one in examples if len(_letters_of(one)) == _count_residues(one) >= _SHORTEST_TELLING]
    are_measured = all("." in label and is_number(label) for label in fitting)
    return len(fitting) > len(examples) / 2 and not are_measured


def _count_residues(example: Example) -> int:
    (text,) = example.record.texts
    return len("".join(text.split()).removesuffix("*") if isinstance(text, str) else text)


def _letters_of(example: Example) -> str:
    return "".join(example.label.replace(LIST_MARK, "").split())


class ResidueClasses(Classes):
    criteria: ClassVar[Mapping[str, str]] = {"accuracy": "accuracy", **Classes.criteria}
    by_residue = True

    def check(self, example: Example) -> Example:
        record = example.record
        if len(example.labels) > 1:
            raise UserError(f"{record.place}: --task token takes one label column. Name one.")
        length = _count_residues(example)
        for what, letters in (("label", _letters_of(example)), ("mask character", example.mask)):
            if letters is not None and len(letters) != length:
                raise UserError(
                    f"{record.place}: {record.name} has {count(length, 'residue')} and {count(len(letters), what)}. "
                    "Give it one character for each residue."
                )
        if example.mask and not set(example.mask) <= set("01"):
            raise UserError(f"{record.place}: the mask of {record.name} has more than 0 and 1. Mend it.")
        return example

    def learn(self, train: Sequence[Encoded], source: Source) -> Values:
        """A masked residue's letter, such as an X for unresolved, is no class."""
        labels = sorted({letter for example in train for letter in _mask_letters(example.source) if letter})
        if len(labels) < 2:
            raise UserError(
                f"{name_file(train)} has {count(len(labels), 'different label')}. Check the labels and masks."
            )
        return {"labels": labels}

    def find_strata(self, examples: Sequence[Encoded]) -> list[int]:
        return [0] * len(examples)

    def make_targets(self, examples: Sequence[Encoded], source: Source) -> list[np.ndarray]:
        ids = {label: index for index, label in enumerate(self.labels)} | {"": UNSCORED}
        targets = []
        for example in examples:
            letters = _mask_letters(example.source)
            if len(letters) != example.length:
                raise UserError(
                    f"{example.place}: the tokenizer makes {count(example.length, 'token')} of {example.name}, which "
                    f"has {count(len(letters), 'label')}. Use a model of residues or characters."
                )
            unknown = set(letters) - ids.keys()
            if unknown:
                raise self._refuse(example, min(unknown))
            targets.append(np.array([ids[letter] for letter in letters], np.int64))
        return targets

    @property
    def columns(self) -> list[str]:
        return ["label"]

    def to_cells(self, outputs: np.ndarray) -> list[object]:
        return [self.to_prediction(outputs)]


def _mask_letters(example: Example) -> list[str]:
    """Empty where masked."""
    letters = _letters_of(example)
    return [
        letter if counts == "1" else ""
        for letter, counts in zip(letters, example.mask or "1" * len(letters), strict=True)
    ]
