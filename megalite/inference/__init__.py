"""What a trained model is for. Everything here runs in one process, from a checkpoint of any layout."""

from typing import TYPE_CHECKING

from megalite.lazy import load_on_use

if TYPE_CHECKING:
    from megalite.formats.alignments import read_alignment
    from megalite.inference.load import load_model
    from megalite.inference.predictor import Predictor
    from megalite.model.aft.predictor import Generator
    from megalite.model.bert.predictor import Encoder
    from megalite.model.finetune.predictor import Classifier, MSAClassifier
    from megalite.model.msa.predictor import MSAPredictor
    from megalite.model.pairformer.predictor import PairformerPredictor

__all__ = [
    "Classifier",
    "Encoder",
    "Generator",
    "MSAClassifier",
    "MSAPredictor",
    "PairformerPredictor",
    "Predictor",
    "load_model",
    "read_alignment",
]

__getattr__ = load_on_use(
    __name__,
    {
        "Predictor": "megalite.inference.predictor",
        "load_model": "megalite.inference.load",
        "read_alignment": "megalite.formats.alignments",
        # The models' own, which lie above this folder:
        "Classifier": "megalite.model.finetune.predictor",
        "MSAClassifier": "megalite.model.finetune.predictor",
        "Encoder": "megalite.model.bert.predictor",
        "Generator": "megalite.model.aft.predictor",
        "MSAPredictor": "megalite.model.msa.predictor",
        "PairformerPredictor": "megalite.model.pairformer.predictor",
    },
)
