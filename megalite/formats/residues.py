"""A label for each residue, and masks, in FASTA files beside the sequences, as FLIP and biotrainer publish them."""

from collections.abc import Iterable

from megalite.formats.entries import map_entries, raise_at_bad
from megalite.formats.examples import Example, ExampleReader, Examples
from megalite.formats.inputs import find_input
from megalite.formats.readers import is_fasta, read_fasta
from megalite.messages import UserError


class ResidueFiles:
    """They are matched to the examples by id. The header of a label may also say its split."""

    def __init__(self, labels: str | None, masks: str | None, reader: ExampleReader) -> None:
        self.label_path = labels
        self.mask_path = masks
        self.labels = _read_by_id(labels, reader) if labels else {}
        self.masks = _read_by_id(masks, reader) if masks else {}

    def attach(self, examples: Iterable[Example | UserError]) -> Examples:
        return map_entries(self._attach, examples)

    def _attach(self, example: Example) -> Example:
        if self.label_path:
            labelled = _find(example, self.labels, self.label_path)
            example.labels = [_letters_of(labelled)]
            example.split = labelled.split or example.split
        if self.mask_path:
            example.mask = _letters_of(_find(example, self.masks, self.mask_path))
        return example


def _read_by_id(path: str, reader: ExampleReader) -> dict[str, Example]:
    source = find_input(path)
    if not is_fasta(source):
        raise UserError(f"{path} is not FASTA. Write a line >ID, and below it a character for each residue.")
    by_id: dict[str, Example] = {}
    for entry in raise_at_bad(map_entries(reader.from_fasta, read_fasta(source, reader.reading))):
        record = entry.record
        if record.name in by_id and _letters_of(by_id[record.name]) != _letters_of(entry):
            raise UserError(f"{record.place}: {record.name} comes a second time, with other letters. Keep one.")
        by_id[record.name] = entry
    return by_id


def _find(example: Example, by_id: dict[str, Example], path: str) -> Example:
    record = example.record
    if record.name not in by_id:
        raise UserError(f"{record.place}: {path} has no record {record.name}. Add one, or use --skip-bad.")
    return by_id[record.name]


def _letters_of(entry: Example) -> str:
    return "".join("".join(map(str, entry.record.texts)).split())
