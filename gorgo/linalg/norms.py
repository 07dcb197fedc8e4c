"""Norms of vectors and matrices, and condition numbers."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING

from gorgo.errors import (
    AxisError,
    GraphError,
)
from gorgo.graph.estimates import growth
from gorgo.graph.node import Node
from gorgo.linalg.decompositions import eigvalsh, svdvals
from gorgo.linalg.operands import as_matrix, as_square
from gorgo.linalg.per_matrix import adjoint
from gorgo.linalg.systems import inv
from gorgo.ops.arithmetic import Sqrt
from gorgo.ops.elementwise import StopGradient, Where
from gorgo.ops.norm import Norm
from gorgo.ops.operands import (
    as_inexact,
    many_axes,
)
from gorgo.ops.reductions import Min, Sum
from gorgo.ops.shapes import expand_dims, moveaxis, squeeze
from gorgo.ops.softmax_family import Peak
from gorgo.ops.views import reshaped

if TYPE_CHECKING:
    from gorgo.ops.operands import Axes, Operand


def _largest(sizes: Node, axes: Axes) -> Node:
    """The maximum of values that are not negative, and 0 if there are none."""
    peak = Peak(sizes, axes, keepdims=True)
    return Where(peak < 0, 0, peak)


def _with_scaling(x: Node, peak: Node, homogeneous: Callable[[Node], Node]) -> Node:
    """`homogeneous(x)`, computed on `x / peak`; or `peak` where that is 0 or not finite."""
    peak = StopGradient(peak)
    usable = (peak > 0) & (peak < math.inf)
    scale = Where(usable, peak, 1)
    return Where(usable, homogeneous(Where(usable, x / scale, 1)) * scale, peak)


def _vector_norm(x: Node, order: object, axes: tuple[int, ...]) -> Node:
    if not isinstance(order, numbers.Real) or math.isnan(order):
        raise GraphError(f"norm: the order of a vector norm must be a number, not {order!r:.60}.")
    p, sizes = float(order), abs(x)
    if p == 2:
        return Norm(x, axes, keepdims=True)
    if p in (0, 1):
        return Sum(sizes if p else (x != 0).astype(sizes.dtype), axes, keepdims=True)
    peak = _largest(sizes, axes) if p > 0 else Min(sizes, axes, keepdims=True)
    if math.isinf(p):
        return peak
    return _with_scaling(sizes, peak, lambda y: Sum(Where(y == 0, 0, y**p), axes, True) ** (1 / p))


def _spectral_norm(a: Node) -> Node:
    def root(a: Node) -> Node:
        gram = adjoint(a) @ a if growth(a.shape[-1]) <= growth(a.shape[-2]) else a @ adjoint(a)
        return Sqrt(_largest(eigvalsh(gram), -1))[..., None]

    return _with_scaling(a, _largest(abs(a), (-2, -1)), root)


def _singular_values(a: Node) -> Node:
    """Those that are 0 have the gradient 0, as `abs` has."""
    s = svdvals(a)
    return Where(s == 0, 0, s)


def _matrix_norm(x: Node, order: object, axes: tuple[int, ...]) -> Node:
    if order in ("fro", "f"):
        return Norm(x, axes, keepdims=True)
    if order in (1, -1, math.inf, -math.inf):
        summed, compared = axes if order in (1, -1) else axes[::-1]
        sums = Sum(abs(x), summed, keepdims=True)
        return _largest(sums, compared) if order in (1, math.inf) else Min(sums, compared, True)
    if order not in (2, -2, "nuc"):
        raise GraphError(
            f"norm: a matrix norm has the order 'fro', 'nuc', 1, 2 or inf, or -1, -2 or -inf, "
            f"not {order!r:.60}."
        )
    a = moveaxis(x, axes, (-2, -1))
    found = (
        _spectral_norm(a) if order == 2 else (Min if order == -2 else Sum)(_singular_values(a), -1)
    )
    return expand_dims(reshaped(found, a.shape[:-2]), axes)


def norm(
    x: Operand, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Node:
    """A vector norm along one axis, or a matrix norm along two. Its gradient at 0 is 0.

    The orders are NumPy's. By default it is the Euclidean norm of all the elements.
    """
    x = as_inexact(x)
    axes = many_axes("norm", axis, x.ndim)
    if len(axes) not in (1, 2) and (ord is not None or axis is not None):
        raise AxisError(
            f"norm: a norm runs along one axis or two, not {len(axes)} of {x.name} {x.shape}. "
            "Give `axis`, or use vector_norm."
        )
    if ord is None:
        return Norm(x, axes, keepdims)
    found = (_vector_norm if len(axes) == 1 else _matrix_norm)(x, ord, axes)
    return found if keepdims else squeeze(found, axes)


def vector_norm(x: Operand, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Node:
    """The norm of the elements along any axes, taken as one vector; by default, all."""
    x = as_inexact(x)
    axes = many_axes("vector_norm", axis, x.ndim)
    found = _vector_norm(x, ord, axes)
    return found if keepdims else squeeze(found, axes)


def matrix_norm(x: Operand, *, keepdims: bool = False, ord: float | str = "fro") -> Node:
    """The norm of each matrix in the last two axes."""
    return norm(x, ord, (-2, -1), keepdims)


def cond(x: Operand, p: float | str | None = None) -> Node:
    """The condition number in a matrix norm; by default, the ratio of the extreme singular values.

    It is inf for a singular matrix.
    """
    a = as_matrix("cond", x)
    if p in (None, 2, -2):
        s = svdvals(a)
        found = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    else:
        found = matrix_norm(a, ord=p) * matrix_norm(inv(as_square("cond", a)), ord=p)
    return Where((found != found) & (a == a).all((-2, -1)), math.inf, found)
