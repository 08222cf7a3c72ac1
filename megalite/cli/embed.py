"""Write embeddings to an .npz file: `names`, `mean` [items, hidden], and `residues/NAME` [length, hidden] for each."""

import zipfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from megalite.cli.models import add_model_arguments, load, options, with_progress
from megalite.config.flags import Parser, add_flags, flag_name
from megalite.data.alignments import find_alignments
from megalite.data.examples import read_examples
from megalite.files import atomic_file, unique_names
from megalite.inference.msa import Limits
from megalite.messages import count, notice


def add_arguments(parser: Parser) -> None:
    add_model_arguments(parser, reads_text=True)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="alignments; for an encoder, FASTA, tables or lines")
    parser.add_argument("--output", required=True, type=Path, metavar="FILE.npz", help="where they go")
    parser.add_argument("--text-column", help="a name, or a number from 1 (default: detected)")
    parser.add_argument("--mean-only", action="store_true", help="leave out the per-residue embeddings")
    add_flags(parser, Limits, {})


def run(args: Namespace) -> None:
    model, limits = load(args, "msa", "bert", "classifier"), options(args, Limits)
    if model.config.model_type == "msa":
        items: Any = ((one.name, model.embed(one, **limits)) for one in find_alignments(args.inputs))
    else:
        for name in limits:
            notice(f"{flag_name(name)} is for alignments, and has no effect here.")
        items = model.embed_examples(read_examples(args.inputs, model.config, labelled=False), args.inputs[0])
    names, means, unique = [], [], unique_names()
    with atomic_file(args.output) as file, zipfile.ZipFile(file, "w") as archive:  # one item in memory at a time

        def add(key: str, array: Any) -> None:
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, array)

        for name, states in with_progress(items, "embedding"):
            names.append(unique(name))
            means.append(states.mean(0))
            if not args.mean_only:
                add(f"residues/{names[-1]}", states)
        add("names", names)
        add("mean", means)
    print(f"wrote {count(len(names), 'item')} to {args.output}")
