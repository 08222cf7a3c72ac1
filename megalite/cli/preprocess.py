"""Index raw files as PREFIX_text_document.bin and .idx, in Megatron's format."""

import os
from argparse import Namespace

from megalite.config.flags import Parser, add_flags
from megalite.config.schema import TokenizerConfig
from megalite.data.indexed import open_corpus
from megalite.data.inputs import find_inputs
from megalite.data.preprocess import preprocess
from megalite.data.summary import summarize
from megalite.messages import UserError
from megalite.tokenizer import build_tokenizer


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--input", nargs="+", required=True, metavar="PATH", help="files or folders")
    parser.add_argument("--output-prefix", required=True, metavar="PREFIX", help="where the dataset goes")
    parser.add_argument("--workers", type=int, default=os.cpu_count() or 1, metavar="N", help="default: every core")
    parser.add_argument("--skip-bad", action="store_true", help="list and leave out bad input, in place of stopping")
    add_flags(parser, TokenizerConfig, {})


def run(args: Namespace) -> None:
    if args.workers < 1:
        raise UserError(f"--workers is {args.workers}, but must be at least 1.")
    config = TokenizerConfig(**{name: value for name, value in vars(args).items() if hasattr(TokenizerConfig, name)})
    prefix = f"{args.output_prefix}_text_document"
    preprocess(find_inputs(args.input), prefix, build_tokenizer(config), args.workers, args.skip_bad)
    print(summarize(open_corpus(prefix)))
    print(f"train on it with --data-path {args.output_prefix}")
