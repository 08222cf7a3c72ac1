"""Alignments with their structures, for `contacts` and `fit-contacts`."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from megalite.cli.models import add_model_arguments
from megalite.config.flags import Parser
from megalite.formats.alignments import Alignment, find_alignments
from megalite.formats.structures import Match, Structures, read_contacts
from megalite.inference.alignments import Limits
from megalite.messages import UserError, notice


def add_protein_arguments(parser: Parser, needs_structures: bool) -> None:
    add_model_arguments(parser)
    parser.add_argument("alignments", nargs="+", metavar="ALIGNMENT", help="files or folders")
    text = "PDB or mmCIF files, .npz maps, or folders of them, matched to the alignments by name"
    parser.add_argument("--structure", nargs="+", metavar="PATH", required=needs_structures, help=text)
    parser.add_argument(
        "--chain", help="the structure's chain (default: that in the name, else the most like the query)"
    )
    parser.add_group(Limits)


def read_proteins(args: Namespace) -> Iterator[tuple[Alignment, np.ndarray | None]]:
    """Each alignment, and its true contacts if it has any. One alignment and one structure need no matching names."""
    alignments = find_alignments(args.alignments)
    if not args.structure:
        yield from ((alignment, None) for alignment in alignments)
        return
    structures = Structures(args.structure, args.chain)
    first_two = list(islice(alignments, 2))
    only_match = Match(structures.files[0], args.chain) if len(first_two) == len(structures.files) == 1 else None
    has_matched = False
    for alignment in chain(first_two, alignments):
        match = structures.find(alignment.name) or only_match
        if match is None:
            notice(f"no structure is named after {alignment.name}.")
        has_matched |= match is not None
        yield alignment, read_contacts(match, alignment.query) if match else None
    if not has_matched:
        raise UserError(f"no file of --structure {args.structure[0]} is named after an alignment. Name them alike.")
