"""Reductions over any set of axes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from gorgo.errors import ShapeError
from gorgo.graph.dims import Shape, Size, product
from gorgo.graph.dtypes import BOOL, INDEX, Array, DType
from gorgo.graph.leaves import Iota
from gorgo.graph.node import Composite, Node, Requirement, Type
from gorgo.graph.regularity import Regularity
from gorgo.ops.arithmetic import Add, Maximum, Minimum, Mul
from gorgo.ops.cumulative import Cumprod, as_summable, shift
from gorgo.ops.elementwise import Elementwise, Where
from gorgo.ops.operands import as_node, as_ordered, many_axes, with_dtype
from gorgo.ops.views import Rearrangement, inverse_order, reshaped, stretched, transposed

if TYPE_CHECKING:
    from gorgo.ops.operands import Axes, Operand

__all__ = ["Sum", "Prod", "Max", "Min", "Any", "All", "ArgMax", "ArgMin"]


class OverAxes(Node):
    """An op that collapses some axes of its input."""

    checks_itself = True
    axis: tuple[int, ...]
    keepdims: bool
    needs_elements: ClassVar[bool] = False

    def __init__(self, x: Operand, axis: Axes = None, keepdims: bool = False) -> None:
        x = self.operand(as_node(x))
        axes = tuple(sorted(many_axes(type(self).__name__, axis, x.ndim)))
        sizes = enumerate(x.shape)
        shape = tuple(1 if i in axes else size for i, size in sizes if keepdims or i not in axes)
        super().__init__([x], Type(shape, self.result_dtype(x)), axis=axes, keepdims=bool(keepdims))

    def operand(self, x: Node) -> Node:
        """`x`, in the dtype that the op works in."""
        return x

    def result_dtype(self, x: Node) -> DType:
        return x.dtype

    def requirements(self) -> Iterator[Requirement]:
        (x,) = self.inputs
        for axis in self.axis if self.needs_elements else ():
            message = f"axis {axis} of {x.name} {x.shape} is empty, so it has no extreme"
            yield Requirement(x.shape[axis] - 1, ShapeError, message)

    @property
    def count(self) -> Size:
        """How many elements go into each result."""
        return product(self.inputs[0].shape[axis] for axis in self.axis)

    @property
    def kept_shape(self) -> Shape:
        """The result's shape under `keepdims=True`."""
        return tuple(1 if i in self.axis else size for i, size in enumerate(self.inputs[0].shape))

    def spread(self, value: Node) -> Node:
        """A value of the result's shape, repeated along the collapsed axes."""
        return stretched(reshaped(value, self.kept_shape), self.inputs[0].shape)

    def batched(self, *inputs: Node) -> Node:
        return type(self)(inputs[0], [axis + 1 for axis in self.axis], self.keepdims)


class Reduce(OverAxes):
    """The elements along some axes, combined by an associative op."""

    combine: ClassVar[type[Elementwise]]

    @classmethod
    def identity(cls, dtype: DType) -> float:
        """The result for no elements."""
        return int(cls.combine.numpy.identity)

    @classmethod
    def numpy(cls, x: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
        # NumPy sums pairwise only along a contiguous axis, so make the reduced axes one.
        kept = [size for i, size in enumerate(x.shape) if i not in axis]
        rows = np.ascontiguousarray(np.moveaxis(x, axis, range(-len(axis), 0)))
        rows = rows.reshape(*kept, math.prod(x.shape[i] for i in axis))
        out = cls.combine.numpy.reduce(rows, -1, x.dtype, initial=cls.identity(x.dtype))
        return np.expand_dims(out, axis) if keepdims else np.asarray(out)


class Sum(Reduce, Rearrangement):
    """The sum along some axes; by default, all."""

    combine = Add

    def operand(self, x: Node) -> Node:
        return as_summable(x)

    def vjp(self, grad: Node) -> tuple[Node]:
        return (self.spread(grad),)


class Prod(Reduce):
    """The product along some axes; by default, all."""

    combine = Mul
    regularity = Regularity.POLYNOMIAL

    def operand(self, x: Node) -> Node:
        return as_summable(x)

    def vjp(self, grad: Node) -> tuple[Node]:
        # The product of the others, from both sides: dividing the whole would fail at 0.
        (x,) = self.inputs
        order = [axis for axis in range(x.ndim) if axis not in self.axis] + list(self.axis)
        moved = transposed(x, order)
        rows = reshaped(moved, (*moved.shape[: x.ndim - len(self.axis)], self.count))
        before = shift(Cumprod(rows, -1), -1, 1)
        after = shift(Cumprod(rows[..., ::-1], -1), -1, 1)[..., ::-1]
        others = transposed(reshaped(before * after, moved.shape), inverse_order(order))
        return (self.spread(grad) * others.conj(),)


class WideRange(Composite):
    """A value, such as a determinant, that may leave the range of floats before its logarithm."""

    def sign_and_log(self) -> tuple[Node | None, Node]:
        """For the stable forms: a factor in range, or None for 1, and the logarithm of the rest."""
        raise NotImplementedError


class Extreme(Reduce):
    """The largest or smallest element, or NaN if there is one. Ties share the gradient equally."""

    needs_elements = True
    regularity = Regularity.LINEAR

    def operand(self, x: Node) -> Node:
        return as_ordered(self.name, x)

    @classmethod
    def identity(cls, dtype: DType) -> float:
        if dtype.kind in "iu":
            return np.iinfo(dtype).min if cls.combine is Maximum else np.iinfo(dtype).max
        low, high = (False, True) if dtype.kind == "b" else (-math.inf, math.inf)
        return low if cls.combine is Maximum else high

    def vjp(self, grad: Node) -> tuple[Node]:
        x, extreme = self.inputs[0], self.spread(self)
        reaches = ~(x < extreme if self.combine is Maximum else x > extreme)
        ties = Sum(reaches.astype(x.dtype), self.axis, self.keepdims)
        return (Where(reaches, self.spread(grad / ties), 0),)


class Max(Extreme):
    """The largest element along some axes; by default, all."""

    combine = Maximum


class Min(Extreme):
    """The smallest element along some axes; by default, all."""

    combine = Minimum


class Any(Max):
    """Whether any element along some axes is true."""

    needs_elements = False

    def operand(self, x: Node) -> Node:
        return with_dtype(x, BOOL)


class All(Min):
    """Whether every element along some axes is true."""

    needs_elements = False

    def operand(self, x: Node) -> Node:
        return with_dtype(x, BOOL)


class ArgExtreme(OverAxes, Composite):
    """Where the first extreme or NaN is. Over several axes, it counts through them in C order."""

    extreme: ClassVar[type[Extreme]]
    needs_elements = True

    def operand(self, x: Node) -> Node:
        return as_ordered(self.name, x)

    def result_dtype(self, x: Node) -> DType:
        return INDEX

    def expand(self) -> Node:
        (x,) = self.inputs
        found = (x == self.extreme(x, self.axis, keepdims=True)) | (x != x)
        narrow = isinstance(self.count, int) and self.count < 2**31 and x.dtype.itemsize < 8
        places = Iota(self.count, "int32" if narrow else INDEX)
        shape = [size if i in self.axis else 1 for i, size in enumerate(x.shape)]
        first = Min(Where(found, reshaped(places, shape), self.count), self.axis, self.keepdims)
        return first.astype(INDEX)


class ArgMax(ArgExtreme):
    """The index of the first largest element."""

    extreme = Max


class ArgMin(ArgExtreme):
    """The index of the first smallest element."""

    extreme = Min
