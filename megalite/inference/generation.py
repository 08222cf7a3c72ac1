"""Text from an AFT."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megalite.config.flags import check_bounds, flag
from megalite.inference.predictor import Predictor
from megalite.messages import UserError
from megalite.tokenizer import Tokenizer


@dataclass(kw_only=True)
class Sampling:
    """sampling"""

    greedy: bool = flag(False, "always take the likeliest token")
    temperature: float = flag(1.0, "below 1 is tamer, and 0 is greedy", least=0)
    top_k: int = flag(0, "draw among this many likeliest tokens; 0 for all", least=0)
    top_p: float = flag(1.0, "draw among the fewest tokens that have this much probability", least=0, most=1)
    repetition_penalty: float = flag(1.0, "above 1, tokens that have appeared are less likely", least=0.01)
    max_new_tokens: int = flag(200, "stop here if no [EOS] has come", least=1)
    seed: int | None = flag(None, "for the same text each time", least=0)

    def dice(self) -> torch.Generator:
        dice = torch.Generator()
        dice.seed() if self.seed is None else dice.manual_seed(self.seed)
        return dice

    def pick(self, logits: Tensor, seen: Sequence[int], tokenizer: Tokenizer, dice: torch.Generator) -> int:
        logits = logits[: tokenizer.vocab_size].to("cpu", torch.float64, copy=True)
        logits[[index for index in tokenizer.special.values() if index != tokenizer.eos]] = -torch.inf
        if self.repetition_penalty != 1:  # as in CTRL (Keskar et al. 2019)
            old = logits[list(seen)]
            logits[list(seen)] = torch.where(old > 0, old / self.repetition_penalty, old * self.repetition_penalty)
        if self.greedy or self.temperature == 0:
            return int(logits.argmax())
        logits, ids = logits.topk(min(self.top_k or len(logits), len(logits)))
        shares = (logits / self.temperature).softmax(0)
        shares[1:] *= shares.cumsum(0)[:-1] < self.top_p
        return int(ids[torch.multinomial(shares, 1, generator=dice)])


class Generator(Predictor):
    """Each method takes the fields of `Sampling` as keywords."""

    def generate(self, prompt: str = "", **sampling: Any) -> str:
        """The reply of a dialogue model, or else the continuation."""
        return "".join(self.stream(prompt, **sampling))

    def stream(self, prompt: str = "", **sampling: Any) -> Iterator[str]:
        """The same, piece by piece."""
        tokenizer, given = self.tokenizer, self._prompt_ids(prompt)
        recent = [] if self.config.dialogue else given[-4:]  # a token's text depends on those just before it
        done = len(tokenizer.detokenize(recent))
        for token in self._tokens(given, Sampling(**sampling)):
            if not (text := tokenizer.detokenize(recent := [*recent, token])).endswith("\ufffd"):  # half a character
                yield text[done:]
                done = len(tokenizer.detokenize(recent := recent[-8:]))

    def generate_ids(self, prompt: str = "", **sampling: Any) -> list[int]:
        """The new ids, without `[EOS]`."""
        return list(self._tokens(self._prompt_ids(prompt), Sampling(**sampling)))

    def _prompt_ids(self, prompt: str) -> list[int]:
        try:
            ids = self.tokenizer.tokenize(prompt)
        except ValueError as error:
            raise UserError(f"in the prompt, {error}.") from None
        if self.config.dialogue:
            return [*ids, self.tokenizer.sos]
        newline = [index for index in self.tokenizer.tokenize("\n") if index != self.tokenizer.unk]
        return ids or newline or [self.tokenizer.eod]

    def _tokens(self, given: list[int], sampling: Sampling) -> Iterator[int]:
        """At the length that it was trained on, the model starts again from the later half of the text."""
        check_bounds(sampling)
        limit, dice, states = self.config.seq_length, sampling.dice(), dict[Any, Any]()
        text, fed, seen = given[-limit:], 0, set[int]() if self.config.dialogue else set(given)
        for _ in range(sampling.max_new_tokens):
            if len(text) > limit:
                text, fed, states = text[-(limit // 2) :], 0, {}
            for position in range(fed, fed := len(text)):
                logits = self.module.decode(text[position], position, states)
            if (token := sampling.pick(logits, list(seen), self.tokenizer, dice)) == self.tokenizer.eos:
                return
            text.append(token)
            seen.add(token)
            yield token
