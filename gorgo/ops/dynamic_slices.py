"""Slices whose start is known only when the graph runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gorgo.errors import DTypeError, ShapeError
from gorgo.graph.dims import SizeLike, as_shape, never_negative
from gorgo.graph.dtypes import INDEX
from gorgo.graph.leaves import Iota
from gorgo.graph.node import Node
from gorgo.ops.arithmetic import Maximum, Minimum
from gorgo.ops.elementwise import Where
from gorgo.ops.gather_scatter import CheckLabel, Gather
from gorgo.ops.operands import as_node, one_axis
from gorgo.ops.shapes import moveaxis

if TYPE_CHECKING:
    from gorgo.ops.operands import Operand

__all__ = ["dynamic_slice"]


def dynamic_slice(x: Operand, start: Operand, size: SizeLike, axis: int = 0) -> Node:
    """`size` adjacent elements along an axis, from `start`, which may be a node.

    A negative start counts from the end. A window that does not lie within the axis is an error.
    """
    x, first, (count,) = as_node(x), as_node(start), as_shape([size])
    axis = one_axis("dynamic_slice", axis, x.ndim)
    length = x.shape[axis]
    if first.dtype.kind not in "iu" or first.shape:
        raise DTypeError(f"dynamic_slice: the start must be one integer, but is {first.type}.")
    if never_negative(count - length - 1):
        raise ShapeError(f"dynamic_slice: an axis of length {length} has no {count} elements.")
    first = (Minimum(first, 2**63 - 1) if first.dtype == "uint64" else first).astype(INDEX)
    first = Where(first < 0, first + length, first)
    if isinstance(count, int) and count:  # an error then names an index that the window would read
        last = CheckLabel(CheckLabel(first, length) + (count - 1), length)
        first = Maximum(last - (count - 1), 0)
    else:
        first = CheckLabel(first, length - count + 1)
    return moveaxis(Gather(moveaxis(x, axis, 0), first + Iota(count)), 0, axis)
