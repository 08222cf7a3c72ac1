"""What each model reports beside its loss: contact precision, sample replies, and a classifier's figures."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from megalite.data.alignments import Alignment
from megalite.data.samples import pack_tokens
from megalite.data.sources import tokenizer_of
from megalite.files import csv_text, write_file
from megalite.inference import classes
from megalite.inference.contacts import precision
from megalite.inference.generation import Sampling
from megalite.inference.msa import corrected, pack_window
from megalite.inference.pictures import draw_confusion, draw_contacts
from megalite.inference.structures import Structures
from megalite.keys import derive_key
from megalite.messages import UserError, is_rank_0, notice, require
from megalite.model.collector import Collector
from megalite.mpu.grid import get_grid
from megalite.training.hooks import Hooks
from megalite.training.trainer import Evaluation


class ContactReports(Hooks):
    """`--valid-structures`: long-range precision at L of the heads' mean, from each alignment's first rows."""

    def start(self, *arguments: Any) -> None:
        super().start(*arguments)
        self.known: list[tuple[int, np.ndarray]] = []  # this replica's items, and their true contacts
        if path := self.config.valid_structures:
            require("matplotlib", "plots")
            structures, data, axis = Structures([path]), self.valid_data, get_grid().data
            found = [(i, file) for i in range(data.num_items if data else 0) if (file := structures.find(data.name(i)))]
            if not found:
                raise UserError(
                    f"--valid-structures {path} has no file named after a validation alignment. Check both."
                )
            self.known = [
                (i, structures.contacts(file, self._item(i).query)) for i, file in found[axis.rank :: axis.size]
            ]

    def _item(self, index: int) -> Alignment:
        part, index = self.valid_data.locate(index)
        return Alignment(part.name(index), part.alignment(index))

    def judge(self, split: str, dataset: Any, evaluation: Evaluation) -> dict[str, float]:
        if split != "valid" or not self.config.valid_structures:
            return {}
        config, grid, results = self.config, get_grid(), []
        for index, truth in self.known:
            name, rows = self._item(index)
            width = min(rows.shape[1], config.max_position_embeddings - 1)
            depth = min(config.max_aligns, max(config.max_tokens // (width + 1), 32))
            with Collector.recording() as maps:
                self.trainer.encode(pack_window(rows[:depth], slice(0, width), config).to(grid.device))
            scores = grid.model.all_reduce(corrected(torch.cat(maps).float()[:, 1:, 1:]).sum(0)).cpu().numpy()
            results.append(precision(scores, truth[:width, :width]))
            if len(results) == 1:
                self.monitor.picture("valid/contacts", lambda: draw_contacts(name, scores, truth[:width, :width]))  # noqa: B023
        every = [one for part in grid.data.gather_objects(results) for one in part if not np.isnan(one)]
        return {"contact precision": float(np.mean(sorted(every)))} if every else {}


class SampleReplies(Hooks):
    """`--sample-interval`. Each token is a whole pass through the pipeline, which suits any layout."""

    def start(self, *arguments: Any) -> None:
        super().start(*arguments)
        if self.config.sample_interval and self.valid_data is None:
            raise UserError("--sample-interval takes its prompts from the validation set. Give one, or drop the flag.")

    def after_step(self) -> None:
        config, grid = self.config, get_grid()
        if not config.sample_interval or config.iteration % config.sample_interval:
            return
        key, tokenizer = derive_key(config.seed, "sample", config.iteration), tokenizer_of(config)
        part, index = self.valid_data.locate(key % self.valid_data.num_items)
        (prompt, truth), sampling = part.prompt_and_reply(index), Sampling(top_p=0.9, seed=key >> 1)
        text, dice = list(prompt), sampling.dice()
        while len(text) <= min(config.seq_length, len(prompt) + 32):
            batch = pack_tokens({"tokens": [np.array(text)]}, [np.array([-1] * (len(text) - 1) + [0])])
            states, token = self.trainer.encode(batch.to(grid.device)), None
            if states is not None:
                with torch.no_grad():
                    token = sampling.pick(self.trainer.stages[-1].logits(states)[0].nan_to_num(), [], tokenizer, dice)
            if (token := grid.model.gather_objects(token)[-1]) == tokenizer.eos:
                break
            text.append(token)
        parts = {"prompt": prompt[: len(prompt) - config.dialogue], "model": text[len(prompt) :], "truth": truth}
        lines = [f"{name:>7}: {tokenizer.detokenize(ids)!r}" for name, ids in parts.items()]
        self.monitor.text("samples", "\n".join([f"sample at iteration {config.iteration}", *lines]))


class ClassifierReports(Hooks):
    keeps_best = True

    def start(self, *arguments: Any) -> None:
        super().start(*arguments)
        self.counts: dict[str, np.ndarray] = {}
        if self.config.save:
            require("matplotlib", "plots")
        if self.config.select_by in ("auroc", "auprc") and len(self.config.labels or []) != 2:
            raise UserError(f"--select-by {self.config.select_by} needs two classes. Choose another figure.")

    def judge(self, split: str, dataset: Any, evaluation: Evaluation) -> dict[str, float]:
        samples = sorted(evaluation.outputs)
        truth = np.array([dataset[sample]["label"] for sample in samples])
        probabilities = np.array([evaluation.outputs[sample] for sample in samples])
        self.counts[split] = classes.confusion(truth, probabilities)
        return classes.figures(truth, probabilities)

    def criterion(self, scores: dict[str, float], loss: float) -> float:
        named = {name.lower().removeprefix("macro "): value for name, value in scores.items()}
        return loss if self.config.select_by == "loss" else -named.get(self.config.select_by, np.nan)

    def at_end(self, best: int) -> None:
        config = self.config
        if "valid" in self.counts and best != config.iteration and (again := self.trainer.evaluate(self.valid_data)):
            self.judge("valid", self.valid_data, again)
        if "valid" in self.counts and config.save and config.trains:
            notice(f"the run's model is that of iteration {best}, the best by validation {config.select_by}.")
        for split, counts in sorted(self.counts.items(), reverse=True) if is_rank_0() else []:
            labels, columns = config.labels or [], classes.by_class(counts)
            rows = [[label, *(one[i].item() for one in columns.values())] for i, label in enumerate(labels)]
            width = max(map(len, [split, *labels]))
            lines = [f"{split:<{width}}" + "".join(f"{name:>11}" for name in columns)]
            for label, size, *shares in rows:
                lines.append(f"{label:<{width}}{size:>11,}" + "".join(f"{share:>11.3f}" for share in shares))
            self.monitor.text(f"{split}/classes", "\n".join(lines))
            if config.save:
                picture = draw_confusion(f"{split}: accuracy {counts.trace() / counts.sum():.3f}", counts, labels)
                write_file(Path(config.save, f"{split}_classes.csv"), csv_text([["label", *columns], *rows]))
                write_file(Path(config.save, f"{split}_confusion.png"), picture)
