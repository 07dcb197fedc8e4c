"""Choosing the axis of a nest that runs in SIMD lanes, by a rough count of cycles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from gorgo.graph.dims import Size, substitute
from gorgo.graph.estimates import guess
from gorgo.loopir.loop_nest import Affine, LoopNest

ACROSS_LANES = 8  # the cost of reducing one vector to a number, in additions


def dependence(nest: LoopNest) -> list[int]:
    """For each value, the axes along which it varies, as bits."""
    found: list[int] = []
    for value in nest.values:
        strides = value.at.strides if value.at else ()
        bits = sum(1 << axis for axis, stride in enumerate(strides) if stride != 0)
        for position in value.args:
            bits |= found[position]
        found.append(bits)
    return found


def lane_bytes(nest: LoopNest, axis: int, varying: Sequence[int]) -> int:
    """The widest element that varies along an axis, which sets the lanes; 0 if complex."""
    pairs = zip(nest.values, varying, strict=True)
    dtypes = [v.dtype for v, bits in pairs if bits >> axis & 1 and v.kind != "prefetch"]
    dtypes += [store.buffer.dtype for store in nest.stores]
    return (
        0
        if any(dtype.kind == "c" for dtype in dtypes)
        else max((d.itemsize for d in dtypes), default=0)
    )


def is_plain_copy(nest: LoopNest) -> bool:
    """Whether a nest only moves elements."""
    if len(nest.values) != 1 or len(nest.stores) != 1:
        return False
    return nest.values[0].kind == "load" and not nest.stores[0].combine


def transpose_axes(nest: LoopNest) -> tuple[int, int] | None:
    """For a copy that transposes: the axis that its source runs along, and its target's."""
    if not is_plain_copy(nest) or nest.values[0].dtype.kind != "f":
        return None
    read, write = nest.values[0].at, nest.stores[0].at
    if read is None or 1 not in read.strides or 1 not in write.strides:
        return None
    source, target = read.strides.index(1), write.strides.index(1)
    if read.strides[target] in (0, 1) or min(guess(nest.shape[i]) for i in (source, target)) < 4:
        return None
    return source, target


def vectorize(nest: LoopNest, vector_bytes: int, known: dict[str, int]) -> tuple[LoopNest, float]:
    """The nest with its best vector axis, if any, and its cost. `known` bounds local sizes."""
    sizes = [guess(substitute(size, known)) for size in nest.shape]
    if nest.is_product:
        return nest, math.prod(sizes) * nest.values[0].dtype.itemsize / vector_bytes
    varying = dependence(nest)
    scalar = sum(value.cost for value in nest.values) + len(nest.stores) + 1
    best: tuple[float, tuple[int, int] | None] = (math.prod(sizes) * scalar, None)
    scatters = any(store.args for store in nest.stores)  # these must keep their order
    for axis in reversed(range(len(sizes))[-1:] if scatters else range(len(sizes))):
        width = lane_bytes(nest, axis, varying)
        fixed = isinstance(substitute(nest.shape[axis], known), int)
        lanes = width and vector_bytes // width
        while fixed and lanes > 1 and lanes // 2 >= sizes[axis]:
            lanes //= 2
        if lanes > 1 and (cost := _cost(nest, sizes, axis, lanes, varying)) < best[0] * 0.95:
            best = cost, (axis, lanes)
    if transpose_axes(nest):
        best = min(best[0], math.prod(sizes) * 0.5), best[1]
    return replace(nest, vector=best[1]), best[0]


def _cost(
    nest: LoopNest, sizes: Sequence[int], axis: int, lanes: int, varying: Sequence[int]
) -> float:
    filled = min(lanes, sizes[axis])

    def access(at: Affine, args: Sequence[int]) -> float:
        stride: Size = at.strides[axis]
        return (
            2 * filled if stride not in (0, 1) or any(varying[i] >> axis & 1 for i in args) else 1
        )

    step = 1 + sum(
        access(store.at, store.args)
        for store in nest.stores
        if "r" not in nest.roles or not store.combine
    )
    for value, bits in zip(nest.values, varying, strict=True):
        if value.kind == "load" and value.at:
            step += access(value.at, value.args)
        elif bits >> axis & 1:
            step += value.cost
    others = math.prod(sizes) // max(sizes[axis], 1)
    steps = -(-sizes[axis] // lanes) * others
    results = math.prod(size for size, role in zip(sizes, nest.roles, strict=True) if role != "r")
    ends = 0.0
    for store in nest.stores:
        if store.combine and "r" in nest.roles:
            step += 1
            across = 2 if store.onto else ACROSS_LANES  # a sum over blocks can keep its lanes
            ends += results * (across if nest.roles[axis] == "r" else access(store.at, ()) / filled)
    return steps * step + ends
