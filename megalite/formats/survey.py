"""What kind of data the input files hold, and reading them all as that kind."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice

from megalite.config.groups import InputSettings
from megalite.formats import readers
from megalite.formats.alignments import looks_like_alignment
from megalite.formats.entries import skip_bad
from megalite.formats.inputs import Input, find_input, unpack
from megalite.formats.proteins import SPACED_RESIDUES
from megalite.formats.tables import Table, has_typed_rows, is_json, read_rows, to_key
from megalite.formats.text import head_text, is_binary
from megalite.messages import UserError

_TEXT_ENDINGS = {"", ".txt", ".text", ".md", ".rst", ".raw", ".tokens", ".train", ".valid", ".dev", ".test"}
_FILES_SURVEYED = 200
_READERS = {
    "text": readers.read_documents,
    "sequences": readers.read_sequences,
    "pairs": readers.read_pairs,
    "records": readers.read_records,
}


def find_content(source: Input, settings: InputSettings) -> str | None:
    """`fasta` (or another alignment format), `sequences`, `text`, `pairs`, `cornell`, `records`, or None."""
    if has_typed_rows(source) or source.ending in readers.TABLE_ENDINGS:
        return _find_content_of_rows(source, settings)
    if looks_like_alignment(source):
        return "fasta"
    if is_binary(source):
        return None
    head = head_text(source)
    if readers.CORNELL in head.partition("\n")[0]:
        return "cornell"
    if readers.is_table(source):
        return _find_content_of_rows(source, settings)
    if re.match(rf"(\s*{SPACED_RESIDUES}\*?[ \t]*(\n|\Z)){{2}}", head):
        return "sequences"
    return "text" if source.ending in _TEXT_ENDINGS or not source.in_folder or settings.include else None


def _find_content_of_rows(source: Input, settings: InputSettings) -> str | None:
    if has_typed_rows(source):
        rows = skip_bad(islice(read_rows(source, settings.encoding, ()), 20))
        fields = next((set(row.fields) for row in rows), set())
    else:
        names = ["prompt", "reply", "text", *readers.SEQUENCE_COLUMNS]
        fields = set(map(to_key, Table(source, settings.encoding, names).header))
    if settings.json_keys:
        return "text"
    if "visits" in fields or ("input_ids" in fields and fields & {"segment_ids", "label"}):
        return "records"
    if "prompt" in fields or ("reply" in fields and "text" not in fields):
        return "pairs"
    if fields & {"text", "input_ids"}:
        return "text"
    if fields.intersection(readers.SEQUENCE_COLUMNS):
        return "sequences"
    return "text" if is_json(source) else None


def survey(
    inputs: Sequence[Input], settings: InputSettings, tokenizer_type: str | None, no_alignments: bool = False
) -> str:
    """What the job reads: `alignments`, `sequences`, `text`, `pairs`, `cornell` or `records`."""
    if settings.replies:
        return "pairs"
    if tokenizer_type == "MSA":
        return "alignments"
    takes_proteins = tokenizer_type in (None, "Protein")
    found = Counter[str | None]()
    for source in islice(unpack(inputs, settings.include), _FILES_SURVEYED):
        with suppress(UserError):  # reading will report it
            found[find_content(source, settings)] += 1
        if found["fasta"] and takes_proteins:
            break
    if found["fasta"] and (takes_proteins or not found["text"]):
        return "sequences" if tokenizer_type or no_alignments else "alignments"
    if found["sequences"] and takes_proteins and not found["text"]:
        return "sequences"
    return next((content for content in ("cornell", "records", "pairs") if found[content]), "text")


def belongs(source: Input, content: str, settings: InputSettings) -> bool:
    """A file that the user named always does, so that a mistake is reported."""
    if not source.in_folder:
        return True
    if content == "alignments":
        return looks_like_alignment(source)
    return find_content(source, settings) in (("fasta", "sequences") if content == "sequences" else (content,))


def read_all(inputs: Iterable[Input], content: str, settings: InputSettings, tally: Counter[str]) -> readers.Records:
    """The records of every file. A fault that ends a file's reading is its last entry."""
    if settings.replies:
        inputs = list(inputs)
        if len(inputs) != 1:
            raise UserError(f"--replies goes with one file of prompts, and --input has {len(inputs)}. Name that file.")
        yield from readers.read_parallel(inputs[0], find_input(settings.replies), settings)
        return
    sources = unpack(inputs, settings.include)
    if content == "cornell":
        yield from readers.read_cornell((one for one in sources if find_content(one, settings) == content), settings)
        return
    for source in sources:
        try:
            if belongs(source, content, settings):
                yield from _READERS[content](source, settings)
            else:
                tally["files of other kinds left out"] += 1
        except UserError as error:
            yield error
