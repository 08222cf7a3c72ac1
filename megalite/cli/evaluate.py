"""Judge a protein model on many inputs, beside DCA and column frequencies. Under torchrun, the ranks share them."""

import dataclasses
import json
import os
import re
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import torch
from torch.distributed import Store

from megalite.cli.models import load
from megalite.cli.proteins import add_protein_arguments, list_proteins
from megalite.config.flags import Parser, flag_name, pick
from megalite.evaluation.judging import Judge, TableOptions, Verdict
from megalite.evaluation.matching import Matcher
from megalite.evaluation.page import MOST_PICTURES, make_page
from megalite.evaluation.summary import Mean, compute_means, tabulate_assays, tabulate_inputs, tabulate_means
from megalite.files import csv_text, write_file
from megalite.formats.numbers import DECIMAL_MARKS
from megalite.inference.alignments import Limits
from megalite.inference.proteins import ReadsProteins
from megalite.kernels.device import wants_gpu
from megalite.messages import UserError, align, count, notice, require
from megalite.training.job import connect, share_cores

_MOST_LISTED = 10  # names on the screen. The page has them all.


def add_arguments(parser: Parser) -> None:
    add_protein_arguments(parser, needs_structures=False, reads_text=True)
    text = "tables of measured mutants, or folders of them, matched to the inputs by name"
    parser.add_argument("--mutants", nargs="+", metavar="PATH", help=text)
    parser.add_argument("--measured", metavar="COLUMN", help="of those tables (default: DMS_score)")
    parser.add_argument("--decimal-mark", choices=DECIMAL_MARKS, help="of the measurements (default: detected)")
    parser.add_argument("--output", required=True, type=Path, metavar="DIR", help="the same command goes on there")


def run(args: Namespace) -> None:
    require("matplotlib", "plots")
    store = connect()
    rank = int(os.environ.get("RANK", 0))
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if wants_gpu(args.device):
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    share_cores()

    matcher = Matcher(args.structure, args.chain, args.mutants)
    model = load(args, ReadsProteins)
    tables = TableOptions(args.encoding, args.measured, args.decimal_mark)
    judge = Judge(
        model, pick(Limits, vars(args)), tables, args.output / "inputs", f"{args.precision} {model.device.type}"
    )
    lacking: dict[str, list[str]] = {"structure": [], "assay": []}
    _hand_in(store, _judge_own_inputs(args, judge, matcher, lacking, rank, ranks), rank)
    if rank > 0:
        return

    verdicts = _collect(store, ranks)
    if not any(verdict.figures for verdict in verdicts):
        raise UserError(verdicts[0].errors[0])
    if judge.recalled:
        notice(f"the figures of {count(judge.recalled, 'input')} were in {args.output} already.")
    unmatched = {f"no {kind} is named after": names for kind, names in lacking.items()}
    unmatched["no input is named after"] = [file.name for file in matcher.unused]
    _report(args, model, verdicts, {what: names for what, names in unmatched.items() if names})


def _judge_own_inputs(
    args: Namespace, judge: Judge, matcher: Matcher, lacking: dict[str, list[str]], rank: int, ranks: int
) -> Iterator[tuple[int, Verdict]]:
    """Every rank reads and matches them all, which is quick beside the model."""
    proteins = list_proteins(args.inputs, args, judge.model)
    first_two = list(islice(proteins, 2))
    pictures = Counter[str]()
    for number, protein in enumerate(chain(first_two, proteins)):
        is_mine = number % ranks == rank
        if isinstance(protein, UserError):
            if is_mine:
                yield number, Verdict(_name_place(protein), errors=[str(protein)])
            continue
        evidence = matcher.match(protein.name, is_only_input=len(first_two) == 1)
        if args.structure and not evidence.structure:
            lacking["structure"].append(protein.name)
        if args.mutants and not evidence.assays:
            lacking["assay"].append(protein.name)
        if is_mine:
            verdict = judge.judge(protein, evidence)
            print(f"{number + 1}. {protein.name}: {_describe(verdict)}", flush=True)
            for caption in list(verdict.pictures):
                kind = caption.split()[0]
                pictures[kind] += 1
                if pictures[kind] > MOST_PICTURES:
                    del verdict.pictures[caption]
            yield number, verdict


def _hand_in(store: Store, verdicts: Iterator[tuple[int, Verdict]], rank: int) -> None:
    """One by one, since the store takes no value over 8 MiB."""
    total = 0
    for number, verdict in verdicts:
        store.set(f"verdict/{number}", json.dumps(dataclasses.asdict(verdict)))
        total += 1
    store.set(f"verdicts of/{rank}", str(total))


def _collect(store: Store, ranks: int) -> list[Verdict]:
    totals = [f"verdicts of/{rank}" for rank in range(ranks)]
    while not store.check(totals):  # a wait of the store's own would time out
        time.sleep(0.1)
    numbers = range(sum(int(store.get(key)) for key in totals))
    return [Verdict(**json.loads(store.get(f"verdict/{number}"))) for number in numbers]


def _name_place(error: UserError) -> str:
    """A message starts with its file."""
    return Path(re.split(r", |: | is | has ", str(error))[0]).name.partition(".")[0]


def _describe(verdict: Verdict) -> str:
    shown = [name for name in ("perplexity", "precision", "spearman") if name in verdict.figures]
    return ", ".join(f"{name} {verdict.figures[name]:.3f}" for name in shown) or "not judged"


def _report(args: Namespace, model: ReadsProteins, verdicts: list[Verdict], unmatched: dict[str, list[str]]) -> None:
    errors = [error for verdict in verdicts for error in verdict.errors]
    for error in errors:
        notice(f"left out: {error}")
    for what, names in unmatched.items():
        more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
        notice(f"{what} {', '.join(names[:_MOST_LISTED])}{more}.")
    seen = sum(verdict.is_fitted_on for verdict in verdicts)
    if seen and args.structure:
        notice(f"the regression was fitted on {count(seen, 'protein')} here, which no mean of precision includes.")

    means = compute_means(verdicts)
    tables = {"Means": tabulate_means(means), "Inputs": tabulate_inputs(verdicts)}
    write_file(args.output / "summary.csv", csv_text(tables["Inputs"]))
    write_file(args.output / "means.csv", csv_text([Mean._fields, *means.values()]))
    assays = tabulate_assays(verdicts)
    write_file(args.output / "assays.csv", csv_text(assays))
    if any(len(verdict.assays) > 1 for verdict in verdicts):
        tables["Assays"] = assays

    limits = " ".join(f"{flag_name(name)} {value}" for name, value in pick(Limits, vars(args)).items())
    rows = "the rows that the model got" if model.reads_rows else "the alignment's rows, and the model its query alone"
    about = f"{count(len(verdicts), 'input')}{f', with {limits}' if limits else ''}. The yardsticks get {rows}."
    problems = [*errors, *(f"{what} {', '.join(names)}." for what, names in unmatched.items())]
    write_file(args.output / "report.html", make_page(str(model.checkpoint.path), about, tables, problems, verdicts))
    print(align(tables["Means"]))
    print(f"wrote summary.csv, means.csv, assays.csv and report.html to {args.output}")
