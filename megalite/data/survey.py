"""What the input files hold, and which tokenizer suits them."""

import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from megalite.config.schema import InputConfig, TokenizerConfig
from megalite.data import readers
from megalite.data.alignments import looks_like_alignment
from megalite.data.entries import SKIP_HINT, sound, without_bad
from megalite.data.indexed import find_prefix, open_corpus
from megalite.data.inputs import Input, find_input, unpack
from megalite.data.readers import Record
from megalite.data.tables import Table, is_json, key, read_rows
from megalite.data.text import head_text, is_binary
from megalite.files import read_json
from megalite.messages import UserError, notice
from megalite.tokenizer import Tokenizer, build_tokenizer, restore_tokenizer, tokenizer_type
from megalite.tokenizer.lists import SPECIAL_TOKENS
from megalite.tokenizer.pieces import learn_pieces

_TEXT_ENDINGS = {"", ".txt", ".text", ".md", ".rst", ".raw", ".tokens", ".train", ".valid", ".dev", ".test"}
_FILES_SURVEYED, _LINES_LEARNED, _CHARACTERS_A_LINE = 200, 500_000, 1000
_READERS = {
    "text": readers.read_documents,
    "sequences": readers.read_sequences,
    "pairs": readers.read_pairs,
    "records": readers.read_records,
}


def content_of(source: Input, config: InputConfig) -> str | None:
    """`fasta` (or another alignment format), `text`, `pairs`, `cornell`, `records`, or None for any other kind."""
    if looks_like_alignment(source):
        return "fasta"
    if is_binary(source):
        return None
    if readers.CORNELL in head_text(source).partition("\n")[0]:
        return "cornell"
    if not (is_json(source) or readers.is_table(source)):
        return "text" if source.ending in _TEXT_ENDINGS or not source.in_folder or config.include else None
    if is_json(source):
        rows = without_bad(islice(read_rows(source, config.encoding, ()), 20))
        fields = next((set(row.fields) for row in rows), set())
    else:
        fields = set(map(key, Table(source, config.encoding, ["prompt", "reply", "text"]).header))
    if config.json_keys:
        return "text"
    if "visits" in fields or ("input_ids" in fields and fields & {"segment_ids", "label"}):
        return "records"
    if "prompt" in fields or ("reply" in fields and "text" not in fields):
        return "pairs"
    return "text" if fields & {"text", "input_ids"} or is_json(source) else None


def survey(inputs: Sequence[Input], config: InputConfig, kind: str | None, sequences: bool = False) -> str:
    """What the job reads: `alignments`, `sequences`, `text`, `pairs`, `cornell` or `records`.

    `kind` is the tokenizer's type, where that is known. With `sequences`, FASTA is never an alignment.
    """
    if config.replies:
        return "pairs"
    if kind == "MSA":
        return "alignments"
    found = Counter[str | None]()
    for source in islice(unpack(inputs, config.include), _FILES_SURVEYED):
        with suppress(UserError):  # reading will report it
            found[content_of(source, config)] += 1
        if found["fasta"] and kind in (None, "Protein"):
            break
    if found["fasta"] and (kind in (None, "Protein") or not found["text"]):
        return "sequences" if kind or sequences else "alignments"
    return next((content for content in ("cornell", "records", "pairs") if found[content]), "text")


def belongs(source: Input, content: str, config: InputConfig) -> bool:
    """A file that the user named always does, so that a mistake is reported."""
    wanted = "fasta" if content in ("alignments", "sequences") else content
    if not source.in_folder:
        return True
    return looks_like_alignment(source) if wanted == "fasta" else content_of(source, config) == wanted


def read_all(
    inputs: Iterable[Input], content: str, config: InputConfig, tally: Counter[str]
) -> Iterator[Record | UserError]:
    """The records of every file. A fault that ends a file's reading is its last entry."""
    if config.replies:
        if len(inputs := list(inputs)) != 1:
            raise UserError(f"--replies goes with one file of prompts, and --input has {len(inputs)}. Name that file.")
        yield from readers.read_parallel(inputs[0], find_input(config.replies), config)
    elif content == "cornell":
        ours = (source for source in unpack(inputs, config.include) if content_of(source, config) == content)
        yield from readers.read_cornell(ours, config)
    else:
        for source in unpack(inputs, config.include):
            try:
                if belongs(source, content, config):
                    yield from _READERS[content](source, config)
                else:
                    tally["files of other kinds left out"] += 1
            except UserError as error:
                yield error


def given_tokenizer(config: TokenizerConfig) -> Tokenizer | None:
    """That of `--tokenizer-from`: a dataset, a run, or a checkpoint in one."""
    if not config.tokenizer_from:
        return None
    path = Path(config.tokenizer_from)
    states = [state for state in (path / "state.json", *path.glob("iter_*[0-9]/state.json")) if state.is_file()]
    about = read_json(max(states)) if states else open_corpus(p).description if (p := find_prefix(str(path))) else {}
    if not about.get("tokenizer"):
        raise UserError(f"--tokenizer-from {path} is no dataset or run that has a tokenizer. Check the path.")
    return restore_tokenizer(about["tokenizer"])


def choose_type(inputs: Sequence[Input], content: str, config: Any) -> str:
    if content == "alignments":
        return "MSA"
    if kind := tokenizer_type(config):
        return kind
    if content == "sequences":
        return "Protein"
    if content != "cornell" and not config.replies:
        first = next(without_bad(read_all(inputs, content, config, Counter())), None)
        if first and isinstance(symbols := first.texts[0], list):
            return "NullTokenizer" if symbols and isinstance(symbols[0], int) else "Codes"
    notice("no tokenizer is named, so SentencePiece learns one from the text.")
    return "SentencePieceTokenizer"


def make_tokenizer(inputs: Sequence[Input], content: str, config: Any) -> Tokenizer:
    """What the flags name. Characters, codes and SentencePiece's pieces are learned in a pass over the input."""
    kind = choose_type(inputs, content, config)
    if tokenizer := build_tokenizer(kind, config):
        return tokenizer
    entries = read_all(inputs, content, config, Counter())
    records = without_bad(entries) if config.skip_bad else sound(entries, SKIP_HINT)
    texts = (text for record in records for text in record.texts)
    return learn_tokenizer(kind, texts, config.vocab_size, str(inputs[0].path))


def learn_tokenizer(kind: str, texts: Iterable[Any], size: int | None, origin: str) -> Tokenizer:
    if kind == "SentencePieceTokenizer":
        if not (lines := _some_lines(texts)):
            raise UserError(f"{origin} holds no text to learn a tokenizer from. Check the path.")
        return restore_tokenizer(learn_pieces(lines, size or 8000))
    symbols: set[str] = set()
    for text in texts:
        symbols.update(map(str, text.split() if kind == "Codes" and isinstance(text, str) else text))
    return restore_tokenizer({"type": kind, "tokens": SPECIAL_TOKENS + sorted(symbols)})


def _some_lines(texts: Iterable[Any]) -> list[str]:
    """A seeded sample of the whole corpus, of a bounded size."""
    kept, seen, dice = list[str](), 0, random.Random(0)
    piece = re.compile(rf"\S.{{0,{_CHARACTERS_A_LINE}}}(?!\S)|\S{{1,{_CHARACTERS_A_LINE}}}")
    for text in texts:
        for line in piece.findall(text) if isinstance(text, str) else []:
            if (seen := seen + 1) <= _LINES_LEARNED:
                kept.append(line)
            elif (place := int(dice.random() * seen)) < _LINES_LEARNED:
                kept[place] = line
    return kept
