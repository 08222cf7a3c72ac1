"""Run a fine-tuned model on new data. The table has a row for each input, in order: its id, and what is predicted."""

from argparse import Namespace
from pathlib import Path

from megalite.cli.models import add_column_arguments, add_model_arguments, load, make_reader, with_progress
from megalite.config.flags import Parser
from megalite.files import atomic_file, csv_text, note_inputs
from megalite.formats.columns import ColumnSettings
from megalite.inference.predictor import Predicts
from megalite.messages import count, notice

_FASTA_ENDINGS = (".fasta", ".fa")


def add_arguments(parser: Parser) -> None:
    add_model_arguments(parser, reads_text=True)
    parser.add_argument("input", metavar="INPUT", help="a table, JSON Lines, FASTA, a text a line, or alignments")
    text = "where the table goes; a name that ends in .fasta gets the ids and the labels as FASTA"
    parser.add_argument("--output", required=True, type=Path, metavar="CSV", help=text)
    parser.add_argument("--alignments", metavar="PATH", help="for an MSA model: one for each id, or one for all rows")
    add_column_arguments(parser)


def run(args: Namespace) -> None:
    note_inputs([Path(args.input)])
    model = load(args, Predicts)
    table = model.predict_table(args.input, make_reader(args, model.settings[ColumnSettings]), args.alignments)
    header = next(table)
    is_fasta = args.output.suffix.lower() in _FASTA_ENDINGS
    rows = 0
    with atomic_file(args.output) as file:
        if not is_fasta:
            file.write(csv_text([header]).encode())
        for row in with_progress(table, "predicting"):
            file.write((f">{row[0]}\n{row[1]}\n" if is_fasta else _as_csv(row)).encode())
            rows += 1
    print(f"wrote {count(rows, 'row')} to {args.output}")


def _as_csv(row: list[object]) -> str:
    if csv_text([row[1:2]]).lstrip('"').startswith("'") and not str(row[1]).startswith("'"):
        notice("some labels start like a formula, so an apostrophe stands before them. An --output in .fasta has none.")
    return csv_text([row])
