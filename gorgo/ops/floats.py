"""Comparing and replacing floats, with care for NaN and infinity."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gorgo.graph.node import Node
from gorgo.ops.arithmetic import Maximum, Minimum
from gorgo.ops.complexes import Complex
from gorgo.ops.elementwise import Where, astype
from gorgo.ops.logic import IsFinite
from gorgo.ops.operands import as_float, as_node, as_ordered, promote_all

if TYPE_CHECKING:
    from gorgo.ops.operands import Operand

__all__ = ["isclose", "allclose", "nan_to_num", "isposinf", "isneginf", "fmax", "fmin", "heaviside"]


def isclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Node:
    """Whether |a - b| <= atol + rtol * |b|. An infinity is close only to itself."""
    a, b, _ = promote_all([a, b, 0.0])  # as floats, so that the difference cannot wrap
    close = ((abs(a - b) <= abs(b) * rtol + atol) & IsFinite(b)) | (a == b)
    return close | ((a != a) & (b != b)) if equal_nan else close


def allclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Node:
    """Whether `isclose` holds everywhere."""
    return isclose(a, b, rtol, atol, equal_nan).all()


def nan_to_num(
    x: Operand, *, nan: Operand = 0.0, posinf: Operand | None = None, neginf: Operand | None = None
) -> Node:
    """`x` with numbers for NaN and the infinities; by default, 0 and the largest floats."""
    x = as_node(x)
    if x.dtype.kind == "c":
        real, imag = (
            nan_to_num(p, nan=nan, posinf=posinf, neginf=neginf) for p in (x.real, x.imag)
        )
        return Complex(real, imag)
    if x.dtype.kind != "f":
        return x
    most = float(np.finfo(x.dtype).max)
    high = astype(most if posinf is None else posinf, x.dtype)
    low = astype(-most if neginf is None else neginf, x.dtype)
    return Where(IsFinite(x), x, Where(x > 0, high, Where(x < 0, low, astype(nan, x.dtype))))


def isposinf(x: Operand) -> Node:
    """Whether x is +inf."""
    return as_ordered("isposinf", x) == np.inf


def isneginf(x: Operand) -> Node:
    """Whether x is -inf."""
    return as_ordered("isneginf", x) == -np.inf


def fmax(a: Operand, b: Operand, /) -> Node:
    """`maximum`, but where one operand is NaN, the other."""
    a, b = promote_all([a, b])
    return Where(b != b, a, Where(a != a, b, Maximum(a, b)))


def fmin(a: Operand, b: Operand, /) -> Node:
    """`minimum`, but where one operand is NaN, the other."""
    a, b = promote_all([a, b])
    return Where(b != b, a, Where(a != a, b, Minimum(a, b)))


def heaviside(x: Operand, at_zero: Operand, /) -> Node:
    """0 where x is negative, 1 where it is positive, and `at_zero` at 0."""
    x, at_zero = (as_float("heaviside", value) for value in promote_all([x, at_zero]))
    return Where(x == 0, at_zero, Where(x > 0, 1, Where(x < 0, 0, x)))
