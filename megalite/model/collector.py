"""Row attention of each alignment, spooled to disk by `--attention-save` and gathered by `Collector.dump`."""

import hashlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, ClassVar

import numpy as np
import torch
import torch.distributed as dist

from megalite.data.samples import Samples
from megalite.files import atomic_file, writing
from megalite.messages import count, notice, print_rank_0
from megalite.mpu.grid import get_grid
from megalite.tokenizer import ProteinTokenizer


@dataclass
class _Item:
    name: str
    query: str
    maps: list[torch.Tensor] = field(default_factory=list)  # this rank's heads of each of its layers
    place: int | None = None  # in the spool; None if forward_step skipped the item


class Collector:
    """Each rank keeps its own layers and heads, in a file that vanishes with the process."""

    _items: ClassVar[list[_Item]] = []
    _open: ClassVar[_Item | None] = None
    _spool: ClassVar[IO[bytes] | None] = None

    @classmethod
    def append(cls, query: str) -> None:
        """Set the query that is saved with the alignment now being run. By default it is the sample's first row."""
        if cls._open is not None:
            cls._open.query = query

    @classmethod
    @contextmanager
    def collecting(cls, dataset: Samples, samples: Sequence[int]) -> Iterator[None]:
        """Keep what the model records while it runs one alignment."""
        (sample,) = samples
        query = ProteinTokenizer().detokenize(dataset[sample]["raw_msa_sample"][0])
        cls._open = item = _Item(dataset.name(sample), query)
        try:
            yield
        finally:
            cls._open = None
        cls._items.append(item)
        if item.maps:
            with writing(Path(tempfile.gettempdir())):
                cls._spool = cls._spool or tempfile.TemporaryFile()  # noqa: SIM115
                item.place = cls._spool.tell()
                np.save(cls._spool, torch.stack(item.maps).float().cpu().numpy())
            item.maps.clear()

    @classmethod
    @contextmanager
    def recording(cls) -> Iterator[list[torch.Tensor]]:
        """The maps of the layers that run inside, `[heads, C, C]` each, with nothing spooled."""
        cls._open = item = _Item("", "")
        try:
            yield item.maps
        finally:
            cls._open = None

    @classmethod
    def record(cls, attention: torch.Tensor) -> None:
        if cls._open is not None:
            cls._open.maps.append(attention)

    @classmethod
    def dump(cls, folder: str | Path) -> None:
        """Write one `.npz` an item, with `name`, `query` and `attention` `[layers, heads, C, C]`. Every rank calls."""
        grid, written = get_grid(), 0
        with writing(Path(folder)):
            Path(folder).mkdir(parents=True, exist_ok=True)
        names = [name for part in grid.data.gather_objects([item.name for item in cls._items]) for name in part]
        stems = [_file_stem(name).lower() for name in names]
        shared = {stem for stem, times in zip(*np.unique(stems, return_counts=True), strict=True) if times > 1}
        for number, item in enumerate(cls._items):
            parts: list[np.ndarray | None] = [cls._read(item)] * grid.model.size
            if grid.model.size > 1:
                dist.gather_object(parts[0], None if grid.model.rank else parts, grid.model.ranks[0], grid.model.host)
            whole = [part for part in parts if part is not None]
            if grid.model.rank == 0 and grid.context.rank == 0 and len(whole) == len(parts):
                stages = [whole[start : start + grid.tensor.size] for start in range(0, len(whole), grid.tensor.size)]
                attention = np.concatenate([np.concatenate(heads, 1) for heads in stages])
                stem = _file_stem(item.name)
                stem += f"-{grid.data.rank}-{number}" if stem.lower() in shared else ""
                with atomic_file(Path(folder, stem + ".npz")) as file:
                    np.savez(file, name=item.name, query=item.query, attention=attention)
                written += 1
        if not names:
            notice("no attention was collected: run with --attention-save.")
        print_rank_0(f"wrote {count(sum(grid.world.gather_objects(written)), 'attention file')} to {folder}")
        if cls._spool is not None:
            cls._spool.close()
        cls._items, cls._spool = [], None

    @classmethod
    def _read(cls, item: _Item) -> np.ndarray | None:
        if cls._spool is None or item.place is None:
            return None
        cls._spool.seek(item.place)
        return np.load(cls._spool)


def _file_stem(name: str) -> str:
    stem = re.sub(r"[^\w.#+-]", "_", name).lstrip(".")
    return stem if len(stem.encode()) < 200 else hashlib.sha256(stem.encode()).hexdigest()[:16] + stem[-40:]
