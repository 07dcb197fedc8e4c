"""Arithmetic on arrays held as mantissa * exp(exponent), which neither overflows nor underflows.

A factor that can be exactly 0 stays in the mantissa. As an exponent of -inf, it would lose the
finite gradient that it has within a sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gorgo.graph.node import Node, Type
from gorgo.ops.arithmetic import Maximum, Sign
from gorgo.ops.contraction import Contract, Labels
from gorgo.ops.elementwise import StopGradient, Where
from gorgo.ops.exponential import Log, Log1mexp, LogAddExp, Softplus, Xexpy
from gorgo.ops.logic import IsFinite
from gorgo.ops.reductions import Sum
from gorgo.ops.softmax_family import LogSumExp, finite_or_zero, peak_of
from gorgo.ops.trigonometric import Tanh
from gorgo.ops.views import filled, reshaped, stretched, transposed
from gorgo.rewrite.stabilize.patterns import opaque, times


@dataclass(frozen=True, eq=False)
class ScaledValue:
    """sign * mantissa * exp(exponent + offset). A part that is None is left out."""

    type: Type
    mantissa: Node | None = None
    exponent: Node | None = None
    sign: float = 1
    offset: float = 0
    large: bool = False  # whether it can overflow, as exp can and a probability cannot
    dense: bool = True  # false if the exponent is only a broadcast of a smaller one

    @classmethod
    def of_number(cls, type_: Type, number: float) -> ScaledValue:
        offset = math.log(abs(number)) if number else -math.inf
        return cls(type_, sign=-1 if number < 0 else 1, offset=offset)

    @property
    def plain(self) -> bool:
        """Whether there is no exponential in it."""
        return self.exponent is None

    @property
    def constant(self) -> bool:
        return self.exponent is None and self.mantissa is None

    @property
    def zero(self) -> bool:
        return self.constant and self.offset == -math.inf

    def weight(self) -> Node:
        """The mantissa with the sign."""
        if self.mantissa is None:
            return filled(self.type, self.sign)
        return times(self.sign, self.mantissa)

    def power(self) -> Node:
        """The exponent with the offset."""
        if self.exponent is None:
            return filled(self.type, self.offset)
        return self.exponent + self.offset if self.offset else self.exponent

    def live_power(self) -> Node:
        """The `power`, and -inf where the mantissa is 0."""
        power = self.power()
        return power if self.mantissa is None else Where(self.mantissa == 0, -math.inf, power)

    def unscale(self, shift: Node) -> Node:
        """The value divided by exp(shift)."""
        return Xexpy(self.weight(), self.power() - shift)

    def negate(self) -> ScaledValue:
        return replace(self, sign=-self.sign)

    def normalize(self) -> ScaledValue:
        """The same value with a mantissa of -1, 0 or 1, which can be multiplied without limit."""
        if (m := self.mantissa) is None:
            return self
        size = Log(opaque(abs(Where(m == 0, 1, m))))
        exponent = size if self.exponent is None else self.exponent + size
        return replace(self, mantissa=Where(m == 0, m, Sign(m)), exponent=exponent)


def from_operands(
    parts: Sequence[ScaledValue],
    mantissa: Node | None,
    exponent: Node,
    sign: float = 1,
    offset: float = 0,
) -> ScaledValue:
    """A value that is computed from some parts."""
    large, dense = any(x.large for x in parts), any(x.dense and not x.plain for x in parts)
    return ScaledValue(exponent.type, mantissa, exponent, sign, offset, large, dense)


def multiply(a: ScaledValue, b: ScaledValue, divide: bool = False) -> ScaledValue:
    """a * b, or a / b."""
    mantissa, exponent, way = a.mantissa, a.exponent, -1 if divide else 1
    if b.mantissa is not None and divide:
        mantissa = (1 if mantissa is None else mantissa) / b.mantissa
    elif b.mantissa is not None:
        mantissa = b.mantissa if mantissa is None else mantissa * b.mantissa
    if b.exponent is not None:
        term = times(way, b.exponent)
        exponent = term if exponent is None else exponent + term
    large = a.large or b.large or (divide and not b.plain)
    dense = any(x.dense and not x.plain for x in (a, b))
    offset = a.offset + way * b.offset
    return ScaledValue(a.type, mantissa, exponent, a.sign * b.sign, offset, large, dense)


def raise_to(base: ScaledValue, power: Node | float) -> ScaledValue:
    """base ** power, for a node or for a finite number other than 0."""
    base = base.normalize()
    mantissa = None if base.mantissa is None and base.sign > 0 else base.weight() ** power
    size = base.power()
    if isinstance(power, Node):  # x ** 0 and 1 ** y are 1, whatever x and y are
        unit = ((power == 0) & ~IsFinite(size)) | ((size == 0) & ~IsFinite(power))
        return from_operands([base], mantissa, Where(unit, 0, power * size))
    new = from_operands([base], mantissa, power * size)
    return replace(new, large=new.large or power < 0)


def add(a: ScaledValue, b: ScaledValue, summed: bool) -> ScaledValue:
    """a + b. `summed` says whether the result goes into another sum."""
    if a.zero or b.zero:
        return b if a.zero else a
    if a.mantissa is not None or b.mantissa is not None:
        shift = finite_or_zero(StopGradient(Maximum(a.live_power(), b.live_power())))
        return from_operands([a, b], a.unscale(shift) + b.unscale(shift), shift)
    offset = a.offset if a.offset == b.offset else 0  # a common factor stays outside
    if offset:
        a, b = replace(a, offset=0), replace(b, offset=0)
    if a.sign == b.sign:
        one = [y for x, y in ((a, b), (b, a)) if x.constant and not x.offset]
        total = Softplus(one[0].power()) if one else LogAddExp(a.power(), b.power())
        return from_operands([a, b], None, total, a.sign, offset)
    x, y = a.power(), b.power()
    gap = Where(y == -math.inf, math.inf, Where(x == -math.inf, -math.inf, x - y))
    if summed:  # exp(x) - exp(y) = (exp(x) + exp(y)) * tanh((x - y) / 2)
        return from_operands([a, b], Tanh(0.5 * gap), LogAddExp(x, y), a.sign, offset)
    below = gap < 0
    exponent = Where(below, y, x) + Log1mexp(Where(below, gap, -gap))
    return from_operands([a, b], Where(below, -1, filled(a.type, 1)), exponent, a.sign, offset)


def select(parts: Sequence[ScaledValue], pick: Callable[[list[Node]], Node]) -> ScaledValue:
    """The elements that a function picks from some arrays."""
    if len(parts) == 1:
        (x,) = parts
        mantissa = None if x.mantissa is None else pick([x.mantissa])
        return from_operands(
            parts, mantissa, pick([replace(x, offset=0).power()]), x.sign, x.offset
        )
    exponent, signs = pick([x.power() for x in parts]), {x.sign for x in parts if not x.zero}
    if len(signs) == 1 and all(x.mantissa is None for x in parts):
        return from_operands(parts, None, exponent, signs.pop())
    return from_operands(parts, pick([x.weight() for x in parts]), exponent)


def sum_over(x: ScaledValue, axis: tuple[int, ...], keepdims: bool = False) -> ScaledValue:
    """The sum along some axes."""
    offset = x.offset if math.isfinite(x.offset) else 0
    x = replace(x, offset=0 if offset else x.offset, dense=True)
    if x.mantissa is None:
        return from_operands([x], None, LogSumExp(x.power(), axis, keepdims), x.sign, offset)
    shift = finite_or_zero(peak_of(x.live_power(), axis))
    total = Sum(x.unscale(shift), axis, keepdims)
    return from_operands([x], total, reshaped(shift, total.shape), 1, offset)


def multiply_over(x: ScaledValue, product: Node, total: Callable[[Node], Node]) -> ScaledValue:
    """What the op `product` makes of `x`, given the sum that matches it."""
    x = x.normalize()
    signed = x.mantissa is not None or x.sign < 0
    return from_operands(
        [x], product.with_inputs([x.weight()]) if signed else None, total(x.power())
    )


def _align_axes(x: Node, own: Labels, labels: Labels, product: Contract) -> Node:
    """`x`, whose axes have the labels `own`, repeated so that they have `labels`."""
    sizes = product.sizes
    moved = transposed(x, [own.index(label) for label in labels if label in own])
    spaced = reshaped(moved, [sizes[label] if label in own else 1 for label in labels])
    return stretched(spaced, [sizes[label] for label in labels])


def contract(product: Contract, parts: Sequence[ScaledValue]) -> ScaledValue:
    """A dot product or a matrix product, given its operands."""
    *sides, out = product.labels

    def align(x: ScaledValue, own: Labels, labels: Labels) -> ScaledValue:
        return select([x], lambda nodes: _align_axes(nodes[0], own, labels, product))

    for i, (x, own) in enumerate(zip(parts, sides, strict=True)):
        if not x.plain and set(sides[1 - i]) <= set(own):  # a weighted sum of its own elements
            other = align(parts[1 - i], sides[1 - i], own)
            other = replace(other, exponent=None) if parts[1 - i].plain else other
            axis = tuple(k for k, label in enumerate(own) if label not in out)
            kept = tuple(label for label in own if label in out)
            return align(sum_over(multiply(x, other), axis), kept, out)
    # A row has one shift for all its weights, and a weight of 0 may leave only its smallest terms.
    # So a row is scaled down only as far as it must be.
    limit = 0.85 * math.log(np.finfo(product.dtype).max) / sum(not x.plain for x in parts)
    operands, shifts = list(product.inputs), []
    for i, (x, own) in enumerate(zip(parts, sides, strict=True)):
        if not x.plain:
            axis = tuple(k for k, label in enumerate(own) if label not in out)
            kept = tuple(label for label in own if label in out)
            peak = peak_of(x.live_power(), axis)
            shift = finite_or_zero(Where(peak > 0, Maximum(peak - limit, 0), peak))
            operands[i] = x.unscale(shift)
            shift = reshaped(shift, [product.sizes[label] for label in kept])
            shifts.append(_align_axes(shift, kept, out, product))
    return from_operands(parts, product.with_inputs(operands), sum(shifts[1:], shifts[0]))
