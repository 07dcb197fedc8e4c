"""Sequences, as Python lists of nodes, and optional values, as a value or None.

Both exist only while a model is imported, so their lengths and positions must be fixed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gorgo as gg
from gorgo.errors import FormatError, IndexingError
from gorgo.graph.dims import Size
from gorgo.graph.estimates import guess
from gorgo.graph.node import Node
from gorgo.onnx import limits
from gorgo.onnx.converters.shapes import concat, split_axis
from gorgo.onnx.registry import converter
from gorgo.onnx.symbols import NotFixed
from gorgo.onnx.values import integers, sizes
from gorgo.ops.operands import one_axis


def _position(items: list[Node], position: Node | None, last: int) -> int:
    (index,) = [last] if position is None else integers(position)
    if not -len(items) <= index <= last or last < 0:
        raise IndexingError(f"a sequence of {len(items)} has no position {index}.")
    return index + len(items) if index < 0 else index


@converter("SequenceEmpty")
def empty(*, dtype: int) -> list[Node]:
    return []


@converter("SequenceConstruct")
def construct(*items: Node) -> list[Node]:
    return list(items)


@converter("SequenceLength")
def length(items: list[Node]) -> Node:
    return gg.Constant(len(items), "int64")


@converter("SequenceAt")
def at(items: list[Node], position: Node) -> Node:
    return items[_position(items, position, len(items) - 1)]


@converter("SequenceInsert")
def insert(items: list[Node], item: Node, position: Node | None) -> list[Node]:
    index = _position(items, position, len(items))
    return [*items[:index], item, *items[index:]]


@converter("SequenceErase")
def erase(items: list[Node], position: Node | None) -> list[Node]:
    index = _position(items, position, len(items) - 1)
    return items[:index] + items[index + 1 :]


@converter("SequenceMap")
def map_(*inputs: Any, body: Callable[..., list[Node]], outputs: int) -> tuple[list[Node], ...]:
    columns = [x if isinstance(x, list) else [x] * len(inputs[0]) for x in inputs]
    items = list(zip(*columns, strict=True))
    rows = [body(*items[i]) for i in limits.repeat(len(items))]
    return tuple([row[i] for row in rows] for i in range(outputs))


@converter("SplitToSequence")
def split(x: Node, given: Node | None, *, axis: int, keepdims: int) -> list[Node]:
    axis = one_axis("axis", axis, x.ndim)
    if given is not None and given.ndim:
        limits.spend(guess(given.size))
        return list(split_axis(x, axis, sizes(given)))
    total, (each,) = x.shape[axis], [1] if given is None else integers(given)
    if not isinstance(total, int):
        raise NotFixed
    limits.spend(len(starts := range(0, total, each)))
    lengths: list[Size] = [min(each, total - start) for start in starts]
    pieces = split_axis(x, axis, lengths)
    return [piece if keepdims or given is not None else gg.squeeze(piece, axis) for piece in pieces]


@converter("ConcatFromSequence")
def join(items: list[Node], *, axis: int, new_axis: int) -> Node:
    limits.spend(len(items))
    return concat(*(gg.expand_dims(x, axis) if new_axis else x for x in items), axis=axis)


@converter("Optional")
def optional(value: Any, *, type: Any) -> tuple[Any]:
    return (value,)


@converter("OptionalHasElement")
def has_element(value: Any) -> Node:
    return gg.Constant(value is not None)


@converter("OptionalGetElement")
def get_element(value: Any) -> tuple[Any]:
    if value is None:
        raise FormatError("the optional value is empty.")
    return (value,)
