"""The models, each whole and as pipeline stages, and `Stage`, from which users build their own."""

from typing import Any

from megalite.model.aft_model import (
    AFTModel,
    AFTModelFirstStage,
    AFTModelIntermediateStage,
    AFTModelLastStage,
    AFTStage,
)
from megalite.model.bert_model import (
    BertModel,
    BertModelFirstStage,
    BertModelIntermediateStage,
    BertModelLastStage,
    BertStage,
)
from megalite.model.classifier_model import ClassifierStage
from megalite.model.context import Context
from megalite.model.msa_model import (
    MSAModel,
    MSAModelFirstStage,
    MSAModelIntermediateStage,
    MSAModelLastStage,
    MSAStage,
)
from megalite.model.stage import Stage
from megalite.model.transformer import Dropout

STAGES: dict[str | None, Any] = {stage.kind: stage for stage in (MSAStage, BertStage, AFTStage, ClassifierStage)}

__all__ = [
    "AFTModel",
    "AFTModelFirstStage",
    "AFTModelIntermediateStage",
    "AFTModelLastStage",
    "AFTStage",
    "BertModel",
    "BertModelFirstStage",
    "BertModelIntermediateStage",
    "BertModelLastStage",
    "BertStage",
    "ClassifierStage",
    "Context",
    "Dropout",
    "MSAModel",
    "MSAModelFirstStage",
    "MSAModelIntermediateStage",
    "MSAModelLastStage",
    "MSAStage",
    "Stage",
]
