"""Score variants by masked marginals: a table's mutants, or every single mutant. A heat map goes beside the table."""

from argparse import Namespace
from pathlib import Path

import numpy as np

from megalite.cli.models import add_model_arguments, load, options, with_progress
from megalite.config.flags import Parser, add_flags
from megalite.data.entries import sound
from megalite.data.inputs import find_input
from megalite.data.tables import Table, as_number, key
from megalite.files import csv_text, write_file
from megalite.inference.msa import Limits, mutant_score, read_alignment
from megalite.inference.mutants import Change, Mismatch, Mutant, likely_offset, parse_mutant, spearman
from megalite.inference.pictures import draw_variants
from megalite.messages import UserError, count, notice

_LETTERS = "ACDEFGHIKLMNPQRSTVWY"
_MUTANTS, _MEASURED = ("mutant", "mutation", "mutations", "variant"), ("dms_score", "fitness", "measured", "score")


def add_arguments(parser: Parser) -> None:
    add_model_arguments(parser, reads_text=True)
    parser.add_argument("alignment", metavar="ALIGNMENT", help="its query is the wild type")
    parser.add_argument("--mutants", metavar="CSV", help="a table with a column mutant (default: all single mutants)")
    parser.add_argument("--output", required=True, type=Path, metavar="CSV", help="the table, with a column score")
    parser.add_argument("--offset", type=int, default=0, help="the query's first residue has the number 1 + OFFSET")
    parser.add_argument("--measured", metavar="COLUMN", help="for Spearman's correlation (default: DMS_score)")
    add_flags(parser, Limits, {})


def run(args: Namespace) -> None:
    if args.output.suffix == ".png":
        raise UserError("--output names the table, and the picture goes beside it. Name one such as scores.csv.")
    alignment = read_alignment(args.alignment)
    header, rows, mutants = _read(args, alignment.query) if args.mutants else _singles(alignment.query, args.offset)
    measured = _measurements(header, rows, args.measured)
    positions = with_progress(sorted({change.place for one in mutants for change in one}), "masking")
    logs = load(args, "msa").masked_marginals(alignment, positions, **options(args, Limits))
    scores, grid = np.array([mutant_score(one, logs) for one in mutants]), np.full((20, len(alignment.query)), np.nan)
    for place in logs:  # one pass gives all of a position's substitutions
        grid[:, place] = [mutant_score([Change(alignment.query[place], place, new)], logs) for new in _LETTERS]
    if logs:
        picture = draw_variants(alignment.name, grid, _LETTERS, alignment.query, 1 + args.offset)
        write_file(args.output.with_suffix(".png"), picture)
    if "score" in map(key, header):
        notice("the table has a column score already: it is kept as input_score.")
    header = ["input_score" if key(name) == "score" else name for name in header]
    scored = ([*row, f"{score:.6f}"] for row, score in zip(rows, scores, strict=True))
    write_file(args.output, csv_text([[*header, "score"], *scored]))
    print(f"scored {count(len(rows), 'mutant')} at {count(len(logs), 'position')}, into {args.output} and its .png")
    if measured and (known := ~np.isnan(measured[1])).sum() > 1:
        print(f"Spearman with {measured[0]}: {spearman(scores[known], measured[1][known]):.3f} over {known.sum():,}")


def _singles(query: str, offset: int) -> tuple[list[str], list[list[str]], list[Mutant]]:
    names = [f"{old}{place + offset}{new}" for place, old in enumerate(query, 1) for new in _LETTERS if new != old]
    return ["mutant"], [[name] for name in names], [parse_mutant(name, query, offset) for name in names]


def _read(args: Namespace, query: str) -> tuple[list[str], list[list[str]], list[Mutant]]:
    table = Table(find_input(args.mutants), args.encoding, _MUTANTS)
    if not (lines := list(sound(table.lines()))):
        raise UserError(f"{args.mutants} has no mutant below its header. Add some, or drop --mutants.")
    header = table.header or ["mutant", *(f"column {number}" for number in range(2, table.width + 1))]
    column, mutants = next(list(map(key, header)).index(name) for name in _MUTANTS if name in map(key, header)), []
    for number, cells in lines:
        try:
            mutants.append(parse_mutant(cells[column], query, args.offset))
        except Mismatch as error:
            offset, share = likely_offset([cells[column] for _, cells in lines], query)
            mend = f"With --offset {offset}, the likely one, {share:.0%} of the table's positions match"
            mend += ", so mend this line" * (offset == args.offset)
            raise UserError(f"{args.mutants}, line {number}: {error}. {mend}.") from None
        except ValueError as error:
            hint = "" if table.header or number > lines[0][0] else " If it is a header, name its column mutant."
            raise UserError(f"{args.mutants}, line {number}: {error}.{hint}") from None
    return header, [cells for _, cells in lines], mutants


def _measurements(header: list[str], rows: list[list[str]], named: str | None) -> tuple[str, np.ndarray] | None:
    columns = {key(name): place for place, name in enumerate(header)}
    column = next((columns[name] for name in ([key(named)] if named else _MEASURED) if name in columns), None)
    if column is None and named:
        raise UserError(f"--measured {named} is no column of the table, which has {', '.join(header)}.")
    if column is None:
        return None
    values = np.array([as_number(row[column]) for row in rows])
    if missing := int(np.isnan(values).sum()):
        notice(f"{count(missing, 'mutant')} with no number in {header[column]}: left out of the correlation.")
    return header[column], values
