"""Matrices' diagonals and triangles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gorgo.errors import ShapeError
from gorgo.graph.dims import Shape, Size, SizeLike, as_size, size_max, size_min
from gorgo.graph.dtypes import BOOL
from gorgo.graph.leaves import Constant, Iota
from gorgo.graph.node import Node
from gorgo.ops.creation import eye, tri
from gorgo.ops.elementwise import Where
from gorgo.ops.gather_scatter import Gather
from gorgo.ops.operands import as_integer, as_node, many_axes
from gorgo.ops.padding import pad
from gorgo.ops.shapes import moveaxis
from gorgo.ops.statistics import sum as summed
from gorgo.ops.views import reshaped

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from gorgo.ops.operands import Operand

__all__ = ["diagonal", "diag", "trace", "tril", "triu"]


def diagonal(a: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Node:
    """A diagonal of the matrices that two axes span, as a new last axis."""
    a, k = as_node(a), as_integer("diagonal", "the offset", offset)
    axes = many_axes("diagonal", (axis1, axis2), a.ndim)
    (rows, columns), (row, column) = (a.shape[axis] for axis in axes), (max(-k, 0), max(k, 0))
    count = size_max(size_min(rows - row, columns - column), 0)
    if isinstance(columns, int) and isinstance(rows, int):  # a fixed stride makes it a view
        flat = reshaped(moveaxis(a, axes, (-2, -1)), (*_others(a.shape, axes), rows * columns))
        return flat[..., row * columns + column :: columns + 1][..., :count]
    places = Iota(count)
    indices = (places + start if start else places for start in (row, column))
    return moveaxis(Gather(moveaxis(a, axes, (0, 1)), *indices), 0, -1)


def _others(shape: Shape, axes: Sequence[int]) -> list[Size]:
    return [size for axis, size in enumerate(shape) if axis not in axes]


def diag(v: Operand, k: int = 0) -> Node:
    """A matrix's `k`th diagonal; or a matrix with a vector on that diagonal."""
    v, k = as_node(v), as_integer("diag", "k", k)
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise ShapeError(f"diag: {v.name} {v.shape} must be a vector or a matrix. Try diagonal.")
    line = pad(v, (0, abs(k)))
    on = eye(line.size, k=k, dtype=BOOL)
    return Where(on, line[:, None] if k > 0 else line, Constant(0, v.dtype))


def trace(
    a: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None
) -> Node:
    """The sum of a diagonal."""
    return summed(diagonal(a, offset, axis1, axis2), -1, dtype)


def _below(op: str, x: Node, k: Size) -> Node:
    if not x.ndim:
        raise ShapeError(f"{op}: {x.name} is a scalar, but must be a matrix.")
    return tri(x.shape[-2:][0], x.shape[-1], k, BOOL)


def tril(m: Operand, k: SizeLike = 0) -> Node:
    """`m` with zeros above the `k`th diagonal of its last two axes."""
    m = as_node(m)
    return Where(_below("tril", m, as_size(k)), m, Constant(0, m.dtype))


def triu(m: Operand, k: SizeLike = 0) -> Node:
    """`m` with zeros below the `k`th diagonal of its last two axes."""
    m = as_node(m)
    return Where(_below("triu", m, as_size(k) - 1), Constant(0, m.dtype), m)
