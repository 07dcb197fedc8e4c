"""Values whose length depends on data, on their way from a NonZero to a ScatterND.

PyTorch writes `x[mask] = ...` so, and the result has a fixed shape although the steps do not. Such
a value is kept as a rule that gives any of its rows, with its length as a node.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import gorgo as gg
from gorgo.errors import UnsupportedError
from gorgo.graph.dims import Dim, Shape, Size, names_in, product
from gorgo.graph.dtypes import DType
from gorgo.graph.leaves import Argument
from gorgo.graph.node import Node, Type
from gorgo.onnx.converters import elementwise
from gorgo.onnx.registry import CONVERTERS
from gorgo.onnx.symbols import NotFixed
from gorgo.onnx.values import from_sizes, integers, sizes, try_static_value
from gorgo.ops.assembly import Concatenate
from gorgo.ops.views import reshaped, stretched

Convert = Callable[[Sequence[Any]], Sequence[Any]]  # a node's usual converter
REASON = "its shape depends on data, which is supported only on the way to a plain ScatterND"
ELEMENTWISE = {
    op for op, (own, *_) in CONVERTERS.items() if own.function.__module__ == elementwise.__name__
}
# If one of these keeps the first axis, and does not work along it, its rows stay apart.
BY_ROW = {"Gather", "GatherND", "Identity", "MatMul", "Slice", "Split", "Squeeze", "Unsqueeze"}
BY_ROW |= {"Concat", "LayerNormalization", "LogSoftmax", "Softmax"}
BY_ROW |= {op for op in CONVERTERS if op.startswith("Reduce")}
ATTRIBUTES = {"axis", "batch_dims", "end", "perm", "reduction", "start"}  # that `convert` reads
ROWS = Dim("selected_rows")


@dataclass(frozen=True, eq=False)
class Selection:
    """An array of `length` rows. `take` gives those at a vector of places, which must exist."""

    length: Node
    row: Shape
    dtype: DType
    take: Callable[[Node], Node]
    capacity: Size | None = None  # the most rows that there can be
    mask: Node | None = None  # if the rows are the indices of its true elements
    is_transposed: bool = False  # as NonZero gives them


def convert(
    op: str, inputs: Sequence[Any], attributes: Mapping[str, Any], usual: Convert
) -> Sequence[Any]:
    """The results of a node that may make, pass on or use up a Selection."""
    first = inputs[0] if inputs else None
    if not any(isinstance(x, Selection) for x in inputs):
        if op == "NonZero" and inputs[0].ndim and try_static_value(inputs[0]) is None:
            return [_non_zero(inputs[0] != 0)]
        try:
            return usual(inputs)
        except NotFixed:
            if op == "ConstantOfShape":
                return [_expand(usual([from_sizes([])])[0], inputs[0])]
            if op not in ("Expand", "Slice"):
                raise
            return [_expand(*inputs) if op == "Expand" else _take_leading(*inputs)]
    if isinstance(first, Selection) and first.is_transposed:
        if op == "Transpose" and attributes.get("perm") in (None, [1, 0]):
            return [replace(first, is_transposed=False)]
    elif any(isinstance(x, Selection) and x.is_transposed for x in inputs):
        pass
    elif op == "CastLike" and isinstance(inputs[1], Selection):
        return convert(op, [first, gg.zeros((), inputs[1].dtype)], attributes, usual)
    elif op == "Shape":
        shape = gg.concatenate([inputs[0].length[None], from_sizes(inputs[0].row)])
        return [shape[attributes.get("start") : attributes.get("end")]]
    elif op in ("Expand", "Reshape") and isinstance(inputs[1], Node):
        return [_expand(*inputs) if op == "Expand" else _reshape(*inputs)]
    elif op == "ScatterND" and attributes.get("reduction", "none") == "none":
        return [_scatter(usual, *inputs)]
    elif op == "Slice" and try_static_value(inputs[2]) is None:
        return [_take_leading(*inputs)]
    elif op in ELEMENTWISE | BY_ROW and not attributes.get("batch_dims"):
        return _by_row(op, inputs, attributes.get("axis", -1), usual)
    raise UnsupportedError(REASON)


def _checked(length: Node, holds: Node) -> Node:
    """`length`, or else an IndexingError that names the node, where a runtime finds a bad shape."""
    return length[None][gg.where(holds, 0, 1)]


def _non_zero(mask: Node) -> Selection:
    flat = mask.ravel()
    slots = gg.where(flat, gg.cumsum(flat) - 1, flat.size)
    places: Node = gg.zeros(flat.size + 1, "int64").at[slots].set(gg.arange(flat.size))
    steps = [product(mask.shape[axis + 1 :]) for axis in range(mask.ndim)]

    def take(rows: Node) -> Node:
        return places[rows][:, None] // from_sizes(steps) % from_sizes(mask.shape)

    return Selection(flat.sum(), (mask.ndim,), places.dtype, cache(take), flat.size, mask, True)


def _split_shape(shape: Node) -> tuple[Node, Shape]:
    """The first size in a shape, which may depend on data, and the others, which must not."""
    while isinstance(shape, gg.Where):  # PyTorch turns each -1 into 1, and a length is never -1
        test, _, other = shape.inputs
        if not isinstance(test, gg.Equal) or test.inputs[0] is not other:
            break
        if (marks := try_static_value(test.inputs[1])) is None or (marks != -1).any():
            break
        shape = other
    if shape.shape == (1,):
        return shape[0], ()
    if not isinstance(shape, Concatenate):
        raise UnsupportedError(REASON)
    length, row = _split_shape(shape.inputs[0])
    return length, (*row, *(size for piece in shape.inputs[1:] for size in sizes(piece)))


def _expand(x: Node | Selection, shape: Node) -> Selection:
    length, row = _split_shape(shape)
    if isinstance(x, Selection):
        if row != x.row:
            raise UnsupportedError(REASON)
        return replace(x, length=_checked(x.length, x.length == length))
    if x.ndim > len(row) and x.shape[: x.ndim - len(row)] != (1,):
        raise UnsupportedError(REASON)
    each = gg.broadcast_to(x, (1, *row))
    length = _checked(length, length >= 0)
    return Selection(length, row, x.dtype, lambda rows: stretched(each, (rows.shape[0], *row)))


def _reshape(x: Selection, shape: Node) -> Selection:
    if (fixed := try_static_value(shape)) is None:
        return _expand(x, shape)  # which takes only the shape that it has already
    if fixed.tolist() != [-1]:
        raise UnsupportedError(REASON)
    width = gg.asarray(product(x.row), "int64")

    def take(places: Node) -> Node:
        rows = reshaped(x.take(places // width), (places.shape[0], product(x.row)))
        return rows[gg.arange(places.shape[0]), places % width]

    return Selection(x.length * width, (), x.dtype, cache(take)) if x.row else x


def _as_selection(x: Node | Selection) -> Selection:
    if isinstance(x, Selection):
        return x
    return Selection(gg.asarray(x.shape[0], "int64"), x.shape[1:], x.dtype, x.__getitem__)


def _take_leading(
    x: Node | Selection, starts: Node, ends: Node, axes: Node | None = None, steps: Any = None
) -> Selection:
    if steps is not None or integers(starts) != [0] or (axes is not None and integers(axes) != [0]):
        raise UnsupportedError(REASON)
    x, end = _as_selection(x), ends[0]
    length = gg.clip(gg.where(end < 0, end + x.length, end), 0, x.length)
    return replace(x, length=length, mask=None)


def _may_mix_rows(op: str, inputs: Sequence[Any], axis: int) -> bool:
    """Whether an op could keep the number of rows, and yet fill one from others."""
    chosen = [x for x in inputs if isinstance(x, Selection)]
    others, rank = [x for x in inputs if isinstance(x, Node)], 1 + len(chosen[0].row)
    if op in ELEMENTWISE or op == "Concat":
        spans_rows = any(x.ndim >= rank and x.shape[: x.ndim - rank + 1] != (1,) for x in others)
        return (
            spans_rows
            or any(1 + len(x.row) != rank for x in chosen)
            or (op == "Concat" and bool(others))
        )
    if len(chosen) > 1:
        return True
    if op in ("Gather", "GatherND") and chosen[0] is inputs[1]:
        return False  # it looks up each row in a table
    if op == "MatMul":
        return rank == 1 or chosen[0] is not inputs[0] or others[0].ndim > 2
    if op == "Slice":
        return len(inputs) > 4 and inputs[4] is not None and min(integers(inputs[4])) < 0
    return op == "GatherND" or (op.endswith(("Softmax", "Normalization")) and axis % rank == 0)


def _by_row(op: str, inputs: Sequence[Any], axis: int, usual: Convert) -> list[Selection]:
    """Apply an op to whichever rows are taken, if a trial shows that it keeps them apart."""
    if _may_mix_rows(op, inputs, axis):
        raise UnsupportedError(REASON)
    chosen = [x for x in inputs if isinstance(x, Selection)]

    def apply(value: Callable[[Selection], Node]) -> Sequence[Node]:
        return usual([value(x) if isinstance(x, Selection) else x for x in inputs])

    trials = apply(lambda x: Argument(Type((ROWS, *x.row), x.dtype)))
    if any(y.shape[:1] != (ROWS,) or str(ROWS) in names_in(y.shape[1:]) for y in trials):
        raise UnsupportedError(REASON)
    length = chosen[0].length
    for x in chosen[1:]:
        length = _checked(length, x.length == length)
    take = cache(lambda rows: apply(lambda x: x.take(rows)))
    capacity = next((x.capacity for x in chosen if x.capacity is not None), None)

    def result(position: int, trial: Node) -> Selection:
        row, dtype = trial.shape[1:], trial.dtype
        return Selection(length, row, dtype, lambda rows: take(rows)[position], capacity)

    return [result(*pair) for pair in enumerate(trials)]


def _scatter(usual: Convert, x: Any, indices: Any, updates: Node | Selection) -> Node:
    if not isinstance(x, Node) or not isinstance(indices, Selection) or indices.capacity is None:
        raise UnsupportedError(REASON)
    source, mask, capacity = _as_selection(updates), indices.mask, indices.capacity
    last = (length := _checked(indices.length, indices.length == source.length)) - 1

    def write() -> Node:
        if mask is not None and (*mask.shape, *source.row) == x.shape:
            new = source.take(gg.clip(gg.cumsum(mask.ravel()) - 1, 0, last))
            where = reshaped(mask, (*mask.shape, *[1] * len(source.row)))
            return gg.where(where, reshaped(new, x.shape), x)
        rows = gg.minimum(gg.arange(capacity), last)  # the last, again, changes nothing
        result: Node = usual([x, indices.take(rows), source.take(rows)])[0]
        return result

    try:
        written: Node = gg.cond(length > 0, write, lambda: x)
    except RecursionError:
        raise UnsupportedError("too many ops come between it and its NonZero") from None
    return written
