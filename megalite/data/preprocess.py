"""Raw files to an indexed dataset. Its bytes do not depend on the number of workers."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice

import numpy as np
from rich.console import Console
from rich.progress import track

from megalite.config.flags import flag_name
from megalite.config.groups import ALIGNMENT_OPTIONS, TEXT_OPTIONS, InputSettings
from megalite.data.alignments import thin, to_item
from megalite.data.indexed import Document, write_corpus
from megalite.data.threads import map_ahead
from megalite.formats.alignments import Alignment, read_alignments
from megalite.formats.entries import SKIP_HINT, map_entries, raise_at_bad, skip_bad
from megalite.formats.inputs import Input, find_input, unpack
from megalite.formats.readers import MOST_SEGMENTS, Record, Text
from megalite.formats.survey import belongs, read_all
from megalite.formats.text import read_lines, split_sentences
from megalite.messages import UserError, notice
from megalite.tokenizer import Tokenizer
from megalite.tokenizer.lists import ListTokenizer, NullTokenizer

_CHUNK = 1 << 18  # characters that a worker takes at a time


@dataclass
class Outcome:
    """What became of one record. With no document, `counts` says why."""

    document: Document | None = None
    counts: dict[str, int] = field(default_factory=dict)


Outcomes = Iterable[Outcome | UserError]


def preprocess(
    inputs: Sequence[Input],
    prefix: str,
    content: str,
    tokenizer: Tokenizer,
    settings: InputSettings,
    workers: int,
    about: Mapping[str, object],
) -> Counter[str]:
    """Write the dataset `prefix`, and count what was dropped, cut or unknown. `about` goes into its description."""
    tally = Counter[str]()
    excluded = _Exclusions(settings.exclude)
    is_whole_job = "shard" not in about

    def make_documents() -> Iterator[Document]:
        outcomes = _convert_all(inputs, content, tokenizer, settings, workers, tally)
        is_empty = True
        for outcome in skip_bad(outcomes, tally) if settings.skip_bad else raise_at_bad(outcomes, SKIP_HINT):
            if outcome.document and excluded.has(outcome.document.name):
                tally["items left out by --exclude"] += 1
                continue
            tally.update(outcome.counts)
            if outcome.document:
                is_empty = False
                yield outcome.document
        if is_empty and is_whole_job:
            causes = "".join(f"; {name}: {number:,}" for name, number in tally.items() if number)
            raise UserError(f"there is nothing to index in {inputs[0].path}{causes}. Check the path and the flags.")

    stored = {"cornell": "pairs", "text": "sentences" if settings.split_sentences else "text"}.get(content, content)
    id_limit = max(tokenizer.vocab_size, MOST_SEGMENTS + 1 if content == "records" else 0)
    write_corpus(prefix, make_documents(), id_limit, {"tokenizer": tokenizer.describe(), "content": stored, **about})
    if is_whole_job:
        tally["names in --exclude that matched nothing"] = len(excluded.names - excluded.used)
    return Counter({name: number for name, number in tally.items() if number})


def note_unused_options(content: str, settings: InputSettings) -> None:
    for kind, names in (("alignments", ALIGNMENT_OPTIONS), ("text", TEXT_OPTIONS)):
        for name in names:
            if kind != content and getattr(settings, name) != getattr(InputSettings, name):
                notice(f"{flag_name(name)} is for {kind}, and has no effect on these {content}.")
    if settings.keep_newlines and not settings.split_sentences:
        notice("--keep-newlines has no effect without --split-sentences: a whole document always keeps them.")


def describe_tally(tally: Counter[str]) -> str:
    return "\n".join(f"  {name}: {number:,}" for name, number in tally.items()) or "  nothing dropped, cut or unknown"


class _Exclusions:
    """A name matches an item's whole name, or any part of it between slashes or bars, whatever the case."""

    def __init__(self, path: str | None) -> None:
        lines = [line.text.strip() for line in raise_at_bad(read_lines(find_input(path)))] if path else []
        headers = [line[1:].split()[0] for line in lines if line.startswith(">") and line[1:].strip()]
        self.names = {name.lower() for name in headers or lines if name and not name.startswith("#")}
        self.used: set[str] = set()

    def has(self, name: str) -> bool:
        if not self.names:
            return False
        name = name.lower()
        stem = name.partition("#")[0]
        found = self.names & {name, stem, *stem.replace("|", "/").split("/")}
        self.used |= found
        return bool(found)


def _convert_all(
    inputs: Sequence[Input],
    content: str,
    tokenizer: Tokenizer,
    settings: InputSettings,
    workers: int,
    tally: Counter[str],
) -> Outcomes:
    console = Console(stderr=True)
    files = track(inputs, "indexing", console=console, disable=not console.is_terminal or len(inputs) < 2)
    threads = workers if workers > 1 else 0  # one worker is this thread
    if content == "alignments":
        convert = partial(_convert_alignments, settings=settings)
        return chain.from_iterable(map_ahead(convert, unpack(files, settings.include), threads))
    encode = partial(_encode, content=content, tokenizer=tokenizer, settings=settings)
    chunks = _in_chunks(read_all(files, content, settings, tally))
    return chain.from_iterable(map_ahead(lambda chunk: list(map_entries(encode, chunk)), chunks, threads))


def _convert_alignments(source: Input, settings: InputSettings) -> Outcomes:
    def convert(alignment: Alignment) -> Outcome:
        rows = thin(alignment.rows, settings)
        document = Document(alignment.name, [to_item(rows)], alignment.chain_lengths)
        return Outcome(document, {"rows thinned out": len(alignment.rows) - len(rows)})

    def convert_file() -> Iterator[Outcome | UserError]:
        try:
            if belongs(source, "alignments", settings):
                yield from map_entries(convert, read_alignments(source))
            else:
                yield Outcome(None, {"files of other kinds left out": 1})
        except UserError as error:
            yield error

    rest = convert_file()
    return chain(list(islice(rest, 4)), rest)  # a worker reads a usual file whole; one with many alignments streams


def _in_chunks(records: Iterable[Record | UserError]) -> Iterator[list[Record | UserError]]:
    chunk = []
    size = 0
    for record in records:
        chunk.append(record)
        size += _CHUNK if isinstance(record, UserError) else 20 + sum(map(len, record.texts))
        if size >= _CHUNK:
            yield chunk
            chunk = []
            size = 0
    yield chunk


def encode_texts(place: str, texts: Sequence[Text], tokenizer: Tokenizer) -> list[np.ndarray]:
    if not isinstance(tokenizer, NullTokenizer) and any(isinstance(text, list) and text for text in texts):
        if not isinstance(texts[0][0], str):
            raise UserError(f"{place}: it holds ids. Use --tokenizer-type NullTokenizer with --vocab-size.")
        if not isinstance(tokenizer, ListTokenizer):
            raise UserError(f"{place}: it holds codes, which {tokenizer.kind} would split. Use the type Codes.")
    try:
        return [np.array(ids, np.int32) for ids in tokenizer.tokenize_many([text or "" for text in texts])]
    except ValueError as error:
        raise UserError(f"{place}: {error}.") from None


def _encode(record: Record, content: str, tokenizer: Tokenizer, settings: InputSettings) -> Outcome:
    texts: Sequence[Text] = record.texts
    is_text = content == "text"
    if is_text and settings.split_sentences and isinstance(texts[0], str):
        has_ids = isinstance(tokenizer, NullTokenizer)
        texts = texts[0].splitlines() if has_ids else split_sentences(texts[0], settings.keep_newlines)
    items = [item for item in encode_texts(record.place, texts, tokenizer) if len(item) or not is_text]
    if not items or not all(map(len, items)):
        return Outcome(None, {f"empty {'pairs' if len(items) == 2 else 'records'} dropped": 1})
    if is_text and settings.append_eod:
        items[-1] = np.append(items[-1], tokenizer.eod)
    counts = {
        "unknown tokens": sum(int(np.sum(item == tokenizer.unk)) for item in items),
        f"records cut to their last {MOST_SEGMENTS} visits": int(record.cut),
    }
    name = next(iter(record.name.split()), "") if content == "sequences" else record.name
    return Outcome(Document(name, items + [np.array(part, np.int32) for part in record.numbers]), counts)
