"""Score variants by masked marginals: a table's mutants, or every single mutant. A heat map goes beside the table."""

from argparse import Namespace
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from megalite.cli.models import add_model_arguments, load, with_progress
from megalite.config.flags import Parser, pick
from megalite.files import check_not_an_input, csv_text, write_file
from megalite.formats.alignments import Alignment, read_alignment
from megalite.formats.mutants import Assay, Change
from megalite.formats.numbers import DECIMAL_MARKS
from megalite.formats.proteins import AMINO_ACID_LETTERS
from megalite.formats.tables import to_key
from megalite.inference.alignments import Limits, LogProbabilities, ReadsAlignments, score_mutant
from megalite.inference.pictures import draw_variants
from megalite.messages import UserError, count, notice


def add_arguments(parser: Parser) -> None:
    add_model_arguments(parser, reads_text=True)
    parser.add_argument("alignment", metavar="ALIGNMENT", help="its query is the wild type")
    parser.add_argument("--mutants", metavar="CSV", help="a table with a column mutant (default: all single mutants)")
    parser.add_argument("--output", required=True, type=Path, metavar="CSV", help="the table, with a column score")
    text = "the query's first residue has the number 1 + OFFSET (default: by its header, else 0)"
    parser.add_argument("--offset", type=int, help=text)
    parser.add_argument("--measured", metavar="COLUMN", help="for Spearman's correlation (default: DMS_score)")
    parser.add_argument("--decimal-mark", choices=DECIMAL_MARKS, help="of the measurements (default: detected)")
    parser.add_group(Limits)


def run(args: Namespace) -> None:
    if args.output.suffix == ".png":
        raise UserError("--output names the table, and the picture goes beside it. Name one such as scores.csv.")
    alignment = read_alignment(args.alignment)
    if args.mutants:
        assay = Assay.read(args.mutants, args.encoding, alignment, args.offset)
    else:
        assay = Assay.of_all_singles(alignment, args.offset)
    measured = assay.find_measurements(args.measured, args.decimal_mark)
    check_not_an_input(args.output)

    positions = with_progress(sorted({change.place for mutant in assay.mutants for change in mutant}), "masking")
    logs = load(args, ReadsAlignments).masked_marginals(alignment, positions, **pick(Limits, vars(args)))
    scores = np.array([score_mutant(mutant, logs) for mutant in assay.mutants])
    if logs:
        write_file(args.output.with_suffix(".png"), _draw(alignment, logs, assay.offset))
    _write_table(args.output, assay, scores)
    print(f"scored {count(len(scores), 'mutant')} at {count(len(logs), 'position')}, into {args.output} and its .png")
    if measured:
        _print_correlation(scores, *measured)


def _draw(alignment: Alignment, logs: LogProbabilities, offset: int) -> bytes:
    query = alignment.query
    grid = np.full((len(AMINO_ACID_LETTERS), len(query)), np.nan)
    for place in logs:  # one pass gives all of a position's substitutions
        grid[:, place] = [score_mutant([Change(query[place], place, new)], logs) for new in AMINO_ACID_LETTERS]
    return draw_variants(alignment.name, grid, AMINO_ACID_LETTERS, query, 1 + offset)


def _write_table(path: Path, assay: Assay, scores: np.ndarray) -> None:
    header = ["input_score" if to_key(name) == "score" else name for name in assay.header]
    if header != assay.header:
        notice("the table has a column score already: it is kept as input_score.")
    rows = ([*row, f"{score:.6f}"] for row, score in zip(assay.rows, scores, strict=True))
    write_file(path, csv_text([[*header, "score"], *rows]))


def _print_correlation(scores: np.ndarray, column: str, measurements: np.ndarray) -> None:
    known = ~np.isnan(measurements)
    if min(len(set(scores[known])), len(set(measurements[known]))) < 2:
        notice(f"Spearman with {column} is undefined: it needs two different measurements, and two different scores.")
    else:
        correlation = spearmanr(scores[known], measurements[known]).statistic
        print(f"Spearman with {column}: {correlation:.3f} over {known.sum():,}")
