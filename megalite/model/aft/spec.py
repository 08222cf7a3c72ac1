"""The Attention Free Transformer, as the rest of the package sees it."""

from megalite.config.groups import ALIGNMENT_OPTIONS
from megalite.model.aft.network import AFTCosts, AFTStage
from megalite.model.aft.predictor import Generator
from megalite.model.aft.settings import PRESETS, AFTSettings, derive
from megalite.specs import ModelSpec

SPEC = ModelSpec(
    stage=AFTStage,
    costs=AFTCosts,
    predictor=Generator,
    script="pretrain_aft",
    settings=(AFTSettings,),
    without=(*ALIGNMENT_OPTIONS, "context_parallel_size", "num_attention_heads", "attention_dropout", "mask_prob"),
    presets=PRESETS,
    derive=derive,
)
