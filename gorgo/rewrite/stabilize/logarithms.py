"""Logarithms of expressions that would overflow, underflow or round to 1 on the way."""

from __future__ import annotations

import math

import numpy as np

from gorgo.graph.node import Node
from gorgo.ops.arithmetic import Add, Sub
from gorgo.ops.elementwise import Where
from gorgo.ops.exponential import Expm1, Log, Log1mexp, Log1p, Log2, Log10, Sigmoid, Softplus
from gorgo.ops.logic import IsFinite
from gorgo.ops.special import Erf, Erfc, Xlogy
from gorgo.ops.trigonometric import Tanh
from gorgo.rewrite.stabilize.exp_factors import ExpFactorizer, is_bounded, may_factor
from gorgo.rewrite.stabilize.idioms import affine, recognize, subtract_from
from gorgo.rewrite.stabilize.patterns import Matcher, opaque, pattern, source_positions, times
from gorgo.rewrite.stabilize.scaled import ScaledValue, add

LOG_OF_BASE: dict[type[Node], float] = {Log2: math.log(2), Log10: math.log(10)}
NEAR_ONE = 0.25  # within this of 1, a logarithm comes from log1p; no whole power of 2 is as near


def _log(x: ScaledValue) -> Node:
    if x.mantissa is None and x.sign > 0:
        return x.power()
    return Log(opaque(x.weight())) + x.power()


def _log_of_sum(a: ScaledValue, b: ScaledValue) -> Node:
    if a.mantissa is not None or b.mantissa is not None or a.sign == b.sign or a.zero or b.zero:
        return _log(add(a, b, summed=False))
    # The logarithm exists only if the positive term is the larger.
    high, low = (a, b) if a.sign > 0 else (b, a)
    x, y = high.power(), low.power()
    if high.constant and not high.offset:
        return Log1mexp(y)
    return x + Log1mexp(Where(y == -math.inf, -math.inf, y - x))


def _excess(factor: float, node: Node, matcher: Matcher) -> Node | None:
    """factor * node - 1, for the forms of 1 + tanh(x) and 1 + erf(x), which pass through 1."""
    if (factor, type(node)) == (2, Sigmoid):
        return Tanh(0.5 * matcher.operand(node))
    return -Erf(matcher.operand(node)) if (factor, type(node)) == (1, Erfc) else None


def _or_log1p(logarithm: Node, excess: Node) -> Node:
    """A form of log(1 + excess), replaced near 0, where it would cancel."""
    return Where(abs(excess) < NEAR_ONE, Log1p(opaque(excess)), logarithm)


def _log_of(x: Node, matcher: Matcher) -> Node | None:
    """log(x), if there are exponentials to take out of x."""
    if not may_factor(x, matcher):
        return None
    factorizer, x = ExpFactorizer(matcher), recognize(x, matcher)
    if (parts := affine(x, matcher)) and not parts[0]:
        x = times(*parts[1:])
    factor, inner = matcher.multiple(x)
    is_sum = type(inner) in (Add, Sub, Expm1) and recognize(inner, matcher) is inner
    if is_sum and abs(factor) == 1:
        terms = factorizer.terms(inner) if is_bounded(inner, matcher) else None
        return terms and _log_of_sum(*(term if factor > 0 else term.negate() for term in terms))
    if (found := factorizer.factor(x, summed=False)).plain:
        return None
    excess = _excess(factor, inner, matcher)
    return _log(found) if excess is None else _or_log1p(_log(found), excess)


def _log1p_of(x: Node, matcher: Matcher) -> Node | None:
    """log(1 + x), if there are exponentials to take out of x."""
    if not may_factor(x, matcher):
        return None
    found = ExpFactorizer(matcher).factor(x, summed=True)
    if rest := subtract_from(-1, x, matcher):
        logarithm = _log_of(times(-rest[0], rest[1]), matcher)
        picked = found.plain and source_positions(
            rest[1]
        )  # from tanh or erf, where `_excess` cannot see
        return _or_log1p(logarithm, x) if picked and logarithm is not None else logarithm
    if found.plain:
        return None
    if found.mantissa is None and found.sign < 0:
        return Log1mexp(found.power()) if found.large or not found.offset else None
    if found.mantissa is None:
        return Softplus(found.power()) if found.large else None
    if not (found.large and found.dense):
        return None
    return Where(x > 1 / np.finfo(x.dtype).eps, _log(found), Log1p(opaque(x)))


def _one_plus(node: Node, matcher: Matcher) -> Node | None:
    """x, if `node` is 1 + x."""
    parts = affine(node, matcher)
    return times(*parts[1:]) if parts and parts[0] == 1 else None


def _stable_log(x: Node, matcher: Matcher) -> Node | None:
    excess = _one_plus(x, matcher)
    return _log_of(x, matcher) if excess is None else _log1p_of(excess, matcher)


@pattern(Log, Log2, Log10, Log1p)
def log_of_exponentials(node: Node, matcher: Matcher) -> Node | None:
    """log(m * exp(e)) -> log(m) + e, for any expression that can be put in that form, because
    the exponentials in it would overflow or underflow."""
    x = matcher.operand(node)
    new = _log1p_of(x, matcher) if isinstance(node, Log1p) else _stable_log(x, matcher)
    return new / LOG_OF_BASE[type(node)] if new is not None and type(node) in LOG_OF_BASE else new


@pattern(Log, Log2, Log10)
def log_of_one_plus(node: Node, matcher: Matcher) -> Node | None:
    """log(1 + x) -> log1p(x), and so for 1 - x, because the sum would round a tiny x away."""
    total = matcher.operand(node)
    if (x := _one_plus(total, matcher)) is None:
        return None
    if isinstance(node, Log):
        return Log1p(x)
    near = Log1p(x) / LOG_OF_BASE[type(node)]
    return Where(abs(x) < NEAR_ONE, near, node.with_inputs([opaque(total)]))


@pattern(Xlogy)
def weighted_log(node: Node, matcher: Matcher) -> Node | None:
    """xlogy(w, p) -> w * log(p) where a stable form of that logarithm is finite."""
    weight, p = matcher.operands(node)
    logarithm = _stable_log(p, matcher)
    if logarithm is None and (x := _one_plus(p, matcher)) is not None:
        logarithm = Log1p(x)
    if logarithm is None:
        return None
    return Where(IsFinite(logarithm), weight * logarithm, Xlogy(weight, opaque(p)))


PATTERNS = [log_of_exponentials, log_of_one_plus, weighted_log]
