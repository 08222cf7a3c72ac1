"""Write embeddings to an .npz file: `names`, `mean` [items, hidden], and `residues/NAME` [length, hidden] for each."""

import zipfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from megalite.cli.models import add_column_arguments, add_model_arguments, load, make_reader, with_progress
from megalite.cli.proteins import add_limit_arguments, list_proteins
from megalite.config.flags import Parser, flag_name, pick
from megalite.files import UniqueNames, as_relative_path, atomic_file, note_inputs
from megalite.formats.columns import ColumnSettings
from megalite.formats.entries import raise_at_bad
from megalite.inference.alignments import Limits
from megalite.inference.predictor import Embedding, EncodesText
from megalite.inference.proteins import ReadsAlignments
from megalite.messages import count, notice


def add_arguments(parser: Parser) -> None:
    add_model_arguments(parser, reads_text=True)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="alignments; for an encoder, FASTA, tables or lines")
    parser.add_argument("--output", required=True, type=Path, metavar="FILE.npz", help="where they go")
    parser.add_argument("--mean-only", action="store_true", help="leave out the per-residue embeddings")
    add_column_arguments(parser)
    add_limit_arguments(parser)


def run(args: Namespace) -> None:
    note_inputs(map(Path, args.inputs))
    unique = UniqueNames()
    names = []
    means = []
    with atomic_file(args.output) as file, zipfile.ZipFile(file, "w") as archive:  # one item in memory at a time
        for embedding in with_progress(_embed(args), "embedding"):
            names.append(unique.make(embedding.name if args.mean_only else as_relative_path(embedding.name)))
            means.append(embedding.whole)
            if not args.mean_only:
                _add_array(archive, f"residues/{names[-1]}", embedding.tokens)
        _add_array(archive, "names", names)
        _add_array(archive, "mean", means)
    print(f"wrote {count(len(names), 'item')} to {args.output}")


def _embed(args: Namespace) -> Iterator[Embedding]:
    model = load(args, ReadsAlignments, EncodesText)
    limits = pick(Limits, vars(args))
    if isinstance(model, ReadsAlignments):
        for name in pick(ColumnSettings, vars(args)):
            notice(f"{flag_name(name)} is for tables, and has no effect here.")
        for alignment in raise_at_bad(list_proteins(args.inputs, args, model)):
            states = model.embed(alignment, **limits)
            yield Embedding(alignment.name, states, states.mean(0))
    else:
        for name in [*limits, "chain_breaks"] if args.chain_breaks else limits:
            notice(f"{flag_name(name)} is for alignments, and has no effect here.")
        examples = make_reader(args, model.settings[ColumnSettings]).read(args.inputs)
        yield from model.embed_examples(examples, args.inputs[0])


def _add_array(archive: zipfile.ZipFile, key: str, array: ArrayLike) -> None:
    with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
        np.save(member, array)
