"""Ops that move elements: views, placing, gathering and scattering."""

from __future__ import annotations

from collections.abc import Sequence

from gorgo.graph.dims import Shape, Size, product
from gorgo.onnx.exporter.builder import Value, where
from gorgo.onnx.exporter.converter import Exporter, converts
from gorgo.ops.assembly import Concatenate, Overwrite, Place
from gorgo.ops.gather_scatter import (
    CheckIndex,
    CheckLabel,
    CheckSize,
    Gather,
    Scatter,
    ScatterAdd,
    ScatterSet,
)
from gorgo.ops.views import Broadcast, Region, Reshape, Slice, Transpose


def reshape_to(x: Value, old: Sequence[Size], new: Sequence[Size]) -> Value:
    """Reshape `x`, adding no node if the shape is unchanged."""
    return x if tuple(old) == tuple(new) else x.reshape(new)


@converts(Reshape)
def _reshape(graph: Exporter, node: Reshape, x: Value) -> Value:
    return x.reshape(node.shape)


@converts(Broadcast)
def _broadcast(graph: Exporter, node: Broadcast, x: Value) -> Value:
    return x.expand(node.shape)


@converts(Transpose)
def _transpose(graph: Exporter, node: Transpose, x: Value) -> Value:
    return x.transpose(node.axes)


@converts(Concatenate)
def _concatenate(graph: Exporter, node: Concatenate, *pieces: Value) -> Value:
    return graph.op("Concat", *pieces, axis=node.axis)


def _moving_axes(region: Region, shape: Shape, axis: int) -> list[tuple[int, int]]:
    """The axes of a region that move along one axis of its source, and their steps."""
    moves = enumerate(region.moves)
    return [(i, move[1]) for i, move in moves if move and move[0] == axis and shape[i] != 1]


def _grid(graph: Exporter, start: Value, axes: Sequence[tuple[Size, Size]]) -> Value:
    """start + i * step + j * step + ..., flat, for axes given as (count, step)."""
    for k, (count, step) in enumerate(axes):
        along = graph.range(count) * graph.size(step)
        start = start + reshape_to(along, [count], [count, *[1] * (len(axes) - 1 - k)])
    return start if len(axes) == 1 else start.reshape([product(count for count, _ in axes)])


@converts(Slice)
def _slice(graph: Exporter, node: Slice, x: Value) -> Value:
    """Each axis of the source is sliced by itself: by Slice, or by Gather for windows.

    Backward steps use Gather too, as the end of a Slice that reaches index 0 cannot be computed.
    """
    region, shape = node.region, node.shape
    slices, lengths, order = [], [], []
    for axis, (start, length) in enumerate(zip(region.starts, node.inputs[0].shape, strict=True)):
        movers = _moving_axes(region, shape, axis)
        count, step = product(shape[i] for i, _ in movers), movers[0][1] if movers else 1
        if len(movers) > 1 or step < 1:
            index = _grid(graph, graph.size(start), [(shape[i], own) for i, own in movers])
            x = x.apply("Gather", index, axis=axis)
        elif (start, count, step) != (0, length, 1):
            slices.append((start, start + count * step, axis, step))
        lengths.append(count)
        order += [i for i, _ in movers]
    if slices:
        x = x.apply("Slice", *map(graph.sizes, zip(*slices, strict=True)))
    if order != sorted(order):
        x = reshape_to(x, lengths, [shape[i] for i in order])
        x = x.transpose(map(order.index, sorted(order)))
        lengths = [shape[i] for i in sorted(order)]
    moving = tuple(size if i in order else 1 for i, size in enumerate(shape))
    x = reshape_to(x, lengths, moving)
    return x if moving == shape else x.expand(shape)


def _offsets(graph: Exporter, region: Region, shape: Shape, source: Shape) -> Value:
    """Where each element of a region is in its flattened source."""
    strides = [product(source[axis + 1 :]) for axis in range(len(source))]
    start = sum(at * stride for at, stride in zip(region.starts, strides, strict=True))
    steps = [strides[move[0]] * move[1] if move else 0 for move in region.moves]
    return _grid(graph, graph.size(start), list(zip(shape, steps, strict=True)))


def _scatter_add(base: Value, index: Value, values: Value) -> Value:
    """Scatter-add values along axis 0. Unlike ScatterND, this is safe where an index repeats."""
    wide = "float64" if base.dtype.kind == "f" else base.dtype  # the sums are not pairwise
    total = base.cast(wide).apply("ScatterElements", index, values.cast(wide), reduction="add")
    return total.cast(base.dtype)


def _pad(graph: Exporter, node: Place, x: Value, shape: Shape, region: Region) -> Value | None:
    """Pad one piece with the fill value, if its elements stay adjacent in the result."""
    movers = [_moving_axes(region, shape, axis) for axis in range(node.ndim)]
    order = [i for own in movers for i, step in own if step == 1 and len(own) == 1]
    if not node.ndim or len(order) != sum(1 for size in shape if size != 1):
        return None
    if order != sorted(order):
        ones = [i for i, size in enumerate(shape) if size == 1]
        x = x.transpose([*order, *ones])
        shape = tuple(shape[i] for i in (*order, *ones))
        sizes = iter(shape)
    else:
        sizes = (size for size in shape if size != 1)
    box = [next(sizes) if own else 1 for own in movers]
    after = [n - at - size for n, at, size in zip(node.shape, region.starts, box, strict=True)]
    return reshape_to(x, shape, box).apply("Pad", graph.sizes([*region.starts, *after]), node.fill)


@converts(Place)
def _place(graph: Exporter, node: Place, *pieces: Value) -> Value:
    parts = [(x, y.shape, at) for x, y, at in zip(pieces, node.inputs, node.regions, strict=True)]
    if node.dtype.kind != "b" and (len(parts) == 1 or node.fill == 0):
        padded = [y for part in parts if (y := _pad(graph, node, *part))]
        if len(padded) == len(parts):
            return graph.chain("Add", padded)
    out = graph.full([node.size], node.fill, node.dtype)
    for count, (x, shape, region) in enumerate(parts):
        index, values = _offsets(graph, region, shape, node.shape), x.reshape([product(shape)])
        if node.fill == 0 and (count or region.overlaps(shape)):
            out = _scatter_add(out, index, values)
        else:
            out = out.apply("ScatterElements", index, values)
    return out.reshape(node.shape)


@converts(Overwrite)
def _overwrite(graph: Exporter, node: Overwrite, base: Value, piece: Value) -> Value:
    shape = node.inputs[1].shape
    index, values = _offsets(graph, node.region, shape, node.shape), piece.reshape([product(shape)])
    return base.reshape([node.size]).apply("ScatterElements", index, values).reshape(node.shape)


@converts(CheckIndex, CheckLabel, CheckSize)
def _check_index(graph: Exporter, node: CheckIndex, index: Value) -> Value:
    """Gather counts a negative index from the end, and fails on one that is out of range."""
    if not node.wraps:
        index = where(index < 0, graph.size(node.length), index)
    return graph.range(node.length).apply("Gather", index)


def _ravel_indices(graph: Exporter, shape: Shape, indices: Sequence[Value]) -> Value:
    """Checked indices into the leading axes, as one index into those axes flattened."""
    rows = indices[0]
    for size, index in zip(shape[1:], indices[1:], strict=False):
        rows = rows * graph.size(size) + index
    return rows


@converts(Gather)
def _gather(graph: Exporter, node: Gather, x: Value, *indices: Value) -> Value:
    shape, count = node.inputs[0].shape, len(indices)
    table = reshape_to(x, shape, (product(shape[:count]), *shape[count:]))
    return table.apply("Gather", _ravel_indices(graph, shape, indices))


@converts(ScatterAdd, ScatterSet)
def _scatter(graph: Exporter, node: Scatter, base: Value, values: Value, *indices: Value) -> Value:
    height, width = product(node.shape[: len(indices)]), product(node.shape[len(indices) :])
    count = node.inputs[2].size
    base, values = base.reshape([height, width]), values.reshape([count, width])
    rows = _ravel_indices(graph, node.shape, indices)
    if isinstance(node, ScatterAdd):
        index = rows.reshape([count, 1]).expand([count, width])
        return _scatter_add(base, index, values).reshape(node.shape)
    # ONNX does not say which of two writes wins, so find the last writer of each row.
    write_order = graph.range(count, start=height)
    last = graph.range(height).apply(
        "ScatterElements", rows.reshape([count]), write_order, reduction="max"
    )
    return base.apply("Concat", values, axis=0).apply("Gather", last).reshape(node.shape)
