"""Predict each alignment's contacts: DIR/NAME.npy [L, L], a ranked DIR/NAME.csv, and DIR/NAME.png."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from megalite.checkpoint.regression import Regression
from megalite.cli.models import add_model_arguments, load, options
from megalite.config.flags import Parser, add_flags
from megalite.data.alignments import Alignment, find_alignments
from megalite.files import atomic_file, csv_text, write_file
from megalite.inference.contacts import RANGES, TOPS, mutual_information, precision, ranked_pairs
from megalite.inference.msa import Limits
from megalite.inference.pictures import draw_contacts
from megalite.inference.structures import Structures
from megalite.messages import UserError, count, notice

_FIGURES = [(reach, top) for reach in RANGES for top in TOPS]


def add_protein_arguments(parser: Parser, needs_structures: bool) -> None:
    add_model_arguments(parser)
    parser.add_argument("alignments", nargs="+", metavar="ALIGNMENT", help="files or folders")
    text = "PDB or mmCIF files, .npz maps, or folders of them, matched to the alignments by name"
    parser.add_argument("--structure", nargs="+", metavar="PATH", required=needs_structures, help=text)
    parser.add_argument("--chain", help="the structure's chain (default: the one most like the query)")
    add_flags(parser, Limits, {})


def add_arguments(parser: Parser) -> None:
    add_protein_arguments(parser, needs_structures=False)
    parser.add_argument("--output", required=True, type=Path, metavar="DIR", help="where the files go")


def proteins(args: Namespace) -> Iterator[tuple[Alignment, np.ndarray | None]]:
    """Each alignment, and its true contacts if it has any. One alignment and one structure need no matching names."""
    structures, alignments = args.structure and Structures(args.structure, args.chain), find_alignments(args.alignments)
    first, matched = list(islice(alignments, 2)), False
    for alignment in chain(first, alignments):
        only = structures and len(first) == 1 == len(structures.files)
        file = structures and (structures.files[0] if only else structures.find(alignment.name))
        if structures and not file:
            notice(f"no structure is named after {alignment.name}.")
        matched |= bool(file)
        yield alignment, structures.contacts(file, alignment.query) if file else None
    if structures and not matched:
        raise UserError(f"no file of --structure {args.structure[0]} is named after an alignment. Name them alike.")


def run(args: Namespace) -> None:
    model, judged, written = load(args, "msa"), {}, 0
    for alignment, truth in proteins(args):
        scores, query = model.contacts(alignment, **options(args, Limits)), alignment.query
        picture, stem = draw_contacts(alignment.name, scores, truth), args.output / alignment.name
        rows: list[list[object]] = [["i", "j", "residue_i", "residue_j", "score", *["contact"] * (truth is not None)]]
        for i, j in zip(*ranked_pairs(scores), strict=True):
            known = [] if truth is None else ["" if np.isnan(truth[i, j]) else int(truth[i, j])]
            rows.append([i + 1, j + 1, query[i], query[j], f"{scores[i, j]:.7g}", *known])
        with atomic_file(Path(f"{stem}.npy")) as array, atomic_file(Path(f"{stem}.png")) as image:
            np.save(array, scores)
            image.write(picture)
            write_file(Path(f"{stem}.csv"), csv_text(rows))
        written += 1
        if truth is not None:
            maps = scores, mutual_information(alignment.rows)
            figures = [[precision(one, truth, reach, TOPS[top]) for reach, top in _FIGURES] for one in maps]
            judged[alignment.name] = np.array(figures)
    print(f"wrote the .npy, .csv and .png of {count(written, 'alignment')} to {args.output}")
    if judged:
        _summarize(judged, Regression.of(model.checkpoint).fitted_on or [], args.output)


def _summarize(judged: dict[str, np.ndarray], fitted_on: list[str], folder: Path) -> None:
    seen = {name for name in judged if Path(name).name in fitted_on or name in fitted_on}
    if seen:
        notice(f"the regression was fitted on {count(len(seen), 'protein')} here, which no mean includes.")
    fair = [figures for name, figures in judged.items() if name not in seen]
    mean = np.ma.masked_invalid(fair).mean(0).filled(np.nan) if fair else None
    if len(judged) > 1:
        header = [f"{who}{reach} {top}" for who in ("", "MI ") for reach, top in _FIGURES]
        rows = [[name, name in seen, *figures.round(4).ravel()] for name, figures in judged.items()]
        rows += [] if mean is None else [["mean", "", *mean.round(4).ravel()]]
        write_file(path := folder / "precision.summary.csv", csv_text([["name", "fitted on", *header], *rows]))
        print(f"wrote each protein's precision to {path}")
    title, shown = next(iter(judged.items())) if len(judged) == 1 else (f"mean of {len(fair)}", mean)
    if shown is not None:
        print(f"precision, {title} (in brackets: mutual information with APC)")
        print(" " * 8 + "".join(f"{top:>16}" for top in TOPS))
        for reach, (ours, theirs) in zip(RANGES, shown.reshape(2, len(RANGES), -1).swapaxes(0, 1), strict=True):
            print(f"{reach:8}" + "".join(f"{a:8.3f} ({b:.3f})" for a, b in zip(ours, theirs, strict=True)))
