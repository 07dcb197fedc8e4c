"""What depends on which singular values count as zero: the rank, and least squares."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gorgo.errors import (
    ArgumentError,
    ShapeError,
)
from gorgo.graph.dims import size_max
from gorgo.graph.node import Node
from gorgo.linalg.operands import as_general, as_matrix
from gorgo.linalg.per_matrix import adjoint
from gorgo.linalg.singular import SVD
from gorgo.linalg.spectral_functions import SingularFunction
from gorgo.ops.arithmetic import Mul
from gorgo.ops.elementwise import StopGradient, Where, astype
from gorgo.ops.operands import (
    as_inexact,
    as_node,
    common_size,
    promote_all,
)
from gorgo.ops.reductions import Sum
from gorgo.ops.shapes import with_rank
from gorgo.ops.softmax_family import Peak

if TYPE_CHECKING:
    from gorgo.ops.operands import Operand


def _threshold(a: Node, s: Node, relative: Operand | None) -> Node:
    """For each matrix, the largest singular value that counts as 0."""
    if relative is None:
        relative = Mul(size_max(*a.shape[-2:]), np.finfo(s.dtype).eps.item()).astype(s.dtype)
    return StopGradient(Peak(s, -1) * astype(relative, s.dtype))


def _pseudoinverse(a: Node, relative: Operand | None) -> tuple[Node, Node, Node]:
    """The pseudoinverse, the rank and the singular values."""
    u, s, vh = SVD(a).results
    least = _threshold(a, s, relative)
    found = SingularFunction.of(a, (u, s, vh), lambda s, least: Where(s <= least, 0, 1 / s), least)
    return adjoint(found), Sum(s > least[..., None], -1), s


def pinv(
    a: Operand,
    rcond: Operand | None = None,
    hermitian: bool = False,
    *,
    rtol: Operand | None = None,
) -> Node:
    """The pseudoinverse. Singular values up to `rtol`, or `rcond`, times the largest count as 0.

    By default that is one rounding for each element of the longer side.
    """
    if rcond is not None and rtol is not None:
        raise ArgumentError("pinv: rcond and rtol are the same option. Give only one.")
    return _pseudoinverse(as_general("pinv", a, hermitian), rtol if rcond is None else rcond)[0]


def lstsq(a: Operand, b: Operand, rcond: float | None = None) -> tuple[Node, Node, Node, Node]:
    """The shortest `x` that minimises `norm(a @ x - b)`; the sums of squares; the rank; the values.

    Unlike NumPy, it gives the sums of squared residuals at any rank. `rcond` is as for `pinv`.
    """
    a, b = promote_all([as_matrix("lstsq", a), as_inexact(b)])
    columns = b[:, None] if b.ndim == 1 else b
    if not b.ndim or common_size(a.shape[-2], columns.shape[-2]) is None:
        raise ShapeError(f"lstsq: b {b.shape} must have as many rows as {a.name} {a.shape}.")
    if isinstance(rcond, int | float) and rcond < 0:  # as in LAPACK
        rcond = float(np.finfo(a.dtype).eps)
    inverse, rank, s = _pseudoinverse(a, rcond)
    x = inverse @ columns
    x += inverse @ (columns - a @ x)  # which is 0, but for the errors of an explicit inverse
    residuals = columns - a @ x
    return x[..., 0] if b.ndim == 1 else x, Sum((residuals * residuals.conj()).real, -2), rank, s


def matrix_rank(
    A: Operand, tol: Operand | None = None, hermitian: bool = False, *, rtol: Operand | None = None
) -> Node:
    """How many singular values are above `tol`, or above `rtol` times the largest, as in `pinv`."""
    if tol is not None and rtol is not None:
        raise ArgumentError("matrix_rank: give only one of tol and rtol.")
    a = as_general("matrix_rank", with_rank(2, A), hermitian)
    s = SVD(a).results[1]
    return Sum(s > (_threshold(a, s, rtol) if tol is None else as_node(tol))[..., None], -1)
