"""Choosing the next token."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from megalite.config.flags import flag
from megalite.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """sampling"""

    greedy: bool = flag(False, "always take the likeliest token")
    temperature: float = flag(1.0, "below 1 is tamer, and 0 is greedy", least=0)
    top_k: int = flag(0, "draw among this many likeliest tokens; 0 for all", least=0)
    top_p: float = flag(1.0, "draw among the fewest tokens that have this much probability", least=0, most=1)
    repetition_penalty: float = flag(1.0, "above 1, tokens that have appeared are less likely", least=0.01)
    max_new_tokens: int = flag(200, "stop here if no [EOS] has come", least=1)
    seed: int | None = flag(None, "for the same text each time", least=0)

    def make_generator(self) -> torch.Generator:
        generator = torch.Generator()
        if self.seed is None:
            generator.seed()
        else:
            generator.manual_seed(self.seed)
        return generator

    def pick(self, logits: Tensor, seen: Collection[int], tokenizer: Tokenizer, generator: torch.Generator) -> int:
        logits = logits[: tokenizer.vocab_size].to("cpu", torch.float64, copy=True)
        logits[[index for index in tokenizer.special.values() if index != tokenizer.eos]] = -torch.inf
        if self.repetition_penalty != 1:  # as in CTRL (Keskar et al. 2019)
            old = logits[list(seen)]
            logits[list(seen)] = torch.where(old > 0, old / self.repetition_penalty, old * self.repetition_penalty)
        if self.greedy or self.temperature == 0:
            return int(logits.argmax())
        logits, ids = logits.topk(min(self.top_k or len(logits), len(logits)))
        probabilities = (logits / self.temperature).softmax(0)
        probabilities[1:] *= probabilities.cumsum(0)[:-1] < self.top_p
        return int(ids[torch.multinomial(probabilities, 1, generator=generator)])
