"""A classifier as one of Hugging Face's `ForSequenceClassification` models."""

from pathlib import Path

from megalite.checkpoint.convert import Weights
from megalite.config import Settings
from megalite.messages import notice
from megalite.model.bert.hugging_face import HuggingFaceConverter, TheirConfig
from megalite.model.finetune.settings import ClassifierSettings

_CODE = Path(__file__).with_name("modeling_mean_pooling.py")


class ClassifierConverter(HuggingFaceConverter):
    def recognizes(self, source: str) -> bool:
        return False  # an import gives the encoder

    def describe_head(self, family: str, settings: Settings, weights: Weights) -> TheirConfig:
        task = settings[ClassifierSettings]
        labels = task.labels or []
        config: TheirConfig = {
            "architectures": [f"{family.title()}ForSequenceClassification"],
            "id2label": dict(enumerate(labels)),
            "label2id": {label: index for index, label in enumerate(labels)},
        }
        return config | _describe_mean_pooling(family) if task.pooling == "mean" else config

    def make_code_files(self, settings: Settings) -> dict[str, bytes]:
        if settings[ClassifierSettings].pooling != "mean":
            return {}
        notice(
            "transformers has no head that reads the mean, so its code goes along: load with trust_remote_code=True."
        )
        return {_CODE.name: _CODE.read_bytes()}


def _describe_mean_pooling(family: str) -> TheirConfig:
    name = f"Mean{family.title()}"
    return {
        "model_type": f"mean-{family}",
        "architectures": [f"{name}ForSequenceClassification"],
        "auto_map": {
            "AutoConfig": f"{_CODE.stem}.{name}Config",
            "AutoModelForSequenceClassification": f"{_CODE.stem}.{name}ForSequenceClassification",
        },
    }
