"""Sorting, and searching in what is sorted. NaN counts as larger than any number."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gorgo.errors import DTypeError, GraphError, ShapeError
from gorgo.graph.dims import SizeLike, as_size, never_negative, product
from gorgo.graph.dtypes import INDEX, Array
from gorgo.graph.node import Node, Type
from gorgo.ops.arithmetic import Maximum, Minimum
from gorgo.ops.creation import zeros
from gorgo.ops.elementwise import Where, astype
from gorgo.ops.gathering import Gather
from gorgo.ops.logic import IsInf
from gorgo.ops.manipulation import flip, picked_along, with_axis
from gorgo.ops.operands import as_node, many_axes, promote
from gorgo.ops.reductions import Sum
from gorgo.ops.shapes import moveaxis
from gorgo.ops.views import Region, Slice, reshaped

if TYPE_CHECKING:
    from gorgo.ops.operands import Axes, Operand

__all__ = ["argsort", "sort", "top_k", "median", "searchsorted", "interp"]

SHORT_TABLE = 16  # up to this length, comparing with every entry is simpler than bisecting


def _ordered(op: str, x: Node) -> Node:
    if x.dtype.kind == "c":
        raise DTypeError(f"{op}: complex numbers have no order. Try abs(x) or x.real.")
    return x


class ArgSort(Node):
    """The indices that put the last axis in rising order. Ties keep theirs, and NaN is last."""

    def __init__(self, x: Node) -> None:
        super().__init__([x], Type(x.shape, INDEX))

    @staticmethod
    def numpy(x: Array) -> Array:
        return np.argsort(x, axis=-1, kind="stable").astype(INDEX, copy=False)

    def batched(self, *inputs: Node) -> Node:
        return ArgSort(inputs[0])


def _order(op: str, x: Node, axis: int, descending: bool) -> Node:
    rows = moveaxis(_ordered(op, x), axis, -1)
    if not descending:
        return moveaxis(ArgSort(rows), -1, axis)
    # Reversed before and after, so that ties keep their order.
    return moveaxis((rows.shape[-1] - 1) - flip(ArgSort(flip(rows, -1)), -1), -1, axis)


def argsort(
    x: Operand,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Node:
    """The indices that sort an axis. Ties keep their order, whatever `kind` and `stable` say."""
    return _order("argsort", *with_axis("argsort", x, axis), descending)


def sort(
    x: Operand,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Node:
    """`x` sorted along an axis. Each gradient goes back to where its element came from."""
    x, axis = with_axis("sort", x, axis)
    return picked_along(x, _order("sort", x, axis, descending), axis)


def top_k(x: Operand, k: SizeLike, axis: int = -1) -> tuple[Node, Node]:
    """The `k` largest elements along an axis, largest first, and their indices.

    Of equal elements, the earlier comes first.
    """
    x, axis = with_axis("top_k", x, axis)
    count = as_size(k)
    margin = x.shape[axis] - count
    text = f"top_k cannot take {count} elements from axis {axis} of {x.name} {x.shape}"
    if never_negative(-count - 1) or never_negative(-margin - 1):
        raise ShapeError(f"{text}.")
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    needs = () if never_negative(margin) else ((margin, text),)
    indices = Slice(_order("top_k", x, axis, True), shape, *Region.box([0] * x.ndim), needs)
    return picked_along(x, indices, axis), indices


def median(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """The middle value along some axes, or the mean of the middle two. It is NaN if any is."""
    x = _ordered("median", as_node(x))
    x = x if x.dtype.kind == "f" else x.astype("float64")
    axes = many_axes("median", axis, x.ndim)
    if (count := product(x.shape[i] for i in axes)) == 0:
        raise ShapeError(f"median: {x.name} {x.shape} has no elements along the axes {axes}.")
    moved = moveaxis(x, axes, range(-len(axes), 0))
    rows = reshaped(moved, (*moved.shape[: x.ndim - len(axes)], count))
    order = ArgSort(rows)
    lower, upper, last = (
        picked_along(rows, order[..., place, None], rows.ndim - 1)
        for place in (count - 1 - count // 2, count // 2, -1)
    )
    middle = Where(last != last, last, Where(as_node(count % 2), upper, (lower + upper) / 2))
    kept = [1 if i in axes else size for i, size in enumerate(x.shape)]
    return reshaped(middle, kept if keepdims else rows.shape[:-1])


def searchsorted(a: Operand, v: Operand, side: str = "left") -> Node:
    """Where each of `v` would go in the sorted vector `a`: to the left of its equals, or the right.

    It bisects a vector of known length, and compares with every element of one of named length.
    """
    table, values = (_ordered("searchsorted", as_node(x)) for x in (a, v))
    if table.ndim != 1:
        raise ShapeError(f"searchsorted: {table.name} {table.shape} must be a vector.")
    if side not in ("left", "right"):
        raise GraphError(f"searchsorted: side must be 'left' or 'right', not {side!r}.")

    def passes(value: Node, entry: Node) -> Node:
        if side == "right":
            return (entry <= value) | (value != value)
        return (entry < value) | ((value != value) & (entry == entry))

    (length,) = table.shape
    if not isinstance(length, int) or length <= SHORT_TABLE:
        return Sum(passes(values[..., None], table), -1)
    place = zeros(values.shape, INDEX)
    while length:  # the answer is from `place` to `place + length`
        half = (length + 1) // 2
        place = Where(passes(values, Gather(table, place + (half - 1))), place + half, place)
        length -= half
    return place


def interp(
    x: Operand, xp: Operand, fp: Operand, left: Operand | None = None, right: Operand | None = None
) -> Node:
    """The value at `x` of straight lines between the points (xp, fp), where `xp` rises.

    Beyond the ends it is `left` and `right`; by default, the first and last of `fp`. As in NumPy,
    the result has double precision.
    """
    x, xp = (_ordered("interp", as_node(value)).astype("float64") for value in (x, xp))
    fp = as_node(fp)
    fp = fp.astype(promote([fp.dtype, x.dtype]))
    if xp.ndim != 1 or xp.shape != fp.shape or xp.size == 0:
        raise ShapeError(
            f"interp: xp {xp.shape} and fp {fp.shape} must be vectors of one length, not 0."
        )
    after = Minimum(Maximum(searchsorted(xp, x, "right"), 1), xp.size - 1)
    before = Maximum(after - 1, 0)
    width = xp[after] - xp[before]
    slope = (fp[after] - fp[before]) / Where(width == 0, 1, width)
    nearest = Where(x >= xp[-1], after, before)  # measured from here, it is exact at every point
    line = fp[nearest] + slope * (x - xp[nearest])
    unbounded = (IsInf(fp[before]) | IsInf(fp[after])) & (x == x)  # as in a table of logarithms
    line = Where(unbounded, Where(x == xp[nearest], fp[nearest], fp[before] + fp[after]), line)
    first, last = (
        fp[end] if value is None else astype(value, fp.dtype)
        for end, value in ((0, left), (-1, right))
    )
    return Where(x < xp[0], first, Where(x > xp[-1], last, line))
