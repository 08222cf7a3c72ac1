"""The logistic regression from a run's attention heads to contacts, kept beside its checkpoints."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from megalite.checkpoint.folder import Checkpoint
from megalite.files import read_json, write_file
from megalite.messages import UserError

FORMAT_VERSION = 1


@dataclass
class Regression:
    weights: list[float]  # layer by layer and head by head, or for a pair track by channel
    bias: float
    fitted_on: list[str] | None = field(default_factory=list)  # None where nothing was fitted

    def has_seen(self, name: str) -> bool:
        return bool({name, Path(name).name} & set(self.fitted_on or []))

    def save(self, run: Path, iteration: int) -> None:
        write_file(_path(run, iteration), json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(self)}))

    def to_tensors(self, name: str) -> dict[str, Tensor]:
        """As the linear layer of another library's model."""
        return {f"{name}.weight": torch.tensor([self.weights]), f"{name}.bias": torch.tensor([self.bias])}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor], name: str) -> "Regression | None":
        if f"{name}.weight" not in tensors:
            return None
        return cls(tensors[f"{name}.weight"].flatten().tolist(), tensors[f"{name}.bias"].item())

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Regression":
        """The one that was fitted for this checkpoint, else the mean of the heads."""
        path = _path(checkpoint.path.parent, checkpoint.state["iteration"])
        assert checkpoint.spec
        heads = checkpoint.spec.count_contact_features(checkpoint.state["model"]["flags"])
        if not path.exists():
            return cls([1 / heads] * heads, 0.0, None)
        saved = read_json(path)
        if saved.pop("version", None) != FORMAT_VERSION or len(saved.get("weights", [])) != heads:
            raise UserError(f"{path} is not for this model or this megalite. Run megalite fit-contacts again.")
        return cls(**saved)


def _path(run: Path, iteration: int) -> Path:
    return run / f"contact_regression_{iteration:07d}.json"
