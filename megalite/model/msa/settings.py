"""The MSA Transformer's own settings, and its presets."""

from dataclasses import dataclass

from megalite.config import flag
from megalite.config.groups import ROW_CHOICES
from megalite.config.modern import muon_recipe
from megalite.messages import notice
from megalite.specs import Values

FAIR_ESM_SHIFT = 2  # fair-esm's positions start here; --fake-input and the model's table allow for it
_TABLE_SIZE = 1024


@dataclass(frozen=True, kw_only=True)
class MSASettings:
    """alignments"""

    max_tokens: int = flag(2048, "most tokens in a sample, counting each row's [CLS]", least=2, in_recipe=True)
    max_aligns: int = flag(1024, "most rows in a sample", least=1, in_recipe=True)
    max_length: int = flag(64, "most columns in a sample, counting [CLS]", least=2, in_recipe=True)
    max_row_embeddings: int = flag(None, "size of the row table (default: 1024, or what fits)", least=1)
    row_choice: str | None = flag(
        None,
        "the rows beside the query; weighted draws the redundant ones less often (default: first)",
        choices=ROW_CHOICES,
        in_recipe=True,
    )
    msa_shuffle: bool = flag(False, "take a random subset of the rows, unless --row-choice is given", in_recipe=True)
    score_query_only: bool = flag(False, "mask every row, but take the loss of the query's alone", in_recipe=True)
    relative_position_bias: bool = flag(
        False, "row attention learns a bias for each distance between columns", off="--no-relative-position-bias"
    )
    fake_input: bool = flag(False, "shift positions by 2, as fair-esm does; the data stay real")
    attention_save: bool = flag(False, "train nothing, and collect each alignment's row attention")
    eval_max_length: int = flag(
        None, "--attention-save skips wider alignments (default: the position table's size)", least=2
    )
    valid_structures: str | None = flag(
        None, "a folder of structures or contact maps: validation then reports contact precision", metavar="FOLDER"
    )

    @property
    def chosen_rows(self) -> str:
        return self.row_choice or ("random" if self.msa_shuffle else "first")

    @property
    def position_shift(self) -> int:
        return FAIR_ESM_SHIFT if self.fake_input else 0


_LARGE = {"max_tokens": 16384, "max_length": 1024, "lr": 1e-4}
PRESETS = {
    "paper": {**_LARGE, "num_layers": 12, "hidden_size": 768, "num_attention_heads": 12},
    "1b": {**_LARGE, "num_layers": 14, "hidden_size": 2048, "num_attention_heads": 16},
}


def derive(values: Values) -> Values:
    positions = values["max_position_embeddings"] or max(_TABLE_SIZE, values["seq_length"], values["max_length"])
    return {
        "max_position_embeddings": positions,
        "max_row_embeddings": max(_TABLE_SIZE, values["max_aligns"]),
        "eval_max_length": positions,
    }


def imply(values: Values) -> Values:
    """`--attention-save` is an evaluation of every item, one at a time."""
    if not values["attention_save"]:
        return {}
    if values["num_layers_per_virtual_pipeline_stage"]:
        notice("--attention-save runs the plain pipeline: --num-layers-per-virtual-pipeline-stage is not read.")
    return {
        "visit_all": True,
        "skip_train": True,
        "eval_iters": None,
        "micro_batch_size": 1,
        "num_layers_per_virtual_pipeline_stage": None,
    }


def modern(values: Values) -> Values:
    return {**muon_recipe(values, rate=7e-3), "adam_beta1": 0.8, "swiglu": True, "position_embedding_type": "rope"}
