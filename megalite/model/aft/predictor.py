"""Text from an AFT."""

from collections.abc import Iterator
from typing import Any

from megalite.config.flags import check_bounds
from megalite.inference.predictor import Generates, Predictor
from megalite.inference.sampling import Sampling
from megalite.messages import UserError
from megalite.model.aft.network import AFTStage, DecodingStates
from megalite.model.aft.settings import AFTSettings

_HALF_A_CHARACTER = "\ufffd"


class Generator(Predictor[AFTStage], Generates):
    """Each method takes the fields of `Sampling` as keywords."""

    @property
    def _is_dialogue(self) -> bool:
        return self.settings[AFTSettings].dialogue

    def generate(self, prompt: str = "", **sampling: Any) -> str:
        """The reply of a dialogue model, or else the continuation."""
        return "".join(self.stream(prompt, **sampling))

    def stream(self, prompt: str = "", **sampling: Any) -> Iterator[str]:
        given = self._tokenize_prompt(prompt)
        recent = [] if self._is_dialogue else given[-4:]  # a token's text depends on those just before it
        shown = len(self.tokenizer.detokenize(recent))
        for token in self._decode(given, Sampling(**sampling)):
            recent.append(token)
            text = self.tokenizer.detokenize(recent)
            if not text.endswith(_HALF_A_CHARACTER):
                yield text[shown:]
                recent = recent[-8:]
                shown = len(self.tokenizer.detokenize(recent))

    def generate_ids(self, prompt: str = "", **sampling: Any) -> list[int]:
        """The new ids, without `[EOS]`."""
        return list(self._decode(self._tokenize_prompt(prompt), Sampling(**sampling)))

    def _tokenize_prompt(self, prompt: str) -> list[int]:
        try:
            ids = self.tokenizer.tokenize(prompt)
        except ValueError as error:
            raise UserError(f"in the prompt, {error}.") from None
        if self._is_dialogue:
            return [*ids, self.tokenizer.sos]
        newline = [index for index in self.tokenizer.tokenize("\n") if index != self.tokenizer.unk]
        return ids or newline or [self.tokenizer.eod]

    def _decode(self, given: list[int], sampling: Sampling) -> Iterator[int]:
        """At the length that it was trained on, the model starts again from the later half of the text."""
        check_bounds(sampling)
        limit = self.settings.network.seq_length
        generator = sampling.make_generator()
        text = given[-limit:]
        seen = set() if self._is_dialogue else set(given)
        states: DecodingStates = {}
        fed = 0
        for _ in range(sampling.max_new_tokens):
            if len(text) > limit:
                text = text[-(limit // 2) :]
                states = {}
                fed = 0
            for position in range(fed, len(text)):
                logits = self.module.decode(text[position], position, states)
            fed = len(text)
            token = sampling.pick(logits, seen, self.tokenizer, generator)
            if token == self.tokenizer.eos:
                return
            text.append(token)
            seen.add(token)
            yield token
