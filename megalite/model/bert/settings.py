"""BERT's own settings, and its presets."""

from dataclasses import dataclass

from megalite.config import flag
from megalite.specs import Values


@dataclass(frozen=True, kw_only=True)
class EncoderSettings:
    """form of the encoder"""

    bert_norm: str = flag("post", "LayerNorm after each block, as in BERT, or before", choices=("post", "pre"))
    position_embedding_type: str = flag(
        "learned_absolute", "a table, or rotary positions", choices=("learned_absolute", "rope")
    )
    token_dropout: bool = flag(False, "zero [MASK]'s embedding and rescale the rest, as ESM-2 does")
    num_tokentypes: int | None = flag(None, "size of the segment table (default: what the data need)", least=0)
    rotary_frequencies: list[float] | None = None  # an imported model's own: ESM-2's went through fp16


@dataclass(frozen=True, kw_only=True)
class BertTaskSettings:
    """BERT's tasks"""

    sentence_task: str | None = flag(
        None,
        "next sentence, sentence order or a record's label (default: nsp or label, where the data allow)",
        choices=("nsp", "sop", "label"),
        in_recipe=True,
    )
    bert_no_binary_head: bool = flag(False, "no second task: masked tokens alone", excludes=["sentence_task"])
    short_seq_prob: float = flag(0.1, "share of sentence pairs cut to a random length", least=0, most=1, in_recipe=True)
    whole_word_masking: bool = flag(False, "mask all the pieces of a word together", in_recipe=True)
    sentence_pooling: str | None = None  # an imported sentence-transformers model's: cls, mean or max
    normalize_embeddings: bool = False


_PUBLISHED = {"seq_length": 512, "max_position_embeddings": 512, "lr": 1e-4}
PRESETS = {
    "base": {**_PUBLISHED, "num_layers": 12, "hidden_size": 768, "num_attention_heads": 12},
    "large": {**_PUBLISHED, "num_layers": 24, "hidden_size": 1024, "num_attention_heads": 16},
}


def derive(values: Values) -> Values:
    return {"max_position_embeddings": max(512, values["seq_length"])}
