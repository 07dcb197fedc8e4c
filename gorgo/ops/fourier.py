"""Discrete Fourier transforms along the last axis, which is not empty."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from gorgo.errors import ShapeError
from gorgo.graph.dims import Size
from gorgo.graph.dtypes import Array, real_dtype
from gorgo.graph.leaves import Iota
from gorgo.graph.node import Node, Requirement, Type
from gorgo.graph.regularity import Regularity
from gorgo.ops.elementwise import Where


class Transform(Node):
    """A transform of each row by itself."""

    regularity = Regularity.LINEAR

    @property
    def points(self) -> Size:
        """The length of the whole transform."""
        return self.inputs[0].shape[-1]

    def requirements(self) -> Iterable[Requirement]:
        if self.ndim:
            yield Requirement(self.points - 1, ShapeError, "a transform needs at least one point")

    def verify(self) -> Iterable[Requirement]:
        self.insist(self.ndim, "its operand has no axis")
        return ()

    def on_masked(self, inputs: Sequence[Node], position: int, mask: Node) -> tuple[Node, Node]:
        return self.with_inputs(inputs), mask.any(-1, keepdims=True)

    def batched(self, *inputs: Node) -> Node:
        op: type = type(self)
        return op(*inputs, **self.attrs)  # type: ignore[no-any-return]


class Fourier(Transform):
    """NumPy's `fft`, or with `reverse` its `ifft`."""

    reverse: bool

    def __init__(self, z: Node, reverse: bool) -> None:
        super().__init__([z], Type(z.shape, np.promote_types(z.dtype, "c8")), reverse=reverse)

    @staticmethod
    def numpy(z: Array, reverse: bool) -> Array:
        return np.fft.ifft(z) if reverse else np.fft.fft(z)

    def vjp(self, grad: Node) -> tuple[Node]:
        back = Fourier(grad, not self.reverse)
        return (back / self.points if self.reverse else back * self.points,)


def _multiplicity(points: Size, like: Node) -> Node:
    """For how many terms of a real signal's whole spectrum each of the first half stands."""
    twice = 2 * Iota(points // 2 + 1)
    return Where((twice == 0) | (twice == points), 1, 2).astype(real_dtype(like.dtype))


class RealFourier(Transform):
    """NumPy's `rfft`."""

    def __init__(self, x: Node) -> None:
        shape = (*x.shape[:-1], *(n // 2 + 1 for n in x.shape[-1:]))
        super().__init__([x], Type(shape, np.promote_types(x.dtype, "c8")))

    def verify(self) -> Iterable[Requirement]:
        self.insist(self.inputs[0].dtype.kind == "f", "its operand is not real")
        return super().verify()

    numpy = staticmethod(np.fft.rfft)

    def vjp(self, grad: Node) -> tuple[Node]:
        weights = self.points / _multiplicity(self.points, grad)
        return (InverseRealFourier(grad * weights, self.points),)


class InverseRealFourier(Transform):
    """NumPy's `irfft`, of exactly `length // 2 + 1` terms."""

    length: Size

    def __init__(self, z: Node, length: Size) -> None:
        super().__init__([z], Type((*z.shape[:-1], length), real_dtype(z.dtype)), length=length)

    @property
    def points(self) -> Size:
        return self.length

    def verify(self) -> Iterable[Requirement]:
        (z,) = self.inputs
        fits = z.dtype.kind == "c" and z.shape[-1:] == (self.length // 2 + 1,)
        self.insist(fits, "its operand is not half of a spectrum of its length")
        return ()

    @staticmethod
    def numpy(z: Array, length: int) -> Array:
        return np.fft.irfft(z, length)

    def vjp(self, grad: Node) -> tuple[Node]:
        return (RealFourier(grad) * (_multiplicity(self.length, grad) / self.length),)
