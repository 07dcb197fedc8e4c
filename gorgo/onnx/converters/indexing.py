"""Reading and writing at indices, and the ops whose output's shape depends on data."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

import gorgo as gg
from gorgo.errors import FormatError, UnsupportedError
from gorgo.graph.dtypes import Array
from gorgo.graph.node import Node
from gorgo.onnx.registry import converter
from gorgo.onnx.values import conform, require, try_static_value
from gorgo.ops.indexing import At
from gorgo.ops.operands import one_axis
from gorgo.ops.views import stretched

REDUCTIONS = {"none": At.set, "add": At.add, "mul": At.multiply, "min": At.min, "max": At.max}


def _axis_index(like: Node, axis: int) -> Node:
    """Each element's own index on an axis, ready to broadcast."""
    shape = [size if i == axis else 1 for i, size in enumerate(like.shape)]
    return gg.arange(like.shape[axis]).reshape(shape)


@converter("Gather")
def gather(x: Node, indices: Node, *, axis: int) -> Node:
    before = [slice(None)] * one_axis("axis", axis, x.ndim)
    if isinstance(indices, gg.Constant) and not indices.ndim:
        return x[(*before, indices.scalar)]  # a view
    return x[(*before, indices)]


def _element_key(x: Node, indices: Node, axis: int) -> tuple[Node, ...]:
    axis = one_axis("axis", axis, x.ndim)
    if indices.ndim != x.ndim:
        raise FormatError(f"the indices {indices.shape} must have the rank of the data {x.shape}.")
    return tuple(indices if i == axis else _axis_index(indices, i) for i in range(x.ndim))


@converter("GatherElements")
def gather_elements(x: Node, indices: Node, *, axis: int) -> Node:
    return x[_element_key(x, indices, axis)]


def _columns(indices: Node, x: Node) -> Sequence[Node]:
    """The index on each axis of `x`, from an array whose last axis lists them."""
    if isinstance(count := indices.shape[-1], int) and count > x.ndim:
        raise FormatError(f"the indices {indices.shape} name more axes than {x.shape} has.")
    return gg.unstack(indices, axis=-1)


@converter("GatherND")
def gather_nd(x: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    indices = conform(indices, (*x.shape[:batch_dims], *indices.shape[batch_dims:]))
    columns = _columns(indices, x)
    return x[(*(_axis_index(columns[0], i) for i in range(batch_dims)), *columns)]


def _scatter_mean(x: Node, key: tuple[Node, ...], updates: Node) -> Node:
    """Each element's mean with its updates. The parts are divided first, so no sum overflows."""
    wide = "float64" if x.dtype.kind == "f" else f"{x.dtype.kind}8"
    counts = At(gg.ones(x.shape, wide), key).add(1)

    def total(part: Callable[[Node, Node], Node]) -> Node:
        return At(part(x.astype(wide), counts), key).add(part(updates.astype(wide), counts[key]))

    if x.dtype.kind == "f":
        return total(gg.divide).astype(x.dtype)
    return (total(gg.floor_divide) + total(gg.remainder) // counts).astype(x.dtype)


def _scatter(x: Node, key: Sequence[Node], updates: Node, reduction: str) -> Node:
    picked = x[tuple(key)]
    updates = conform(updates, picked.shape)
    if reduction == "mean":
        return _scatter_mean(x, tuple(key), updates)
    if reduction not in REDUCTIONS:
        raise UnsupportedError(f"reduction={reduction!r} is not supported")
    return REDUCTIONS[reduction](At(x, tuple(key)), updates)


@converter("Scatter", "ScatterElements")
def scatter_elements(
    x: Node, indices: Node, updates: Node, *, axis: int, reduction: str = "none"
) -> Node:
    return _scatter(x, _element_key(x, indices, axis), updates, reduction)


@converter("ScatterND")
def scatter_nd(x: Node, indices: Node, updates: Node, *, reduction: str = "none") -> Node:
    return _scatter(x, _columns(indices, x), updates, reduction)


@converter("TensorScatter")
def tensor_scatter(cache: Node, update: Node, starts: Node | None, *, axis: int, mode: str) -> Node:
    if mode not in ("linear", "circular"):
        raise UnsupportedError(f"mode={mode!r} is not supported")
    axis = one_axis("axis", axis, cache.ndim)
    if axis == 0:
        raise FormatError("axis 0 is the batch.")
    batch, length = cache.shape[0], cache.shape[axis]
    require(length - update.shape[axis], f"{update.shape} is longer than the cache {cache.shape}")
    places = gg.arange(update.shape[axis])[None]
    if starts is not None:
        places = places + conform(starts, [batch])[:, None]
    key = [gg.arange(batch)[:, None], places % length if mode == "circular" else places]
    written = _scatter(gg.moveaxis(cache, axis, 1), key, gg.moveaxis(update, axis, 1), "none")
    return gg.moveaxis(written, 1, axis)


@converter("ReverseSequence")
def reverse_sequence(x: Node, lengths: Node, *, batch_axis: int, time_axis: int) -> Node:
    if {batch_axis, time_axis} != {0, 1}:
        raise FormatError("batch_axis and time_axis must be 0 and 1, in either order.")
    batch, time = _axis_index(x, batch_axis), _axis_index(x, time_axis)
    ends = conform(lengths, [x.shape[batch_axis]]).reshape(batch.shape)
    sources = gg.where(time < ends, ends - 1 - time, time)
    return gg.take_along_axis(x, stretched(sources, x.shape), time_axis)


def _constant(x: Node) -> Array:
    """The value that an output's shape depends on. It is data, so `Backend` does not fix it."""
    if (value := try_static_value(x)) is None:
        raise UnsupportedError("its output's shape depends on data, which is not constant")
    return value


@converter("NonZero")
def non_zero(x: Node) -> Node:
    return gg.Constant(np.argwhere(_constant(x)).T, "int64")


@converter("Compress")
def compress(x: Node, condition: Node, *, axis: int | None) -> Node:
    return gg.take(x, np.flatnonzero(_constant(condition)), axis)


@converter("Unique")
def unique(x: Node, *, axis: int | None, sorted: int) -> tuple[Node, ...]:
    values, first, inverse, counts = np.unique(_constant(x), True, True, True, axis)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    places = [first[order], np.argsort(order)[inverse.ravel()], counts[order]]
    return gg.Constant(values.take(order, axis)), *(gg.Constant(a, "int64") for a in places)
