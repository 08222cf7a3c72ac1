"""Answer or continue a prompt. With no prompt and no file, it reads prompts as you type them, until Ctrl-D."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator

from megalite.cli.models import add_model_arguments, load
from megalite.config.flags import Parser, pick
from megalite.formats.entries import raise_at_bad
from megalite.formats.inputs import find_input
from megalite.formats.text import read_lines
from megalite.inference.predictor import Generates
from megalite.inference.sampling import Sampling


def add_arguments(parser: Parser) -> None:
    add_model_arguments(parser, reads_text=True)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", metavar="TEXT", help="one prompt")
    source.add_argument("--prompts", metavar="FILE", help="a prompt a line; each result is then one line too")
    parser.add_group(Sampling)


def _read_typed() -> Iterator[str]:
    count = 0
    try:
        while True:
            yield input("> " if sys.stdin.isatty() else "")
            count += 1
    except EOFError:
        if not count and not sys.stdin.isatty():
            yield ""  # nothing was piped in, so the model starts by itself


def run(args: Namespace) -> None:
    model = load(args, Generates)
    sampling = pick(Sampling, vars(args))
    prompts: Iterable[str] = _read_typed() if args.prompt is None else [args.prompt]
    if args.prompts:
        prompts = [line.text for line in raise_at_bad(read_lines(find_input(args.prompts), args.encoding))]
    for number, prompt in enumerate(prompts):
        if "seed" in sampling:
            sampling["seed"] = args.seed + number
        for piece in model.stream(prompt, **sampling):
            print(piece.replace("\n", "\\n") if args.prompts else piece, end="", flush=True)
        print(flush=True)
