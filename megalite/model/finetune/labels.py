"""From the labels as they are written to the classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from megalite.formats.numbers import is_number
from megalite.messages import UserError, count, notice
from megalite.model.bert.framing import Encoded

_MOST_FRACTIONS = 5  # more different fractions than this are a measurement
_MOST_QUIET_NUMBERS = 20
_MOST_NAMED = 5


def _without_zero_decimals(label: str) -> str:
    """A spreadsheet, or pandas, may have made 1 into 1.0."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", label)


def find_classes(examples: Sequence[Encoded], is_known_to_be_classes: bool) -> list[str]:
    """Labels that are written differently are different classes."""
    where = examples[0].place.rpartition(", ")[0] if examples else ""
    where = where or "the training set"
    sizes = Counter(example.label or "" for example in examples)
    if not is_known_to_be_classes:
        _check_not_a_measurement(sizes, where)
    if len(sizes) < 2 or len(sizes) == len(examples) >= 10:
        raise UserError(
            f"{where} has {count(len(sizes), 'different label')} in {count(len(examples), 'example')}, which is no "
            "classification. Check --label-column."
        )

    for example in [one for one in examples if sizes[one.label or ""] == 1][:_MOST_NAMED]:
        notice(f"{example.place} is the only example with the label {example.label!r}.")
    for alike in _group(sizes, str.casefold):
        notice(f"{where}: the labels {', '.join(alike)} differ only in case, and count as different classes.")
    equal_numbers = _group(sizes, _without_zero_decimals)
    for alike in equal_numbers:
        notice(f"{where}: the labels {', '.join(alike)} look like one number, and count as different classes.")
    return sorted(sizes if equal_numbers else map(_without_zero_decimals, sizes))


def _group(labels: Iterable[str], key: Callable[[str], str]) -> list[list[str]]:
    """The first few groups of labels that share a key."""
    groups = defaultdict(list)
    for label in sorted(labels):
        groups[key(label)].append(label)
    return [group for group in groups.values() if len(group) > 1][:_MOST_NAMED]


def _check_not_a_measurement(sizes: Counter[str], where: str) -> None:
    numbers = [label for label in sizes if is_number(label)]
    if len(numbers) < 0.9 * len(sizes):  # a measurement may have a few such as NA
        return
    fractions = [label for label in numbers if not re.fullmatch(r"[-+]?\d+", _without_zero_decimals(label))]
    are_mostly_unique = len(numbers) >= 10 and len(numbers) > sizes.total() / 2
    if len(fractions) > _MOST_FRACTIONS or are_mostly_unique:
        raise UserError(
            f"{where}: the labels are {len(numbers):,} different numbers, such as {(fractions or numbers)[0]}. That is "
            "regression, which megalite does not do yet. Sort them into classes or, if they are classes, add --task "
            "class."
        )
    if len(numbers) > _MOST_QUIET_NUMBERS:
        notice(f"{where}: each of {len(numbers):,} whole numbers is taken for a class, not for a measurement.")


def number_labels(examples: Sequence[Encoded], classes: Sequence[str]) -> np.ndarray:
    """Each example's class."""
    ids = {label: index for index, label in enumerate(classes)}
    numbers = []
    for example in examples:
        label = example.label or ""
        number = ids.get(label, ids.get(_without_zero_decimals(label)))
        if number is None:
            raise UserError(
                f"{example.place}: the label {label!r} is not among the training set's: {', '.join(classes[:20])}. "
                "Correct it, or add such examples to the training set."
            )
        numbers.append(number)
    return np.array(numbers, np.int64)
