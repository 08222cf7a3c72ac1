"""Which structure and which assays belong to an input."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from megalite.formats.inputs import Input, find_inputs
from megalite.formats.structures import UNIPROT_ENTRY, Match, Structures, list_stems
from megalite.formats.tables import TABLE_ENDINGS
from megalite.messages import UserError


class Evidence(NamedTuple):
    structure: Match | None
    assays: list[Input]

    @property
    def files(self) -> list[Input]:
        return [self.structure.file, *self.assays] if self.structure else self.assays


class Matcher:
    """It also keeps track of the files that no input has taken."""

    def __init__(self, structures: Sequence[str] | None, chain: str | None, assays: Sequence[str] | None) -> None:
        self.structures = Structures(structures, chain) if structures else None
        self.assays = [one for one in find_inputs(assays or []) if one.ending in TABLE_ENDINGS or not one.in_folder]
        if assays and not self.assays:
            raise UserError(f"--mutants {assays[0]} holds no table. Check the path.")
        self.assays_by_name = defaultdict(list)
        for assay in self.assays:
            stem = PurePosixPath(assay.split_name()[0]).name
            entry = UNIPROT_ENTRY.match(stem)
            for name in {stem, entry[0] if entry else stem, PurePosixPath(assay.name).parent.name}:
                self.assays_by_name[name.lower()].append(assay)
        self.unused = dict.fromkeys([*(self.structures.files if self.structures else []), *self.assays])

    def match(self, name: str, is_only_input: bool) -> Evidence:
        """One input and one file need no matching names."""
        structure = self.structures.find(name) if self.structures else None
        assays = next(filter(None, (self.assays_by_name.get(stem.lower()) for stem in list_stems(name))), [])
        if is_only_input and self.structures and len(self.structures.files) == 1:
            structure = structure or Match(self.structures.files[0], self.structures.chain)
        if is_only_input and not any(assay.in_folder for assay in self.assays):
            assays = self.assays
        evidence = Evidence(structure, assays)
        for file in evidence.files:
            self.unused.pop(file, None)
        return evidence
