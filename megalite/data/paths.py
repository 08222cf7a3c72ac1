"""The words of a data flag: `A`, `A B`, or the blend `0.7 A 0.3 B`."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from megalite.data.indexed import find_prefix
from megalite.messages import UserError, notice


class Source(NamedTuple):
    paths: list[str]  # one dataset's prefix, or raw files and folders
    weight: float | None


def parse_sources(words: Sequence[str]) -> list[Source]:
    """Raw files with no weights make one dataset together."""
    if len(words) > 1 and _as_weight(words[0]) is not None:
        sources = _parse_blend(words)
    else:
        sources = [Source([word], None) for word in words if find_prefix(word)]
        raw = [word for word in words if not find_prefix(word)]
        if raw:
            sources.append(Source(raw, None))

    real_paths = Counter(os.path.realpath(find_prefix(one.paths[0]) or one.paths[0]) for one in sources)
    for path, times in real_paths.items():
        if times > 1:
            notice(f"{path} is given {times} times, and counts as often.")
    return sources


def _parse_blend(words: Sequence[str]) -> list[Source]:
    weights = [_as_weight(word) for word in words[::2]]
    if len(words) % 2 or not all(weight is not None and 0 <= weight < math.inf for weight in weights):
        raise UserError(f"the data path {' '.join(words)} is no list of pairs. Write it as in: 0.7 A 0.3 B.")
    if not any(weights):
        raise UserError(f"every weight in the data path {' '.join(words)} is 0. Raise one.")
    return [Source([path], weight) for weight, path in zip(weights, words[1::2], strict=True) if weight]


def _as_weight(word: str) -> float | None:
    try:
        return None if os.path.exists(word) else float(word)
    except ValueError:
        return None
