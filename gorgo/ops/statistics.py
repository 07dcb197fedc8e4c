"""NumPy's reducing functions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gorgo.graph.node import Node
from gorgo.ops.arithmetic import Maximum, Sqrt, Sub
from gorgo.ops.elementwise import astype
from gorgo.ops.operands import as_inexact
from gorgo.ops.reductions import Prod, Reduce, Sum

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from gorgo.ops.operands import Axes, Operand

__all__ = ["sum", "prod", "mean", "var", "std"]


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
    x: Operand, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Node:
    """The sum along some axes; by default, all."""
    return _in_dtype(Sum, x, axis, dtype, keepdims)


def prod(
    x: Operand, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Node:
    """The product along some axes; by default, all."""
    return _in_dtype(Prod, x, axis, dtype, keepdims)


def mean(
    x: Operand, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Node:
    """The average along some axes; NaN where there is nothing to average."""
    x = _averageable(x, dtype)
    total = Sum(x, axis, keepdims)
    return (total / total.count).astype(x.dtype)


def var(
    x: Operand,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> Node:
    """The variance along some axes, with `ddof` fewer degrees of freedom than elements."""
    x = _averageable(x, dtype)
    centred = x - mean(x, axis, keepdims=True)
    total = Sum((centred * centred.conj()).real, axis, keepdims)
    return total / Maximum(Sub(total.count, ddof), 0).astype(total.dtype)


def std(
    x: Operand,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> Node:
    """The standard deviation along some axes."""
    return Sqrt(var(x, axis, dtype, ddof=ddof, keepdims=keepdims))
