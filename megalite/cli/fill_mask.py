"""Show the likeliest tokens for each [MASK] in a text, a line each: the token, a tab, and its probability."""

from argparse import Namespace

from megalite.cli.models import add_model_arguments, load
from megalite.config.flags import Parser


def add_arguments(parser: Parser) -> None:
    add_model_arguments(parser)
    parser.add_argument("text", metavar="TEXT", help="with [MASK] in it")


def run(args: Namespace) -> None:
    guesses = load(args, "bert").fill_mask(args.text)
    shown = {"\n": "\\n", "\t": "\\t"}
    print("\n\n".join("\n".join(f"{shown.get(token, token)}\t{share:.4f}" for token, share in one) for one in guesses))
