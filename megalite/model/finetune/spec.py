"""The classifier, as the rest of the package sees it."""

from megalite.config.groups import ALIGNMENT_OPTIONS, TEXT_OPTIONS
from megalite.formats.columns import ColumnSettings
from megalite.model.bert.network import BertCosts
from megalite.model.bert.settings import EncoderSettings
from megalite.model.finetune.hugging_face import ClassifierConverter
from megalite.model.finetune.network import ClassifierStage
from megalite.model.finetune.predictor import Classifier
from megalite.model.finetune.settings import CRITERIA, ClassifierSettings, derive
from megalite.specs import ModelSpec

_FOR_PRETRAINING = ("data_cache_path", "data_impl", "mmap_warmup", "mask_prob", "exclude")

SPEC = ModelSpec(
    stage=ClassifierStage,
    costs=BertCosts,
    predictor=Classifier,
    script="finetune_classifier",
    settings=(ClassifierSettings, ColumnSettings, EncoderSettings),
    without=(*ALIGNMENT_OPTIONS, *TEXT_OPTIONS, *_FOR_PRETRAINING, "context_parallel_size"),
    derive=derive,
    converter=ClassifierConverter(),
    fine_tunes=("bert",),
    task_of_format_1={"splits_by_hash": False, "split_column": "none"},
    best_by=lambda settings: CRITERIA[settings[ClassifierSettings].select_by],
)
