"""Fit the regression from a run's attention heads or pair track to contacts, on a few proteins with structures."""

from argparse import Namespace
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from megalite.checkpoint.regression import Regression
from megalite.cli.models import load
from megalite.cli.proteins import add_protein_arguments, read_proteins
from megalite.config.flags import Parser, pick
from megalite.inference.alignments import Limits
from megalite.inference.contacts import fit_regression
from megalite.inference.proteins import ReadsProteins
from megalite.messages import count


def add_arguments(parser: Parser) -> None:
    add_protein_arguments(parser, needs_structures=True)


def run(args: Namespace) -> None:
    model = load(args, ReadsProteins)
    names = []

    def make_examples() -> Iterator[tuple[Tensor, np.ndarray]]:
        for alignment, truth in read_proteins(args, model):
            if truth is not None:
                names.append(alignment.name)
                for window, features in model.contact_features(alignment, **pick(Limits, vars(args))):
                    yield features, truth[window, window]

    weights, bias = fit_regression(make_examples())
    checkpoint = model.checkpoint
    Regression(weights, bias, names).save(checkpoint.path.parent, checkpoint.state["iteration"])
    print(f"fitted on {count(len(names), 'protein')}; megalite contacts and export now use it for {checkpoint.path}")
