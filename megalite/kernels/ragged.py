"""Products and softmaxes over alignments of different shapes that lie end to end, inside one compiled call.

A term is written as for `einsum`, with the letters of the one flat dimension in brackets. So `c(ij)` is a tensor
`[channels, pairs]`, which holds `[channels, columns, columns]` for each alignment in turn. In brackets, `r` counts this
rank's rows, `R` all the rows, and `i`, `j` and `k` the columns.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megalite.mpu.opaque import as_length, opaque
from megalite.mpu.saved import Saved

_PLACES = {"r": 0, "R": 1, "i": 2, "j": 2, "k": 2}  # in an alignment's sizes


class _Term(NamedTuple):
    before: str
    flat: str
    after: str

    @property
    def dim(self) -> int:
        return len(self.before)


@functools.cache
def _parse(text: str) -> _Term:
    return _Term(*text.replace(")", "(").split("("))


def _split(x: Tensor, term: _Term, sizes: Tensor) -> list[Tensor]:
    """A view for each alignment."""
    shapes = [[own[_PLACES[letter]] for letter in term.flat] for own in sizes.view(-1, 3).tolist()]
    parts = x.split([math.prod(shape) for shape in shapes], term.dim)
    return [part.unflatten(term.dim, shape) for part, shape in zip(parts, shapes, strict=True)]


def _join(parts: Sequence[Tensor], term: _Term) -> Tensor:
    flat = [part.flatten(term.dim, term.dim + len(term.flat) - 1) for part in parts]
    return flat[0].contiguous() if len(flat) == 1 else torch.cat(flat, term.dim)


def _allocate_product(left: str, right: str, result: str, a: Tensor, b: Tensor, sizes: Tensor, total: int) -> Tensor:
    known: dict[str, int] = {}
    for term, x in ((_parse(left), a), (_parse(right), b)):
        known |= dict(zip(f"{term.before}*{term.after}", x.shape, strict=True))
    term = _parse(result)
    return a.new_empty([*map(known.__getitem__, term.before), total, *map(known.__getitem__, term.after)])


@opaque(_allocate_product)
def _ragged_product(left: str, right: str, result: str, a: Tensor, b: Tensor, sizes: Tensor, total: int) -> Tensor:
    equation = "{},{}->{}".format(*("".join(_parse(text)) for text in (left, right, result)))
    pairs = zip(_split(a, _parse(left), sizes), _split(b, _parse(right), sizes), strict=True)
    return _join([torch.einsum(equation, *pair) for pair in pairs], _parse(result))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(saved: Saved, a: Tensor, b: Tensor, terms: tuple[str, str, str], sizes: Tensor, total: int) -> Tensor:
        saved.save_for_backward(a, b, sizes)
        saved.terms = terms
        return _ragged_product(*terms, a, b, sizes, total)

    @staticmethod
    def backward(saved: Saved, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b, sizes = saved.saved_tensors
        left, right, result = saved.terms
        grad_a = None
        if saved.needs_input_grad[0]:
            grad_a = _ragged_product(result, right, left, grad, b, sizes, a.shape[left.index("(")])
        grad_b = _ragged_product(left, result, right, a, grad, sizes, b.shape[right.index("(")])
        return grad_a, grad_b, None, None, None


@opaque(lambda text, x, sizes: x.new_empty(x.shape))
def _ragged_softmax(text: str, x: Tensor, sizes: Tensor) -> Tensor:
    return _join([part.softmax(-1) for part in _split(x, _parse(text), sizes)], _parse(text))


@opaque(lambda text, y, grad, sizes: y.new_empty(y.shape))
def _ragged_softmax_backward(text: str, y: Tensor, grad: Tensor, sizes: Tensor) -> Tensor:
    pairs = zip(_split(grad, _parse(text), sizes), _split(y, _parse(text), sizes), strict=True)
    return _join([torch.ops.aten._softmax_backward_data(*pair, -1, y.dtype) for pair in pairs], _parse(text))


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(saved: Saved, x: Tensor, text: str, sizes: Tensor) -> Tensor:
        y = _ragged_softmax(text, x, sizes)
        saved.save_for_backward(y, sizes)
        saved.text = text
        return y

    @staticmethod
    def backward(saved: Saved, grad: Tensor) -> tuple[Tensor | None, ...]:
        y, sizes = saved.saved_tensors
        return _ragged_softmax_backward(saved.text, y, grad, sizes), None, None


@dataclass(frozen=True)
class Ragged:
    """A micro-batch's shapes. All its tensors are on the host."""

    sizes: Tensor  # for each alignment in turn: this rank's rows, all the rows, and the columns
    # As long as the flat dimensions:
    rows: Tensor
    columns: Tensor
    tokens: Tensor
    pairs: Tensor

    @classmethod
    def of(cls, sizes: Sequence[tuple[int, int, int]]) -> "Ragged":
        lengths = [(rows, columns, rows * columns, columns**2) for rows, _, columns in sizes]
        totals = (as_length(sum(kind)) for kind in zip(*lengths, strict=True))
        return cls(torch.tensor(sizes, device="cpu").flatten(), *totals)

    def product(self, equation: str, a: Tensor, b: Tensor) -> Tensor:
        """Such as `c(ik),c(jk)->c(ij)`. Where the terms allow, that is one batched matmul on views."""
        left, right, result = equation.replace("->", ",").split(",")
        flat = result[result.index("(") + 1 : result.index(")")]
        like = {"r": self.rows, "i": self.columns, "ri": self.tokens, "ij": self.pairs}[flat]
        return _Product.apply(a, b, (left, right, result), self.sizes, like.shape[0])

    def softmax(self, term: str, x: Tensor) -> Tensor:
        """Over the term's last letter, which must be in its brackets."""
        return _Softmax.apply(x, term, self.sizes)

    def split(self, term: str, x: Tensor) -> list[Tensor]:
        return _split(x, _parse(term), self.sizes)
