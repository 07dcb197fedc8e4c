"""Ops along axes: reductions, the softmax family, cumulative ops and TopK."""

from __future__ import annotations

from collections.abc import Callable

import gorgo as gg
from gorgo.graph.dims import product
from gorgo.graph.node import Node
from gorgo.onnx.converters.elementwise import divide
from gorgo.onnx.registry import converter
from gorgo.onnx.values import integers, sizes
from gorgo.ops.operands import many_axes, one_axis
from gorgo.ops.reductions import Extreme
from gorgo.ops.softmax_family import Peak

Reduction = Callable[[Node, tuple[int, ...], bool], Node]


def _make_extremum(op: type[Extreme]) -> Reduction:
    def extreme(x: Node, axes: tuple[int, ...], keepdims: bool) -> Node:
        if any(x.shape[axis] == 0 for axis in axes):
            return gg.full(_sum(x, axes, keepdims).shape, op.identity(x.dtype), x.dtype)
        return op(x, axes, keepdims)

    return extreme


def _sum(x: Node, axes: tuple[int, ...], keepdims: bool) -> Node:
    return gg.sum(x, axes, keepdims=keepdims)


def _mean(x: Node, axes: tuple[int, ...], keepdims: bool) -> Node:
    if x.dtype.kind == "f":
        return gg.mean(x, axes, keepdims=keepdims)
    total = _sum(x, axes, keepdims)
    return divide(total, gg.asarray(product(x.shape[axis] for axis in axes), total.dtype))


def _l2_norm(x: Node, axes: tuple[int, ...], keepdims: bool) -> Node:
    x = x if x.dtype.kind == "f" else x.astype("float64")
    squares = _sum(x * x, axes, keepdims)
    return gg.where(squares == 0, 0, gg.sqrt(squares))  # as for `norm`, the gradient at 0 is 0


REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": lambda x, axes, keep: _sum(abs(x), axes, keep),
    "ReduceL2": _l2_norm,
    "ReduceLogSum": lambda x, axes, keep: gg.log(_sum(x, axes, keep)),
    "ReduceLogSumExp": lambda x, axes, keep: gg.logsumexp(x, axes, keepdims=keep),
    "ReduceMax": _make_extremum(gg.Max),
    "ReduceMean": _mean,
    "ReduceMin": _make_extremum(gg.Min),
    "ReduceProd": lambda x, axes, keep: gg.prod(x, axes, keepdims=keep),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes, keep: _sum(x * x, axes, keep),
}


def _make_reduce_converter(reduction: Reduction) -> Callable[..., Node]:
    def convert(
        x: Node, given: Node | None, *, axes: list[int], keepdims: int, noop_with_empty_axes: int
    ) -> Node:
        listed = axes if given is None or given.size == 0 else integers(given)
        chosen = listed or (() if noop_with_empty_axes else None)
        return reduction(x, many_axes("axes", chosen, x.ndim), bool(keepdims)).astype(x.dtype)

    return convert


def _make_arg_converter(find: Callable[..., Node]) -> Callable[..., Node]:
    def convert(x: Node, *, axis: int, keepdims: int, select_last_index: int) -> Node:
        if not select_last_index:
            return find(x, axis, keepdims=bool(keepdims))
        return (x.shape[axis] - 1) - find(gg.flip(x, axis), axis, keepdims=bool(keepdims))

    return convert


def log_softmax(x: Node, axis: int) -> Node:
    """Keeps the digits of a result near 0, which ONNX asks for, by leaving the 1 out of the sum."""
    peak = gg.stop_gradient(Peak(x, axis, keepdims=True))
    shifted = x - gg.where(gg.isfinite(peak), peak, 0)
    top, terms = shifted == 0, gg.exp(shifted)
    ties = gg.sum(top.astype(x.dtype), axis, keepdims=True) - 1
    return shifted - gg.log1p(gg.sum(terms - top, axis, keepdims=True) + ties)


def _hardmax(x: Node, axis: int) -> Node:
    return gg.one_hot(gg.argmax(x, axis), x.shape[axis], x.dtype, axis=axis)


def _make_softmax_converter(function: Callable[[Node, int], Node]) -> Callable[..., Node]:
    def convert(x: Node, *, axis: int, opset: int) -> Node:
        axis = one_axis("axis", axis, x.ndim)
        if opset >= 13 or axis == x.ndim - 1:
            return function(x, axis)
        # Before opset 13, all the axes from `axis` on count as one.
        rows = x.reshape((*x.shape[:axis], product(x.shape[axis:])))
        return function(rows, axis).reshape(x.shape)

    return convert


def _make_cumulative_converter(function: Callable[..., Node], first: int) -> Callable[..., Node]:
    def convert(x: Node, along: Node, *, exclusive: int, reverse: int) -> Node:
        (axis,) = many_axes("axis", integers(along), x.ndim)
        terms = gg.flip(x, axis) if reverse else x
        if exclusive:
            shifted = gg.pad(terms, {axis: (1, 0)}, constant_values=first)
            terms = shifted[(*[slice(None)] * axis, slice(x.shape[axis]))]
        totals = function(terms, axis).astype(x.dtype)
        return gg.flip(totals, axis) if reverse else totals

    return convert


for _op, _reduction in REDUCTIONS.items():
    converter(_op)(_make_reduce_converter(_reduction))
converter("ArgMax")(_make_arg_converter(gg.argmax))
converter("ArgMin")(_make_arg_converter(gg.argmin))
converter("Softmax")(_make_softmax_converter(gg.softmax))
converter("LogSoftmax")(_make_softmax_converter(log_softmax))
converter("Hardmax")(_make_softmax_converter(_hardmax))
converter("CumSum")(_make_cumulative_converter(gg.cumsum, 0))
converter("CumProd")(_make_cumulative_converter(gg.cumprod, 1))


@converter("TopK")
def top_k(
    x: Node, count: Node | None, *, k: int, axis: int, largest: int = 1, sorted: int
) -> tuple[Node, Node]:
    """Where `sorted` is 0 any order will do, so the results are always sorted."""
    (size,) = [k] if count is None else sizes(count)
    if largest:
        return gg.top_k(x, size, axis)
    _, indices = gg.top_k(-x if x.dtype.kind == "f" else ~x, size, axis)
    return gg.take_along_axis(x, indices, axis), indices
