"""Fit the regression from a run's attention heads to contacts, on a few alignments with known structures."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from megalite.checkpoint.regression import Regression
from megalite.cli.contacts import add_protein_arguments, proteins
from megalite.cli.models import load, options
from megalite.config.flags import Parser
from megalite.inference.contacts import fit_regression
from megalite.inference.msa import Limits
from megalite.messages import count


def add_arguments(parser: Parser) -> None:
    add_protein_arguments(parser, needs_structures=True)


def run(args: Namespace) -> None:
    model, names = load(args, "msa"), []

    def examples() -> Iterator[Any]:
        for alignment, truth in proteins(args):
            if truth is not None:
                names.append(alignment.name)
                for window, features in model.contact_features(alignment, **options(args, Limits)):
                    yield features, truth[window, window]

    checkpoint = model.checkpoint
    Regression(*fit_regression(examples()), names).save(checkpoint.path.parent, checkpoint.state["iteration"])
    print(f"fitted on {count(len(names), 'protein')}; megalite contacts and export now use it for {checkpoint.path}")
