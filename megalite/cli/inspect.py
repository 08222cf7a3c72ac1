"""Describe a dataset, an alignment file, or a run's newest checkpoint, after checking its hashes."""

import math
from argparse import Namespace
from pathlib import Path

import numpy as np

from megalite.config.flags import Parser, flag_name
from megalite.data.indexed import find_prefix, open_corpus
from megalite.data.summary import summarize
from megalite.formats.alignments import Alignment, find_alignments
from megalite.formats.proteins import GAP
from megalite.messages import count
from megalite.tokenizer import restore_tokenizer


def add_arguments(parser: Parser) -> None:
    parser.add_argument("path", help="a dataset's prefix, an alignment file, a --save folder or an iter_ folder")


def run(args: Namespace) -> None:
    prefix = find_prefix(args.path)
    if prefix:
        print(summarize(open_corpus(prefix)))
    elif Path(args.path).is_dir():
        _describe_checkpoint(Path(args.path))
    else:
        for alignment in find_alignments([args.path]):
            _describe_alignment(alignment)


def _describe_alignment(alignment: Alignment) -> None:
    rows, columns = alignment.rows.shape
    shape = f"{count(rows, 'row')} x {count(columns, 'column')}"
    print(f"alignment {alignment.name}: {shape}, {np.mean(alignment.rows == GAP):.1%} gaps")
    if alignment.chain_lengths:
        print(f"  chains of {' and '.join(map(str, alignment.chain_lengths))} residues")
    if alignment.first_number != 1:
        print(f"  residues numbered from {alignment.first_number}")
    print(f"  query: {alignment.query}")


def _describe_checkpoint(run: Path) -> None:
    # Imported here, since only a checkpoint is worth the wait for PyTorch.
    from megalite.checkpoint.folder import list_checkpoints, require_checkpoint
    from megalite.checkpoint.tensors import TensorReader
    from megalite.mpu.grid import Axis

    checkpoint = require_checkpoint(run, Axis())
    state = checkpoint.state
    shapes = TensorReader(checkpoint.path).shapes
    parameters = sum(math.prod(shape) for name, shape in shapes.items() if name.startswith("model."))
    size = sum(file.stat().st_size for file in checkpoint.path.iterdir())
    flags = {name: value for name, value in state["model"]["flags"].items() if not isinstance(value, list)}
    task = {name: value for name, value in state["model"]["task"].items() if value}
    facts = {
        "model": f"{state['model']['kind'] or 'custom'}, {count(parameters, 'parameter')}",
        "flags": ", ".join(f"{flag_name(name)} {value}" for name, value in flags.items()),
        "task": ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in task.items()),
        "tokenizer": state["tokenizer"] and restore_tokenizer(state["tokenizer"]),
    }
    if state["optimizer"]:
        steps = state["optimizer"]["steps"]
        samples = state["progress"]["samples"]
        facts |= {
            "trained": f"{count(steps, 'step')} on {count(samples, 'sample')}",
            "data": state["recipe"]["data"],
            "saved on": ", ".join(f"{name} {ranks}" for name, ranks in state["layout"].items()),
            "best by validation": state["progress"]["best"] and f"iteration {state['progress']['best']}",
            "iterations in this run": ", ".join(map(str, list_checkpoints(run))),
        }
    print(f"checkpoint {checkpoint.path}: iteration {state['iteration']}, format {state['version']}, ", end="")
    print(f"{size / 2**20:,.1f} MiB, hashes match")
    print("\n".join(f"  {name}: {fact}" for name, fact in facts.items() if fact))
