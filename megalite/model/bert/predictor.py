"""Masked tokens and embeddings from a BERT or an ESM-2 and, for proteins, contacts and variant scores."""

import functools
import math
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megalite.data.samples import UNSCORED
from megalite.formats.examples import Example
from megalite.formats.proteins import TOKENS
from megalite.formats.readers import Record, Text
from megalite.inference.contacts import symmetrize_with_apc
from megalite.inference.predictor import Embedding, EncodesText, Predictor
from megalite.inference.proteins import Piece, ReadsProteins
from megalite.messages import UserError, notice
from megalite.model.bert.framing import ANY_LENGTH, ExampleEncoder, Framed, frame, pack_framed
from megalite.model.bert.network import EncoderStage
from megalite.model.bert.settings import BertTaskSettings, EncoderSettings
from megalite.nn.recording import recording_attention
from megalite.tokenizer import ProteinTokenizer

_TOKENS_A_BATCH = {"cpu": 2048, "cuda": 1 << 16}  # on a CPU, few enough to stay in its cache


def as_examples(texts: Sequence[Text]) -> list[Example]:
    if isinstance(texts, str):
        raise UserError("a list of texts is needed here, not one text. Put it in a list.")
    return [Example(Record(f"text {number}", str(number), [text])) for number, text in enumerate(texts, 1)]


class Encoder(Predictor[EncoderStage], EncodesText, ReadsProteins):
    @property
    def _room(self) -> int:
        return self.settings.network.seq_length - 2

    def fill_mask(self, text: str, top: int = 5) -> list[list[tuple[str, float]]]:
        tokenizer = self.tokenizer
        self._check_head()
        framed = frame([self._tokenize_with_masks(text)], None, tokenizer)
        labels = np.where(framed.tokens == tokenizer.mask, 0, UNSCORED)
        logits = self.module.logits(self._encode(pack_framed([framed], [labels])))
        best = logits.float().softmax(-1)[:, : tokenizer.vocab_size].topk(min(top, tokenizer.vocab_size))
        return [
            [(tokenizer.tokens[index], probability) for index, probability in zip(ids, probabilities, strict=True)]
            for ids, probabilities in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]

    def _check_head(self) -> None:
        if getattr(self.module, "head", None) is None:
            raise UserError(f"{self.checkpoint.path} has no masked-token head. Use a pretraining run.")

    def _tokenize_with_masks(self, text: str) -> np.ndarray:
        tokenizer = self.tokenizer
        parts = re.split(rf"\[MASK\]|{re.escape(tokenizer.tokens[tokenizer.mask])}", text)
        if len(parts) == 1:
            raise UserError("the text has no [MASK]. Put one where the model should guess.")
        ids = []
        try:
            for part in parts:
                ids += [*tokenizer.tokenize(part), tokenizer.mask]
        except ValueError as error:
            raise UserError(f"in the text, {error}.") from None
        return np.array(ids[:-1])

    def embed(self, texts: Sequence[Text]) -> list[np.ndarray]:
        """For each text, the final states of its tokens, `[tokens, hidden]`, without `[CLS]` and `[SEP]`."""
        return [one.tokens for one in self.embed_examples(as_examples(texts), "the texts")]

    def embed_whole(self, texts: Sequence[Text]) -> np.ndarray:
        """`[texts, hidden]`: the mean of those, or what an imported sentence-transformers model gives."""
        return np.array([one.whole for one in self.embed_examples(as_examples(texts), "the texts")])

    def embed_examples(self, examples: Iterable[Example | UserError], origin: str) -> Iterator[Embedding]:
        """One that is longer than the model takes is run in equal pieces."""
        encoder = ExampleEncoder(self.tokenizer, ANY_LENGTH, self.settings[EncoderSettings].num_tokentypes or 0)
        for example in encoder.encode(examples, origin):
            tokens = example.framed.tokens[1:-1]
            types = example.framed.types[1:-1]
            count = math.ceil(len(tokens) / self._room)
            pieces = zip(np.array_split(tokens, count), np.array_split(types, count), strict=True)
            states = [self._run(frame([ids], segments, self.tokenizer)) for ids, segments in pieces]
            by_token = torch.cat([one[1:-1] for one in states])
            whole = by_token.mean(0)
            if self.settings[BertTaskSettings].sentence_pooling:
                whole = self._pool(states[0] if count == 1 else self._run_start(tokens, types))
            yield Embedding(example.name, by_token.numpy(), whole.numpy())

    def _run(self, framed: Framed) -> Tensor:
        return self._encode(pack_framed([framed])).float().cpu()

    def _run_start(self, tokens: np.ndarray, types: np.ndarray) -> Tensor:
        notice(f"this model's own pooling reads the first {self._room:,} tokens of a text, and some are longer.")
        return self._run(frame([tokens[: self._room]], types[: self._room], self.tokenizer))

    def _pool(self, states: Tensor) -> Tensor:
        """As sentence-transformers does, over `[CLS]` and `[SEP]` too."""
        tasks = self.settings[BertTaskSettings]
        pooled = {"cls": states[0], "mean": states.mean(0), "max": states.amax(0)}[tasks.sentence_pooling or "mean"]
        return F.normalize(pooled, dim=0) if tasks.normalize_embeddings else pooled

    # For proteins.

    @property
    def capacity(self) -> tuple[int, int]:
        return 1, self._room

    @property
    def reads_rows(self) -> bool:
        return False

    @functools.cached_property
    def _own_ids(self) -> np.ndarray:
        """This model's id for each of TOKENS."""
        tokenizer = self.tokenizer
        if not isinstance(tokenizer, ProteinTokenizer):
            raise UserError(f"{self.checkpoint.path} is no model of proteins: it has {tokenizer}. Use another run.")
        return np.array([tokenizer.ids.get(token, tokenizer.unk) for token in TOKENS])

    def _frame_query(self, piece: Piece) -> Framed:
        return frame([self._own_ids[piece.rows[0, piece.window]]], None, self.tokenizer)

    def _find_features(self, pieces: Sequence[Piece]) -> Tensor:
        with recording_attention() as maps:
            self._run(self._frame_query(pieces[0]))
        for layer, own in enumerate(maps):
            maps[layer] = symmetrize_with_apc(own[:, 1:-1, 1:-1])
        return torch.cat(maps).permute(1, 2, 0)

    def _predict_masked(self, piece: Piece, groups: Sequence[Sequence[int]]) -> Tensor:
        """A copy of the sequence for each group, many in a pass."""
        self._check_head()
        query = self._frame_query(piece)
        size = max(1, _TOKENS_A_BATCH[self.device.type] // len(query.tokens))
        states = []
        for start in range(0, len(groups), size):
            copies = groups[start : start + size]
            batch = pack_framed([query] * len(copies))
            places = [1 + copy * len(query.tokens) + place for copy, group in enumerate(copies) for place in group]
            batch.tensors["scored"] = torch.tensor(places)
            batch["tokens"][places] = self.tokenizer.mask
            states.append(self._encode(batch))
        return self.module.logits(torch.cat(states)).float().log_softmax(1)[:, self._own_ids]
