"""How a nest goes through memory: what varies along each axis, and whether it transposes."""

from __future__ import annotations

from collections.abc import Sequence

from gorgo.graph.estimates import guess
from gorgo.loopir.loop_nest import LoopNest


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
    """The widest element that varies along an axis, which sets the lanes; 0 if none does."""
    pairs = zip(nest.values, varying, strict=True)
    dtypes = [v.dtype for v, bits in pairs if bits >> axis & 1 and v.kind != "prefetch"]
    dtypes += [store.buffer.dtype for store in nest.stores]
    if any(
        s.combine and s.combine.across == "hprod" and s.buffer.dtype.kind == "c"
        for s in nest.stores
    ):
        return 0  # the identity, 1 + 0i, would turn an infinite part into NaN in an idle lane
    return max((dtype.itemsize for dtype in dtypes), default=0)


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
