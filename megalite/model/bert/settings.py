"""BERT's own settings, and its presets."""

from dataclasses import dataclass

from megalite.config import flag
from megalite.config.modern import muon_recipe
from megalite.specs import Values


@dataclass(frozen=True, kw_only=True)
class EncoderSettings:
    """form of the encoder"""

    bert_norm: str = flag("post", "LayerNorm after each block, as in BERT, or before", choices=("post", "pre"))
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
_ESM_2 = {
    "num_attention_heads": 20,
    "bert_norm": "pre",
    "position_embedding_type": "rope",
    "token_dropout": True,
    "num_tokentypes": 0,
    "bert_no_binary_head": True,
    "tokenizer_type": "Protein",
    "padded_vocab_size": 33,  # one more than our alphabet has
    "seq_length": 1024,
    "max_position_embeddings": 1026,
    "hidden_dropout": 0.0,
    "lr": 4e-4,
    "adam_beta2": 0.98,
}
PRESETS: dict[str, Values] = {
    "base": {**_PUBLISHED, "num_layers": 12, "hidden_size": 768, "num_attention_heads": 12},
    "large": {**_PUBLISHED, "num_layers": 24, "hidden_size": 1024, "num_attention_heads": 16},
    "esm2-8m": {**_ESM_2, "num_layers": 6, "hidden_size": 320},
    "esm2-35m": {**_ESM_2, "num_layers": 12, "hidden_size": 480},
    "esm2-150m": {**_ESM_2, "num_layers": 30, "hidden_size": 640},
    "esm2-650m": {**_ESM_2, "num_layers": 33, "hidden_size": 1280},
    "esm2-3b": {**_ESM_2, "num_layers": 36, "hidden_size": 2560, "num_attention_heads": 40},
}


def derive(values: Values) -> Values:
    return {"max_position_embeddings": max(512, values["seq_length"])}


def modern(values: Values) -> Values:
    """ESM-2's form, so a protein model still exports."""
    return {**muon_recipe(values, rate=5e-3), "position_embedding_type": "rope", "bert_norm": "pre"}
