"""The network: the two tracks' first states, the layers, and the head."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalite.config.args import Config, settings_of
from megalite.config.groups import NetworkSettings
from megalite.config.settings import Settings
from megalite.data.samples import Packed
from megalite.formats.proteins import MASK, PAD, TOKENS
from megalite.messages import UserError
from megalite.model.finetune.network import ADAPTER_FLAGS, ALIGNMENT_TASK_FLAGS, FineTunedStage
from megalite.model.msa.settings import MSASettings
from megalite.model.pairformer.context import PairContext, Tracks
from megalite.model.pairformer.costs import PairformerCosts
from megalite.model.pairformer.layers import PairformerLayer
from megalite.model.pairformer.settings import CHOICE, LETTERS, PairformerSettings, count_contact_layers
from megalite.mpu.data import to_device
from megalite.mpu.grid import get_grid
from megalite.mpu.mappings import sum_over_context
from megalite.nn.blocks import Norm
from megalite.nn.context import select
from megalite.nn.linear import make_dense
from megalite.nn.stage import Stage

ALPHABET = [*LETTERS, TOKENS[PAD], TOKENS[MASK]]
OWN_IDS = [ALPHABET.index(token if token in ALPHABET else "X") for token in TOKENS]

# The published table has 139 rows. One run of them is by distance, three are always added, and the rest are unused.
_TABLE_ROWS = 139
_REACH = 32
_BY_DISTANCE = slice(66, 66 + 2 * _REACH + 1)
_ALWAYS = (32, 132, 138)
_CHAIN_GAP = 100


class PairEmbedding(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.table = nn.Parameter(0.5 * torch.randn(_TABLE_ROWS, size))
        self.bond = nn.Parameter(0.5 * torch.randn(1, size))

    def forward(self, widths: Sequence[int], chains: Tensor | None) -> Tensor:
        device = self.table.device
        columns = to_device(np.concatenate([np.arange(width) for width in widths]), device)
        indices = columns if chains is None else columns + _CHAIN_GAP * chains
        kinds = []
        for own_columns, own_indices in zip(columns.split(list(widths)), indices.split(list(widths)), strict=True):
            distances = (own_indices[:, None] - own_indices).clamp(-_REACH, _REACH) + _REACH
            kinds.append((2 * distances + ((own_columns[:, None] - own_columns).abs() == 1)).flatten())
        by_distance = self.table[_BY_DISTANCE] + sum(self.table[row] for row in _ALWAYS)
        return F.embedding(torch.cat(kinds), torch.stack([by_distance, by_distance + self.bond], 1).flatten(0, 1))


class GatedHead(nn.Module):
    def __init__(self, network: NetworkSettings) -> None:
        super().__init__()
        self.norm = Norm(network)
        self.dense = make_dense(network, 2 * network.hidden_size)
        self.out_norm = Norm(network)
        self.out = make_dense(network, len(LETTERS))

    def forward(self, x: Tensor) -> Tensor:
        up, gate = self.dense(self.norm(x)).chunk(2, dim=1)
        return self.out(self.out_norm(up * F.silu(gate))).float()


class ContactHead(nn.Module):
    """The published model's, which `import` and `export` carry along. `contacts` reads the run's regression."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(size)
        self.weight = nn.Parameter(torch.zeros(1, size))
        self.bias = nn.Parameter(torch.zeros(1))
        self.requires_grad_(False)


class PairformerStage(Stage):
    """Whichever part of the model this rank holds. It takes the MSA Transformer's packed batches."""

    kind: ClassVar[str | None] = "pairformer"
    shape_flags: ClassVar[tuple[str, ...]] = (
        "architecture",
        "num_layers",
        "hidden_size",
        "pair_size",
        "ffn_hidden_size",
        "num_attention_heads",
        "layernorm_epsilon",
    )
    task_flags: ClassVar[tuple[str, ...]] = ("max_length", "max_tokens", "max_aligns", "query_bias")
    head_flags: ClassVar[tuple[str, ...]] = ("query_bias",)
    lasting_flags = ("query_bias",)
    compiles_layers = True
    predicts_tokens: ClassVar[bool] = True

    own_ids: Tensor

    def __init__(self, *, config: Config | Settings | None = None) -> None:
        settings = settings_of(config)
        if settings[PairformerSettings].architecture != CHOICE["architecture"]:
            settings = settings.resolve_with(**CHOICE)
        if settings[MSASettings].attention_save:
            raise UserError("--attention-save is for the MSA Transformer. For a Pairformer, use megalite contacts.")
        super().__init__(settings)
        network = settings.network
        size = settings[PairformerSettings].pair_size
        self.costs = PairformerCosts(settings)
        self.register_buffer("own_ids", torch.tensor(OWN_IDS), persistent=False)
        if self.first:
            self.tokens = self.build("tokens", lambda: nn.Embedding(len(ALPHABET), network.hidden_size))
            self.embedding = self.build("embedding", lambda: PairEmbedding(size))
        if self.last and self.predicts_tokens:
            self.head = self.build("head", lambda: GatedHead(network))
            self.contact_head = ContactHead(size)
            self.confind_contact_head = ContactHead(size)

    def make_layer(self, index: int) -> nn.Module:
        return PairformerLayer(self.settings, index)

    def context(self, shapes: Sequence[tuple[int, ...]], device: torch.device) -> PairContext:
        return PairContext.of(shapes, device)

    def embed(self, batch: Packed, context: PairContext) -> Tracks:
        m = self.tokens(self.own_ids[select(context.residues.sources, batch["tokens"])])
        return Tracks(m, self.embedding([columns - 1 for _, columns in batch.shapes], batch.tensors.get("chains")))

    def encode(self, batch: Packed, hidden: tuple[Tensor, ...] | None) -> Tensor | tuple[Tensor, ...]:
        """The two tracks. The last stage gives the final states of the batch's `scored` tokens, or of them all.

        The model has no `[CLS]`. In all the states, its places hold zeros.
        """
        context = self.context(batch.shapes, self.own_ids.device)
        tracks = self.embed(batch, context) if hidden is None else Tracks(*hidden)
        scored = batch.tensors.get("scored")
        drops_early = self.last and scored is not None and get_grid().context.size == 1
        keep = select(scored, context.residues.places) if drops_early else None
        tracks = self.run_layers(tracks, context, keep)
        self._count_flops(batch, kept=len(tracks.m) if drops_early else None)
        if not self.last:
            return tuple(tracks)
        return tracks.m if drops_early else sum_over_context(select(scored, context.residues.undo(tracks.m)))

    def encode_pairs(self, batch: Packed) -> Tensor:
        """In one process: the pair states that contacts are read from. The layers above them do not run."""
        context = self.context(batch.shapes, self.own_ids.device)
        tracks = self.embed(batch, context)
        for index in range(count_contact_layers(len(self.layers))):
            tracks = self.layers[str(index)](tracks, context)
        return tracks.z

    def score(self, states: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For each label and the state in its place, the loss, and 1 if the model's first guess is right."""
        self.flops += 6.0 * len(labels) * self.costs.head_products
        logits = self.head(states)
        targets = self.own_ids[labels]
        return F.cross_entropy(logits, targets, reduction="none"), (logits.argmax(1) == targets).float()

    def logits(self, states: Tensor) -> Tensor:
        """`[states, our tokens]`, with minus infinity for those that are no letter."""
        is_letter = to_device(np.isin(TOKENS, list(LETTERS)), states.device)
        return self.head(states)[:, self.own_ids.clamp(max=len(LETTERS) - 1)].where(is_letter, -torch.inf)

    def _count_flops(self, batch: Packed, kept: int | None) -> None:
        products = sum(self.passes) * sum(map(self.costs.layer_products, batch.shapes))
        if self.last:
            products += self.passes[-1] * self.costs.final_products(batch.shapes, kept)
        self.flops += 2.0 * products


class PairformerClassifierStage(FineTunedStage, PairformerStage):
    """Fine-tuned. With no `[CLS]` to read, its head for a whole sequence reads the mean of the query's states."""

    kind = "pairformer-classifier"
    shape_flags = (*PairformerStage.shape_flags, *ADAPTER_FLAGS)
    task_flags = (*ALIGNMENT_TASK_FLAGS, "query_bias")
    head_flags = (*FineTunedStage.head_flags, *PairformerStage.head_flags)

    def __init__(self, *, config: Config | Settings | None = None) -> None:
        PairformerStage.__init__(self, config=config)
        self._add_head()

    def average(self, states: Tensor) -> Tensor:
        return states[1:].mean(0)
