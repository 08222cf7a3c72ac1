"""One input's figures and pictures. They are kept in a file, so that a later start need not work them out again."""

import base64
import dataclasses
import hashlib
import json
import math
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

import megalite
from megalite.checkpoint.manifest import MANIFEST
from megalite.checkpoint.regression import Regression
from megalite.evaluation.matching import Evidence
from megalite.files import write_file
from megalite.formats.alignments import Alignment
from megalite.formats.inputs import Input
from megalite.formats.mutants import Assay
from megalite.formats.structures import Match, read_contacts
from megalite.inference.assays import correlate
from megalite.inference.contacts import BETWEEN, precision
from megalite.inference.pictures import Scatter, draw_contacts, draw_scatters
from megalite.inference.proteins import LogProbabilities, ReadsProteins, list_positions, score_mutant
from megalite.inference.yardsticks import column_frequencies, mean_field_dca
from megalite.messages import UserError


@dataclass
class Verdict:
    name: str
    figures: dict[str, float] = field(default_factory=dict)  # by the columns of summary.csv, where each applies
    assays: dict[str, dict[str, float]] = field(default_factory=dict)  # the same for each of its assays
    pictures: dict[str, str] = field(default_factory=dict)  # by caption, PNG in base64
    errors: list[str] = field(default_factory=list)
    is_fitted_on: bool = False  # the contact regression has seen its structure


@dataclass(frozen=True)
class TableOptions:
    encoding: str | None
    measured: str | None
    decimal_mark: str | None


class Judge:
    def __init__(
        self, model: ReadsProteins, limits: dict[str, Any], tables: TableOptions, folder: Path, form: str
    ) -> None:
        """`form` tells apart the ways to run the model that give other figures, such as its precisions."""
        self.model = model
        self.limits = limits
        self.tables = tables
        self.folder = folder
        self.regression = Regression.of(model.checkpoint)
        weights = (model.checkpoint.path / MANIFEST).read_text()
        self.setting = repr((megalite.__version__, weights, self.regression, sorted(limits.items()), tables, form))
        self.recalled = 0

    def judge(self, protein: Alignment, evidence: Evidence) -> Verdict:
        """A verdict with an error is not kept, so the next start tries again."""
        path = self.folder / f"{self._digest(protein, evidence)}.json"
        with suppress(OSError, ValueError, TypeError):
            verdict = Verdict(**json.loads(path.read_bytes()))
            self.recalled += 1
            return verdict
        verdict = Verdict(protein.name, is_fitted_on=self.regression.has_seen(protein.name))
        try:
            self._fill(verdict, protein, evidence)
        except (torch.OutOfMemoryError, MemoryError):
            verdict.errors.append(f"{protein.name}: out of memory. Lower --max-rows or --max-columns.")
        if not verdict.errors:
            write_file(path, json.dumps(dataclasses.asdict(verdict)))
        return verdict

    def _digest(self, protein: Alignment, evidence: Evidence) -> str:
        chain = evidence.structure.chain if evidence.structure else None
        about = self.setting, protein.name, protein.rows.shape, protein.chain_lengths, protein.first_number, chain
        digest = hashlib.sha256(repr(about).encode() + protein.rows.tobytes())
        for file in evidence.files:
            with suppress(UserError):  # judging will report it
                digest.update(file.name.encode() + file.read())
        return digest.hexdigest()[:24]

    def _fill(self, verdict: Verdict, protein: Alignment, evidence: Evidence) -> None:
        loss = self.model.masked_loss(protein, **self.limits)
        rows = self.model.find_yardstick_rows(protein, **self.limits)
        verdict.figures |= {"length": rows.shape[1], "rows": len(rows), "loss": loss, "perplexity": math.exp(loss)}
        if evidence.structure:
            try:
                self._add_contacts(verdict, protein, rows, evidence.structure)
            except UserError as error:
                verdict.errors.append(str(error))

        logs: LogProbabilities = {}  # shared by its assays
        frequencies = dict(enumerate(column_frequencies(rows))) if evidence.assays and len(rows) > 1 else None
        for assay in evidence.assays:
            try:
                self._add_assay(verdict, protein, assay, logs, frequencies)
            except UserError as error:
                verdict.errors.append(str(error))
        for name in ("spearman", "spearman_frequencies"):
            values = [figures[name] for figures in verdict.assays.values() if name in figures]
            if values:
                verdict.figures[name] = float(np.mean(values))

    def _add_contacts(self, verdict: Verdict, protein: Alignment, rows: np.ndarray, structure: Match) -> None:
        truth = read_contacts(structure, protein.query, protein.chain_lengths)
        scores = self.model.contacts(protein, **self.limits)
        for ending, own in (("", scores), ("_dca", mean_field_dca(rows))):
            for name, reach in (("precision", "long"), ("precision_between", BETWEEN)):
                figure = math.nan if own is None else precision(own, truth, reach, chains=protein.chains)
                if not math.isnan(figure):
                    verdict.figures[name + ending] = figure
        verdict.pictures["contacts"] = _encode(draw_contacts(protein.title, scores, truth, protein.chains))

    def _add_assay(
        self,
        verdict: Verdict,
        protein: Alignment,
        source: Input,
        logs: LogProbabilities,
        frequencies: LogProbabilities | None,
    ) -> None:
        assay = Assay.read(source, self.tables.encoding, protein, None)
        measured = assay.find_measurements(self.tables.measured, self.tables.decimal_mark)
        if measured is None:
            raise UserError(f"{source.path} has no column DMS_score. Name the measurements with --measured.")
        _, measurements = measured
        new_positions = [position for position in list_positions(assay.mutants) if position not in logs]
        logs |= self.model.masked_marginals(protein, new_positions, **self.limits)
        scores = np.array([score_mutant(mutant, logs) for mutant in assay.mutants])

        known = ~np.isnan(measurements)
        figures = {"mutants": int(known.sum()), "spearman": correlate(scores, measurements)}
        if math.isnan(figures["spearman"]):
            raise UserError(f"{source.path}: Spearman needs two different measurements and scores. Add mutants.")
        if frequencies:
            counted = np.array([score_mutant(mutant, frequencies) for mutant in assay.mutants])
            figures["spearman_frequencies"] = correlate(counted, measurements)
        verdict.assays[source.stem] = {name: value for name, value in figures.items() if not math.isnan(value)}
        scatter = Scatter(f"{source.stem}: Spearman {figures['spearman']:.3f}", measurements[known], scores[known])
        verdict.pictures[f"assay {source.stem}"] = _encode(draw_scatters([scatter], same_units=False))


def _encode(png: bytes) -> str:
    return base64.b64encode(png).decode()
