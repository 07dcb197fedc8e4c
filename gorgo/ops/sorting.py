"""Sorting, and the statistics of order. NaN counts as larger than any number."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gorgo.errors import ShapeError
from gorgo.graph.dims import SizeLike, as_size, never_negative, product
from gorgo.graph.dtypes import INDEX, Array
from gorgo.graph.node import Node, Type
from gorgo.ops.elementwise import Where
from gorgo.ops.manipulation import flip, picked_along, with_axis
from gorgo.ops.operands import as_inexact, as_node, as_ordered, many_axes
from gorgo.ops.shapes import moveaxis
from gorgo.ops.views import Region, Slice, reshaped

if TYPE_CHECKING:
    from gorgo.ops.operands import Axes, Operand

__all__ = ["argsort", "sort", "top_k", "median"]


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
    rows = moveaxis(as_ordered(op, x), axis, -1)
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
    x = as_inexact(as_ordered("median", x))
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
