"""Classify new data. The table has a row for each input, in order: its id, its label, and each class's probability."""

from argparse import Namespace
from pathlib import Path

from megalite.cli.models import add_model_arguments, load, with_progress
from megalite.config.flags import Parser
from megalite.data.examples import read_examples
from megalite.files import atomic_file, csv_text
from megalite.messages import count


def add_arguments(parser: Parser) -> None:
    add_model_arguments(parser, reads_text=True)
    parser.add_argument("input", metavar="INPUT", help="a table, JSON Lines, FASTA, or a text a line")
    parser.add_argument("--output", required=True, type=Path, metavar="CSV", help="where the table goes")
    parser.add_argument("--text-column", help="a name, or a number from 1 (default: detected)")


def run(args: Namespace) -> None:
    model, rows = load(args, "classifier"), 0
    results = model.classify_examples(read_examples([args.input], model.config, labelled=False), args.input)
    with atomic_file(args.output) as file:
        file.write(csv_text([["id", "label", *(f"p({label})" for label in model.labels)]]).encode())
        for name, shares in with_progress(results, "classifying"):
            file.write(csv_text([[name, model.labels[shares.argmax()], *(f"{x:.7g}" for x in shares)]]).encode())
            rows += 1
    print(f"wrote {count(rows, 'row')} to {args.output}")
