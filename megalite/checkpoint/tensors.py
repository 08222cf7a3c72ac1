"""Rectangles to and from safetensors files, through PyTorch's distributed checkpoint."""

import json
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from megalite.files import sync_path
from megalite.messages import UserError
from megalite.mpu.grid import Axis
from megalite.mpu.shards import Held, Shard


def _chunk(shard: Shard) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(shard.offsets), torch.Size(shard.sizes))


class _SavePlanner(dcp.DefaultSavePlanner):
    """The library's own global plan then checks that the ranks' rectangles cover each tensor exactly once."""

    def __init__(self, held: Sequence[Held]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.held = {one.shard.name: one for one in held}

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for name, (shard, tensor, _) in self.held.items():
            about = TensorWriteData(_chunk(shard), TensorProperties(tensor.dtype), torch.Size(shard.shape))
            items.append(dcp.WriteItem(MetadataIndex(name, shard.offsets), WriteItemType.SHARD, tensor_data=about))
        return dcp.SavePlan(items)


class _Writer(dcp.HuggingFaceStorageWriter):
    """The library's files, straight from the tensors' memory.

    Its own `write_data` builds each file in memory while it holds the GIL, which would stall the training thread.
    """

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        assert isinstance(planner, _SavePlanner)
        if planner.held:
            path = Path(self.path, f"shard-{plan.storage_data['shard_index']:05d}-model-00001-of-00001.safetensors")
            offsets = {name: {"saved_offsets": one.shard.offsets} for name, one in planner.held.items()}
            metadata = {"format": "pt", "DCP_VERSION": "1.0", "DCP_SHARDING_INFO": json.dumps(offsets)}
            try:
                safetensors.torch.save_file({name: one.tensor for name, one in planner.held.items()}, path, metadata)
            except safetensors.SafetensorError as error:
                raise OSError(str(error).rpartition("error: ")[2]) from None
            path.chmod(Path(self.path).stat().st_mode & 0o666)  # it was made as a temporary file, for its owner alone
            sync_path(path)
        done = Future[list[WriteResult]]()
        done.set_result([])
        return done


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, held: Sequence[Held]) -> None:
        super().__init__()
        self.tensors = {one.shard.name: one.tensor for one in held}

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.tensors[index.fqn]


def write_tensors(folder: Path, held: Sequence[Held], ranks: Axis) -> list[Path]:
    """Every one of `ranks` calls this, with host tensors that share no memory. Returns the files that it wrote."""
    writer = _Writer(str(folder), save_distributed=True)
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    try:
        dcp.save(
            {}, storage_writer=writer, planner=_SavePlanner(held), process_group=ranks.host, no_dist=ranks.size == 1
        )
    except dcp.CheckpointException as error:
        cause, _traceback = next(iter(error.failures.values()))
        raise cause from None
    return sorted(folder.glob(f"shard-{ranks.rank + 1:05d}-*"))


class TensorReader:
    """Reads only the rectangles that are asked for, whichever ranks wrote them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.storage = dcp.HuggingFaceStorageReader(str(folder))
        self.metadata = self.storage.read_metadata()
        self.stored = cast(dict[str, TensorStorageMetadata], self.metadata.state_dict_metadata)
        self.shapes = {name: tuple(about.size) for name, about in self.stored.items()}

    def read_into(self, held: Sequence[Held]) -> None:
        items = []
        for shard, _, _ in held:
            if self.shapes.get(shard.name) != shard.shape:
                saved = f"the shape {list(self.shapes[shard.name])}" if shard.name in self.shapes else "no such tensor"
                raise UserError(
                    f"{self.folder} does not fit the model: {shard.name} is {list(shard.shape)} here, and the "
                    f"checkpoint has {saved}. Use the model and the flags that it was saved with."
                )
            parts = create_read_items_for_chunk_list(shard.name, self.stored[shard.name], [_chunk(shard)])
            if sum(math.prod(part.lengths) for part in parts) != math.prod(shard.sizes):
                raise UserError(f"{self.folder} lacks a part of {shard.name}. Use another checkpoint.")
            items += parts
        self.storage.set_up_storage_reader(self.metadata, is_coordinator=True)
        self.storage.read_data(dcp.LoadPlan(items), _LoadPlanner(held)).wait()

    def read(self, name: str) -> Tensor:
        """One whole tensor."""
        shape = self.shapes[name]
        tensor = torch.empty(shape, dtype=self.stored[name].properties.dtype)
        self.read_into([Held(Shard.whole(name, shape), tensor)])
        return tensor
