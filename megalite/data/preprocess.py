"""Raw files to an indexed dataset. Its bytes do not depend on the number of workers."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

from megalite.config.flags import flag_name
from megalite.config.schema import InputConfig
from megalite.data.alignments import Alignment, read_alignments, thin, to_item
from megalite.data.entries import SKIP_HINT, each, sound, without_bad
from megalite.data.indexed import Document, write_corpus
from megalite.data.inputs import Input, find_input, unpack
from megalite.data.readers import MOST_SEGMENTS, Record
from megalite.data.survey import belongs, read_all
from megalite.data.text import read_lines, split_sentences
from megalite.data.threads import map_ahead
from megalite.messages import UserError, notice
from megalite.tokenizer import Tokenizer
from megalite.tokenizer.lists import ListTokenizer, NullTokenizer

_CHUNK = 1 << 18  # characters that a worker takes at a time
_OPTIONS = {
    "alignments": ("max_rows", "min_coverage", "max_identity"),
    "text": ("json_keys", "text_unit", "split_sentences", "append_eod"),
}


@dataclass
class Done:
    """What became of one record. With no document, `counts` says why."""

    document: Document | None = None
    counts: dict[str, int] = field(default_factory=dict)


Results = Iterable[Done | UserError]


def preprocess(
    inputs: Sequence[Input],
    prefix: str,
    content: str,
    tokenizer: Tokenizer,
    config: InputConfig,
    workers: int,
    **about: Any,
) -> Counter[str]:
    """Write the dataset `prefix`, and count what was dropped, cut or unknown. `about` goes into its description."""
    tally, excluded, console = Counter[str](), _Exclusions(config.exclude), Console(stderr=True)
    files = track(inputs, "indexing", console=console, disable=not console.is_terminal or len(inputs) < 2)
    workers = workers if workers > 1 else 0  # one is this thread
    if content == "alignments":
        results = map_ahead(lambda source: _alignments(source, config), unpack(files, config.include), workers)
    else:
        records = _chunks(read_all(files, content, config, tally))
        encode = partial(_encode, content=content, tokenizer=tokenizer, config=config)
        results = map_ahead(lambda chunk: list(each(encode, chunk)), records, workers)

    def documents() -> Iterator[Document]:
        entries, written = chain.from_iterable(results), 0
        for result in without_bad(entries, tally) if config.skip_bad else sound(entries, SKIP_HINT):
            if result.document and excluded.has(result.document.name):
                tally["items left out by --exclude"] += 1
            else:
                tally.update(result.counts)
                if result.document:
                    written += 1
                    yield result.document
        if not written and "shard" not in about:
            causes = "".join(f"; {name}: {number:,}" for name, number in (+tally).items())
            raise UserError(f"there is nothing to index in {inputs[0].path}{causes}. Check the path and the flags.")

    stored = {"cornell": "pairs", "text": "sentences" if config.split_sentences else "text"}.get(content, content)
    largest = max(tokenizer.vocab_size, (MOST_SEGMENTS + 1) * (content == "records"))
    write_corpus(prefix, documents(), largest, {"tokenizer": tokenizer.describe(), "content": stored, **about})
    if "shard" not in about:
        tally["names in --exclude that matched nothing"] = len(excluded.names - excluded.used)
    return +tally


def note_unused_options(content: str, config: InputConfig) -> None:
    for kind, names in _OPTIONS.items():
        for name in names:
            if kind != content and getattr(config, name) != getattr(InputConfig, name):
                notice(f"{flag_name(name)} is for {kind}, and has no effect on these {content}.")


def describe_tally(tally: Counter[str]) -> str:
    return "\n".join(f"  {name}: {number:,}" for name, number in tally.items()) or "  nothing dropped, cut or unknown"


class _Exclusions:
    """A name matches an item's whole name, or any part of it between slashes or bars, whatever the case."""

    def __init__(self, path: str | None) -> None:
        lines = [line.strip() for _, line in sound(read_lines(find_input(path)))] if path else []
        headers = [line[1:].split()[0] for line in lines if line.startswith(">") and line[1:].strip()]
        self.names = {name.lower() for name in headers or lines if name and not name.startswith("#")}
        self.used: set[str] = set()

    def has(self, name: str) -> bool:
        if not self.names:
            return False
        name = name.lower()
        found = self.names & {name, (stem := name.partition("#")[0]), *stem.replace("|", "/").split("/")}
        self.used |= found
        return bool(found)


def _alignments(source: Input, config: InputConfig) -> Results:
    def thinned(alignment: Alignment) -> Done:
        rows = thin(alignment.rows, config)
        return Done(Document(alignment.name, [to_item(rows)]), {"rows thinned out": len(alignment.rows) - len(rows)})

    def results() -> Iterator[Done | UserError]:
        try:
            if belongs(source, "alignments", config):
                yield from each(thinned, read_alignments(source))
            else:
                yield Done(None, {"files of other kinds left out": 1})
        except UserError as error:
            yield error

    rest = results()
    return chain(list(islice(rest, 4)), rest)  # a worker reads a usual file whole; one with many alignments streams


def _chunks(records: Iterable[Record | UserError]) -> Iterator[list[Record | UserError]]:
    chunk, size = [], 0
    for record in records:
        chunk.append(record)
        size += _CHUNK if isinstance(record, UserError) else 20 + sum(map(len, record.texts))
        if size >= _CHUNK:
            yield chunk
            chunk, size = [], 0
    yield chunk


def encode_texts(record: Record, texts: Sequence[Any], tokenizer: Tokenizer) -> list[np.ndarray]:
    if not isinstance(tokenizer, NullTokenizer) and any(isinstance(text, list) and text for text in texts):
        if not isinstance(texts[0][0], str):
            raise UserError(f"{record.place}: it holds ids. Use --tokenizer-type NullTokenizer with --vocab-size.")
        if not isinstance(tokenizer, ListTokenizer):
            raise UserError(f"{record.place}: it holds codes, which {tokenizer.kind} would split. Use the type Codes.")
    try:
        return [np.array(ids, np.int32) for ids in tokenizer.tokenize_many([text or "" for text in texts])]
    except ValueError as error:
        raise UserError(f"{record.place}: {error}.") from None


def _encode(record: Record, content: str, tokenizer: Tokenizer, config: InputConfig) -> Done:
    texts, is_text = record.texts, content == "text"
    if is_text and config.split_sentences and isinstance(texts[0], str):
        texts = texts[0].splitlines() if isinstance(tokenizer, NullTokenizer) else split_sentences(texts[0])
    items = [item for item in encode_texts(record, texts, tokenizer) if len(item) or not is_text]
    if not items or not all(map(len, items)):
        return Done(None, {f"empty {'pairs' if len(items) == 2 else 'records'} dropped": 1})
    if is_text and config.append_eod:
        items[-1] = np.append(items[-1], tokenizer.eod)
    counts = {"unknown tokens": sum(int(np.sum(item == tokenizer.unk)) for item in items)}
    counts[f"records cut to their last {MOST_SEGMENTS} visits"] = record.cut
    name = next(iter(record.name.split()), "") if content == "sequences" else record.name
    return Done(Document(name, items + [np.array(part, np.int32) for part in record.numbers]), counts)
