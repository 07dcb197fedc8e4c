"""Functions that are written out: softmax, sigmoid, and complements such as 1 - sigmoid(x)."""

from __future__ import annotations

import math
from collections.abc import Callable

from gorgo.graph.node import Node
from gorgo.ops.arithmetic import Add, Div, Mul, Pow, Sub
from gorgo.ops.elementwise import Where
from gorgo.ops.exponential import Exp, Exp2, Expm1, Sigmoid
from gorgo.ops.reductions import Max, Reduce, Sum
from gorgo.ops.softmax_family import DOMINANT, LogSoftmax, Softmax
from gorgo.ops.special import Erf, Erfc, Ndtr
from gorgo.ops.trigonometric import Cos, Cosh, SechSquared, Sin, Sinh, Tanh
from gorgo.ops.views import Reshape, filled
from gorgo.rewrite.rewriter import any_input
from gorgo.rewrite.stabilize.patterns import (
    NUMBERS,
    Matcher,
    pattern,
    source_positions,
    times,
    with_sources,
)

MAX_NESTED = 4  # views and spelled-out functions within one complement


def _spread_reduction(node: Node, matcher: Matcher) -> Reduce | None:
    """The reduction that `node` repeats along the very axes that it collapsed."""
    inner = matcher.unbroadcast(node)
    shape = (1,) * (node.ndim - inner.ndim) + inner.shape
    while isinstance(inner, Reshape):
        inner = matcher.operand(inner)
    if isinstance(inner, Reduce) and inner.kept_shape == shape:
        return inner if inner.inputs[0].shape == node.shape else None
    return None


@pattern(Div, guard=any_input(Exp))
def softmax(node: Node, matcher: Matcher) -> Node | None:
    """exp(x) / sum(exp(x)) -> softmax(x), because exp would overflow."""
    terms, divisor = matcher.operands(node)
    if not isinstance(terms, Exp):
        return None
    total = _spread_reduction(divisor, matcher)
    if not isinstance(total, Sum) or not matcher.equivalent(terms, matcher.operand(total)):
        return None
    x = matcher.operand(terms)
    if isinstance(x, Sub):
        logits, shift = matcher.operands(x)
        peak = _spread_reduction(shift, matcher)
        along = isinstance(peak, Max) and peak.axis == total.axis
        if peak is not None and along and matcher.equivalent(matcher.operand(peak), logits):
            x = logits  # Softmax subtracts the maximum itself
    return Softmax(x, total.axis)


def _exponential(node: Node, matcher: Matcher) -> tuple[float, Node | None] | None:
    """`node` as factor * exp(x). A number has no x."""
    if (number := matcher.number(node)) is not None:
        return number, None
    factor, power = matcher.multiple(matcher.unbroadcast(node))
    if isinstance(power, Exp):
        return factor, matcher.operand(power)
    if isinstance(power, Exp2 | Pow):
        base = 2 if isinstance(power, Exp2) else matcher.number(matcher.operand(power))
        if base is not None and 0 < base < math.inf and base != 1:
            return factor, matcher.operands(power)[-1] * math.log(base)
    return None


def _fraction(top: Node | None, bottom: Node, power: float, matcher: Matcher) -> Node | None:
    """top / bottom**power in sigmoids, if `bottom` is the sum of two exponentials, or of one and
    a positive number. No `top` stands for 1."""
    bottom = matcher.unbroadcast(bottom)
    if not isinstance(bottom, Add) or not 0 < power < math.inf:
        return None
    first, second = (_exponential(x, matcher) for x in matcher.operands(bottom))
    if first is None or second is None or not all(0 < c < math.inf for c, _ in (first, second)):
        return None
    factor, exponent = (None if top is None else _exponential(top, matcher)) or (1, None)

    def raise_to(x: Node, power: float) -> Node:
        return x if power == 1 else x**power

    def with_odds(x: Node, own: float, other: float) -> Node:
        return x if own == other else x + (math.log(own) - math.log(other))

    orders = [(first, second), (second, first)]
    for (own, x), (other, y) in orders:
        if x is None or exponent is None or not matcher.equivalent(x, exponent):
            continue
        odds = with_odds(x if y is None else x - y, own, other)
        share = times(factor / own, Sigmoid(odds))
        if power == 1:
            return share
        if y is None and power > 1:
            return share * raise_to(times(1 / other, Sigmoid(-odds)), power - 1)
    for (own, x), (other, y) in orders:
        if x is None and y is not None:
            share = raise_to(times(1 / own, Sigmoid(with_odds(-y, own, other))), power)
            return share if top is None or matcher.number(top) == 1 else top * share
    return None


@pattern(Div, Pow)
def sigmoid(node: Node, matcher: Matcher) -> Node | None:
    """c / (1 + exp(-x)), exp(x) / (1 + exp(x)), exp(a) / (exp(a) + exp(b)) and their powers ->
    sigmoids, because the value or its gradient would be inf / inf."""
    if isinstance(node, Pow):
        base, power = matcher.power(node)
        return _fraction(None, base, -power, matcher)
    top, bottom = matcher.operands(node)
    return _fraction(top, *matcher.power(bottom), matcher)


# limit - op(x) as a factor and a node, by op and limit.
_COMPLEMENTS: dict[tuple[type[Node], float], Callable[[Node], tuple[float, Node]]] = {
    (Sigmoid, 1): lambda x: (1, Sigmoid(-x)),
    (Ndtr, 1): lambda x: (1, Ndtr(-x)),
    (Tanh, 1): lambda x: (2, Sigmoid(-2 * x)),
    (Tanh, -1): lambda x: (-2, Sigmoid(2 * x)),
    (Erf, 1): lambda x: (1, Erfc(x)),
    (Erf, -1): lambda x: (-1, Erfc(-x)),
    (Erfc, 1): lambda x: (1, Erf(x)),
    (Erfc, 2): lambda x: (1, Erfc(-x)),
    (Exp, 1): lambda x: (-1, Expm1(x)),
    (Expm1, -1): lambda x: (-1, Exp(x)),
    (Cos, 1): lambda x: (2, Sin(0.5 * x) ** 2),
    (Cosh, 1): lambda x: (-2, Sinh(0.5 * x) ** 2),
}


def _softmax_complement(p: Softmax) -> Node:
    """1 - p. For a row's dominant element, that is the sum of the others."""
    dominant = p > DOMINANT
    others = Sum(Where(dominant, 0, p), p.axis, keepdims=True)
    return Where(dominant, others, -Expm1(LogSoftmax(p.inputs[0], p.axis)))


def subtract_from(
    limit: float, node: Node, matcher: Matcher, depth: int = MAX_NESTED
) -> tuple[float, Node] | None:
    """limit - node without the subtraction, as a factor and a node, if `node` tends to `limit`."""
    if not depth:
        return None
    factor, node = matcher.multiple(node)
    limit /= factor
    found: tuple[float, Node] | None = None
    if form := _COMPLEMENTS.get((type(node), limit)):
        found = form(matcher.operand(node))
    elif type(node) is Softmax:
        found = (1, _softmax_complement(node)) if limit == 1 else None
    elif type(node) in (Mul, Pow) and isinstance(matcher.operand(node), Tanh):
        base, power = matcher.power(node)
        found = (1, SechSquared(matcher.operand(base))) if (limit, power) == (1, 2) else None
    elif source_positions(node):
        found = _subtract_selection_from(limit, node, matcher, depth)
    elif (parts := affine(node, matcher)) and not parts[0]:
        found = subtract_from(limit, times(*parts[1:]), matcher, depth - 1)
    elif (plain := recognize(node, matcher, depth - 1)) is not node:
        found = subtract_from(limit, plain, matcher, depth - 1)
    return found and (factor * found[0], found[1])


def _subtract_selection_from(
    limit: float, node: Node, matcher: Matcher, depth: int
) -> tuple[float, Node] | None:
    """`subtract_from`, for an op that picks elements of its sources."""
    sources = matcher.sources(node)
    numbers = [matcher.number(x) for x in sources]
    if None not in numbers:
        return None
    parts = []
    for x, number in zip(sources, numbers, strict=True):
        if number is not None:
            parts.append(filled(x.type, limit - number))
        elif found := subtract_from(limit, x, matcher, depth - 1):
            parts.append(times(*found))
        else:
            return None
    return 1, with_sources(node, parts)


def affine(node: Node, matcher: Matcher) -> tuple[float, float, Node] | None:
    """A sum or a difference as number + sign * x, if one of its operands is a number."""
    if type(node) not in (Add, Sub):
        return None
    (a, b), sign = matcher.operands(node), 1 if isinstance(node, Add) else -1
    if (number := matcher.number(a)) is not None:
        return number, sign, b
    if (number := matcher.number(b)) is not None:
        return sign * number, 1, a
    return None


def _complement(node: Node, matcher: Matcher, depth: int, scale: float = 1) -> Node | None:
    """`scale` times a sum or a difference, if that is a complement."""
    if not (parts := affine(node, matcher)) or not 0 < abs(parts[0]) < math.inf:
        return None
    number, sign, x = parts
    if not (found := subtract_from(-sign * number, x, matcher, depth)):
        return None
    new = times(-sign * scale * found[0], found[1])
    # Where equal numbers cancel the result is +0, which an odd function could make -0.
    return new if type(found[1]) in (Sigmoid, Ndtr, Erfc, SechSquared, Exp) else new + 0.0


def _is_one_plus_erf(node: Node, matcher: Matcher) -> bool:
    parts = affine(node, matcher)
    return parts is not None and parts[:2] == (1, 1) and isinstance(parts[2], Erf)


@pattern(Add, Sub, guard=any_input(*NUMBERS))
def complement(node: Node, matcher: Matcher) -> Node | None:
    """1 - sigmoid(x) -> sigmoid(-x), exp(x) - 1 -> expm1(x) and the like, because they cancel.

    A bare 1 + erf(x) stays. It is how exported networks write GELU, and erfc costs more.
    """
    return None if _is_one_plus_erf(node, matcher) else _complement(node, matcher, MAX_NESTED)


@pattern(Mul, Div, guard=lambda inputs: Add in inputs and any_input(*NUMBERS)(inputs))
def normal_cdf(node: Node, matcher: Matcher) -> Node | None:
    """(1 + erf(x)) / 2 -> erfc(-x) / 2, because the sum cancels in the left tail."""
    if not any(Erf in map(type, x.inputs) for x in node.inputs):
        return None
    factor, total = matcher.multiple(node)
    if factor == 0.5 and _is_one_plus_erf(total, matcher):
        return _complement(total, matcher, MAX_NESTED, factor)
    return None


PATTERNS = [softmax, sigmoid, complement, normal_cdf]


def recognize(node: Node, matcher: Matcher, depth: int = MAX_NESTED) -> Node:
    """The function that `node` writes out, or else `node`."""
    if type(node) in (Add, Sub):
        new = _complement(node, matcher, depth)
    elif (new := softmax.apply(node, matcher)) is None:
        new = sigmoid.apply(node, matcher)
    return node if new is None else new
