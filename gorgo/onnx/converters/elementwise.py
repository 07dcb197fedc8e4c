"""Arithmetic, comparisons, casts and activations."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np

import gorgo as gg
from gorgo import nn
from gorgo.errors import FormatError, UnsupportedError
from gorgo.graph.node import Node
from gorgo.onnx.registry import converter
from gorgo.onnx.values import broadcast, dtype_of, static_value, try_static_value


def divide(a: Node, b: Node) -> Node:
    """ONNX's division, which rounds integers toward zero."""
    return a / b if a.dtype.kind in "fc" else (a - gg.fmod(a, b)) // b


# Each takes no attributes, and broadcasts its inputs.
PLAIN: dict[str, Callable[..., Node]] = {
    "Abs": gg.abs,
    "Acos": gg.arccos,
    "Acosh": gg.arccosh,
    "Add": gg.add,
    "And": gg.logical_and,
    "Asin": gg.arcsin,
    "Asinh": gg.arcsinh,
    "Atan": gg.arctan,
    "Atanh": gg.arctanh,
    "BitwiseAnd": gg.bitwise_and,
    "BitwiseNot": gg.invert,
    "BitwiseOr": gg.bitwise_or,
    "BitwiseXor": gg.bitwise_xor,
    "Ceil": gg.ceil,
    "Cos": gg.cos,
    "Cosh": gg.cosh,
    "Div": divide,
    "Equal": gg.equal,
    "Erf": lambda x: gg.erf(x).astype(x.dtype),
    "Exp": gg.exp,
    "Expm1": gg.expm1,
    "Floor": gg.floor,
    "Greater": gg.greater,
    "GreaterOrEqual": gg.greater_equal,
    "IsNaN": gg.isnan,
    "Less": gg.less,
    "LessOrEqual": gg.less_equal,
    "Log": gg.log,
    "Log1p": gg.log1p,
    "Max": lambda *xs: reduce(gg.maximum, xs),
    "Mean": lambda *xs: reduce(gg.add, xs) / len(xs),
    "Min": lambda *xs: reduce(gg.minimum, xs),
    "Mul": gg.multiply,
    "Neg": gg.negative,
    "Not": gg.logical_not,
    "Or": gg.logical_or,
    "PRelu": lambda x, slope: gg.where(x < 0, x * slope, x),
    "Reciprocal": lambda x: 1 / x,
    "Relu": nn.relu,
    "Round": gg.rint,
    "Sigmoid": gg.sigmoid,
    "Sign": gg.sign,
    "Sin": gg.sin,
    "Sinh": gg.sinh,
    "Softplus": nn.softplus,
    "Sqrt": gg.sqrt,
    "Sub": gg.subtract,
    "Sum": lambda *xs: reduce(gg.add, xs),
    "Tan": gg.tan,
    "Tanh": gg.tanh,
    "Where": gg.where,
    "Xor": gg.logical_xor,
}


def _with_broadcast(function: Callable[..., Node]) -> Callable[..., Node]:
    return lambda *inputs: function(*broadcast(*inputs))


for _op, _function in PLAIN.items():
    converter(_op)(_with_broadcast(_function))


@converter("Pow")
def power(x: Node, y: Node) -> Node:
    exponent = try_static_value(y) if y.dtype != x.dtype and x.dtype.kind == "f" else None
    if exponent is not None and np.array_equal(exponent.astype(x.dtype), exponent):
        y = y.astype(x.dtype)  # so that float32 is not widened for the sake of an int64 2
    return gg.power(*broadcast(x, y)).astype(x.dtype)


@converter("Mod")
def mod(a: Node, b: Node, *, fmod: int) -> Node:
    return (gg.fmod if fmod else gg.remainder)(*broadcast(a, b))


@converter("BitShift")
def bit_shift(x: Node, y: Node, *, direction: str) -> Node:
    if direction not in ("LEFT", "RIGHT"):
        raise FormatError(f"direction must be LEFT or RIGHT, not {direction!r}.")
    return (gg.left_shift if direction == "LEFT" else gg.right_shift)(*broadcast(x, y))


@converter("IsInf")
def is_inf(x: Node, *, detect_negative: int, detect_positive: int) -> Node:
    return gg.isinf(x) & gg.where(x < 0, bool(detect_negative), bool(detect_positive))


@converter("Clip", since=11)
def clip(x: Node, low: Node | None, high: Node | None) -> Node:
    x = x if low is None else gg.maximum(x, low.reshape(()))
    return x if high is None else gg.minimum(x, high.reshape(()))


@converter("Clip", until=11)
def clip_by_attributes(x: Node, *, min: float, max: float) -> Node:
    return gg.minimum(gg.maximum(x, min), max)


# `saturate` and `round_mode` apply to 8-bit floats alone, which are refused.
@converter("Cast")
def cast(x: Node, *, to: int, saturate: int, round_mode: str) -> Node:
    return x.astype(dtype_of(to))


@converter("CastLike")
def cast_like(x: Node, like: Node, *, saturate: int, round_mode: str) -> Node:
    return x.astype(like.dtype)


@converter("BitCast")
def bit_cast(x: Node, *, to: int) -> Node:
    dtype = dtype_of(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise FormatError(f"{x.dtype} and {dtype} differ in width.")
    if x.dtype == dtype or (x.dtype.kind in "biu" and dtype.kind in "iu"):
        return x.astype(dtype)
    if (value := try_static_value(x)) is None:
        raise UnsupportedError(f"the bits of {x.dtype} cannot be read as {dtype}")
    return gg.Constant(value.copy().view(dtype))


@converter("LeakyRelu")
def leaky_relu(x: Node, *, alpha: float) -> Node:
    return nn.leaky_relu(x, alpha)


# These three have function bodies, but those cancel near 0 or in the tails.
@converter("Elu")
def elu(x: Node, *, alpha: float) -> Node:
    return nn.elu(x, alpha)


@converter("Selu")
def selu(x: Node, *, alpha: float, gamma: float) -> Node:
    return gamma * nn.elu(x, alpha)


@converter("Gelu")
def gelu(x: Node, *, approximate: str) -> Node:
    return nn.gelu(x, approximate)


@converter("Dropout")
def dropout(
    x: Node, rate: Node | None, training: Node | None, *, ratio: float, seed: int, opset: int
) -> tuple[Node, Node]:
    if (
        training is not None
        and static_value(training).any()
        and (rate is None or static_value(rate).any())
    ):
        raise UnsupportedError("training mode is not supported: export the model for inference")
    return x, gg.ones(x.shape, "bool" if opset >= 10 else x.dtype)
