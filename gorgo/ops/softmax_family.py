"""Softmax and its logarithms, stable for any size of number.

A value and its gradient are built from the same exponentials, which the compiler merges.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from gorgo.graph.node import Composite, Node
from gorgo.graph.regularity import Regularity
from gorgo.ops.arithmetic import Maximum
from gorgo.ops.elementwise import NanGuard, StopGradient, Where
from gorgo.ops.exponential import Exp, Log
from gorgo.ops.logic import IsFinite
from gorgo.ops.operands import as_float, many_axes, promote_all
from gorgo.ops.reductions import Max, Min, OverAxes, Sum
from gorgo.ops.shapes import broadcast_arrays
from gorgo.ops.views import reshaped

if TYPE_CHECKING:
    from gorgo.ops.operands import Axes, Operand

__all__ = ["Softmax", "softmax", "LogSoftmax", "log_softmax", "LogSumExp", "logsumexp"]

DOMINANT = 0.75  # at most one probability of a row is above this, however they are rounded


class Peak(Max):
    """`Max`, with -inf for no elements."""

    needs_elements = False


def finite_or_zero(peak: Node) -> Node:
    """The shift to subtract from exponents whose largest is `peak`."""
    return Where(IsFinite(peak), peak, 0)


def peak_of(x: Node, axis: tuple[int, ...]) -> Node:
    """The largest element along some axes, which stay. No gradient passes through it."""
    return Peak(StopGradient(x), axis, keepdims=True)


def exponentials(x: Node, axis: tuple[int, ...]) -> tuple[Node, Node, Node]:
    """A shift that keeps exp(x - shift) finite, those exponentials, and their sum."""
    peak = peak_of(x, axis)
    shift = finite_or_zero(peak)
    terms: Node = Exp(x - shift)
    if [x.shape[i] for i in axis] == [2]:  # the peak's is known, which halves the work of a pair
        lesser = Exp(Min(x, axis, keepdims=True) - shift)
        terms = Where(x == peak, Where(IsFinite(peak), 1, Maximum(peak, 0)), lesser)
    return shift, terms, Sum(terms, axis, keepdims=True)


def _log_parts(x: Node, axis: tuple[int, ...]) -> tuple[Node, Node, Node]:
    """Three terms that add up to logsumexp(x): the shift, log(total), and a correction.

    Where one exponential is 1 and the rest are small, the correction is what rounding took from
    their total. It gives log1p of the rest to within a rounding, for less than log1p costs.
    """
    shift, terms, total = exponentials(x, axis)
    rest = Sum(Where(x < shift, terms, 0), axis, keepdims=True)
    return shift, Log(total), Where(total < 1 + DOMINANT, rest - (total - 1), 0)


def softmax_vjp(p: Node, grad: Node, axis: tuple[int, ...]) -> Node:
    """The gradient of the logits, given that of their softmax `p`.

    A number added to a whole row of `grad` changes nothing. Taking off the dominant element's
    leaves that element's slope as a sum of small terms, rather than a difference of large ones.
    """
    grad = grad - Sum(grad * (p > DOMINANT).astype(p.dtype), axis, keepdims=True)
    return p * (grad - Sum(grad * p, axis, keepdims=True))


class Normalisation(Composite):
    """An op that rescales its input along some axes."""

    axis: tuple[int, ...]
    regularity = Regularity.SMOOTH

    def __init__(self, x: Operand, axis: Axes = -1) -> None:
        x = as_float(self.name, x)
        super().__init__([x], x.type, axis=tuple(sorted(many_axes(self.name, axis, x.ndim))))

    def batched(self, *inputs: Node) -> Node:
        return type(self)(inputs[0], [axis + 1 for axis in self.axis])


class Softmax(Normalisation):
    """exp(x) / sum(exp(x)) along some axes; by default, the last."""

    def expand(self) -> Node:
        _, terms, total = exponentials(self.inputs[0], self.axis)
        # The total is at least 1, so its reciprocal is safe; an infinite one makes the row NaN.
        return terms * Where(total < math.inf, 1 / total, math.nan)

    def vjp(self, grad: Node) -> tuple[Node]:
        return (softmax_vjp(self, grad, self.axis),)


class SoftmaxOrZero(Softmax):
    """`Softmax`, but a row that is all -inf gives zeros, and so a gradient of zero."""

    def expand(self) -> Node:
        _, terms, total = exponentials(self.inputs[0], self.axis)
        return terms * Where(total == 0, 0, 1 / total)


class LogSoftmax(Normalisation):
    """x - logsumexp(x) along some axes; by default, the last."""

    def expand(self) -> Node:
        shift, logarithm, lost = _log_parts(self.inputs[0], self.axis)
        return (self.inputs[0] - shift) - (logarithm + lost)

    def vjp(self, grad: Node) -> tuple[Node]:
        p = Softmax(self.inputs[0], self.axis)
        rough = grad - p * Sum(grad, self.axis, keepdims=True)
        # Each row sums to 0. What is left over is the dominant element's rounding error.
        return (Where(p > DOMINANT, rough - Sum(rough, self.axis, keepdims=True), rough),)


class LogSumExp(OverAxes, Composite):
    """log(sum(exp(x))) along some axes; by default, all. Where it is -inf, its gradient is 0."""

    regularity = Regularity.SMOOTH

    def operand(self, x: Node) -> Node:
        return as_float(self.name, x)

    def expand(self) -> Node:
        shift, logarithm, lost = _log_parts(self.inputs[0], self.axis)
        return reshaped(logarithm + (shift + lost), self.shape)

    def vjp(self, grad: Node) -> tuple[Node]:
        (x,) = self.inputs
        grad = NanGuard(exponentials(x, self.axis)[2] != 0, reshaped(grad, self.kept_shape), 0)
        return (SoftmaxOrZero(x, self.axis) * grad,)


def logsumexp(
    a: Operand, axis: Axes = None, b: Operand | None = None, keepdims: bool = False
) -> Node:
    """log(sum(b * exp(a))) along some axes, without overflow; by default, along all."""
    if b is None:
        return LogSumExp(a, axis, keepdims)
    a, b = broadcast_arrays(*promote_all([a, b]))
    plain = LogSumExp(Where(b == 0, -math.inf, a), axis, keepdims)
    axes = plain.axis
    shift = finite_or_zero(peak_of(plain.inputs[0], axes))
    gaps = a - shift
    powers = Exp(gaps)
    # A zero weight hides even an infinite term, but where the term is finite it has a gradient.
    terms = b * Where((b == 0) & ~IsFinite(powers), 0, powers)
    total = Sum(terms, axes, keepdims=True)
    # What rounding took from the total when the small terms met the largest.
    top, rest = (Sum(Where(part, terms, 0), axes, keepdims=True) for part in (gaps == 0, gaps != 0))
    lost = StopGradient(finite_or_zero(((top - total) + rest) / total))
    return reshaped(Log(total) + lost + shift, plain.shape)


softmax = Softmax
log_softmax = LogSoftmax
