"""Maps from free numbers onto the sets in which parameters lie."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from gorgo.errors import GraphError, ShapeError
from gorgo.graph.leaves import Constant
from gorgo.graph.node import Node
from gorgo.ops.arithmetic import Sqrt
from gorgo.ops.creation import zeros
from gorgo.ops.cumulative import cumsum
from gorgo.ops.elementwise import Where
from gorgo.ops.exponential import Exp, Log, LogAddExp, Sigmoid, log_sigmoid
from gorgo.ops.logic import IsFinite
from gorgo.ops.manipulation import diff
from gorgo.ops.operands import as_node
from gorgo.ops.shapes import concatenate
from gorgo.ops.softmax_family import log_softmax, softmax
from gorgo.ops.trigonometric import Arctanh, Tanh

if TYPE_CHECKING:
    from gorgo.ops.operands import Operand


class Constraint:
    """A smooth map from free numbers onto a set. This base class leaves them as they are."""

    def free_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the free numbers, for a value of some shape."""
        return shape

    def constrain(self, free: Node) -> tuple[Node, Node]:
        """The value, and terms whose sum is the log of the Jacobian, but for a constant."""
        return free, Constant(0.0)

    def unconstrain(self, value: Node) -> Node:
        """The free numbers that give a value."""
        return value


class Interval(Constraint):
    def __init__(self, low: Node, high: Node) -> None:
        self.low, self.high = low, high

    def free_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        for end in (self.low, self.high):
            pairs = zip(end.shape[::-1], shape[::-1], strict=False)
            if end.ndim > len(shape) or any(own not in (1, size) for own, size in pairs):
                raise ShapeError(f"an end of its interval has the shape {end.shape}")
        return shape

    def _by_ends(self, both: Node, above: Node, below: Node, neither: Node | float) -> Node:
        """One of four formulas, by which ends are finite."""

        def choose(end: Node, finite: Node, infinite: Node | float) -> Node:
            if isinstance(end, Constant) and len(kinds := np.unique(np.isfinite(end.value))) == 1:
                return finite if kinds[0] else as_node(infinite)
            return Where(IsFinite(end), finite, infinite)

        return choose(self.low, choose(self.high, both, above), choose(self.high, below, neither))

    def constrain(self, free: Node) -> tuple[Node, Node]:
        low, high = self.low, self.high
        value = self._by_ends(
            low + (high - low) * Sigmoid(free), low + Exp(free), high - Exp(free), free
        )
        slope = Log(high - low) + log_sigmoid(free) + log_sigmoid(-free)
        return value, self._by_ends(slope, free, free, 0.0)

    def unconstrain(self, value: Node) -> Node:
        above, below = Log(value - self.low), Log(self.high - value)
        return self._by_ends(above - below, above, below, value)


def interval(low: Operand | None, high: Operand | None) -> Constraint:
    """Each element lies between two ends. An end may be None, or a node of other parameters."""
    ends = [
        as_node(side if end is None else end) for end, side in ((low, -math.inf), (high, math.inf))
    ]
    if all(isinstance(end, Constant) for end in ends) and not (ends[0] < ends[1]).all().eval():
        raise GraphError(f"interval: {low!r:.40} is not below {high!r:.40}.")
    return Interval(*ends)


class _OfVectors(Constraint):
    lost = 0  # degrees of freedom

    def free_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if not shape or not shape[-1]:
            raise ShapeError("its constraint is for vectors along the last axis")
        return (*shape[:-1], shape[-1] - self.lost)


class Ordered(_OfVectors):
    """Each vector along the last axis rises."""

    def constrain(self, free: Node) -> tuple[Node, Node]:
        return cumsum(concatenate([free[..., :1], Exp(free[..., 1:])], -1), -1), free[..., 1:]

    def unconstrain(self, value: Node) -> Node:
        return concatenate([value[..., :1], Log(diff(value))], -1)


class PositiveOrdered(_OfVectors):
    """Each vector along the last axis is positive, and rises."""

    def constrain(self, free: Node) -> tuple[Node, Node]:
        return cumsum(Exp(free), -1), free

    def unconstrain(self, value: Node) -> Node:
        return Log(diff(value, prepend=0.0))


class SumToZero(_OfVectors):
    """Each vector along the last axis sums to 0. The map is a reflection, so it keeps lengths."""

    lost = 1

    def constrain(self, free: Node) -> tuple[Node, Node]:
        root, total = math.sqrt(int(free.shape[-1]) + 1), free.sum(-1, keepdims=True)
        return concatenate([free - total / (root * (root + 1)), total / -root], -1), Constant(0.0)

    def unconstrain(self, value: Node) -> Node:
        return value[..., :-1] - value[..., -1:] / (math.sqrt(int(value.shape[-1])) + 1)


class Simplex(SumToZero):
    """Each vector along the last axis is positive, and sums to 1."""

    def constrain(self, free: Node) -> tuple[Node, Node]:
        logits, _ = super().constrain(free)
        return softmax(logits, -1), log_softmax(logits, -1)

    def unconstrain(self, value: Node) -> Node:
        return super().unconstrain(Log(value) - Log(value).mean(-1, keepdims=True))


class CholeskyCorr(Constraint):
    """Each matrix is the lower Cholesky factor of a correlation matrix.

    The log density is that of the elements below the diagonal.
    """

    def free_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if len(shape) < 2 or shape[-1] != shape[-2]:
            raise ShapeError("its constraint is for square matrices")
        return (*shape[:-2], math.comb(shape[-1], 2))

    def constrain(self, free: Node) -> tuple[Node, Node]:
        n = (1 + math.isqrt(1 + 8 * int(free.shape[-1]))) // 2
        below = ..., *np.tril_indices(n, -1)
        angles = zeros((*free.shape[:-1], n, n)).at[below].set(free)
        # Each element takes a share of what those before it leave of the row's length of 1.
        log_rest = math.log(2) - LogAddExp(angles, -angles)
        log_left = cumsum(log_rest, -1) - log_rest
        return (Tanh(angles) + np.eye(n)) * Exp(log_left), (2 * log_rest + log_left)[below]

    def unconstrain(self, value: Node) -> Node:
        left = Sqrt(1 - cumsum(value * value, -1) + value * value)
        return Arctanh((value / left)[(..., *np.tril_indices(int(value.shape[-1]), -1))])


class Positive(Constraint):
    """Each element is above 0."""

    def constrain(self, free: Node) -> tuple[Node, Node]:
        return Exp(free), free

    def unconstrain(self, value: Node) -> Node:
        return Log(value)


positive = Positive()
ordered = Ordered()
positive_ordered = PositiveOrdered()
simplex = Simplex()
sum_to_zero = SumToZero()
cholesky_corr = CholeskyCorr()
