"""Write an MSA model as fair-esm's .pt files, or a BERT, an ESM-2 or a classifier as a Hugging Face folder."""

from argparse import Namespace
from pathlib import Path

from megalite.checkpoint.convert import export_model
from megalite.checkpoint.folder import require_result
from megalite.config.flags import Parser
from megalite.mpu.grid import Axis


def add_arguments(parser: Parser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a --save folder, or an iter_ folder in one")
    parser.add_argument("--output", required=True, type=Path, metavar="PATH", help="a .pt file, or a new folder")


def run(args: Namespace) -> None:
    checkpoint = require_result(args.run, Axis())
    export_model(checkpoint, args.output)
    print(f"wrote {args.output}, from {checkpoint.path}")
