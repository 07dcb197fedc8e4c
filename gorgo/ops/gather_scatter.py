"""Reading and writing elements at indices that are themselves arrays."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gorgo.errors import IndexingError
from gorgo.graph.dims import Size, product
from gorgo.graph.dtypes import INDEX, Array
from gorgo.graph.leaves import Constant, Iota
from gorgo.graph.node import Node, Requirement, Type
from gorgo.graph.regularity import Regularity
from gorgo.ops.arithmetic import Minimum
from gorgo.ops.elementwise import Where, ZeroGradient
from gorgo.ops.operands import as_node
from gorgo.ops.views import Rearrangement, filled, reshaped, stretched

if TYPE_CHECKING:
    from gorgo.ops.operands import Operand


def out_of_range(index: int, length: int) -> IndexingError:
    """The error for an index that an axis does not have."""
    return IndexingError(f"the index {index} is out of range for an axis of length {length}.")


class CheckIndex(ZeroGradient):
    """An index counted from the front. One that is outside the axis makes the call fail."""

    c = "{0}"  # the renderer adds the check, which has to leave the kernel
    cost = 4
    length: Size
    wraps = True  # whether a negative index counts from the end

    def __init__(self, index: Operand, length: Size) -> None:
        index = as_node(index)
        if isinstance(index, Constant) and not index.value.size:  # [] is made of floats
            index = index.astype(INDEX)
        if index.dtype.kind not in "iu":
            raise IndexingError(
                f"an array of indices must hold integers, not {index.dtype}. The shape of a "
                "selection by mask depends on data: use gorgo.where, or a NumPy mask."
            )
        if isinstance(index, Constant) and isinstance(length, int):
            self.numpy(index.value, length)
        if index.dtype == "uint64":  # so that a huge index does not wrap to a negative one
            index = Minimum(index, 2**63 - 1)
        Node.__init__(self, [index.astype(INDEX)], Type(index.shape, INDEX), length=length)

    @classmethod
    def numpy(cls, index: Array, length: int) -> Array:
        outside = (index < -length * cls.wraps) | (index >= length)
        if outside.any():
            raise out_of_range(int(np.asarray(index)[outside].flat[0]), length)
        return np.where(index < 0, index.astype(INDEX) + length, index)


class CheckLabel(CheckIndex):
    """An index that may not be negative."""

    wraps = False


def _with_batch_index(indices: Sequence[Node]) -> list[Node]:
    shape = indices[0].shape
    own = reshaped(Iota(shape[0]), (shape[0], *[1] * (len(shape) - 1)))
    return [stretched(own, shape), *indices]


def _verify_indexing(node: Node, indices: Sequence[Node], values: Node) -> Iterable[Requirement]:
    base = node.inputs[0]
    node.insist(0 < len(indices) <= base.ndim, "it has the wrong number of indices")
    node.insist({x.type for x in indices} == {Type(indices[0].shape, INDEX)}, "its indices differ")
    picked = Type(indices[0].shape + base.shape[len(indices) :], base.dtype)
    node.insist(values.type == picked, "its values do not match its indices")
    return ()


class Gather(Rearrangement):
    """`x[indices]`: one array of checked indices, all of one shape, for each leading axis."""

    def __init__(self, x: Node, *indices: Node) -> None:
        super().__init__([x, *indices], Type(indices[0].shape + x.shape[len(indices) :], x.dtype))

    def verify(self) -> Iterable[Requirement]:
        return _verify_indexing(self, self.inputs[1:], self)

    @staticmethod
    def numpy(x: Array, *indices: Array) -> Array:
        return np.asarray(x[indices])

    def vjp(self, grad: Node) -> list[Node | None]:
        x, *indices = self.inputs
        zeros = filled(Type(x.shape, grad.dtype), 0)
        return [ScatterAdd(zeros, grad, *indices), *[None] * len(indices)]

    def batched(self, *inputs: Node) -> Node:
        return Gather(inputs[0], *_with_batch_index(inputs[1:]))


class Scatter(Node):
    """A copy of `base` with `values` written at `indices`, which are as `Gather` takes them."""

    regularity = Regularity.LINEAR

    def __init__(self, base: Node, values: Node, *indices: Node) -> None:
        super().__init__([base, values, *indices], base.type)

    def verify(self) -> Iterable[Requirement]:
        return _verify_indexing(self, self.inputs[2:], self.inputs[1])

    def batched(self, *inputs: Node) -> Node:
        return type(self)(inputs[0], inputs[1], *_with_batch_index(inputs[2:]))


class ScatterAdd(Scatter):
    """Adds the values; repeated indices add up."""

    @staticmethod
    def numpy(base: Array, values: Array, *indices: Array) -> Array:
        out = np.array(
            base, np.promote_types(base.dtype, "f8") if base.dtype.kind in "fc" else None
        )
        np.add.at(out, indices, values)
        return out.astype(base.dtype, copy=False)

    def vjp(self, grad: Node) -> list[Node | None]:
        indices = self.inputs[2:]
        return [grad, Gather(grad, *indices), *[None] * len(indices)]


class ScatterSet(Scatter):
    """Sets the values; of repeated indices, the last wins."""

    @staticmethod
    def numpy(base: Array, values: Array, *indices: Array) -> Array:
        out = np.array(base)
        flat: Any = tuple(np.ravel(index) for index in indices)  # NumPy writes these in order
        out[flat] = np.reshape(values, (flat[0].size, *base.shape[len(indices) :]))
        return out

    def vjp(self, grad: Node) -> list[Node | None]:
        indices = self.inputs[2:]
        shape, rest = indices[0].shape, [1] * (self.ndim - len(indices))
        turn = reshaped(Iota(product(shape)), shape)
        writer = ScatterSet(filled(Type(self.shape[: len(indices)], INDEX), -1), turn, *indices)
        untouched = reshaped(writer < 0, (*writer.shape, *rest))
        last = reshaped(Gather(writer, *indices) == turn, (*shape, *rest))
        shares = [Where(untouched, grad, 0), Where(last, Gather(grad, *indices), 0)]
        return [*shares, *[None] * len(indices)]
