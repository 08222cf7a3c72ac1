"""Row attention of each alignment, spooled to disk by `--attention-save` and gathered by `Collector.dump`."""

import hashlib
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO, ClassVar

import numpy as np
import torch
import torch.distributed as dist

from megalite.data.loader import Dataset, MicroBatch
from megalite.data.samples import Samples
from megalite.files import atomic_file, writing
from megalite.formats.proteins import to_letters
from megalite.messages import count, notice, print_rank_0
from megalite.model.msa.samples import MSASample
from megalite.model.msa.settings import MSASettings
from megalite.mpu.grid import get_grid
from megalite.nn.recording import recording_attention
from megalite.training.callbacks import Callback, Run


@dataclass
class _Item:
    name: str
    query: str
    place: int | None = None  # of this rank's maps in the spool; None if forward_step skipped the item


class CollectAttention(Callback):
    def around_forward(self, dataset: Dataset, micro_batch: MicroBatch) -> AbstractContextManager[None]:
        if not isinstance(dataset, Samples):
            return nullcontext()
        (index,) = micro_batch.samples
        return Collector.collecting(dataset, index)


class DumpAttention(Callback):
    def on_end(self, run: Run) -> None:
        if run.settings[MSASettings].attention_save and not run.stopping:
            Collector.dump(Path(run.settings.output.save or ".", "attention"))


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
    def collecting(cls, dataset: Samples[MSASample], index: int) -> Iterator[None]:
        """Keep the maps that the model makes while it runs one alignment."""
        item = _Item(dataset.name(index), to_letters(dataset.make_sample(index).unmasked[0]))
        cls._open = item
        try:
            with recording_attention() as maps:
                yield
        finally:
            cls._open = None
        cls._items.append(item)
        if maps:
            with writing(Path(tempfile.gettempdir())):
                cls._spool = cls._spool or tempfile.TemporaryFile()  # noqa: SIM115
                item.place = cls._spool.tell()
                np.save(cls._spool, torch.stack(maps).float().cpu().numpy())

    @classmethod
    def dump(cls, folder: str | Path) -> None:
        """Write one `.npz` an item, with `name`, `query` and `attention` `[layers, heads, C, C]`. Every rank calls."""
        grid = get_grid()
        with writing(Path(folder)):
            Path(folder).mkdir(parents=True, exist_ok=True)
        names = [name for theirs in grid.data.gather_objects([item.name for item in cls._items]) for name in theirs]
        stems = Counter(_file_stem(name).lower() for name in names)
        written = 0
        for number, item in enumerate(cls._items):
            attention = cls._gather(item)
            if attention is None:
                continue
            stem = _file_stem(item.name)
            if stems[stem.lower()] > 1:
                stem += f"-{grid.data.rank}-{number}"
            with atomic_file(Path(folder, stem + ".npz")) as file:
                np.savez(file, name=item.name, query=item.query, attention=attention)
            written += 1
        if not names:
            notice("no attention was collected: run with --attention-save.")
        print_rank_0(f"wrote {count(sum(grid.world.gather_objects(written)), 'attention file')} to {folder}")
        if cls._spool is not None:
            cls._spool.close()
        cls._items = []
        cls._spool = None

    @classmethod
    def _gather(cls, item: _Item) -> np.ndarray | None:
        """All layers and heads, on the first rank of the replica."""
        grid = get_grid()
        is_first = grid.model.rank == 0
        parts = [cls._read(item)] * grid.model.size
        if grid.model.size > 1:
            dist.gather_object(parts[0], parts if is_first else None, grid.model.ranks[0], grid.model.host)
        found = [part for part in parts if part is not None]
        if not is_first or grid.context.rank > 0 or len(found) < len(parts):
            return None
        stages = [found[start : start + grid.tensor.size] for start in range(0, len(found), grid.tensor.size)]
        return np.concatenate([np.concatenate(heads, 1) for heads in stages])

    @classmethod
    def _read(cls, item: _Item) -> np.ndarray | None:
        if cls._spool is None or item.place is None:
            return None
        cls._spool.seek(item.place)
        return np.load(cls._spool)


def _file_stem(name: str) -> str:
    stem = re.sub(r"[^\w.#+-]", "_", name).lstrip(".")
    return stem if len(stem.encode()) < 200 else hashlib.sha256(stem.encode()).hexdigest()[:16] + stem[-40:]
