"""A folder for each model. The names here are the public ones: each model as stages, and what users build on."""

from megalite.model.aft.network import (
    AFTModel,
    AFTModelFirstStage,
    AFTModelIntermediateStage,
    AFTModelLastStage,
    AFTStage,
)
from megalite.model.bert.network import (
    BertModel,
    BertModelFirstStage,
    BertModelIntermediateStage,
    BertModelLastStage,
    BertStage,
)
from megalite.model.finetune.network import ClassifierStage, MSAClassifierStage
from megalite.model.msa.network import (
    MSAModel,
    MSAModelFirstStage,
    MSAModelIntermediateStage,
    MSAModelLastStage,
    MSAStage,
)
from megalite.model.pairformer.network import PairformerClassifierStage, PairformerStage
from megalite.nn.blocks import Dropout
from megalite.nn.context import Context
from megalite.nn.costs import Costs
from megalite.nn.stage import Stage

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
    "Costs",
    "Dropout",
    "MSAClassifierStage",
    "MSAModel",
    "MSAModelFirstStage",
    "MSAModelIntermediateStage",
    "MSAModelLastStage",
    "MSAStage",
    "PairformerClassifierStage",
    "PairformerStage",
    "Stage",
]
