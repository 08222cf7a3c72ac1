"""The MSA Transformer, as the rest of the package sees it."""

from megalite.config import Settings
from megalite.config.groups import TEXT_OPTIONS
from megalite.model.msa.collector import CollectAttention
from megalite.model.msa.costs import MSACosts
from megalite.model.msa.fair_esm import FairEsmConverter
from megalite.model.msa.network import MSAStage
from megalite.model.msa.plain import PlainMSA, make_random_samples
from megalite.model.msa.predictor import MSAPredictor
from megalite.model.msa.settings import PRESETS, MSASettings, derive, imply, modern
from megalite.specs import ModelSpec, Yardstick
from megalite.training.callbacks import Callback

_TIMED_FLAGS = {
    "cpu": "--num-layers 4 --hidden-size 256 --max-tokens 4096 --max-length 128 --hidden-dropout 0 --fp32",
    "cuda": "--preset paper --max-length 256 --hidden-dropout 0 --bf16 --compile --num-workers 2",
}


def _make_callbacks(settings: Settings) -> list[Callback]:
    return [CollectAttention()] if settings[MSASettings].attention_save else []


SPEC = ModelSpec(
    stage=MSAStage,
    costs=MSACosts,
    predictor=MSAPredictor,
    script="pretrain_msa",
    settings=(MSASettings,),
    without=(*TEXT_OPTIONS, "merge_file", "tokenizer_model", "vocab_size", "tokenizer_from", "encoding"),
    hidden=("seq_length", "tokenizer_type", "vocab_file"),
    presets=PRESETS,
    modern=modern,
    derive=derive,
    imply=imply,
    tokenizer_type="MSA",
    callbacks=_make_callbacks,
    converter=FairEsmConverter(),
    yardstick=Yardstick(PlainMSA, make_random_samples, _TIMED_FLAGS),
)
