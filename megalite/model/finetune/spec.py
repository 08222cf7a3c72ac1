"""The fine-tuned models, as the rest of the package sees them."""

from megalite.config import Settings
from megalite.config.groups import ALIGNMENT_OPTIONS, TEXT_OPTIONS
from megalite.formats.columns import ColumnSettings
from megalite.model.bert.network import BertCosts
from megalite.model.bert.settings import EncoderSettings
from megalite.model.finetune.hugging_face import ClassifierConverter
from megalite.model.finetune.network import ClassifierStage, MSAClassifierStage
from megalite.model.finetune.predictor import Classifier, MSAClassifier
from megalite.model.finetune.settings import ClassifierSettings, derive, imply
from megalite.model.finetune.tasks import make_task
from megalite.model.msa.costs import MSACosts
from megalite.model.msa.settings import MSASettings
from megalite.specs import ModelSpec

_SETTINGS = (ClassifierSettings, ColumnSettings, EncoderSettings, MSASettings)
_FOR_PRETRAINING = ("data_cache_path", "data_impl", "mmap_warmup", "mask_prob", "exclude", "clusters")
_FOR_MSA_PRETRAINING = (
    "max_length",
    "score_query_only",
    "fake_input",
    "attention_save",
    "eval_max_length",
    "valid_structures",
)


def _name_criterion(settings: Settings) -> str:
    return make_task(settings[ClassifierSettings]).criterion


ON_ALIGNMENTS = ModelSpec(
    stage=MSAClassifierStage,
    costs=MSACosts,
    predictor=MSAClassifier,
    script="finetune_classifier",
    settings=_SETTINGS,
    chosen_by={"alignments": True},
    fine_tunes=("msa",),
    best_by=_name_criterion,
)

SPEC = ModelSpec(
    stage=ClassifierStage,
    costs=BertCosts,
    predictor=Classifier,
    script="finetune_classifier",
    settings=_SETTINGS,
    without=(*ALIGNMENT_OPTIONS, *TEXT_OPTIONS, *_FOR_PRETRAINING, *_FOR_MSA_PRETRAINING),
    derive=derive,
    imply=imply,
    converter=ClassifierConverter(),
    variants=[ON_ALIGNMENTS],
    fine_tunes=("bert",),
    task_of_format_1={"task": "class", "splits_by_hash": False, "split_column": "none"},
    best_by=_name_criterion,
)
