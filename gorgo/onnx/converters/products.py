"""Matrix products and determinants."""

from __future__ import annotations

import gorgo as gg
from gorgo.errors import ShapeError, UnsupportedError
from gorgo.graph.dims import Size
from gorgo.graph.node import Node
from gorgo.onnx.limits import MAX_OPERANDS
from gorgo.onnx.registry import converter
from gorgo.onnx.values import align, broadcast, broadcast_shape, conform, unify_sizes
from gorgo.ops.views import reshaped


@converter("MatMul")
def matmul(a: Node, b: Node) -> Node:
    if a.ndim and b.ndim:
        axis = max(b.ndim - 2, 0)
        inner = unify_sizes(a.shape[-1], b.shape[axis])
        batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
        a = align(reshaped(a, (*a.shape[:-1], inner)), batch, min(a.ndim, 2))
        b = reshaped(b, (*b.shape[:axis], inner, *b.shape[axis + 1 :]))
        b = align(b, batch, min(b.ndim, 2))
    return gg.matmul(a, b)


@converter("Gemm")
def gemm(
    a: Node, b: Node, c: Node | None, *, alpha: float, beta: float, transA: int, transB: int
) -> Node:
    if b.ndim != 2:
        raise ShapeError(f"B must be a matrix, not {b.shape}.")
    y = matmul(gg.matrix_transpose(a) if transA and a.ndim > 1 else a, b.T if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta:
        y = gg.add(*broadcast(y, c if beta == 1 else c * beta))
    return y.astype(a.dtype)


@converter("Einsum")
def einsum(*operands: Node, equation: str) -> Node:
    if len(operands) > MAX_OPERANDS:
        raise UnsupportedError(f"it has over {MAX_OPERANDS} operands")
    equation = equation.replace(" ", "")
    labelled: list[tuple[Node, list[str | int]]] = []
    for x, term in zip(operands, equation.split("->")[0].split(","), strict=True):
        before, _, after = term.partition("...")
        labelled.append((x, [*before, *range(len(before + after) - x.ndim, 0), *after]))
    common: dict[str | int, Size] = {}
    for x, labels in labelled:
        for label, size in zip(labels, x.shape, strict=True):
            (common[label],) = broadcast_shape([common.get(label, 1)], [size])
    agreeing = [
        reshaped(x, [n if n == 1 else common[k] for k, n in zip(labels, x.shape, strict=True)])
        for x, labels in labelled
    ]
    return gg.einsum(equation, *agreeing).astype(operands[0].dtype)


@converter("Det")
def det(x: Node) -> Node:
    return gg.linalg.det(conform(x, (*x.shape[:-1], x.shape[-2])))
