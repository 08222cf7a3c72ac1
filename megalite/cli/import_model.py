"""Make a run from fair-esm's MSA Transformer, a Hugging Face BERT or ESM-2, or MSA Pairformer's released files."""

from argparse import Namespace
from pathlib import Path

from megalite.checkpoint.convert import import_model
from megalite.config.flags import Parser
from megalite.files import atomic_folder


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "source", help="a fair-esm .pt file, a Hugging Face name or folder, or a folder with model_cuex.bin"
    )
    parser.add_argument("--output", required=True, type=Path, metavar="RUN", help="a new folder")


def run(args: Namespace) -> None:
    with atomic_folder(args.output) as folder:
        import_model(args.source, folder)
    print(f"wrote {args.output}: use it as any run, or train on from it with --load {args.output}")
