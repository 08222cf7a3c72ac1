"""How an alignment is stored as one item of a dataset."""

import numpy as np

from megalite.config.groups import InputSettings
from megalite.formats.proteins import END_OF_QUERY
from megalite.native import native


def thin(rows: np.ndarray, settings: InputSettings) -> np.ndarray:
    """In the file's order, the query and each row that covers enough of it and is unlike those kept before."""
    most = settings.max_rows or len(rows)
    if settings.min_coverage == 0 and settings.max_identity == 1:
        return rows[:most]
    return rows[native.thin_rows(rows, most, settings.min_coverage, settings.max_identity)]


def to_item(rows: np.ndarray) -> np.ndarray:
    """Protein-MSA's stored form: the query, one `|`, then the other rows end to end."""
    return np.concatenate([rows[0], np.array([END_OF_QUERY], rows.dtype), rows[1:].ravel()])


def from_item(item: np.ndarray) -> np.ndarray:
    width = item_width(item)
    return np.delete(item, width).reshape(-1, width)


def item_width(item: np.ndarray) -> int:
    """The number of columns of a stored alignment; 0 if the item is no alignment."""
    if not len(item):
        return 0
    head = item[:4096] == END_OF_QUERY  # nearly always enough, and spares reading the rest from the disk
    return int(np.argmax(head if head.any() else item == END_OF_QUERY))
