"""What the Pairformer's work costs. All that concerns pairs grows with the square of the columns, or their cube."""

import math
from collections.abc import Sequence

from megalite.config import Settings
from megalite.model.msa.costs import MSACosts
from megalite.model.pairformer.settings import LETTERS, PAIR_EXPANSION, PairformerSettings
from megalite.nn.costs import Shape
from megalite.nn.footprint import FP32_BYTES, Footprint, ring_bytes
from megalite.nn.stage import Stage


class PairformerCosts(MSACosts):
    """A shape counts the place of `[CLS]`, which this model skips."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.own = settings[PairformerSettings]
        self.pair_size = self.own.pair_size
        self.heads = settings.network.num_attention_heads

    @property
    def mlp_products(self) -> int:
        return 3 * self.hidden * self.mlp_width

    @property
    def head_products(self) -> int:
        """For a scored token."""
        return self.hidden * (2 * self.hidden + len(LETTERS))

    def layer_products(self, shape: Shape) -> float:
        return self.final_products([shape]) + self.outer_products(shape) + self.pair_products(shape)

    def final_products(self, shapes: Sequence[Shape], kept: int | None = None) -> float:
        """Of one update of the residues, of which only so many may be `kept` after the averaging."""
        residues = sum(rows * (places - 1) for rows, places in shapes)
        mixing = sum((places - 1) ** 2 * self.pair_size * (rows + self.heads) for rows, places in shapes)
        projection = self.hidden * self.pair_size
        after = (residues if kept is None else kept) * (2 * projection + self.mlp_products)
        return residues * projection + mixing + after

    def outer_products(self, shape: Shape) -> float:
        """Those that depend on the rows."""
        rows, places = shape
        columns = places - 1
        width = self.own.outer_size + (self.own.query_size if self.own.query_bias else 0)
        return rows * columns * (2 * self.hidden * width + columns * self.own.outer_size**2)

    def pair_products(self, shape: Shape) -> float:
        """The outer product's projection, the two triangles and the transition."""
        columns = shape[1] - 1
        size = self.pair_size
        return columns**2 * size * (2 * self.own.outer_size**2 + 2 * (6 * size + columns) + 3 * PAIR_EXPANSION * size)

    def footprint(self, chunk: Stage, samples: int) -> Footprint:
        return _PairFootprint(self, chunk, samples)


class _PairFootprint(Footprint):
    costs: PairformerCosts

    def __init__(self, costs: PairformerCosts, chunk: Stage, samples: int) -> None:
        super().__init__(costs, chunk, samples)
        rows, places = costs.largest_shape()
        self.rows = samples * rows
        self.columns = samples * (places - 1)
        self.tokens = math.ceil(rows / self.context) * self.columns
        self.pairs = (places - 1) * self.columns
        self.finished = self.scored if self.context == 1 else self.tokens  # by the last update of the residues
        self.tracks = self.tokens * costs.hidden + self.pairs * costs.pair_size

    def sent_over_tensor(self) -> int:
        m = self.all_reduce(self.tokens * self.token_bytes)
        z = self.all_reduce(self.pairs * self.costs.pair_size * self.item_size)
        moments = 2 * self.all_reduce(self.pairs * FP32_BYTES)  # of a triangle's norm
        forward = self.layers * (2 * m + 3 * z + 2 * moments)
        backward = self.layers * (2 * m + 4 * z + 2 * moments)
        unrepeated = self.layers * z  # recomputation stops before a layer's last sum
        if self.last:
            finished = self.all_reduce(self.finished * self.token_bytes)
            forward += 2 * finished
            backward += z + m + finished
            unrepeated += finished - z
        return forward + backward + (forward - unrepeated if self.recomputes else 0)

    def sent_over_context(self) -> int:
        own = self.costs.own
        sums = [self.pairs * own.outer_size**2 * self.item_size]
        if own.query_bias:
            sums += [self.columns * self.token_bytes, self.rows * FP32_BYTES]
        in_a_layer = sum(2 * ring_bytes(size, self.context) for size in sums)
        result = 4 * ring_bytes(self.scored * self.token_bytes, self.context) if self.last else 0
        return self.layers * (self.forwards + 1) * in_a_layer + result

    def sent_over_pipeline(self) -> int:
        return self.neighbours * self.tracks * self.item_size

    def kept(self) -> float:
        if self.recomputes:
            return (self.layers + self.neighbours) * self.tracks
        final = self._kept_by_an_update(self.finished) if self.last else 0
        return self.layers * self._kept_by_a_layer() + final + self.neighbours * self.tracks

    def passing(self) -> float:
        """The gradients of the two tracks, and those inside the larger transition."""
        widest = max(self.tokens * self.costs.mlp_width, self.pairs * PAIR_EXPANSION * self.costs.pair_size)
        passing = self.tracks + 2 * widest / self.tensor
        if self.recomputes:
            passing += self._kept_by_a_layer() + (self._kept_by_an_update(self.finished) if self.last else 0)
        return passing

    def products(self) -> float:
        """Each context rank repeats the work on pairs, and each tensor rank the outer product and a triangle's gate."""
        costs = self.costs
        shape = costs.largest_shape()
        update = self.samples * costs.final_products([shape]) / self.context / self.tensor
        outer = self.samples * costs.outer_products(shape) / self.context
        whole = self.pairs * 2 * costs.pair_size * (costs.own.outer_size**2 + costs.pair_size)
        split = (self.samples * costs.pair_products(shape) - whole) / self.tensor
        return (self.forwards + 2) * (self.layers * (update + outer + whole + split) + (update if self.last else 0))

    def _kept_by_a_transition(self, size: int, width: int) -> float:
        """Of one residue or pair: the norm's input and output, and what lies between the projections."""
        return 2 * size + (3 if self.settings.speed.compile else 4) * width / self.tensor

    def _kept_by_an_update(self, finished: int) -> float:
        costs = self.costs
        share = costs.pair_size / self.tensor
        by_pairs = self.pairs * (costs.pair_size + costs.heads / self.tensor)
        by_gate = 3 * share + self._kept_by_a_transition(costs.hidden, costs.mlp_width)
        return by_pairs + self.tokens * (2 * costs.hidden + share) + finished * by_gate

    def _kept_by_a_layer(self) -> float:
        costs = self.costs
        own = costs.own
        size = costs.pair_size
        by_rows = 2 * costs.hidden + 3 * own.outer_size + (4 * own.query_size if own.query_bias else 0)
        by_outer = own.outer_size**2 + 4 * size
        by_triangle = size * (4 + 7 / self.tensor)
        by_pairs = by_outer + 2 * by_triangle + self._kept_by_a_transition(size, PAIR_EXPANSION * size)
        return self._kept_by_an_update(self.tokens) + self.tokens * by_rows + self.pairs * by_pairs
