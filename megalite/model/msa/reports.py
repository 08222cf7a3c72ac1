"""Contact precision at each validation."""

from typing import NamedTuple

import numpy as np
import torch

from megalite.data.samples import Samples
from megalite.formats.proteins import to_letters
from megalite.formats.structures import Structures, read_contacts
from megalite.inference.contacts import precision, symmetrize_with_apc
from megalite.inference.pictures import draw_contacts
from megalite.inference.proteins import Piece
from megalite.messages import UserError, require
from megalite.model.msa.samples import MSASamples, pack_window
from megalite.model.msa.settings import MSASettings
from megalite.mpu.grid import get_grid
from megalite.nn.recording import recording_attention
from megalite.training.callbacks import Callback, Run
from megalite.training.trainer import Evaluation

_LEAST_ROWS = 32


class _Protein(NamedTuple):
    name: str
    rows: np.ndarray
    chains: np.ndarray
    contacts: np.ndarray


class ContactReports(Callback):
    """`--valid-structures`: long-range precision at L of the heads' mean, from each alignment's first rows."""

    def on_start(self, run: Run) -> None:
        self.proteins: list[_Protein] = []  # this replica's
        path = run.settings[MSASettings].valid_structures
        if not path:
            return
        require("matplotlib", "plots")
        structures = Structures([path])
        valid = run.datasets.valid
        items = [valid.locate(index) for index in range(valid.num_items)] if isinstance(valid, Samples) else []
        matches = [(part, index, structures.find(part.name(index))) for part, index in items]
        matches = [match for match in matches if match[-1]]
        if not matches:
            raise UserError(f"--valid-structures {path} has no file named after a validation alignment. Check both.")
        replicas = get_grid().data
        for part, index, match in matches[replicas.rank :: replicas.size]:
            assert isinstance(part, MSASamples) and match
            rows = part.whole_alignment(index)
            chains = part.chains(index)
            contacts = read_contacts(match, to_letters(rows[0]), np.bincount(chains).tolist())
            self.proteins.append(_Protein(part.name(index), rows, chains, contacts))

    def on_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        if evaluation.split != "valid" or not run.settings[MSASettings].valid_structures:
            return
        precisions = []
        for protein in self.proteins:
            scores = _predict(run, protein.rows, protein.chains)
            truth = protein.contacts[: len(scores), : len(scores)]
            chains = protein.chains[: len(scores)]
            precisions.append(precision(scores, truth, chains=chains))
            if run.is_main and run.folder and len(precisions) == 1:
                run.log_picture("valid/contacts", draw_contacts(protein.name, scores, truth, chains))
        every = [one for theirs in get_grid().data.gather_objects(precisions) for one in theirs if not np.isnan(one)]
        if every:
            evaluation.metrics["contact precision"] = float(np.mean(sorted(every)))  # sorted: alike on any layout


def _predict(run: Run, rows: np.ndarray, chains: np.ndarray) -> np.ndarray:
    grid = get_grid()
    msa = run.settings[MSASettings]
    width = min(rows.shape[1], run.settings.network.max_position_embeddings - 1)
    depth = min(msa.max_aligns, max(msa.max_tokens // (width + 1), _LEAST_ROWS))
    with recording_attention() as maps:
        run.trainer.encode(pack_window(Piece(rows[:depth], slice(0, width), chains), run.settings).to(grid.device))
    own_heads = symmetrize_with_apc(torch.cat(maps).float()[:, -width:, -width:]).sum(0)  # without any [CLS]
    return grid.model.all_reduce(own_heads).cpu().numpy()
