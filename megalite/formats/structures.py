"""True contacts of a query, from a structure or a saved map: 1 under 8 A, 0 beyond, and NaN where unknown."""

import io
import re
import zipfile
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from megalite.formats.inputs import Input, find_inputs
from megalite.messages import UserError, require

if TYPE_CHECKING:
    from gemmi import ResidueSpan

CONTACT_ANGSTROMS = 8.0
_ENDINGS = (".pdb", ".ent", ".cif", ".mmcif", ".npz", ".npy")
_ENTRY_AND_CHAIN = re.compile(r"(.+?)[_:-]([A-Za-z0-9]{1,4})|(\d\w{3})([A-Za-z])")  # 2q2k_A, or 2q2kA
UNIPROT_ENTRY = re.compile(r"[A-Z0-9]{1,10}_[A-Z0-9]{3,5}(?=_|$)")  # as ProteinGym's names start: BLAT_ECOLX
_NEARLY_AS_LIKE = 0.9  # as the likest chain. Such a chain may be another copy of it.


class Match(NamedTuple):
    file: Input
    chain: str | None  # None for the one most like the query


def list_stems(name: str) -> list[str]:
    """What another file about a protein may be named after: its own name, its folders', or its UniProt entry's."""
    parts = reversed(PurePosixPath(name.partition("#")[0]).parts)
    stems = [stem for part in parts for stem in (part, part.partition(".")[0])]
    return stems + [match[0] for match in map(UNIPROT_ENTRY.match, stems) if match]


class Structures:
    """Files that are matched to alignments by name."""

    def __init__(self, paths: Sequence[str], chain: str | None = None) -> None:
        self.chain = chain
        self.files = [one for one in find_inputs(paths) if one.ending in _ENDINGS or not one.in_folder]
        if not self.files:
            raise UserError(f"{', '.join(paths)} holds no {', '.join(_ENDINGS)} file. Check the path.")
        self.by_name = {PurePosixPath(one.split_name()[0]).name.lower(): one for one in reversed(self.files)}

    def find(self, name: str) -> Match | None:
        """By the alignment's own name, or that of a folder that it lies in. Such a name may end in a chain's."""
        stems = list_stems(name)
        for stem in stems:
            if stem.lower() in self.by_name:
                return Match(self.by_name[stem.lower()], self.chain)
        for match in filter(None, map(_ENTRY_AND_CHAIN.fullmatch, stems)):
            entry, chain = filter(None, match.groups())
            if entry.lower() in self.by_name:
                return Match(self.by_name[entry.lower()], self.chain or chain)
        return None


def read_contacts(match: Match, query: str, chain_lengths: Sequence[int] = ()) -> np.ndarray:
    """Each chain of a complex gets a chain of the structure: among like ones, that which touches the others most."""
    if match.file.ending in (".npz", ".npy"):
        return _read_map(match.file, query)
    gemmi = require("gemmi", "structures")
    path = match.file.path
    try:
        structure = gemmi.read_structure_string(match.file.read(), format=gemmi.CoorFormat.Detect)
    except (RuntimeError, ValueError) as error:
        raise UserError(f"{path} is no PDB or mmCIF file ({error}). Check the path.") from None
    structure.setup_entities()
    structure.remove_alternative_conformations()

    named = match.chain if len(chain_lengths) < 2 else None
    chains = [chain for chain in (structure[0] if len(structure) else []) if named in (None, chain.name)]
    unused = [chain.get_polymer() for chain in chains if len(chain.get_polymer())]
    placed = np.empty((0, 3))
    for start, stop in pairwise(accumulate(chain_lengths or [len(query)], initial=0)):
        fits = [_fit(polymer, query[start:stop]) for polymer in unused]
        most, likest = max(fits, key=lambda fit: fit[0], default=(0, placed[:0]))
        if most < max(min(10, stop - start), 0.6 * np.isfinite(likest[:, 0]).sum()):
            what = f"columns {start + 1} to {stop} of the query are" if len(chain_lengths) > 1 else "the query is"
            which = f"chain {named}" if named else "any other chain" if start else "any chain"
            raise UserError(f"{path}: {what} not {which} of it ({most} residues match). Check the files.")
        copies = [number for number, (same, _) in enumerate(fits) if same >= _NEARLY_AS_LIKE * most]
        chosen = max(copies, key=lambda one: (np.nansum(_find_contacts(placed, fits[one][1])), fits[one][0]))
        placed = np.concatenate([placed, fits[chosen][1]])
        del unused[chosen]
    return _find_contacts(placed, placed)


def _find_contacts(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    distances = np.linalg.norm(some[:, None] - others, axis=-1)
    return np.where(np.isnan(distances), np.nan, distances < CONTACT_ANGSTROMS)


def _fit(polymer: "ResidueSpan", query: str) -> tuple[int, np.ndarray]:
    """How many residues are the query's, and the C-beta of each of the query's (C-alpha where there is none)."""
    gemmi = require("gemmi", "structures")
    names = gemmi.expand_one_letter_sequence(query, gemmi.ResidueKind.AA)
    aligned = gemmi.align_sequence_to_polymer(names, polymer, gemmi.PolymerType.PeptideL, gemmi.AlignmentScoring())
    places = np.full((len(query), 3), np.nan)
    in_query = in_polymer = -1
    for letter, mark in zip(aligned.add_gaps(query, 1), aligned.add_gaps("x" * len(polymer), 2), strict=True):
        if letter != "-":
            in_query += 1
        if mark != "-":
            in_polymer += 1
        if "-" not in (letter, mark):
            residue = polymer[in_polymer]
            atom = residue.find_atom("CB", "*") or residue.get_ca()
            if atom:
                places[in_query] = atom.pos.tolist()
    return aligned.match_count, places


def _read_map(source: Input, query: str) -> np.ndarray:
    try:
        loaded = np.load(io.BytesIO(source.read()))
        truth = np.asarray(loaded if isinstance(loaded, np.ndarray) else loaded["contacts"], float)
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise UserError(f"{source.path} is no array, or has no key contacts. Save the map with numpy.") from None
    if truth.shape != (len(query),) * 2 or np.any((truth != 0) & (truth != 1) & ~np.isnan(truth)):
        raise UserError(f"{source.path} is {list(truth.shape)}, and must be {len(query)} x {len(query)} of 0 and 1.")
    return truth
