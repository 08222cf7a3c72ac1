"""Score variants by masked marginals: a table's mutants, or every single mutant. Pictures go beside the table."""

from argparse import Namespace
from itertools import islice
from pathlib import Path

import numpy as np

from megalite.cli.models import add_model_arguments, load, with_progress
from megalite.cli.proteins import add_limit_arguments, list_proteins
from megalite.config.flags import Parser, pick
from megalite.files import check_not_an_input, csv_text, write_file
from megalite.formats.alignments import Alignment
from megalite.formats.entries import raise_at_bad
from megalite.formats.inputs import find_input
from megalite.formats.mutants import Assay, Change
from megalite.formats.numbers import DECIMAL_MARKS
from megalite.formats.proteins import AMINO_ACID_LETTERS
from megalite.formats.tables import to_key
from megalite.inference.alignments import Limits
from megalite.inference.assays import correlate
from megalite.inference.pictures import Scatter, draw_scatters, draw_variants
from megalite.inference.proteins import LogProbabilities, ReadsProteins, list_positions, score_mutant
from megalite.messages import UserError, count, notice

_POSITIONS_AT_ONCE = 64  # between two steps of the progress bar


def add_arguments(parser: Parser) -> None:
    add_model_arguments(parser, reads_text=True)
    parser.add_argument(
        "input", metavar="INPUT", help="an alignment whose query is the wild type, or that sequence as FASTA"
    )
    parser.add_argument("--mutants", metavar="CSV", help="a table with a column mutant (default: all single mutants)")
    parser.add_argument("--output", required=True, type=Path, metavar="CSV", help="the table, with a column score")
    text = "the query's first residue has the number 1 + OFFSET (default: by its header, else 0)"
    parser.add_argument("--offset", type=int, help=text)
    parser.add_argument("--measured", metavar="COLUMN", help="for Spearman's correlation (default: DMS_score)")
    parser.add_argument("--decimal-mark", choices=DECIMAL_MARKS, help="of the measurements (default: detected)")
    add_limit_arguments(parser)


def run(args: Namespace) -> None:
    if args.output.suffix == ".png":
        raise UserError("--output names the table, and the picture goes beside it. Name one such as scores.csv.")
    model = load(args, ReadsProteins)
    alignment, *more = islice(raise_at_bad(list_proteins([args.input], args, model)), 2)
    if more:
        notice(f"{args.input} holds several proteins: the first is used.")
    if args.mutants:
        assay = Assay.read(find_input(args.mutants), args.encoding, alignment, args.offset)
    else:
        assay = Assay.of_all_singles(alignment, args.offset)
    measured = assay.find_measurements(args.measured, args.decimal_mark)
    check_not_an_input(args.output)

    positions = list_positions(assay.mutants)
    logs: LogProbabilities = {}
    for start in with_progress(range(0, len(positions), _POSITIONS_AT_ONCE), "masking"):
        logs |= model.masked_marginals(
            alignment, positions[start : start + _POSITIONS_AT_ONCE], **pick(Limits, vars(args))
        )
    scores = np.array([score_mutant(mutant, logs) for mutant in assay.mutants])
    if logs:
        write_file(args.output.with_suffix(".png"), _draw(alignment, logs, assay.offset))
    _write_table(args.output, assay, scores)
    print(f"scored {count(len(scores), 'mutant')} at {count(len(logs), 'position')}, into {args.output} and its .png")
    if measured:
        _compare(alignment.title, scores, *measured, args.output.with_suffix(".measured.png"))


def _draw(alignment: Alignment, logs: LogProbabilities, offset: int) -> bytes:
    query = alignment.query
    grid = np.full((len(AMINO_ACID_LETTERS), len(query)), np.nan)
    for place in logs:  # one pass gives all of a position's substitutions
        grid[:, place] = [score_mutant([Change(query[place], place, new)], logs) for new in AMINO_ACID_LETTERS]
    return draw_variants(alignment.title, grid, AMINO_ACID_LETTERS, query, 1 + offset)


def _write_table(path: Path, assay: Assay, scores: np.ndarray) -> None:
    header = ["input_score" if to_key(name) == "score" else name for name in assay.header]
    if header != assay.header:
        notice("the table has a column score already: it is kept as input_score.")
    rows = ([*row, f"{score:.6f}"] for row, score in zip(assay.rows, scores, strict=True))
    write_file(path, csv_text([[*header, "score"], *rows]))


def _compare(name: str, scores: np.ndarray, column: str, measurements: np.ndarray, path: Path) -> None:
    correlation = correlate(scores, measurements)
    if np.isnan(correlation):
        notice(f"Spearman with {column} is undefined: it needs two different measurements, and two different scores.")
        return
    known = ~np.isnan(measurements)
    scatter = Scatter(f"{name}: Spearman {correlation:.3f}", measurements[known], scores[known])
    write_file(path, draw_scatters([scatter], same_units=False))
    print(f"Spearman with {column}: {correlation:.3f} over {known.sum():,}, drawn in {path}")
