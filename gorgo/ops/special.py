"""SciPy's special functions, for real numbers."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from gorgo.errors import DTypeError, GraphError
from gorgo.graph.dtypes import Array, inexact
from gorgo.graph.node import Node
from gorgo.graph.regularity import Regularity
from gorgo.ops.elementwise import Elementwise, Where, astype
from gorgo.ops.exponential import Exp, Log, Log1p, Sigmoid
from gorgo.ops.numerics import horner
from gorgo.ops.operands import node_or_number, promotable, promote

if TYPE_CHECKING:
    from gorgo.ops.operands import Operand

__all__ = [
    "Erf",
    "erf",
    "Erfc",
    "erfc",
    "Erfcx",
    "erfcx",
    "Ndtr",
    "ndtr",
    "LogNdtr",
    "log_ndtr",
    "Gammaln",
    "gammaln",
    "Digamma",
    "digamma",
    "Polygamma",
    "polygamma",
    "Xlogy",
    "xlogy",
    "xlog1py",
    "expit",
    "logit",
    "betaln",
]

MILLS_TAIL = 5  # this far to the left of 0, log_ndtr's slope comes from a continued fraction
MILLS_DEPTH = {4: 10, 8: 28}  # by bytes in a float: the levels that reach its precision there
STIRLING_FROM = 20  # from here up, the first term left out of the series is below 1e-17
STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188)


def _scipy(name: str, *arrays: Array) -> Array:
    """A function of scipy.special, in double precision. The import waits, as it is slow."""
    import scipy.special

    value = getattr(scipy.special, name)(*(np.asarray(x, np.float64) for x in arrays))
    return np.asarray(value, arrays[0].dtype)


def _density(x: Node) -> Node:
    return Exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


class Erf(Elementwise):
    """The error function."""

    c = {"f": "erf({0})"}
    cost = 40
    regularity = Regularity.SMOOTH

    @staticmethod
    def numpy(x: Array) -> Array:
        return _scipy("erf", x)

    def vjp(self, grad: Node) -> tuple[Node]:
        (x,) = self.inputs
        return (grad * (Exp(-x * x) * (2 / math.sqrt(math.pi))),)


class Erfc(Elementwise):
    """1 - erf(x), accurate when x is large."""

    c = {"f": "erfc({0})"}
    cost = 55
    regularity = Regularity.SMOOTH

    @staticmethod
    def numpy(x: Array) -> Array:
        return _scipy("erfc", x)

    def vjp(self, grad: Node) -> tuple[Node]:
        (x,) = self.inputs
        return (grad * (Exp(-x * x) * (-2 / math.sqrt(math.pi))),)


class Erfcx(Elementwise):
    """exp(x**2) * erfc(x), which does not underflow when x is large."""

    c = {"f": "erfcx({0})"}
    cost = 65
    regularity = Regularity.SMOOTH

    @staticmethod
    def numpy(x: Array) -> Array:
        return _scipy("erfcx", x)

    def vjp(self, grad: Node) -> tuple[Node]:
        (x,) = self.inputs
        root = math.sqrt(2)
        far = x > MILLS_TAIL / root  # where the two terms of the plain formula cancel
        tail = -root * _tail_excess(Where(far, root * x, MILLS_TAIL)) * self
        return (grad * Where(far, tail, 2 * x * self - 2 / math.sqrt(math.pi)),)


class Ndtr(Elementwise):
    """The probability that a standard normal value is below x."""

    c = {"f": "ndtr({0})"}
    cost = 55
    regularity = Regularity.SMOOTH

    @staticmethod
    def numpy(x: Array) -> Array:
        return _scipy("ndtr", x)

    def vjp(self, grad: Node) -> tuple[Node]:
        return (grad * _density(self.inputs[0]),)


class LogNdtr(Elementwise):
    """log(ndtr(x)). It and its derivatives stay accurate far into both tails."""

    c = {"f": "log_ndtr({0})"}
    cost = 130
    regularity = Regularity.SMOOTH

    @staticmethod
    def numpy(x: Array) -> Array:
        return _scipy("log_ndtr", x)

    def vjp(self, grad: Node) -> tuple[Node]:
        (x,) = self.inputs
        far = x < -MILLS_TAIL
        near = Where(far, 0, x)
        depth = Where(far, -x, MILLS_TAIL)
        return (grad * Where(far, depth + _tail_excess(depth), _density(near) / Ndtr(near)),)


def _tail_excess(a: Node) -> Node:
    """density(a) / ndtr(-a) - a = 1 / (a + 2 / (a + 3 / ...)), Laplace's continued fraction.

    It is multiplied out into polynomials in 1 / a**2, whose terms are all positive. With the
    leading `a` kept apart, nothing cancels in its derivatives either.
    """
    top, bottom = [1], [1]
    for level in range(MILLS_DEPTH[a.dtype.itemsize], 1, -1):
        raised = [0, *(level * coefficient for coefficient in top)]
        top, bottom = bottom, [p + q for p, q in zip(raised, [*bottom, 0], strict=False)]
    inverse = 1 / a
    square = inverse * inverse
    above, below = (horner(map(float, part[::-1]), square) for part in (top, bottom))
    return inverse * (above / below)


class Gammaln(Elementwise):
    """log|gamma(x)|."""

    c = {"f": "gammaln({0})"}
    cost = 90

    @staticmethod
    def numpy(x: Array) -> Array:
        return _scipy("gammaln", x)

    def vjp(self, grad: Node) -> tuple[Node]:
        return (grad * Digamma(self.inputs[0]),)


class Digamma(Elementwise):
    """The derivative of gammaln."""

    c = {"f": "digamma({0})"}
    cost = 90

    @staticmethod
    def numpy(x: Array) -> Array:
        return _scipy("digamma", x)

    def vjp(self, grad: Node) -> tuple[Node]:
        return (grad * Polygamma(1, self.inputs[0]),)


class Polygamma(Elementwise):
    """polygamma(n, x): the nth derivative of digamma at x. It has no gradient in n."""

    c = {"f": "polygamma({0}, {1})"}
    cost = 2000

    def __init__(self, n: Operand, x: Operand) -> None:
        if isinstance(n, int | float | np.integer):
            if not n >= 0 or n % 1:
                raise GraphError(f"polygamma(n, x): n must be a whole number from 0 up, not {n}.")
            n = int(n)
        super().__init__(n, x)

    @staticmethod
    def numpy(n: Array, x: Array) -> Array:
        return _scipy("polygamma", n, x)

    def vjp(self, grad: Node) -> tuple[None, Node]:
        n, x = self.inputs
        return None, grad * Polygamma(n + 1, x)


class Xlogy(Elementwise):
    """x * log(y), and 0 where x is 0 unless y is NaN."""

    c = {"f": "xlogy({0}, {1})"}
    cost = 28
    absorbing_values = ({0: 0}, {})

    @staticmethod
    def numpy(x: Array, y: Array) -> Array:
        return np.where((x == 0) & ~np.isnan(y), 0, x * np.log(y))

    def vjp(self, grad: Node) -> tuple[Node, Node]:
        x, y = self.inputs
        return grad * Log(y), grad * (x / Where((x == 0) & (y == 0), 1, y))


def as_reals(op: str, *operands: Operand) -> list[Node]:
    """The operands in the one real dtype that a special function of them has."""
    values = [node_or_number(operand) for operand in operands]
    dtype = inexact(promote(map(promotable, values)))
    if dtype.kind == "c":
        raise DTypeError(f"{op} is not defined for {dtype}. Convert with .astype(...).")
    return [astype(value, dtype) for value in values]


def xlog1py(x: Operand, y: Operand) -> Node:
    """x * log1p(y), and 0 where x is 0 unless y is NaN."""
    x, y = as_reals("xlog1py", x, y)
    return x * Log1p(Where((x == 0) & ((y <= -1) | (y == math.inf)), 0, y))


def logit(x: Operand) -> Node:
    """log(x / (1 - x)), the inverse of the sigmoid. It is accurate near 0.5 too."""
    (x,) = as_reals("logit", x)
    low = x < 0.25
    odds = Where(low, x, 2 * x - 1) / (1 - x)  # less 1, unless x is low
    return Where(low, Log(Where(low, odds, 1)), Log1p(odds))


def betaln(a: Operand, b: Operand) -> Node:
    """log|beta(a, b)|. It stays accurate when one argument is far larger than the other."""
    a, b = as_reals("betaln", a, b)
    small, large = Where(a < b, a, b), Where(a < b, b, a)
    far = (large >= STIRLING_FROM) & (small > 0)
    # gammaln(q) - gammaln(p + q) by Stirling's series, with the large terms cancelled by hand.
    p, q = Where(far, small, 1), Where(far, large, STIRLING_FROM)
    gap = p - (q - 0.5) * Log1p(p / q) - p * Log(p + q) + (_stirling(q) - _stirling(p + q))
    gap = Where(large == math.inf, -math.inf, gap)
    return Gammaln(small) + Where(far, gap, Gammaln(large) - Gammaln(a + b))


def _stirling(x: Node) -> Node:
    inverse = 1 / x
    return inverse * horner(STIRLING[::-1], inverse * inverse)


erf = Erf
erfc = Erfc
erfcx = Erfcx
ndtr = Ndtr
log_ndtr = LogNdtr
gammaln = Gammaln
digamma = Digamma
polygamma = Polygamma
xlogy = Xlogy
expit = Sigmoid
