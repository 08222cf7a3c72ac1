"""True contacts of a query, from a structure or a saved map: 1 under 8 A, 0 beyond, and NaN where unknown."""

import io
import zipfile
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from megalite.data.inputs import Input, find_inputs
from megalite.messages import UserError, require

CONTACT_ANGSTROMS = 8.0
_ENDINGS = (".pdb", ".ent", ".cif", ".mmcif", ".npz", ".npy")


class Structures:
    """Files that are matched to alignments by name."""

    def __init__(self, paths: Sequence[str], chain: str | None = None) -> None:
        self.chain = chain
        self.files = [one for one in find_inputs(paths) if one.ending in _ENDINGS or not one.in_folder]
        if not self.files:
            raise UserError(f"{', '.join(paths)} holds no {', '.join(_ENDINGS)} file. Check the path.")
        self.by_name = {PurePosixPath(one.split_name()[0]).name.lower(): one for one in reversed(self.files)}

    def find(self, name: str) -> Input | None:
        """By the alignment's own name, or else by that of a folder that it lies in."""
        parts = PurePosixPath(name.partition("#")[0].lower()).parts[::-1]
        stems = (stem for part in parts for stem in (part, part.partition(".")[0]))
        return next((self.by_name[stem] for stem in stems if stem in self.by_name), None)

    def contacts(self, source: Input, query: str) -> np.ndarray:
        with source.open() as file:
            data = file.read()
        read = _from_map if source.ending in (".npz", ".npy") else self._measure
        return read(source, data, query)

    def _measure(self, source: Input, data: bytes, query: str) -> np.ndarray:
        gemmi = require("gemmi", "structures")
        try:
            structure = gemmi.read_structure_string(data, format=gemmi.CoorFormat.Detect)
        except (RuntimeError, ValueError) as error:
            raise UserError(f"{source.path} is no PDB or mmCIF file ({error}). Check the path.") from None
        structure.setup_entities(), structure.remove_alternative_conformations()
        chains = [chain for chain in (structure[0] if len(structure) else []) if self.chain in (None, chain.name)]
        fits = [_match(gemmi, chain.get_polymer(), query) for chain in chains if len(chain.get_polymer())]
        same, places = max(fits, key=lambda fit: fit[0], default=(0, np.full((len(query), 3), np.nan)))
        if same < max(min(10, len(query)), 0.6 * np.isfinite(places[:, 0]).sum()):
            which = f"chain {self.chain}" if self.chain else "any chain"
            raise UserError(f"{source.path}: the query is not {which} of it ({same} residues match). Check the files.")
        distances = np.linalg.norm(places[:, None] - places, axis=-1)
        return np.where(np.isnan(distances), np.nan, distances < CONTACT_ANGSTROMS)


def _match(gemmi: Any, polymer: Any, query: str) -> tuple[int, np.ndarray]:
    """How many residues are the query's, and the C-beta of each of the query's (C-alpha where there is none)."""
    names = gemmi.expand_one_letter_sequence(query, gemmi.ResidueKind.AA)
    aligned = gemmi.align_sequence_to_polymer(names, polymer, gemmi.PolymerType.PeptideL, gemmi.AlignmentScoring())
    places, ours, theirs = np.full((len(query), 3), np.nan), -1, -1
    for letter, residue in zip(aligned.add_gaps(query, 1), aligned.add_gaps("x" * len(polymer), 2), strict=True):
        ours, theirs = ours + (letter != "-"), theirs + (residue != "-")
        if "-" not in (letter, residue) and (atom := polymer[theirs].find_atom("CB", "*") or polymer[theirs].get_ca()):
            places[ours] = atom.pos.tolist()
    return aligned.match_count, places


def _from_map(source: Input, data: bytes, query: str) -> np.ndarray:
    try:
        loaded = np.load(io.BytesIO(data))
        truth = np.asarray(loaded if isinstance(loaded, np.ndarray) else loaded["contacts"], float)
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise UserError(f"{source.path} is no array, or has no key contacts. Save the map with numpy.") from None
    if truth.shape != (len(query),) * 2 or np.any((truth != 0) & (truth != 1) & ~np.isnan(truth)):
        raise UserError(f"{source.path} is {list(truth.shape)}, and must be {len(query)} x {len(query)} of 0 and 1.")
    return truth
