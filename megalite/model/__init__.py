"""The models, each whole and as pipeline stages, and `Stage`, from which users build their own."""

from megalite.model.msa_model import (
    MSAModel,
    MSAModelFirstStage,
    MSAModelIntermediateStage,
    MSAModelLastStage,
    MSAStage,
)
from megalite.model.stage import Context, Stage
from megalite.model.transformer import Dropout

__all__ = [
    "Context",
    "Dropout",
    "MSAModel",
    "MSAModelFirstStage",
    "MSAModelIntermediateStage",
    "MSAModelLastStage",
    "MSAStage",
    "Stage",
]
