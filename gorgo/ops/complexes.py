"""The parts of complex numbers. A gradient is the steepest ascent: d/d(real) + i d/d(imag)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from gorgo.graph.dtypes import Array, DType, inexact, real_dtype
from gorgo.graph.node import Node
from gorgo.graph.regularity import Regularity
from gorgo.ops.elementwise import Elementwise
from gorgo.ops.operands import as_node, promote
from gorgo.ops.trigonometric import Arctan2
from gorgo.ops.views import filled

if TYPE_CHECKING:
    from gorgo.ops.operands import Operand, Promotable

__all__ = ["Complex", "Conj", "Real", "Imag", "real", "imag", "conj", "angle", "conjugate"]


class Part(Elementwise):
    """A real part of a complex number."""

    holomorphic = False
    regularity = Regularity.LINEAR

    @classmethod
    def dtypes(cls, kinds: Sequence[Promotable]) -> Sequence[DType]:
        return [dtype := np.promote_types(promote(kinds), "complex64"), real_dtype(dtype)]


class Real(Part):
    """The real part."""

    c = "real({0})"

    @staticmethod
    def numpy(z: Array) -> Array:
        return z.real

    def vjp(self, grad: Node) -> tuple[Node]:
        return (Complex(grad, 0),)


class Imag(Part):
    """The imaginary part."""

    c = "imag({0})"

    @staticmethod
    def numpy(z: Array) -> Array:
        return z.imag

    def vjp(self, grad: Node) -> tuple[Node]:
        return (Complex(0, grad),)


class Complex(Elementwise):
    """The complex number with these real and imaginary parts."""

    c = {"f": "make({0}, {1})"}
    holomorphic = False
    regularity = Regularity.LINEAR

    @staticmethod
    def numpy(real: Array, imag: Array) -> Array:
        z = np.array(real, np.promote_types(real.dtype, "complex64"))
        z.imag = imag
        return z

    @classmethod
    def dtypes(cls, kinds: Sequence[Promotable]) -> Sequence[DType]:
        return [part := inexact(promote(kinds)), part, np.promote_types(part, "complex64")]

    def vjp(self, grad: Node) -> tuple[Node, Node]:
        return Real(grad), Imag(grad)


class Conj(Elementwise):
    """The complex conjugate."""

    numpy = np.conjugate
    c = {"c": "conj({0})", "iuf": "{0}"}
    holomorphic = False
    regularity = Regularity.LINEAR

    def vjp(self, grad: Node) -> tuple[Node]:
        return (conj(grad),)


def real(val: Operand) -> Node:
    """The real part."""
    val = as_node(val)
    return Real(val) if val.dtype.kind == "c" else val


def imag(val: Operand) -> Node:
    """The imaginary part."""
    val = as_node(val)
    return Imag(val) if val.dtype.kind == "c" else filled(val.type, 0)


def conj(x: Operand, /) -> Node:
    """The complex conjugate."""
    x = as_node(x)
    return Conj(x) if x.dtype.kind == "c" else x


def angle(z: Operand, deg: bool = False) -> Node:
    """The argument of a complex number, in radians, or with `deg` in degrees."""
    radians = Arctan2(imag(z), real(z))
    return radians * (180 / np.pi) if deg else radians


conjugate = conj
