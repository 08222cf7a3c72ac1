"""Write an MSA model as fair-esm's .pt files, or a BERT, an ESM-2 or a classifier as a Hugging Face folder."""

from argparse import Namespace
from pathlib import Path

from megalite.checkpoint.fair_esm import export_fair_esm
from megalite.checkpoint.folder import require_checkpoint
from megalite.checkpoint.hugging_face import export_hugging_face
from megalite.config.flags import Parser
from megalite.files import atomic_folder
from megalite.messages import UserError
from megalite.mpu.grid import Axis


def add_arguments(parser: Parser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a --save folder, or an iter_ folder in one")
    parser.add_argument("--output", required=True, type=Path, metavar="PATH", help="a .pt file, or a new folder")


def run(args: Namespace) -> None:
    checkpoint = require_checkpoint(args.run, Axis(), as_result=True)
    if (kind := checkpoint.state["model"]["kind"]) == "msa":
        if args.output.suffix != ".pt":
            raise UserError(f"--output {args.output}: fair-esm loads a file that ends in .pt. Name one.")
        export_fair_esm(checkpoint, args.output)
    elif kind in ("bert", "classifier"):
        with atomic_folder(args.output) as folder:
            export_hugging_face(checkpoint, folder)
    else:
        raise UserError(
            f"{args.run} holds a model of the kind {kind or 'custom'}, which no other library's format fits."
        )
    print(f"wrote {args.output}, from {checkpoint.path}")
