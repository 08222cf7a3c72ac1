"""Write a run for another library: fair-esm's .pt files, a Hugging Face folder, or MSA Pairformer's own files."""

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
