"""Classify new data. The table has a row for each input, in order: its id, its label, and each class's probability."""

from argparse import Namespace
from pathlib import Path

from megalite.cli.models import add_column_arguments, add_model_arguments, load, read_unlabelled, with_progress
from megalite.config.flags import Parser
from megalite.files import atomic_file, csv_text, note_inputs
from megalite.formats.columns import ColumnSettings
from megalite.inference.predictor import Classifies
from megalite.messages import count


def add_arguments(parser: Parser) -> None:
    add_model_arguments(parser, reads_text=True)
    parser.add_argument("input", metavar="INPUT", help="a table, JSON Lines, FASTA, or a text a line")
    parser.add_argument("--output", required=True, type=Path, metavar="CSV", help="where the table goes")
    add_column_arguments(parser)


def run(args: Namespace) -> None:
    note_inputs([Path(args.input)])
    model = load(args, Classifies)
    labels = model.labels
    results = model.classify_examples(read_unlabelled([args.input], args, model.settings[ColumnSettings]), args.input)
    rows = 0
    with atomic_file(args.output) as file:
        file.write(csv_text([["id", "label", *(f"p({label})" for label in labels)]]).encode())
        for name, probabilities in with_progress(results, "classifying"):
            row = [name, labels[probabilities.argmax()], *(f"{one:.7g}" for one in probabilities)]
            file.write(csv_text([row]).encode())
            rows += 1
    print(f"wrote {count(rows, 'row')} to {args.output}")
