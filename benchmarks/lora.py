"""A step of ESM-2 with LoRA on every linear map of its layers, beside transformers with peft."""

from functools import partial

import numpy as np
from torch import Tensor, nn

from benchmarks.harness import Case, library_steps, stack
from megalite.config import Settings
from megalite.data.samples import MegatronSample, Order, Samples, pad
from megalite.data.tokenizing import choose_tokenizer
from megalite.formats.examples import Example
from megalite.formats.readers import Record
from megalite.model.finetune.samples import LabelledSamples
from megalite.model.finetune.settings import ClassifierSettings
from megalite.model.finetune.tasks import make_task
from megalite.model.finetune.views import Viewer

_FORM = "--bert-norm pre --position-embedding-type rope --token-dropout --num-tokentypes 0 --hidden-dropout 0"
_ESM_2 = f"{_FORM} --vocab-size 33 --num-attention-heads 20 --lora-rank 8"
_DECIDED = {"task": "class", "labels": ["no", "yes"]}
_EXAMPLES = 256


def proteins(settings: Settings, ragged: bool = False) -> Samples:
    """Full ones or, if `ragged`, as long as proteins are: log-normal, with a median of 280 residues."""
    generator = np.random.default_rng(0)
    viewer = Viewer.of(settings)
    lengths = np.full(_EXAMPLES, viewer.room)
    if ragged:
        lengths = generator.lognormal(np.log(280), 0.6, _EXAMPLES).astype(int).clip(30, viewer.room)
    examples = [Example(Record("", "", [generator.integers(20, size=length).tolist()])) for length in lengths]
    encoded = list(viewer.encode(examples, choose_tokenizer(settings), "random proteins"))
    targets = list(generator.integers(2, size=(_EXAMPLES, 1)))
    return LabelledSamples(encoded, targets, Order(0, shuffled=True), make_task(settings[ClassifierSettings]), viewer)


class Peft(nn.Module):
    def __init__(self, settings: Settings) -> None:
        from peft import LoraConfig, get_peft_model
        from transformers import EsmConfig, EsmForSequenceClassification

        super().__init__()
        network = settings.network
        tokenizer = choose_tokenizer(settings)
        config = EsmConfig.from_dict(
            {
                "vocab_size": tokenizer.vocab_size,
                "hidden_size": network.hidden_size,
                "num_hidden_layers": network.num_layers,
                "num_attention_heads": network.num_attention_heads,
                "intermediate_size": network.ffn_hidden_size,
                "hidden_dropout_prob": network.hidden_dropout,
                "attention_probs_dropout_prob": network.attention_dropout,
                "position_embedding_type": "rotary",
                "token_dropout": True,
                "mask_token_id": tokenizer.mask,
                "pad_token_id": tokenizer.pad,
                "attn_implementation": "sdpa",
            }
        )
        rank = settings[ClassifierSettings].lora_rank or 0
        adapters = LoraConfig(r=rank, target_modules=r".*layer\.\d.*(query|key|value|dense)", task_type="SEQ_CLS")
        self.model = get_peft_model(EsmForSequenceClassification(config), adapters)

    def forward(self, tokens: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.model(input_ids=tokens, attention_mask=mask, labels=labels).loss


def _pad_to_the_longest(samples: list[MegatronSample]) -> list[np.ndarray]:
    """With no mask where there is no padding."""
    texts = [np.asarray(sample["text"]) for sample in samples]
    longest = max(map(len, texts))
    mask = np.stack([pad(np.ones_like(text), longest, 0) for text in texts])
    inputs = [np.stack([pad(text, longest, 0) for text in texts]), stack(samples, "label")]
    return inputs if mask.all() else [*inputs, mask]


def _make_case(name: str, device: str, flags: str, ragged: bool) -> Case:
    peers = {"transformers with peft": partial(library_steps, Peft, _pad_to_the_longest)}
    samples = partial(proteins, ragged=ragged)
    compiled = (False,) if device == "cpu" else (False, True)
    return Case(name, device, "finetune_classifier", f"{_ESM_2} {flags}", samples, peers, compiled, decided=_DECIDED)


_8M = "--num-layers 6 --hidden-size 320 --fp32"
_650M = "--num-layers 33 --hidden-size 1280 --bf16"
CASES = [
    _make_case("lora-8m", "cpu", f"{_8M} --seq-length 256 --micro-batch-size 16", ragged=False),
    _make_case("lora-8m-ragged", "cpu", f"{_8M} --seq-length 512 --micro-batch-size 8", ragged=True),
    _make_case("lora-650m-ragged", "cuda", f"{_650M} --seq-length 1024 --micro-batch-size 16", ragged=True),
]
