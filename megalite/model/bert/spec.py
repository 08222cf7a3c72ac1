"""BERT, as the rest of the package sees it."""

from megalite.config.groups import ALIGNMENT_OPTIONS
from megalite.model.bert.hugging_face import HuggingFaceConverter
from megalite.model.bert.network import BertCosts, BertStage
from megalite.model.bert.predictor import Encoder
from megalite.model.bert.settings import PRESETS, BertTaskSettings, EncoderSettings, derive, modern
from megalite.specs import ModelSpec

SPEC = ModelSpec(
    stage=BertStage,
    costs=BertCosts,
    predictor=Encoder,
    script="pretrain_bert",
    settings=(EncoderSettings, BertTaskSettings),
    without=(*ALIGNMENT_OPTIONS, "context_parallel_size"),
    presets=PRESETS,
    modern=modern,
    derive=derive,
    converter=HuggingFaceConverter(),
)
