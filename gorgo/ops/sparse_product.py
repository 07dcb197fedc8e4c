"""Products with a fixed `scipy.sparse` matrix."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gorgo.errors import ShapeError
from gorgo.graph.dims import Size, product
from gorgo.graph.dtypes import INDEX, DType, is_sparse, supported_dtype
from gorgo.graph.leaves import Constant
from gorgo.graph.node import Composite, Node, Requirement, Type
from gorgo.graph.regularity import Regularity
from gorgo.ops.creation import ones_like, zeros
from gorgo.ops.cumulative import Cumsum
from gorgo.ops.elementwise import Where
from gorgo.ops.gather_scatter import CheckLabel, Gather, ScatterAdd
from gorgo.ops.operands import as_node, promote
from gorgo.ops.shapes import moveaxis
from gorgo.ops.views import reshaped, stretched


class SparseProduct(Composite):
    """A sparse matrix times the matrix `x`. What is not stored is 0, even beside a NaN.

    After `x` come the sparse matrix's rows, compressed: where each starts, and the columns and the
    values of its elements. Then come those of its transpose, for the gradient.
    """

    regularity = Regularity.POLYNOMIAL

    def __init__(self, x: Node, *compressed: Node) -> None:
        rows = compressed[0].size - 1
        super().__init__([x, *compressed], Type((rows, *x.shape[1:]), x.dtype))

    def verify(self) -> Iterable[Requirement]:
        x, *parts = self.inputs
        self.insist(x.ndim == 2 and [y.ndim for y in parts] == [1] * 6, "it has the wrong axes")
        for starts, columns, values in (parts[:3], parts[3:]):
            integers = starts.dtype == INDEX and columns.dtype in ("int32", INDEX)
            self.insist(integers and values.type == (columns.shape, x.dtype), "its arrays differ")
        self.insist(parts[3].size == x.shape[0] + 1, "its transpose has the wrong size")
        return ()

    def expand(self) -> Node:
        x, starts, columns, values = self.inputs[:4]
        count, rows = values.size, self.shape[0]
        ends = CheckLabel(starts[1:], count + 1)
        passed = ScatterAdd(zeros(count + 1, INDEX), ones_like(ends), ends)
        terms = values[:, None] * Gather(x, CheckLabel(columns, x.shape[0]))
        return ScatterAdd(
            zeros(self.shape, x.dtype), terms, CheckLabel(Cumsum(passed, 0)[:-1], rows)
        )

    def vjp(self, grad: Node) -> list[Node | None]:
        forward, backward = self.inputs[1:4], self.inputs[4:]
        is_read = backward[0][1:] > backward[0][:-1]
        found = SparseProduct(grad.conj(), *backward, *forward).conj()
        return [Where(is_read[:, None], found, 0), *[None] * 6]

    def on_masked(self, inputs: Sequence[Node], position: int, mask: Node) -> tuple[Node, Node]:
        x, *parts = inputs
        pattern = [ones_like(y, "float32") if i % 3 == 2 else y for i, y in enumerate(parts)]
        marks = stretched(mask, (x.shape[0], mask.shape[1])).astype("float32")
        return self.with_inputs(inputs), SparseProduct(marks, *pattern) != 0

    def batched(self, *inputs: Node) -> Node:
        return _along(inputs[0], 1, self.inputs[1:])  # the matrix is fixed, so it is never mapped


def _along(x: Node, axis: int, compressed: Sequence[Node]) -> Node:
    """The product along one axis of `x`."""
    moved = moveaxis(x, axis, 0)
    rest = moved.shape[1:]
    found = SparseProduct(reshaped(moved, (moved.shape[0], product(rest))), *compressed)
    return moveaxis(reshaped(found, (found.shape[0], *rest)), 0, axis)


def _compress(matrix: Any, dtype: DType) -> list[Node]:
    rows = matrix.tocsr()
    narrow = max(rows.shape) < 2**31
    return [
        Constant(rows.indptr, INDEX),
        Constant(rows.indices[: rows.nnz], "int32" if narrow else INDEX),
        Constant(rows.data[: rows.nnz], dtype),
    ]


def _differ(size: Size, length: int) -> bool:
    return isinstance(size, int) and size != length


def sparse_matmul(a: Any, b: Any) -> Node:
    """`a @ b`, where one of them is sparse."""
    on_left = is_sparse(a)
    matrix, x = (a, as_node(b)) if on_left else (b.T, as_node(a))
    axis = max(x.ndim - 2, 0) if on_left else x.ndim - 1
    if matrix.ndim > 2 or not x.ndim or _differ(x.shape[axis], matrix.shape[-1]):
        shapes = (matrix.shape, x.shape) if on_left else (x.shape, b.shape)
        raise ShapeError(
            f"matmul: cannot multiply shapes {shapes[0]} and {shapes[1]}, of which one is sparse."
        )
    x = reshaped(x, (*x.shape[:axis], matrix.shape[-1], *x.shape[axis + 1 :]))  # a name must fit
    dtype = promote([x.dtype, supported_dtype(np.dtype(matrix.dtype))])
    rows = matrix if matrix.ndim == 2 else matrix.reshape(1, -1)
    found = _along(x.astype(dtype), axis, [*_compress(rows, dtype), *_compress(rows.T, dtype)])
    return found if matrix.ndim == 2 else found.squeeze(axis)
