"""A fine-tuned model's figures: at each evaluation, and at the end in detail and beside a simple model's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megalite.files import csv_text, write_file
from megalite.messages import align, notice, require
from megalite.metrics import is_lower_better
from megalite.model.finetune.samples import LabelledSamples
from megalite.model.finetune.settings import ClassifierSettings
from megalite.model.finetune.tasks import make_task
from megalite.model.finetune.tasks.base import Labelled, Table
from megalite.training.callbacks import Callback, Run
from megalite.training.trainer import Evaluation


class _Scored(NamedTuple):
    labelled: Labelled
    outputs: np.ndarray


class ClassifierReports(Callback):
    def on_start(self, run: Run) -> None:
        self.task = make_task(run.settings[ClassifierSettings])
        self.criterion = self.task.criterion
        self.scored: dict[str, _Scored] = {}
        require("matplotlib", "plots")

    def on_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        assert isinstance(evaluation.dataset, LabelledSamples)
        samples = sorted(evaluation.outputs)
        labelled = evaluation.dataset.select(samples)
        outputs = np.vstack([evaluation.outputs[sample] for sample in samples])
        self.scored[evaluation.split] = _Scored(labelled, outputs)
        figures = self.task.compute_figures(labelled.truth, outputs)
        evaluation.metrics |= figures | {"examples": len(samples)}

        undefined = [name for name, value in figures.items() if math.isnan(value)]
        if undefined:
            notice(f"{' and '.join(undefined)}: undefined on the {evaluation.split} set, whose labels are all alike.")
        value = evaluation.metrics[self.criterion]
        evaluation.criterion = value if is_lower_better(self.criterion) else -value

    def on_end(self, run: Run) -> None:
        if run.stopping:
            return
        if "valid" in self.scored and run.datasets.valid is not None:
            with_best_weights = run.trainer.evaluate("valid", run.datasets.valid) if run.weights_iteration else None
            if with_best_weights:
                self.on_evaluation(run, with_best_weights)
            if run.folder and run.state.best and not run.settings.output.skip_train:
                notice(
                    f"the run's model is that of iteration {run.state.best}, the best by validation {self.criterion}."
                )
        for split in ("valid", "test"):
            if run.is_main and split in self.scored:
                self._report(run, split)

    def _report(self, run: Run, split: str) -> None:
        labelled, outputs = self.scored[split]
        details = self.task.describe(split, labelled.truth, outputs)
        header, *rows = details.table
        text = _to_text([[split, *header[1:]], *(rows[index] for index in details.shown)])
        if len(details.shown) < len(rows):
            text += f"\nthe commonest {len(details.shown)} of {len(rows):,} {details.name}"
        run.log_text(f"{split}/{details.name}", text)

        header, *rows = summary = self._compare(run, split)
        run.log_text(f"{split}/summary", _to_text([[split, *header[1:]], *rows]))
        if run.folder:
            write_file(run.folder / f"{split}_{details.name}.csv", csv_text(details.table))
            write_file(run.folder / f"{split}_summary.csv", csv_text(summary))
            for name, picture in details.pictures.items():
                write_file(run.folder / f"{split}_{name}.png", picture)
                run.log_picture(f"{split}/{name}", picture)

    def _compare(self, run: Run, split: str) -> Table:
        labelled, outputs = self.scored[split]
        figures = self.task.compute_figures(labelled.truth, outputs)
        table: Table = [["model", *figures], ["fine-tuned", *figures.values()]]
        train = run.datasets.train
        if isinstance(train, LabelledSamples):
            name, simple = self.task.run_baseline(train.select(range(train.num_items)), labelled)
            table.append([name, *self.task.compute_figures(labelled.truth, simple).values()])
        return table


def _to_text(table: Sequence[Sequence[object]]) -> str:
    def show(cell: object) -> str:
        if isinstance(cell, float):
            return "undefined" if math.isnan(cell) else f"{cell:.3f}"
        return f"{cell:,}" if isinstance(cell, int) else str(cell)

    return align([list(map(show, row)) for row in table])
