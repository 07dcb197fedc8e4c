"""The methods of NumPy's ufuncs, for any elementwise function of two operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from gorgo.control.scan import scan
from gorgo.errors import (
    ArgumentError,
)
from gorgo.graph.dims import (
    product,
)
from gorgo.graph.dtypes import BOOL
from gorgo.graph.leaves import Iota
from gorgo.graph.node import Node
from gorgo.ops import statistics
from gorgo.ops.arithmetic import Add, Maximum, Minimum, Mul
from gorgo.ops.creation import asarray, full, zeros
from gorgo.ops.cumulative import cumprod, cumsum
from gorgo.ops.elementwise import Where, astype
from gorgo.ops.exponential import LogAddExp
from gorgo.ops.logic import LogicalAnd, LogicalOr
from gorgo.ops.operands import (
    as_node,
    many_axes,
    one_axis,
)
from gorgo.ops.shapes import (
    expand_dims,
    moveaxis,
)
from gorgo.ops.softmax_family import logsumexp
from gorgo.ops.views import reshaped, stretched

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from gorgo.ops.operands import Axes, Operand

Binary = Callable[[Any, Any], Node]

_REDUCTIONS: dict[Binary, Callable[..., Node]] = {
    Add: statistics.sum,
    Mul: statistics.prod,
    Maximum: statistics.max,
    Minimum: statistics.min,
    LogicalAnd: statistics.all,
    LogicalOr: statistics.any,
    LogAddExp: logsumexp,
}


def outer(function: Binary, A: Operand, B: Operand, /) -> Node:
    """The function of every pair of elements, with the axes of `A` and then those of `B`."""
    a, b = as_node(A), as_node(B)
    return function(reshaped(a, (*a.shape, *[1] * b.ndim)), b)


def _operand(function: Binary, array: Operand, dtype: DTypeLike | None) -> Node:
    x = asarray(array, dtype)
    return x.astype(function(x, x).dtype)


def accumulate(
    function: Binary, array: Operand, axis: int = 0, dtype: DTypeLike | None = None
) -> Node:
    """The running value of the function along an axis."""
    if function in (Add, Mul):
        return (cumsum if function is Add else cumprod)(array, axis, dtype)
    x = _operand(function, array, dtype)
    rows = moveaxis(x, one_axis("accumulate", axis, x.ndim), 0)

    def step(total: Node, item: tuple[Node, Node]) -> tuple[Node, Node]:
        total = Where(item[0] == 0, item[1], function(total, item[1]))
        return total, total

    _, values = scan(step, zeros(rows.shape[1:], x.dtype), (Iota(rows.shape[0]), rows))
    return moveaxis(values, 0, axis)


def reduce(
    function: Binary,
    array: Operand,
    axis: Axes = 0,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    initial: Operand | None = None,
    where: Operand = True,
) -> Node:
    """The elements along some axes, combined by the function from first to last."""
    if function in _REDUCTIONS and initial is None and where is True:
        return asarray(_REDUCTIONS[function](asarray(array, dtype), axis, keepdims=keepdims), dtype)
    if function in (Add, Mul, Maximum, Minimum):
        options = {"keepdims": keepdims, "initial": initial, "where": where}
        return asarray(_REDUCTIONS[function](asarray(array, dtype), axis, **options), dtype)
    x = _operand(function, array, dtype)
    axes = many_axes("reduce", axis, x.ndim)
    others = [size for i, size in enumerate(x.shape) if i not in axes]
    rows, counted = (
        reshaped(moveaxis(y, axes, range(len(axes))), (product(x.shape[i] for i in axes), *others))
        for y in (x, stretched(astype(where, BOOL), x.shape))
    )
    identity = getattr(getattr(function, "numpy", None), "identity", None)
    if initial is None and identity is not None:
        initial = np.array(identity).astype(x.dtype)
    if initial is not None:
        first = full(others, initial, x.dtype)
    elif where is True:
        first, rows, counted = rows[0], rows[1:], counted[1:]
    else:
        raise ArgumentError("reduce: this function has no identity, so `where` needs `initial`.")

    def step(total: Node, item: tuple[Node, Node]) -> tuple[Node, None]:
        return Where(item[0], function(total, item[1]), total), None

    found: Node = scan(step, first, (counted, rows))[0]
    return expand_dims(found, axes) if keepdims else found
