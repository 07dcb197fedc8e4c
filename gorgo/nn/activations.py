"""Activations. Each is made of elementwise ops alone, so `where` can mask it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from gorgo.errors import GraphError
from gorgo.graph.dtypes import Array, DType
from gorgo.graph.node import Node
from gorgo.graph.regularity import Regularity
from gorgo.ops import exponential
from gorgo.ops.elementwise import Elementwise, Where
from gorgo.ops.exponential import Expm1, Sigmoid, Softplus
from gorgo.ops.operands import as_float, promote
from gorgo.ops.special import ndtr

if TYPE_CHECKING:
    from gorgo.ops.operands import Operand, Promotable

SELU_ALPHA = 1.6732632423543772
SELU_SCALE = 1.0507009873554805
SATURATED = 800  # beyond this, every gate is exactly 0 or 1 in float64


class Relu(Elementwise):
    """max(x, 0). NaN stays NaN, and the gradient at 0 is 0."""

    c = {"iuf": "select({0} <= 0, 0, {0})"}
    regularity = Regularity.LINEAR

    @staticmethod
    def numpy(x: Array) -> Array:
        return np.where(x <= 0, 0, x)

    @classmethod
    def dtypes(cls, kinds: Sequence[Promotable]) -> Sequence[DType]:
        return [promote(kinds)] * 2

    def operand_masks(self) -> tuple[Node]:
        return (self != 0,)  # read from the result, so that x need not be kept

    def vjp(self, grad: Node) -> tuple[Node]:
        return (grad,)


relu = Relu
softplus = Softplus
log_sigmoid = exponential.log_sigmoid


def _apply_gate(x: Node, gate: Node) -> Node:
    """Compute x * gate, for a gate that rises from 0 to 1, without inf * 0 at either end."""
    return Where(abs(x) > SATURATED, Relu(x), x * gate)


def gelu(x: Operand, approximate: bool | str = False) -> Node:
    """x * ndtr(x). With `approximate` True or "tanh", its usual approximation by tanh."""
    x = as_float("gelu", x)
    if isinstance(approximate, Node) or approximate not in (False, True, "none", "tanh"):
        raise GraphError(f"gelu: approximate must be a bool or 'tanh', not {approximate!r:.60}.")
    if approximate in (False, "none"):
        return _apply_gate(x, ndtr(x))
    slope = math.sqrt(8 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel
    return _apply_gate(x, Sigmoid(x * (slope + 0.044715 * slope * (x * x))))


def silu(x: Operand) -> Node:
    """x * sigmoid(x), also known as swish."""
    x = as_float("silu", x)
    return _apply_gate(x, Sigmoid(x))


def leaky_relu(x: Operand, negative_slope: Operand = 0.01) -> Node:
    """x where it is positive, else `negative_slope * x`. The slope may be a Param."""
    x = as_float("leaky_relu", x)
    return Where(x > 0, x, x * negative_slope)


def elu(x: Operand, alpha: Operand = 1.0) -> Node:
    """x where it is positive, else `alpha * (exp(x) - 1)`."""
    x = as_float("elu", x)
    return Where(x > 0, x, Expm1(x) * alpha)


def selu(x: Operand) -> Node:
    """The `elu`, scaled so that it keeps a mean of 0 and a variance of 1."""
    return SELU_SCALE * elu(as_float("selu", x), SELU_ALPHA)
