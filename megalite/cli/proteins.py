"""Proteins with their structures, for the commands that judge a model."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np

from megalite.cli.models import add_model_arguments
from megalite.config.flags import Parser
from megalite.formats.alignments import Alignment
from megalite.formats.entries import map_entries, raise_at_bad
from megalite.formats.queries import Proteins, find_proteins, with_chain_breaks
from megalite.formats.structures import Match, Structures, read_contacts
from megalite.inference.alignments import Limits
from megalite.inference.proteins import ReadsProteins
from megalite.messages import UserError, notice


def add_protein_arguments(parser: Parser, needs_structures: bool, reads_text: bool = False) -> None:
    add_model_arguments(parser, reads_text)
    text = "files or folders of alignments or, for a model of single sequences, also of FASTA"
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help=text)
    text = "PDB or mmCIF files, .npz maps, or folders of them, matched to the inputs by name"
    parser.add_argument("--structure", nargs="+", metavar="PATH", required=needs_structures, help=text)
    text = "the structure's chain (default: that in the name, else the most like the query)"
    parser.add_argument("--chain", help=text)
    add_limit_arguments(parser)


def add_limit_arguments(parser: Parser) -> None:
    text = "the columns where a new chain starts, counted from 0 (default: by ColabFold's header)"
    parser.add_argument("--chain-breaks", nargs="+", type=int, metavar="N", help=text)
    parser.add_group(Limits)


def list_proteins(paths: Sequence[str], args: Namespace, model: ReadsProteins) -> Proteins:
    proteins = find_proteins(paths, takes_sequences=not model.reads_rows)
    return map_entries(lambda protein: with_chain_breaks(protein, args.chain_breaks), proteins)


def read_proteins(args: Namespace, model: ReadsProteins) -> Iterator[tuple[Alignment, np.ndarray | None]]:
    """Each protein, and its true contacts if it has any. One protein and one structure need no matching names."""
    proteins = raise_at_bad(list_proteins(args.inputs, args, model))
    if not args.structure:
        yield from ((protein, None) for protein in proteins)
        return
    structures = Structures(args.structure, args.chain)
    first_two = list(islice(proteins, 2))
    only_match = Match(structures.files[0], args.chain) if len(first_two) == len(structures.files) == 1 else None
    has_matched = False
    for protein in chain(first_two, proteins):
        match = structures.find(protein.name) or only_match
        if match is None:
            notice(f"no structure is named after {protein.name}.")
        has_matched |= match is not None
        yield protein, read_contacts(match, protein.query, protein.chain_lengths) if match else None
    if not has_matched:
        raise UserError(f"no file of --structure {args.structure[0]} is named after an input. Name them alike.")
