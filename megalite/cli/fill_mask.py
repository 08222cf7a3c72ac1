"""Show the likeliest tokens for each [MASK] in a text, a line each: the token, a tab, and its probability."""

from argparse import Namespace

from megalite.cli.models import add_model_arguments, load
from megalite.config.flags import Parser
from megalite.inference.predictor import EncodesText

_ESCAPES = {"\n": "\\n", "\t": "\\t"}


def add_arguments(parser: Parser) -> None:
    add_model_arguments(parser)
    parser.add_argument("text", metavar="TEXT", help="with [MASK] in it")


def run(args: Namespace) -> None:
    blocks = []
    for guesses in load(args, EncodesText).fill_mask(args.text):
        blocks.append("\n".join(f"{_ESCAPES.get(token, token)}\t{probability:.4f}" for token, probability in guesses))
    print("\n\n".join(blocks))
