"""A classifier as one of Hugging Face's `ForSequenceClassification` models."""

from megalite.checkpoint.convert import Weights
from megalite.checkpoint.state import SavedModel
from megalite.config import Settings
from megalite.model.bert.hugging_face import HuggingFaceConverter, TheirConfig
from megalite.model.finetune.settings import ClassifierSettings


class ClassifierConverter(HuggingFaceConverter):
    def recognizes(self, source: str) -> bool:
        return False  # an import gives the encoder

    def explain_no_export(self, model: SavedModel) -> str | None:
        if model["task"]["pooling"] == "mean":
            return "transformers' classifiers read [CLS], and --pooling is mean"
        return super().explain_no_export(model)

    def describe_head(self, family: str, settings: Settings, weights: Weights) -> TheirConfig:
        labels = settings[ClassifierSettings].labels or []
        return {
            "architectures": [f"{family.title()}ForSequenceClassification"],
            "id2label": dict(enumerate(labels)),
            "label2id": {label: index for index, label in enumerate(labels)},
        }
