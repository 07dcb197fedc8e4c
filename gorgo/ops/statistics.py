"""NumPy's reducing functions."""

from __future__ import annotations

import builtins
import math
from typing import TYPE_CHECKING

from gorgo.errors import ArgumentError, ShapeError
from gorgo.graph.dims import Size
from gorgo.graph.dtypes import BOOL, DType
from gorgo.graph.leaves import Constant, Iota
from gorgo.graph.node import Node
from gorgo.ops.arithmetic import Maximum, Sqrt, Sub, clip
from gorgo.ops.elementwise import StopGradient, Where, astype
from gorgo.ops.norm import Norm
from gorgo.ops.operands import as_inexact, as_node, has_shape, many_axes, promote_all
from gorgo.ops.padding import pad
from gorgo.ops.reductions import All, Any, ArgMax, ArgMin, Max, Min, Prod, Reduce, Sum
from gorgo.ops.shapes import concatenate, moveaxis, squeeze, with_rank
from gorgo.ops.views import stretched

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from gorgo.ops.operands import Axes, Operand

__all__ = [
    "sum",
    "prod",
    "max",
    "amax",
    "min",
    "amin",
    "any",
    "all",
    "argmax",
    "argmin",
    "mean",
    "var",
    "std",
    "average",
    "ptp",
    "count_nonzero",
    "cov",
    "corrcoef",
]


def _reduce(
    op: type[Reduce],
    a: Operand,
    axis: Axes,
    keepdims: bool,
    initial: Operand | None = None,
    where: Operand = True,
    dtype: DTypeLike | None = None,
) -> Node:
    """A reduction of the elements that `where` picks, and of `initial`."""
    x = as_node(a) if dtype is None else astype(a, dtype)
    if where is not True:
        if op in (Max, Min) and initial is None:
            raise ArgumentError(f"{op.__name__.lower()}: `where` needs an `initial` value.")
        x = astype(x, BOOL) if op in (Any, All) else x
        x = Where(stretched(as_node(where), x.shape), x, Constant(op.identity(x.dtype), x.dtype))
    if initial is not None and op in (Max, Min):  # so that an axis may be empty
        widths = dict.fromkeys(many_axes(op.__name__, axis, x.ndim), (1, 0))
        x = pad(x, widths, constant_values=Constant(op.identity(x.dtype), x.dtype))
    found: Node = op(x, axis, keepdims)
    found = found if initial is None else op.combine(found, astype(initial, found.dtype))
    return found if dtype is None else found.astype(dtype)


def averageable(x: Operand, dtype: DTypeLike | None) -> Node:
    """`x` in the dtype that a mean of it has."""
    x = as_inexact(x) if dtype is None else astype(x, dtype)
    return x.astype(x.dtype)  # an array is never weak


def sum(
    a: Operand,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    initial: Operand | None = None,
    where: Operand = True,
) -> Node:
    """The sum along some axes; by default, all. Only the elements that `where` picks count."""
    return _reduce(Sum, a, axis, keepdims, initial, where, dtype)


def prod(
    a: Operand,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    initial: Operand | None = None,
    where: Operand = True,
) -> Node:
    """The product along some axes; by default, all."""
    return _reduce(Prod, a, axis, keepdims, initial, where, dtype)


def max(
    a: Operand,
    axis: Axes = None,
    keepdims: bool = False,
    *,
    initial: Operand | None = None,
    where: Operand = True,
) -> Node:
    """The largest element along some axes; by default, all. Ties share the gradient equally."""
    return _reduce(Max, a, axis, keepdims, initial, where)


def min(
    a: Operand,
    axis: Axes = None,
    keepdims: bool = False,
    *,
    initial: Operand | None = None,
    where: Operand = True,
) -> Node:
    """The smallest element along some axes; by default, all. Ties share the gradient equally."""
    return _reduce(Min, a, axis, keepdims, initial, where)


def any(a: Operand, axis: Axes = None, keepdims: bool = False, *, where: Operand = True) -> Node:
    """Whether any element along some axes is true."""
    return _reduce(Any, a, axis, keepdims, where=where)


def all(a: Operand, axis: Axes = None, keepdims: bool = False, *, where: Operand = True) -> Node:
    """Whether every element along some axes is true."""
    return _reduce(All, a, axis, keepdims, where=where)


def argmax(a: Operand, axis: Axes = None, keepdims: bool = False) -> Node:
    """The index of the first largest element, or of the first NaN."""
    return ArgMax(a, axis, keepdims)


def argmin(a: Operand, axis: Axes = None, keepdims: bool = False) -> Node:
    """The index of the first smallest element, or of the first NaN."""
    return ArgMin(a, axis, keepdims)


def _count(x: Node, axis: Axes, keepdims: bool, where: Operand) -> Node | Size:
    """How many elements go into each result."""
    if where is True:
        return Sum(x, axis).count
    return count_nonzero(stretched(as_node(where), x.shape), axis, keepdims=keepdims)


def mean(
    a: Operand,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    where: Operand = True,
) -> Node:
    """The average along some axes; NaN where there is nothing to average."""
    x = averageable(a, dtype)
    total, count = sum(x, axis, keepdims=keepdims, where=where), _count(x, axis, keepdims, where)
    return (total / count).astype(x.dtype)


def _freedom(count: Node | Size, ddof: float, correction: float | None, dtype: DType) -> Node:
    if correction is not None and ddof:
        raise ArgumentError("`correction` is another name for `ddof`: give only one of them.")
    return Maximum(Sub(count, ddof if correction is None else correction), 0).astype(dtype)


def _centred(x: Node, axis: Axes, where: Operand) -> Node:
    centred = x - mean(x, axis, keepdims=True, where=where)
    return centred if where is True else Where(where, centred, 0)


def var(
    a: Operand,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Operand = True,
    correction: float | None = None,
) -> Node:
    """The variance along some axes. It divides by the count less `ddof`, or less `correction`."""
    centred = _centred(averageable(a, dtype), axis, where)
    total = Sum((centred * centred.conj()).real, axis, keepdims)
    return total / _freedom(_count(centred, axis, keepdims, where), ddof, correction, total.dtype)


def std(
    a: Operand,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Operand = True,
    correction: float | None = None,
) -> Node:
    """The square root of `var`. Where all the values are equal, it is 0 and so is its gradient."""
    x = averageable(a, dtype)
    # Less one of them, equal values are exactly 0, however a mean rounds.
    if x.dtype.kind in "fc" and where is True:
        axes = many_axes("std", axis, x.ndim)
        first = x[tuple(slice(1 if i in axes else None) for i in range(x.ndim))]
        x = x - Sum(StopGradient(first), axes, keepdims=True)  # an empty axis has no first
    elif x.dtype.kind == "f":
        x = x - max(StopGradient(x), axis, keepdims=True, initial=-math.inf, where=where)
    length = Norm(_centred(x, axis, where), axis, keepdims)
    return length / Sqrt(_freedom(_count(x, axis, keepdims, where), ddof, correction, length.dtype))


def average(
    a: Operand, axis: Axes = None, weights: Operand | None = None, *, keepdims: bool = False
) -> Node:
    """The weighted mean along some axes. `weights` has the shape of `a`, or of those axes."""
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    x, w = promote_all([as_inexact(a), as_node(weights)])
    axes = many_axes("average", axis, x.ndim)
    if not has_shape(w, x.shape):
        if not has_shape(w, tuple(x.shape[i] for i in axes)):
            raise ShapeError(
                f"average: the weights {w.shape} must have the shape of {x.name} {x.shape}, or of "
                "the axes that `axis` names."
            )
        w = moveaxis(with_rank(x.ndim, w), range(-len(axes), 0), axes)
    return Sum(x * w, axes, keepdims) / Sum(stretched(w, x.shape), axes, keepdims)


def ptp(a: Operand, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """The largest element less the smallest, along some axes."""
    return Max(a, axis, keepdims) - Min(a, axis, keepdims)


def count_nonzero(a: Operand, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """How many elements along some axes are not 0."""
    return Sum(astype(a, BOOL), axis, keepdims)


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
    if builtins.any(part.ndim > 2 for part in parts):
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


amax, amin = max, min
