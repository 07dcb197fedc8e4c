"""Elementary expressions that would cancel as they are written, and measures of entropy."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from gorgo.graph.node import Node
from gorgo.graph.regularity import Regularity
from gorgo.ops.arithmetic import Floor, Round
from gorgo.ops.elementwise import Where
from gorgo.ops.exponential import Expm1, Expm1mx, Log, Log1p, log_sigmoid
from gorgo.ops.special import Xlogy, as_reals
from gorgo.ops.trigonometric import Sin
from gorgo.special_functions.base import SpecialFunction
from gorgo.special_functions.series import power_series

if TYPE_CHECKING:
    from gorgo.ops.operands import Operand

TINY = float(np.finfo(float).tiny)


def parity(n: Node) -> Node:
    """(-1) ** n, for a whole number."""
    return 1 - 2 * (n - 2 * Floor(0.5 * n))


def sin_pi(x: Node) -> Node:
    """sin(pi * x), which is exactly 0 at the whole numbers."""
    return parity(Round(x)) * Sin(math.pi * (x - Round(x)))


def log_ratio(x: Node, y: Node, gap: Node) -> Node:
    """log(x / y), given x - y, to full precision near 1 and where the quotient is out of range."""
    ratio = x / y
    far = Where((ratio > TINY) & (ratio < math.inf), Log(ratio), Log(x) - Log(y))
    return Where(abs(gap) < 0.5 * y, Log1p(gap / y), far)


def deviance(x: Node, mean: Node, gap: Node) -> Node:
    """x * log(x / mean) - x + mean for positive numbers, given mean - x."""
    logarithm = log_ratio(mean, x, gap)
    return Where(abs(logarithm) < 0.5, x * Expm1mx(logarithm), gap - x * logarithm)


class Cbrt(SpecialFunction):
    """The real cube root."""

    @staticmethod
    def formula(x: Node) -> Node:
        rough = abs(x) ** (1 / 3)  # 1 / 3 is rounded, which a step of Newton's method makes up for
        root = rough - (rough - abs(x) / (rough * rough)) / 3
        return Where((x == 0) | (abs(x) == math.inf), x, Where(x < 0, -root, root))

    @staticmethod
    def slope(x: Node) -> Node:
        return 1 / (3 * Cbrt(x) * Cbrt(x))


class Exprel(SpecialFunction):
    """(exp(x) - 1) / x, which is 1 at 0."""

    regularity = Regularity.SMOOTH

    @staticmethod
    def formula(x: Node) -> Node:
        near = power_series(lambda k: 1 / math.factorial(k + 1), 20, x)
        return Where(abs(x) < 1, near, Where(x == math.inf, math.inf, Expm1(x) / x))


class RelEntr(SpecialFunction):
    """x * log(x / y) where both are positive; 0 where x is 0 and y is not negative; else inf."""

    @staticmethod
    def formula(x: Node, y: Node) -> Node:
        return _entropy(x, y, x * log_ratio(x, y, x - y), Xlogy(x, x) - Xlogy(x, y))


class KlDiv(SpecialFunction):
    """x * log(x / y) - x + y; y where x is 0, and inf where else one is not positive."""

    @staticmethod
    def formula(x: Node, y: Node) -> Node:
        return _entropy(x, y, deviance(x, y, y - x), Xlogy(x, x) - Xlogy(x, y) - x + y)


def _entropy(x: Node, y: Node, inside: Node, at_zero: Node) -> Node:
    outside = ((x < 0) | (y < 0) | ((y == 0) & (x != 0))) & (x == x) & (y == y)
    return Where(outside, math.inf, Where(x == 0, at_zero, inside))


def entr(x: Operand, /) -> Node:
    """-x * log(x); 0 at 0, and -inf below it."""
    (x,) = as_reals("entr", x)
    return Where(x < 0, -math.inf, Where(x == 0, 0, -x * Log(x)))


def _box_cox(logarithm: Node, power: Node) -> Node:
    exponent = power * logarithm
    far = Where(power == 0, logarithm, Expm1(exponent) / power)
    return Where(abs(exponent) < 1, logarithm * Exprel(exponent), far)


def boxcox(x: Operand, lmbda: Operand, /) -> Node:
    """(x ** lmbda - 1) / lmbda, which is log(x) where `lmbda` is 0."""
    x, lmbda = as_reals("boxcox", x, lmbda)
    return _box_cox(Log(x), lmbda)


def boxcox1p(x: Operand, lmbda: Operand, /) -> Node:
    """boxcox(1 + x, lmbda), accurate when x is close to zero."""
    x, lmbda = as_reals("boxcox1p", x, lmbda)
    return _box_cox(Log1p(x), lmbda)


exprel = Exprel
rel_entr = RelEntr
kl_div = KlDiv
log_expit = log_sigmoid
cbrt = Cbrt
