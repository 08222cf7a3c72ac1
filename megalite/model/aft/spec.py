"""The Attention Free Transformer, as the rest of the package sees it."""

from megalite.config.groups import ALIGNMENT_OPTIONS
from megalite.model.aft.network import AFTCosts, AFTStage
from megalite.model.aft.predictor import Generator
from megalite.model.aft.settings import PRESETS, AFTSettings, derive, modern
from megalite.nn.token_stage import ATTENTION_FLAGS
from megalite.specs import ModelSpec

SPEC = ModelSpec(
    stage=AFTStage,
    costs=AFTCosts,
    predictor=Generator,
    script="pretrain_aft",
    settings=(AFTSettings,),
    without=(
        *ALIGNMENT_OPTIONS,
        "context_parallel_size",
        *ATTENTION_FLAGS,
        "attention_dropout",
        "mask_prob",
        "clusters",
    ),
    presets=PRESETS,
    modern=modern,
    derive=derive,
)
