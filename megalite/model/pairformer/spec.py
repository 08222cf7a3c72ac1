"""The Pairformer, pretrained and fine-tuned, as the rest of the package sees it."""

import dataclasses

from megalite.messages import notice
from megalite.model.finetune.spec import ON_ALIGNMENTS
from megalite.model.msa.settings import MSASettings
from megalite.model.pairformer.costs import PairformerCosts
from megalite.model.pairformer.network import PairformerClassifierStage, PairformerStage
from megalite.model.pairformer.predictor import PairformerPredictor
from megalite.model.pairformer.released import ReleasedConverter
from megalite.model.pairformer.settings import CHOICE, PRESETS, PairformerSettings, derive, imply
from megalite.specs import ModelSpec, Values


def _imply_mean(values: Values) -> Values:
    if values["model_type"] != PairformerClassifierStage.kind:
        return {}
    if "pooling" in values["given"] and values["pooling"] != "mean":
        notice("a Pairformer has no [CLS], so its head reads the mean whatever --pooling says.")
    return {"pooling": "mean"}


_FINE_TUNED = dataclasses.replace(
    ON_ALIGNMENTS,
    stage=PairformerClassifierStage,
    costs=PairformerCosts,
    settings=(*ON_ALIGNMENTS.settings, PairformerSettings),
    chosen_by={**ON_ALIGNMENTS.chosen_by, **CHOICE},
    imply=_imply_mean,
    fine_tunes=("pairformer",),
)

SPEC = ModelSpec(
    stage=PairformerStage,
    costs=PairformerCosts,
    predictor=PairformerPredictor,
    script="pretrain_msa",
    settings=(MSASettings, PairformerSettings),
    presets=PRESETS,
    derive=derive,
    imply=imply,
    tokenizer_type="MSA",
    converter=ReleasedConverter(),
    chosen_by=CHOICE,
    variants=[_FINE_TUNED],
    count_contact_features=lambda flags: flags["pair_size"],
)
