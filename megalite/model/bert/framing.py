"""From a text or a record to what an encoder reads: `[CLS] tokens [SEP]`, and each token's segment."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megalite.data.preprocess import encode_texts
from megalite.data.samples import Packed, pack_tokens
from megalite.formats.entries import map_entries, raise_at_bad, skip_bad
from megalite.formats.examples import Example
from megalite.messages import UserError, count, notice
from megalite.model.bert.settings import EncoderSettings
from megalite.tokenizer import ProteinTokenizer, Tokenizer

ANY_LENGTH = 1 << 31


class Framed(NamedTuple):
    tokens: np.ndarray
    types: np.ndarray


def frame(runs: Sequence[np.ndarray], segments: np.ndarray | None, tokenizer: Tokenizer) -> Framed:
    """`[CLS] A [SEP]` or `[CLS] A [SEP] B [SEP]`. A token's segment is its run's number, unless it is given."""
    closed_runs = (part for run in runs for part in (run, [tokenizer.sep]))
    tokens = np.concatenate([[tokenizer.cls], *closed_runs], dtype=np.int64)
    if segments is not None:
        return Framed(tokens, np.concatenate([[0], segments, segments[-1:]], dtype=np.int64))
    return Framed(tokens, (np.arange(len(tokens)) > len(runs[0]) + 1).astype(np.int64))


def pack_framed(sequences: Sequence[Framed], labels: Sequence[np.ndarray] | None = None) -> Packed:
    return pack_tokens({"tokens": [one.tokens for one in sequences], "types": [one.types for one in sequences]}, labels)


def find_cls_places(sequences: Sequence[Framed]) -> np.ndarray:
    """Among their tokens end to end."""
    return np.cumsum([0, *(len(one.tokens) for one in sequences[:-1])])


def start_of_latest_visits(segments: np.ndarray, room: int) -> int:
    """Where to start so that whole visits fit, unless the last alone does not."""
    start = len(segments) - room
    if start <= 0:
        return 0
    later_visits = np.flatnonzero(segments[start:] != segments[start - 1])
    return start + int(later_visits[0]) if len(later_visits) else start


def count_segments(encoder: EncoderSettings, needed: int) -> int:
    """The size of the segment table: what a flag or a checkpoint says, else what the data need."""
    if encoder.num_tokentypes is None:
        return needed or (2 if encoder.bert_norm == "post" else 0)
    if 0 < encoder.num_tokentypes < needed:
        raise UserError(
            f"--num-tokentypes is {encoder.num_tokentypes}, and these data need {needed}. Use another model."
        )
    return encoder.num_tokentypes


class Encoded(NamedTuple):
    source: Example
    framed: Framed
    digest: bytes  # of the whole text, which no tokenizer or length changes

    @property
    def name(self) -> str:
        return self.source.record.name

    @property
    def place(self) -> str:
        return self.source.record.place

    @property
    def length(self) -> int:
        """Without `[CLS]` and `[SEP]`."""
        return len(self.framed.tokens) - 2


@dataclass
class ExampleEncoder:
    """A text over `room` tokens keeps its start, or both its ends. A record keeps its latest visits."""

    tokenizer: Tokenizer
    room: int
    segments: int  # that the model has
    keep_ends: bool = False
    skip_bad: bool = False

    def encode(self, examples: Iterable[Example | UserError], origin: str) -> Iterator[Encoded]:
        entries = map_entries(lambda example: (example, self._tokenize(example)), examples)
        cut = unknown = total = 0
        kept = "both ends" if self.keep_ends else "the start"
        for example, ids in skip_bad(entries, Counter()) if self.skip_bad else raise_at_bad(entries):
            if len(ids) > self.room:
                cut += 1
            unknown += int(np.sum(ids == self.tokenizer.unk))
            total += len(ids)
            record = example.record
            if record.numbers:
                kept = "the latest visits"
            framed = self._fit(ids, np.array(record.numbers[0]) if record.numbers else None)
            digest = hashlib.blake2b(ascii(record.texts).encode(), digest_size=12).digest()
            yield Encoded(example, framed, digest)
        if cut:
            notice(f"{origin}: {count(cut, 'example')} over {self.room:,} tokens, cut to {kept}.")
        if unknown:
            notice(f"{origin}: {unknown:,} of {count(total, 'token')} are unknown to {self.tokenizer}.")

    def _tokenize(self, example: Example) -> np.ndarray:
        record = example.record
        (ids,) = encode_texts(record.place, record.texts, self.tokenizer)
        if not len(ids):
            raise UserError(f"{record.place}: the sequence is empty. Fill it in, or remove the example.")
        if isinstance(self.tokenizer, ProteinTokenizer) and self.tokenizer.unk in ids:
            raise UserError(f"{record.place}: this is no protein sequence. Mend it, or name the --text-column.")
        if record.numbers and 0 < self.segments <= max(record.numbers[0]):
            raise UserError(f"{record.place}: it has more segments than the model's {self.segments}.")
        return ids

    def _fit(self, ids: np.ndarray, segments: np.ndarray | None) -> Framed:
        if segments is not None:
            start = start_of_latest_visits(segments, self.room)
            return frame([ids[start:]], segments[start:], self.tokenizer)
        if len(ids) > self.room:
            from_end = self.room // 2 if self.keep_ends else 0
            ids = np.concatenate([ids[: self.room - from_end], ids[len(ids) - from_end :]])
        return frame([ids], None, self.tokenizer)
