"""The discrete Fourier transform. It has no C kernel, so native code calls back into NumPy."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from gorgo.errors import ShapeError
from gorgo.graph.dtypes import Array
from gorgo.graph.node import Node, Requirement, Type
from gorgo.graph.regularity import Regularity


class Fourier(Node):
    """NumPy's `fft`, or with `reverse` its `ifft`, along the last axis, which is not empty.

    As a product with a matrix, a named or a prime length would cost its square in time and memory.
    """

    reverse: bool
    regularity = Regularity.LINEAR

    def __init__(self, z: Node, reverse: bool) -> None:
        super().__init__([z], Type(z.shape, np.promote_types(z.dtype, "c8")), reverse=reverse)

    def verify(self) -> Iterable[Requirement]:
        self.insist(self.ndim, "its operand has no axis")
        yield Requirement(self.shape[-1] - 1, ShapeError, "its axis is empty")

    @staticmethod
    def numpy(z: Array, reverse: bool) -> Array:
        return np.fft.ifft(z) if reverse else np.fft.fft(z)

    def vjp(self, grad: Node) -> tuple[Node]:
        back, length = Fourier(grad, not self.reverse), self.shape[-1]
        return (back / length if self.reverse else back * length,)

    def on_masked(self, inputs: Sequence[Node], position: int, mask: Node) -> tuple[Node, Node]:
        return self.with_inputs(inputs), mask.any(-1, keepdims=True)

    def batched(self, *inputs: Node) -> Node:
        return Fourier(inputs[0], self.reverse)
