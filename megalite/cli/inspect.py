"""Describe a dataset, an alignment file, or a run's newest checkpoint, after checking its hashes."""

import math
from argparse import Namespace
from pathlib import Path

import numpy as np

from megalite.config.flags import Parser, flag_name
from megalite.data.alignments import find_alignments
from megalite.data.indexed import find_prefix, open_corpus
from megalite.data.summary import summarize
from megalite.messages import count
from megalite.tokenizer import ProteinTokenizer, restore_tokenizer
from megalite.tokenizer.protein import GAP


def add_arguments(parser: Parser) -> None:
    parser.add_argument("path", help="a dataset's prefix, an alignment file, a --save folder or an iter_ folder")


def run(args: Namespace) -> None:
    if prefix := find_prefix(args.path):
        print(summarize(open_corpus(prefix)))
    elif Path(args.path).is_dir():
        _describe_checkpoint(Path(args.path))
    else:
        for name, rows in find_alignments([args.path]):
            shape = f"{count(len(rows), 'row')} x {count(rows.shape[1], 'column')}"
            print(f"alignment {name}: {shape}, {np.mean(rows == GAP):.1%} gaps")
            print(f"  query: {ProteinTokenizer().detokenize(rows[0])}")


def _describe_checkpoint(run: Path) -> None:
    # Imported here, since only a checkpoint is worth the wait for PyTorch.
    from megalite.checkpoint.folder import list_checkpoints, require_checkpoint
    from megalite.checkpoint.tensors import TensorReader
    from megalite.mpu.grid import Axis

    checkpoint = require_checkpoint(run, Axis())
    state, shapes = checkpoint.state, TensorReader(checkpoint.path).shapes
    parameters = sum(math.prod(shape) for name, shape in shapes.items() if name.startswith("model."))
    size = sum(file.stat().st_size for file in checkpoint.path.iterdir())
    flags = {name: value for name, value in state["model"]["flags"].items() if name != "rotary_frequencies"}
    facts = {
        "model": f"{state['model']['kind'] or 'custom'}, {count(parameters, 'parameter')}",
        "flags": ", ".join(f"{flag_name(name)} {value}" for name, value in flags.items()),
        "task": ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in state["model"]["task"].items()),
        "tokenizer": state["tokenizer"] and restore_tokenizer(state["tokenizer"]),
    }
    if state["optimizer"]:
        steps, samples = state["optimizer"]["steps"], state["progress"]["samples"]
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
