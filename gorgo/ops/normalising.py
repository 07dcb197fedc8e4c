"""Softmax and its logarithms, stable for any size of number.

A value and its gradient are built from the same exponentials, which the compiler merges.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from gorgo.graph.node import Composite, Node
from gorgo.ops.elementwise import StopGradient, Where
from gorgo.ops.exponential import Exp, Log
from gorgo.ops.logic import IsFinite
from gorgo.ops.operands import as_float, many_axes, promoted
from gorgo.ops.reductions import Max, OverAxes, Sum
from gorgo.ops.shapes import broadcast_arrays
from gorgo.ops.views import reshaped

if TYPE_CHECKING:
    from gorgo.ops.operands import Axes, Operand

__all__ = ["Softmax", "softmax", "LogSoftmax", "log_softmax", "LogSumExp", "logsumexp"]


class Peak(Max):
    """`Max`, with -inf for no elements."""

    needs_elements = False


def _exponentials(x: Node, axis: tuple[int, ...]) -> tuple[Node, Node, Node]:
    """A shift that keeps exp(x - shift) finite, those exponentials, and their sum."""
    peak = Peak(StopGradient(x), axis, keepdims=True)
    shift = Where(IsFinite(peak), peak, 0)
    terms = Exp(x - shift)
    return shift, terms, Sum(terms, axis, keepdims=True)


class Normalised(Composite):
    """An op that rescales its input along some axes."""

    axis: tuple[int, ...]

    def __init__(self, x: Operand, axis: Axes = -1) -> None:
        x = as_float(self.name, x)
        super().__init__([x], x.type, axis=tuple(sorted(many_axes(self.name, axis, x.ndim))))

    def batched(self, *inputs: Node) -> Node:
        return type(self)(inputs[0], [axis + 1 for axis in self.axis])


class Softmax(Normalised):
    """exp(x) / sum(exp(x)) along some axes; by default, the last."""

    def expand(self) -> Node:
        _, terms, total = _exponentials(self.inputs[0], self.axis)
        # The total is at least 1, so its reciprocal is safe; an infinite one makes the row NaN.
        return terms * Where(total < math.inf, 1 / total, math.nan)

    def vjp(self, grad: Node) -> tuple[Node]:
        return (self * (grad - Sum(grad * self, self.axis, keepdims=True)),)


class LogSoftmax(Normalised):
    """x - logsumexp(x) along some axes; by default, the last."""

    def expand(self) -> Node:
        shift, _, total = _exponentials(self.inputs[0], self.axis)
        return (self.inputs[0] - shift) - Log(total)

    def vjp(self, grad: Node) -> tuple[Node]:
        _, terms, total = _exponentials(self.inputs[0], self.axis)
        return (grad - terms * (Sum(grad, self.axis, keepdims=True) / total),)


class LogSumExp(OverAxes, Composite):
    """log(sum(exp(x))) along some axes; by default, all. Where it is -inf, its gradient is 0."""

    def operand(self, x: Node) -> Node:
        return as_float(self.name, x)

    def expand(self) -> Node:
        shift, _, total = _exponentials(self.inputs[0], self.axis)
        return reshaped(Log(total) + shift, self.shape)

    def vjp(self, grad: Node) -> tuple[Node]:
        _, terms, total = _exponentials(self.inputs[0], self.axis)
        return (terms * Where(total == 0, 0, reshaped(grad, total.shape) / total),)


def logsumexp(
    a: Operand, axis: Axes = None, b: Operand | None = None, keepdims: bool = False
) -> Node:
    """log(sum(b * exp(a))) along some axes, without overflow; by default, along all."""
    if b is None:
        return LogSumExp(a, axis, keepdims)
    a, b = broadcast_arrays(*promoted([a, b]))
    total = LogSumExp(Where(b == 0, -math.inf, a), axis, keepdims)
    shift, _, _ = _exponentials(total.inputs[0], total.axis)
    terms = Exp(a - shift)
    # A zero weight hides even an infinite term, but where the term is finite it has a gradient.
    weighted = Sum(b * Where((b == 0) & ~IsFinite(terms), 0, terms), total.axis, keepdims=True)
    return reshaped(Log(weighted) + shift, total.shape)


softmax = Softmax
log_softmax = LogSoftmax
