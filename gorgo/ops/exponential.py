"""Exponentials and logarithms, and the sigmoid and tanh, whose slopes are made of each other."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from gorgo.graph.dtypes import Array
from gorgo.graph.node import Node
from gorgo.graph.regularity import Regularity
from gorgo.ops.elementwise import Elementwise, Where
from gorgo.ops.operands import as_float

if TYPE_CHECKING:
    from gorgo.ops.operands import Operand

__all__ = [
    "Exp",
    "exp",
    "Exp2",
    "exp2",
    "Expm1",
    "expm1",
    "Log",
    "log",
    "Log2",
    "log2",
    "Log10",
    "log10",
    "Log1p",
    "log1p",
    "Log1mexp",
    "log1mexp",
    "Sigmoid",
    "sigmoid",
    "log_sigmoid",
    "LogAddExp",
    "logaddexp",
]


class Exp(Elementwise):
    """e ** x."""

    numpy = np.exp
    c = "exp({0})"
    cost = 16
    regularity = Regularity.SMOOTH

    def vjp(self, grad: Node) -> tuple[Node]:
        return (grad * self,)


class Exp2(Elementwise):
    """2 ** x."""

    numpy = np.exp2
    c = "exp2({0})"
    cost = 16
    regularity = Regularity.SMOOTH

    def vjp(self, grad: Node) -> tuple[Node]:
        return (grad * (self * math.log(2)),)


class Expm1(Elementwise):
    """exp(x) - 1, accurate when x is close to zero."""

    numpy = np.expm1
    c = "expm1({0})"
    cost = 20
    regularity = Regularity.SMOOTH

    def vjp(self, grad: Node) -> tuple[Node]:
        (x,) = self.inputs
        return (grad * Exp(x),)


class Expm1mx(Elementwise):
    """exp(x) - 1 - x, accurate near zero. Quadratures spend most of their time in it."""

    c = {"f": "expm1mx({0})"}
    cost = 22
    regularity = Regularity.SMOOTH
    series = tuple(1 / math.factorial(k) for k in range(19, 1, -1))  # over x**2, for |x| < 1

    @staticmethod
    def numpy(x: Array) -> Array:
        near = x * x * np.polyval(np.array(Expm1mx.series, x.dtype), x)
        return np.where(abs(x) < 1, near, np.expm1(x) - np.minimum(x, 1e4))

    def vjp(self, grad: Node) -> tuple[Node]:
        return (grad * Expm1(self.inputs[0]),)


class Xexpy(Elementwise):
    """x * exp(y), and 0 where x is 0 even if exp(y) overflows."""

    c = {"f": "{0} * exp(select(({0} == 0) & ({1} > 0), 0, {1}))"}
    cost = 19
    regularity = Regularity.SMOOTH
    absorbing_values = ({0: 0}, {math.inf: math.inf})

    @staticmethod
    def numpy(x: Array, y: Array) -> Array:
        return np.asarray(x * np.exp(np.where((x == 0) & (y > 0), 0, y)))

    def vjp(self, grad: Node) -> tuple[Node, Node]:
        return grad * Exp(self.inputs[1]), grad * self


class Log(Elementwise):
    """The natural logarithm."""

    numpy = np.log
    c = "log({0})"
    cost = 24

    def vjp(self, grad: Node) -> tuple[Node]:
        (x,) = self.inputs
        return (grad / x,)


class Log2(Elementwise):
    """The logarithm to base 2."""

    numpy = np.log2
    c = "log2({0})"
    cost = 24

    def vjp(self, grad: Node) -> tuple[Node]:
        (x,) = self.inputs
        return (grad / (x * math.log(2)),)


class Log10(Elementwise):
    """The logarithm to base 10."""

    numpy = np.log10
    c = "log10({0})"
    cost = 24

    def vjp(self, grad: Node) -> tuple[Node]:
        (x,) = self.inputs
        return (grad / (x * math.log(10)),)


class Log1p(Elementwise):
    """log(1 + x), accurate when x is close to zero."""

    numpy = np.log1p
    c = "log1p({0})"
    cost = 30

    def vjp(self, grad: Node) -> tuple[Node]:
        (x,) = self.inputs
        return (grad / (1 + x),)


class Log1mexp(Elementwise):
    """log(1 - exp(x)) for x <= 0, accurate both near zero and far from it."""

    c = {"f": "log1mexp({0})"}
    cost = 90

    @staticmethod
    def numpy(x: Array) -> Array:
        return np.where(x > -math.log(2), np.log(-np.expm1(x)), np.log1p(-np.exp(x)))

    def vjp(self, grad: Node) -> tuple[Node]:
        (x,) = self.inputs
        return (grad * -(Exp(x) / (0 - Expm1(x))),)  # 0 - keeps the slope at either zero -inf


class Sigmoid(Elementwise):
    """1 / (1 + exp(-x)), without overflow."""

    c = "sigmoid({0})"
    cost = 26
    regularity = Regularity.SMOOTH

    @staticmethod
    def numpy(x: Array) -> Array:
        negative = np.real(x) < 0
        small = np.exp(np.where(negative, x, -x))
        return np.asarray(np.where(negative, small, 1) / (1 + small))

    def vjp(self, grad: Node) -> tuple[Node]:
        # 1 - sigmoid(x) would cancel to 0 for large x, long before the slope does.
        (x,) = self.inputs
        slope = self * Sigmoid(-x) if x.dtype.kind == "c" else 0.25 * SechSquared(0.5 * x)
        return (grad * slope,)


class Tanh(Elementwise):
    """The hyperbolic tangent."""

    numpy = np.tanh
    c = "tanh({0})"
    cost = 28
    regularity = Regularity.SMOOTH

    def vjp(self, grad: Node) -> tuple[Node]:
        # 1 - tanh(x)**2 would cancel to 0 for large x, long before the slope does.
        (x,) = self.inputs
        slope = 4 * Sigmoid(2 * x) * Sigmoid(-2 * x) if x.dtype.kind == "c" else SechSquared(x)
        return (grad * slope,)


class SechSquared(Elementwise):
    """1 / cosh(x)**2, the slope of tanh."""

    c = {"f": "sech_squared({0})"}
    cost = 27
    regularity = Regularity.SMOOTH

    @staticmethod
    def numpy(x: Array) -> Array:
        small = np.exp(-2 * np.abs(x))
        return np.asarray(4 * small / (1 + small * (2 + small)))

    def vjp(self, grad: Node) -> tuple[Node]:
        return (grad * (-2 * self * Tanh(self.inputs[0])),)


class Softplus(Elementwise):
    """log(1 + exp(x)), without overflow."""

    c = {"f": "softplus({0})"}
    cost = 46
    regularity = Regularity.SMOOTH

    @staticmethod
    def numpy(x: Array) -> Array:
        return np.logaddexp(x, 0)

    def vjp(self, grad: Node) -> tuple[Node]:
        return (grad * Sigmoid(self.inputs[0]),)


class LogAddExp(Elementwise):
    """log(exp(a) + exp(b)), without overflow. At (-inf, -inf) its gradient is 0."""

    numpy = np.logaddexp
    c = "logaddexp({0}, {1})"
    cost = 50
    regularity = Regularity.SMOOTH

    def operand_masks(self) -> list[Node]:
        return [x != -math.inf for x in self.inputs]

    def vjp(self, grad: Node) -> tuple[Node, Node]:
        a, b = self.inputs
        gap = Where((a == b) & (abs(a) == math.inf), 0, a - b)
        return grad * Sigmoid(gap), grad * Sigmoid(-gap)


def log_sigmoid(x: Operand) -> Node:
    """log(sigmoid(x)), without underflow."""
    return -Softplus(-as_float("log_sigmoid", x))


exp = Exp
exp2 = Exp2
expm1 = Expm1
log = Log
log2 = Log2
log10 = Log10
log1p = Log1p
log1mexp = Log1mexp
sigmoid = Sigmoid
logaddexp = LogAddExp
