"""A fine-tuned encoder as Hugging Face's `ForSequenceClassification` or `ForTokenClassification`."""

from pathlib import Path

import torch

from megalite.checkpoint.convert import Weights
from megalite.config import Settings
from megalite.messages import notice
from megalite.model.bert.hugging_face import HuggingFaceConverter, TheirConfig
from megalite.model.finetune.settings import ClassifierSettings
from megalite.model.finetune.tasks import make_task
from megalite.nn.adapters import merge_adapters

_CODE = Path(__file__).with_name("modeling_mean_pooling.py")


class ClassifierConverter(HuggingFaceConverter):
    def recognizes(self, source: str) -> bool:
        return False  # an import gives the encoder

    def prepare_weights(self, weights: Weights, settings: Settings) -> Weights:
        """Adapters go into their weights, and regression's units into its last layer."""
        flags = settings[ClassifierSettings]
        weights = merge_adapters(weights, flags.lora_alpha, settings.network.num_attention_heads)
        if flags.target_spreads:
            spreads = torch.tensor(flags.target_spreads)
            weights["classes.weight"] = weights["classes.weight"] * spreads[:, None]
            weights["classes.bias"] = weights["classes.bias"] * spreads + torch.tensor(flags.target_means)
        if make_task(flags).by_residue:
            return {name.replace("classes.", "residue_classes."): weight for name, weight in weights.items()}
        return weights

    def describe_head(self, family: str, settings: Settings, weights: Weights) -> TheirConfig:
        task = make_task(settings[ClassifierSettings])
        config: TheirConfig = {
            "architectures": [f"{family.title()}For{'Token' if task.by_residue else 'Sequence'}Classification"],
            "problem_type": task.problem_type,
            "id2label": dict(enumerate(task.labels)),
            "label2id": {label: index for index, label in enumerate(task.labels)},
        }
        return config | _describe_mean_pooling(family) if _reads_the_mean(settings) else config

    def make_code_files(self, settings: Settings) -> dict[str, bytes]:
        if not _reads_the_mean(settings):
            return {}
        notice(
            "transformers has no head that reads the mean, so its code goes along: load with trust_remote_code=True."
        )
        return {_CODE.name: _CODE.read_bytes()}


def _reads_the_mean(settings: Settings) -> bool:
    flags = settings[ClassifierSettings]
    return flags.pooling == "mean" and not make_task(flags).by_residue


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
