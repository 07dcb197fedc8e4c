"""What the public functions do first: make matrices of their operands, and broadcast batches."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from gorgo.errors import ShapeError
from gorgo.graph.node import Node, Type
from gorgo.linalg.per_matrix import hermitian
from gorgo.linalg.triangular import by_columns
from gorgo.ops.contraction import common_batch
from gorgo.ops.operands import as_inexact, common_size, promote_all
from gorgo.ops.views import filled, reshaped, stretched

if TYPE_CHECKING:
    from gorgo.ops.operands import Operand


def as_matrix(op: str, value: Operand) -> Node:
    """Matrices of floats."""
    if (a := as_inexact(value)).ndim < 2:
        raise ShapeError(f"{op}: {a.name} has shape {a.shape}, but needs two axes for a matrix.")
    return a


def as_square(op: str, value: Operand) -> Node:
    """Square matrices of floats."""
    a = as_inexact(value)
    if a.ndim < 2 or (n := common_size(*a.shape[-2:])) is None:
        raise ShapeError(
            f"{op}: {a.name} has shape {a.shape}, but its last two axes must make square matrices."
        )
    return reshaped(a, (*a.shape[:-2], n, n))


def as_general(op: str, value: Operand, is_hermitian: bool) -> Node:
    """Matrices of floats, which are filled in from their lower triangle if they are Hermitian."""
    return hermitian(as_square(op, value)) if is_hermitian else as_matrix(op, value)


def with_common_batch(op: str, *matrices: Node) -> list[Node]:
    """Some matrices in one dtype, and with their batch axes broadcast."""
    widest = matrices[0]
    for x in matrices[1:]:
        widest = filled(Type((*common_batch(op, widest, x), 1, 1), x.dtype), 0)
    return [stretched(x, (*widest.shape[:-2], *x.shape[-2:])) for x in promote_all(matrices)]


def solution(op: str, a: Node, b: Operand, solve: Callable[[Node, Node], Node]) -> Node:
    """`solve(a, b)` under NumPy 2's rules, by which `b` is a vector only if it has one axis."""
    a, b = promote_all([a, as_inexact(b)])
    columns = b[:, None] if b.ndim == 1 else b
    if not b.ndim or common_size(a.shape[-1], columns.shape[-2]) is None:
        raise ShapeError(
            f"{op}: {a.name} {a.shape} needs a right-hand side with {a.shape[-1]} rows, but "
            f"{b.name} has shape {b.shape}. For a batch of vectors, pass b[..., None]."
        )
    batch = common_batch(op, a, b)
    ends = zip(a.shape[:-2], batch[len(batch) + 2 - a.ndim :], strict=True)
    matrices = reshaped(a, (*(1 if own == 1 else size for own, size in ends), *a.shape[-2:]))
    columns = stretched(columns, (*batch, a.shape[-1], columns.shape[-1]))
    x = by_columns(columns, matrices.shape[:-2], lambda b: solve(matrices, b))
    return reshaped(x, x.shape[:-1]) if b.ndim == 1 else x
