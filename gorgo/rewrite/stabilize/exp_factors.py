"""Finds the exponentials in an expression, and gives it as mantissa * exp(exponent)."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gorgo.graph.node import Node
from gorgo.ops.arithmetic import Abs, Add, Div, Mul, Neg, Pow, Sqrt, Sub
from gorgo.ops.assembly import Concatenate
from gorgo.ops.contraction import Contract, MatMul
from gorgo.ops.cumulative import Cumprod, Cumsum
from gorgo.ops.elementwise import Cast, Where
from gorgo.ops.exponential import Exp, Exp2, Expm1, Log1p, Sigmoid, Softplus, log_sigmoid
from gorgo.ops.reductions import Max, Min, Prod, Sum, WideRange
from gorgo.ops.softmax_family import LogSoftmax, Softmax
from gorgo.ops.special import Erf, Erfc, LogNdtr, Ndtr
from gorgo.ops.trigonometric import Cosh, SechSquared, Sinh, Tanh
from gorgo.ops.views import Broadcast
from gorgo.rewrite.stabilize import scaled
from gorgo.rewrite.stabilize.idioms import affine, recognize, subtract_from
from gorgo.rewrite.stabilize.patterns import Matcher, opaque, source_positions, times, with_sources
from gorgo.rewrite.stabilize.scaled import ScaledValue, from_operands

# Limits on the search. What lies beyond them is computed as it was written.
MAX_SCOUTED = 32  # nodes among which the first exponential must be
MAX_VISITED = 256  # nodes in all
MAX_DEPTH = 32
MAX_REACH = MAX_DEPTH + 16  # with the factors and views that are stripped before the search
# An unrolled recurrence passes one of these. With a logarithm at each step, it would be copied anew
# for each.
MAX_EXPONENTIALS = 16
MAX_SUMS = 3  # one inside another, with a product between

SMALL_POWER = 8  # up to this constant power, a number with no exponential in it stays as it is
SOFTPLUS_TAIL = -40  # left of this, softplus(x) rounds to exp(x)
LOG_2 = math.log(2)


def _log_cosh(x: Node) -> Node:
    size, half = abs(x), Sinh(0.5 * x)
    return Where(size < 1, Log1p(opaque(2 * half * half)), size + Softplus(-2 * size) - LOG_2)


def _softplus(node: Node, x: Node) -> ScaledValue:
    tail = x < SOFTPLUS_TAIL
    return ScaledValue(x.type, Where(tail, 1, node), Where(tail, x, 0))


# Functions that are exponentials, given the node and its operand.
_LEAVES: dict[type[Node], Callable[[Any, Node], ScaledValue]] = {
    Exp: lambda _, x: ScaledValue(x.type, None, x, large=True),
    Exp2: lambda _, x: ScaledValue(x.type, None, x * LOG_2, large=True),
    Sigmoid: lambda _, x: ScaledValue(x.type, None, log_sigmoid(x)),
    Ndtr: lambda _, x: ScaledValue(x.type, None, LogNdtr(x)),
    Erfc: lambda _, x: ScaledValue(x.type, None, LogNdtr(x * -math.sqrt(2)), offset=LOG_2),
    Softmax: lambda node, x: ScaledValue(x.type, None, LogSoftmax(x, node.axis)),
    Softplus: _softplus,
    Cosh: lambda _, x: ScaledValue(x.type, None, _log_cosh(x), large=True),
    Sinh: lambda _, x: ScaledValue(x.type, Tanh(x), _log_cosh(x), large=True),
    SechSquared: lambda _, x: ScaledValue(x.type, None, -2 * _log_cosh(x)),
}
_SOURCES = frozenset({*_LEAVES, Expm1, Erf, Tanh, Pow, Prod, Cumprod})
_REDUCTIONS = frozenset({Sum, Prod, Cumprod, Max, Min, Contract, MatMul})
_SUMS = frozenset({Add, Sub, Sum, Max, Min, Contract, MatMul})
_ARITHMETIC = frozenset({Add, Sub, Mul, Div, Neg, Abs, Sqrt, Cast, *_REDUCTIONS})


def _is_source(node: Node) -> bool:
    return type(node) in _SOURCES or isinstance(node, WideRange)


def may_factor(node: Node, matcher: Matcher) -> bool:
    """Whether anything like an exponential is near. It builds nothing, so it is quick."""
    nodes = [node]
    for x in nodes:  # grows as it goes
        if _is_source(x):
            return not _has_only_small_powers(node, matcher)
        if type(x) in _ARITHMETIC or source_positions(x):
            fresh = (y for y in x.inputs if y.inputs and y.dtype.kind == "f")
            nodes += [y for y, _ in zip(fresh, range(MAX_SCOUTED - len(nodes)), strict=False)]
    return False


def _has_only_small_powers(node: Node, matcher: Matcher) -> bool:
    """Whether the search would meet nothing but the likes of x ** 2, which it leaves alone."""
    depths = {node: 0}
    for x in (nodes := [node]):  # grows as it goes
        op = type(x)
        if _is_source(x) or len(nodes) > MAX_VISITED:
            constant = op is Pow and matcher.number(x.inputs[0]) is not None
            if op is not Pow or constant or not _is_small(matcher.number(x.inputs[1])):
                return False
        if (op in _ARITHMETIC or op is Pow or source_positions(x)) and depths[x] < MAX_REACH:
            for y in x.inputs:
                if y.inputs and y not in depths:
                    depths[y] = depths[x] + 1
                    nodes.append(y)
    return True


def is_bounded(node: Node, matcher: Matcher) -> bool:
    """Whether an expression has few enough exponentials, in few enough sums, to be factored."""
    paths, seen, exponentials = [(node, 0, False)], set[tuple[Node, int, bool]](), 0
    for x, sums, adding in paths:  # grows as it goes
        op = type(x)
        if _is_source(x) and not (op is Pow and _is_small(matcher.number(x.inputs[1]))):
            exponentials += 1
            if exponentials > MAX_EXPONENTIALS or sums > MAX_SUMS:
                return False
        if op in _SUMS and not affine(x, matcher):
            sums, adding = sums + (not adding), True
        elif op in (Mul, Div, Pow):
            adding = False
        if (op in _ARITHMETIC or op is Pow or source_positions(x)) and len(seen) < MAX_VISITED:
            further = [(y, sums, adding) for y in x.inputs if y.inputs and y.dtype.kind == "f"]
            paths += [path for path in further if type(path[0]) in _LEAVES or path not in seen]
            seen.update(further)
    return True


def _is_small(power: float | None) -> bool:
    return power is not None and abs(power) <= SMALL_POWER


class ExpFactorizer:
    """The search under one logarithm.

    Its methods pass on `summed`, which says whether the value goes into a sum. If it does not, the
    logarithm is infinite where the value is 0, and there is no finite gradient to keep.
    """

    def __init__(self, matcher: Matcher) -> None:
        self.matcher = matcher
        self._known: dict[tuple[Node, bool], ScaledValue] = {}
        self._depth = 0

    def factor(self, node: Node, summed: bool) -> ScaledValue:
        """`node` as a `ScaledValue`, which is plain if no exponential is worth taking out."""
        if (number := self.matcher.number(node)) is not None:
            return ScaledValue.of_number(node.type, number)
        if (node, summed) not in self._known:
            self._depth, found = self._depth + 1, None
            if self._is_within_reach(node):
                found = self._factor(recognize(node, self.matcher), summed)
            self._depth -= 1
            if found is None or found.plain:
                found = ScaledValue(node.type, node)
            self._known[node, summed] = found
        return self._known[node, summed]

    def _is_within_reach(self, node: Node) -> bool:
        """Whether to look into a node. An outermost product may keep one factor as it is."""
        if self._depth > 2 or (self._depth == 1 and type(node) in (Mul, Div)):
            return self._depth <= MAX_DEPTH and len(self._known) < MAX_VISITED
        return is_bounded(node, self.matcher)

    def _factor(self, node: Node, summed: bool) -> ScaledValue | None:
        op, operands = type(node), self.matcher.operands(node)
        if op in _LEAVES:
            return _LEAVES[op](node, operands[0])
        if (parts := affine(node, self.matcher)) and not parts[0]:
            return self.factor(times(*parts[1:]), summed)
        if op in (Add, Sub, Expm1):
            terms = self.terms(node)
            return terms and scaled.add(*terms, summed)
        if op in (Mul, Div):
            a, b = (self.factor(x, summed) for x in operands)
            return None if a.plain and b.plain else scaled.multiply(a, b, op is Div)
        if op in (Pow, Sqrt):
            return self._power(node, summed)
        if op in (Neg, Abs, Cast):
            return self._unary(node, operands[0], summed)
        if op in _REDUCTIONS:
            return self._reduction(node, summed)
        if isinstance(node, WideRange) and not summed:
            return ScaledValue(node.type, *node.sign_and_log())
        return self._selection(node, summed) if source_positions(node) else None

    def terms(self, node: Node) -> tuple[ScaledValue, ScaledValue] | None:
        """The two terms of a sum or a difference, if scaling them can help."""
        operands = self.matcher.operands(node)
        if isinstance(node, Expm1):
            return _LEAVES[Exp](node, operands[0]), ScaledValue(node.type, sign=-1)
        if isinstance(node, Sub) and (interval := self._interval(*operands)):
            return interval
        a, b = (self.factor(x, True) for x in operands)
        b = b.negate() if isinstance(node, Sub) else b
        if a.plain and b.plain:
            return None
        other, term = (a, b) if a.plain else (b, a)
        if other.plain and not other.zero:
            # A probability plus a constant is safe. Nor is exp(scale) computed for each element.
            safe = other.constant and not term.large
            pure = other.constant and term.mantissa is None
            if (safe and not (pure and _cancel(other, term))) or not (term.dense or pure):
                return None
        return a, b

    def _interval(self, upper: Node, lower: Node) -> tuple[ScaledValue, ScaledValue] | None:
        """The terms of cdf(b) - cdf(a), taken from whichever tail the interval is in."""
        matcher = self.matcher
        if type(upper) is type(lower) and type(upper) in (Sigmoid, Ndtr):
            b, a, leaf = matcher.operand(upper), matcher.operand(lower), _LEAVES[type(upper)]
            right = a > -b
            high, low = leaf(upper, Where(right, -a, b)), leaf(lower, Where(right, -b, a))
            return high, low.negate()
        ends = [self.factor(x, True) for x in (upper, lower)]
        if not all(_is_probability(x) for x in ends):
            return None
        for x in (lower, upper):
            if not (rest := subtract_from(1, x, matcher)):
                return None
            ends.append(self.factor(times(*rest), True))
        if not all(_is_probability(x) for x in ends):
            return None
        p, q, not_q, not_p = (x.power() for x in ends)
        right = q > not_p
        p, q = Where(right, not_q, p), Where(right, not_p, q)
        return ScaledValue(p.type, None, p), ScaledValue(p.type, None, q, -1)

    def _unary(self, node: Node, operand: Node, summed: bool) -> ScaledValue | None:
        if isinstance(node, Cast | Abs) and operand.dtype.kind != "f":
            return None
        if isinstance(node, Cast) and operand.dtype == node.dtype:  # it is opaque
            return None
        if (x := self.factor(operand, summed)).plain:
            return None
        if isinstance(node, Neg):
            return x.negate()
        if isinstance(node, Abs):
            return replace(x, sign=1, mantissa=None if x.mantissa is None else abs(x.mantissa))
        x = x.normalize() if node.dtype.itemsize < operand.dtype.itemsize else x
        return scaled.select([x], lambda nodes: nodes[0].astype(node.dtype))

    def _power(self, node: Node, summed: bool) -> ScaledValue | None:
        operands = self.matcher.operands(node)
        number = 0.5 if isinstance(node, Sqrt) else self.matcher.number(operands[1])
        base = self.factor(operands[0], summed)
        if base.zero:
            return None
        if number is None:
            found = scaled.raise_to(base, operands[1])
            return replace(found, large=found.large or base.constant, dense=True)
        if not 0 < abs(number) < math.inf or (base.plain and _is_small(number)):
            return None
        return scaled.raise_to(base, number)

    def _reduction(self, node: Any, summed: bool) -> ScaledValue | None:
        adds = not isinstance(node, Prod | Cumprod)
        parts = [self.factor(x, summed or adds) for x in self.matcher.operands(node)]
        if isinstance(node, Prod):
            return scaled.multiply_over(parts[0], node, lambda x: Sum(x, node.axis, node.keepdims))
        if isinstance(node, Cumprod):
            return scaled.multiply_over(parts[0], node, lambda x: Cumsum(x, node.axis))
        if all(x.plain for x in parts):
            return None
        if isinstance(node, Contract):
            return scaled.contract(node, parts)
        (x,) = parts
        if isinstance(node, Sum):
            return scaled.sum_over(x, node.axis, node.keepdims)
        positive = x.mantissa is None and x.sign > 0
        return from_operands(parts, None, node.with_inputs([x.power()])) if positive else None

    def _selection(self, node: Node, summed: bool) -> ScaledValue | None:
        parts = [self.factor(x, summed) for x in self.matcher.sources(node)]
        if all(x.plain for x in parts):
            return None
        if isinstance(node, Concatenate) and any(x.plain and not x.constant for x in parts):
            return None
        found = scaled.select(parts, lambda nodes: with_sources(node, nodes))
        return replace(found, dense=False) if isinstance(node, Broadcast) else found


def _is_probability(x: ScaledValue) -> bool:
    return x.mantissa is None and x.sign > 0 and not (x.plain or x.large)


def _cancel(a: ScaledValue, b: ScaledValue) -> bool:
    """Whether two terms are c and -c times numbers that may both be close to 1."""
    return a.sign != b.sign and a.offset == b.offset
