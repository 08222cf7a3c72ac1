"""Predict each protein's contacts: DIR/NAME.npy [L, L], a ranked DIR/NAME.csv, and DIR/NAME.png."""

import os
from argparse import Namespace
from pathlib import Path

import numpy as np

from megalite.checkpoint.regression import Regression
from megalite.cli.models import load
from megalite.cli.proteins import add_protein_arguments, read_proteins
from megalite.config.flags import Parser, pick
from megalite.files import as_relative_path, atomic_file, csv_text, write_file
from megalite.formats.alignments import Alignment
from megalite.inference.alignments import Limits
from megalite.inference.contacts import BETWEEN, RANGES, TOPS, precision, rank_pairs
from megalite.inference.pictures import draw_contacts
from megalite.inference.proteins import ReadsProteins
from megalite.inference.yardsticks import mean_field_dca, mutual_information
from megalite.messages import UserError, count, notice

_FIGURES = [(reach, top) for reach in (*RANGES, BETWEEN) for top in TOPS]
_METHODS = ("", "MI ", "DCA ")  # the model, and the yardsticks
_ROWS_AT_ONCE = 1 << 16


def add_arguments(parser: Parser) -> None:
    add_protein_arguments(parser, needs_structures=False)
    parser.add_argument("--output", required=True, type=Path, metavar="DIR", help="where the files go")


def run(args: Namespace) -> None:
    if os.path.realpath(args.output) in map(os.path.realpath, args.structure or []):
        raise UserError(
            f"--output {args.output} is also --structure, where a prediction would be taken for the truth. Choose "
            "another --output."
        )
    model = load(args, ReadsProteins)
    limits = pick(Limits, vars(args))
    precisions = {}  # by protein, `[methods, figures]`
    written = 0
    for alignment, truth in read_proteins(args, model):
        scores = model.contacts(alignment, **limits)
        _write_prediction(args.output / as_relative_path(alignment.name), alignment, scores, truth)
        written += 1
        if truth is not None:
            rows = model.find_yardstick_rows(alignment, **limits)
            maps = scores, mutual_information(rows) if len(rows) > 1 else None, mean_field_dca(rows)
            precisions[alignment.name] = np.array([_judge(one, truth, alignment.chains) for one in maps])
    print(f"wrote the .npy, .csv and .png of {count(written, 'protein')} to {args.output}")
    if precisions:
        _summarize(precisions, Regression.of(model.checkpoint), args.output)


def _judge(scores: np.ndarray | None, truth: np.ndarray, chains: np.ndarray) -> list[float]:
    if scores is None:
        return [np.nan] * len(_FIGURES)
    return [precision(scores, truth, reach, TOPS[top], chains) for reach, top in _FIGURES]


def _write_prediction(stem: Path, alignment: Alignment, scores: np.ndarray, truth: np.ndarray | None) -> None:
    picture = draw_contacts(alignment.title, scores, truth, alignment.chains)
    query = alignment.query
    header = ["i", "j", "residue_i", "residue_j", "score"]

    def make_row(i: int, j: int) -> list[object]:
        row: list[object] = [i + 1, j + 1, query[i], query[j], f"{scores[i, j]:.7g}"]
        return row if truth is None else [*row, "" if np.isnan(truth[i, j]) else int(truth[i, j])]

    with (
        atomic_file(Path(f"{stem}.npy")) as array,
        atomic_file(Path(f"{stem}.png")) as image,
        atomic_file(Path(f"{stem}.csv")) as table,
    ):
        np.save(array, scores)
        image.write(picture)
        table.write(csv_text([header if truth is None else [*header, "contact"]]).encode())
        pairs = np.stack(rank_pairs(scores), 1)
        for start in range(0, len(pairs), _ROWS_AT_ONCE):
            table.write(csv_text(make_row(i, j) for i, j in pairs[start : start + _ROWS_AT_ONCE].tolist()).encode())


def _summarize(precisions: dict[str, np.ndarray], regression: Regression, folder: Path) -> None:
    seen = set(filter(regression.has_seen, precisions))
    if seen:
        notice(f"the regression was fitted on {count(len(seen), 'protein')} here, which no mean includes.")
    if len(precisions) == 1:
        _print_figures(*next(iter(precisions.items())))
        return

    def as_cells(figures: np.ndarray) -> list[object]:
        return ["" if np.isnan(figure) else figure for figure in figures.round(4).ravel()]

    header = [f"{who}{reach} {top}" for who in _METHODS for reach, top in _FIGURES]
    rows = [[name, name in seen, *as_cells(figures)] for name, figures in precisions.items()]
    unseen = [figures for name, figures in precisions.items() if name not in seen]
    mean = np.ma.masked_invalid(unseen).mean(0).filled(np.nan) if unseen else None
    if mean is not None:
        rows.append(["mean", "", *as_cells(mean)])
    path = folder / "precision.summary.csv"
    write_file(path, csv_text([["name", "fitted on", *header], *rows]))
    print(f"wrote each protein's precision to {path}")
    if mean is not None:
        _print_figures(f"mean of {len(unseen)}", mean)


def _print_figures(title: str, figures: np.ndarray) -> None:
    ours, _, dca = figures.reshape(len(_METHODS), -1, len(TOPS))
    print(f"precision, {title}{'' if np.isnan(dca).all() else ' (in brackets: DCA on the same rows)'}")
    print(" " * 8 + "".join(f"{top:>8}{'':8}" for top in TOPS).rstrip())
    for reach, own, theirs in zip((*RANGES, BETWEEN), ours, dca, strict=True):
        cells = (
            f"{one:8.3f}" + ("" if np.isnan(other) else f" ({other:.3f})")
            for one, other in zip(own, theirs, strict=True)
        )
        if not np.isnan(own).all():
            print(f"{reach:8}" + "".join(cell.ljust(16) for cell in cells).rstrip())
