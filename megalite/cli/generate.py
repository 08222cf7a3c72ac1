"""Answer or continue a prompt. With no prompt and no file, it reads prompts as you type them, until Ctrl-D."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator

from megalite.cli.models import add_model_arguments, load, options
from megalite.config.flags import Parser, add_flags
from megalite.data.entries import sound
from megalite.data.inputs import find_input
from megalite.data.text import read_lines
from megalite.inference.generation import Sampling


def add_arguments(parser: Parser) -> None:
    add_model_arguments(parser, reads_text=True)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", metavar="TEXT", help="one prompt")
    source.add_argument("--prompts", metavar="FILE", help="a prompt a line; each result is then one line too")
    add_flags(parser, Sampling, {})


def _typed() -> Iterator[str]:
    count = 0
    try:
        while True:
            yield input("> " if sys.stdin.isatty() else "")
            count += 1
    except EOFError:
        if not count and not sys.stdin.isatty():
            yield ""  # nothing was piped in, so the model starts by itself


def run(args: Namespace) -> None:
    model, sampling = load(args, "aft"), options(args, Sampling)
    prompts: Iterable[str] = _typed() if args.prompt is None else [args.prompt]
    if args.prompts:
        prompts = [line for _, line in sound(read_lines(find_input(args.prompts), args.encoding))]
    for number, prompt in enumerate(prompts):
        for piece in model.stream(prompt, **sampling | ({"seed": args.seed + number} if "seed" in sampling else {})):
            print(piece.replace("\n", "\\n") if args.prompts else piece, end="", flush=True)
        print(flush=True)
