"""Raw files to an indexed dataset."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import track

from megalite.data.alignments import looks_like_alignment, parse_alignments, to_item
from megalite.data.indexed import Document, write_corpus
from megalite.data.inputs import Input
from megalite.messages import UserError, count
from megalite.tokenizer import Tokenizer

A = TypeVar("A")
B = TypeVar("B")


def map_ahead(function: Callable[[A], B], jobs: Iterable[A], workers: int) -> Iterator[B]:
    """`map` on threads, in order, a bounded number of jobs ahead. The heavy work releases the GIL."""
    if workers == 0:
        yield from map(function, jobs)
        return
    pool, waiting = ThreadPoolExecutor(workers), deque[Future[B]]()
    try:
        for job in jobs:
            waiting.append(pool.submit(function, job))
            if len(waiting) > 2 * workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def preprocess(
    inputs: Sequence[Input], prefix: str, tokenizer: Tokenizer, workers: int, skip_bad: bool = False, **about: Any
) -> None:
    """Write the dataset `prefix`. Its bytes do not depend on `workers`. `about` goes into its description."""

    def read(source: Input) -> list[Document] | UserError | None:
        try:
            data = source.read()
            if source.in_folder and not looks_like_alignment(source, data):
                return None
            return [Document(name, [to_item(rows)]) for name, rows in parse_alignments(source, data).items()]
        except UserError as error:
            return error

    def documents() -> Iterator[Document]:
        good = bad = other = 0
        console = Console(stderr=True)
        results = map_ahead(read, inputs, workers)
        for result in track(results, "indexing", len(inputs), console=console, disable=not console.is_terminal):
            if isinstance(result, UserError):
                if not skip_bad:
                    raise UserError(f"{result} (megalite preprocess --skip-bad leaves such files out.)")
                print(f"skipped: {result}", file=sys.stderr)
                bad += 1
            elif result is None:
                other += 1
            else:
                good += 1
                yield from result
        if not good:
            raise UserError(f"no alignment in {inputs[0].path} or the {len(inputs) - 1} other files. Check the path.")
        if bad or other:
            print(f"left out {count(bad, 'bad file')} and {count(other, 'file')} of other kinds", flush=True)

    write_corpus(prefix, documents(), tokenizer.vocab_size, {"tokenizer": tokenizer.describe(), **about})
