"""NumPy's reducing functions."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from gorgo.errors import ShapeError
from gorgo.graph.dtypes import BOOL
from gorgo.graph.leaves import Iota
from gorgo.graph.node import Node
from gorgo.ops.arithmetic import Maximum, Sqrt, Sub, clip
from gorgo.ops.elementwise import StopGradient, Where, astype
from gorgo.ops.norm import Norm
from gorgo.ops.operands import as_inexact, as_node, has_shape, many_axes, promote_all
from gorgo.ops.reductions import All, Extreme, Max, Min, Prod, Reduce, Sum
from gorgo.ops.shapes import concatenate, moveaxis, squeeze, with_rank
from gorgo.ops.views import filled, stretched

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from gorgo.ops.operands import Axes, Operand

__all__ = [
    "sum",
    "prod",
    "mean",
    "var",
    "std",
    "average",
    "ptp",
    "count_nonzero",
    "nansum",
    "nanmean",
    "nanmax",
    "nanmin",
    "cov",
    "corrcoef",
]


def _in_dtype(
    op: type[Reduce], x: Operand, axis: Axes, dtype: DTypeLike | None, keepdims: bool
) -> Node:
    if dtype is None:
        return op(x, axis, keepdims)
    return op(astype(x, dtype), axis, keepdims).astype(dtype)


def _averageable(x: Operand, dtype: DTypeLike | None) -> Node:
    x = as_inexact(x) if dtype is None else astype(x, dtype)
    return x.astype(x.dtype)  # an array is never weak


def sum(
    a: Operand, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Node:
    """The sum along some axes; by default, all."""
    return _in_dtype(Sum, a, axis, dtype, keepdims)


def prod(
    a: Operand, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Node:
    """The product along some axes; by default, all."""
    return _in_dtype(Prod, a, axis, dtype, keepdims)


def mean(
    a: Operand, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Node:
    """The average along some axes; NaN where there is nothing to average."""
    a = _averageable(a, dtype)
    total = Sum(a, axis, keepdims)
    return (total / total.count).astype(a.dtype)


def var(
    a: Operand,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> Node:
    """The variance along some axes, with `ddof` fewer degrees of freedom than elements."""
    a = _averageable(a, dtype)
    centred = a - mean(a, axis, keepdims=True)
    total = Sum((centred * centred.conj()).real, axis, keepdims)
    return total / Maximum(Sub(total.count, ddof), 0).astype(total.dtype)


def std(
    a: Operand,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> Node:
    """The square root of `var`. Where all the values are equal, it is 0 and so is its gradient."""
    a = _averageable(a, dtype)
    if a.dtype.kind in "fc":  # less the first, equal values are exactly 0, however a mean rounds
        axes = many_axes("std", axis, a.ndim)
        first = a[tuple(slice(1 if i in axes else None) for i in range(a.ndim))]
        a = a - Sum(StopGradient(first), axes, keepdims=True)  # an empty axis has no first
    length = Norm(a - mean(a, axis, keepdims=True), axis, keepdims)
    return length / Sqrt(Maximum(Sub(length.count, ddof), 0).astype(length.dtype))


def average(
    a: Operand, axis: Axes = None, weights: Operand | None = None, *, keepdims: bool = False
) -> Node:
    """The weighted mean along some axes. `weights` has the shape of `a`, or of those axes."""
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    a, w = promote_all([as_inexact(a), as_node(weights)])
    axes = many_axes("average", axis, a.ndim)
    if not has_shape(w, a.shape):
        if not has_shape(w, tuple(a.shape[i] for i in axes)):
            raise ShapeError(
                f"average: the weights {w.shape} must have the shape of {a.name} {a.shape}, or of "
                "the axes that `axis` names."
            )
        w = moveaxis(with_rank(a.ndim, w), range(-len(axes), 0), axes)
    return Sum(a * w, axes, keepdims) / Sum(stretched(w, a.shape), axes, keepdims)


def ptp(a: Operand, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """The largest element less the smallest, along some axes."""
    return Max(a, axis, keepdims) - Min(a, axis, keepdims)


def count_nonzero(a: Operand, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """How many elements along some axes are not 0."""
    return Sum(astype(a, BOOL), axis, keepdims)


def nansum(
    a: Operand, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Node:
    """`sum` without the NaNs, which get a gradient of 0."""
    a = as_node(a)
    return sum(Where(a == a, a, filled(a.type, 0)), axis, dtype, keepdims=keepdims)


def nanmean(
    a: Operand, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Node:
    """`mean` without the NaNs; NaN where there is nothing else."""
    a = _averageable(a, dtype)
    total = nansum(a, axis, keepdims=keepdims)
    return (total / Sum(a == a, axis, keepdims).astype(total.dtype)).astype(a.dtype)


def _without_nan(op: type[Extreme], x: Node, axis: Axes, keepdims: bool) -> Node:
    if x.dtype.kind != "f":
        return op(x, axis, keepdims)
    found = op(Where(x == x, x, op.identity(x.dtype)), axis, keepdims)
    return Where(All(x != x, axis, keepdims), math.nan, found)


def nanmax(a: Operand, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """`max` without the NaNs; NaN where there is nothing else."""
    return _without_nan(Max, as_node(a), axis, keepdims)


def nanmin(a: Operand, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """`min` without the NaNs; NaN where there is nothing else."""
    return _without_nan(Min, as_node(a), axis, keepdims)


def cov(
    m: Operand,
    y: Operand | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
) -> Node:
    """The covariances of the rows of `m` and `y`; with `rowvar=False`, of their columns.

    It divides by the number of observations less `ddof`, which is 1, or with `bias`, 0. As in
    NumPy, the result has double precision.
    """
    parts = [as_node(part) for part in (m, y) if part is not None]
    if any(part.ndim > 2 for part in parts):
        raise ShapeError(f"cov: the data must be vectors or matrices, not {parts}.")
    rows = concatenate(with_rank(2, part if rowvar else part.T) for part in parts)
    rows = rows.astype("complex128" if rows.dtype.kind == "c" else "float64")
    centred = rows - mean(rows, 1, keepdims=True)
    freedom = Maximum(Sub(rows.shape[1], int(not bias) if ddof is None else ddof), 0)
    return squeeze(centred @ centred.T.conj() / freedom)


def corrcoef(x: Operand, y: Operand | None = None, rowvar: bool = True) -> Node:
    """Pearson's correlations of the rows of `x` and `y`; with `rowvar=False`, of their columns."""
    c = with_rank(2, cov(x, y, rowvar))
    places = Iota(c.shape[0])
    deviations = Sqrt(c[places, places].real)
    found = c / deviations[:, None] / deviations
    return squeeze(found if c.dtype.kind == "c" else clip(found, -1, 1))
