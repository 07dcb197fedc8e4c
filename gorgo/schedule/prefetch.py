"""Overlapping a kernel's memory traffic with its arithmetic.

A block's nests take turns: one streams rows in, the next computes on them in cache, and another
streams results out. While one computes, it can ask for what the others will need.
"""

from __future__ import annotations

from dataclasses import replace

from gorgo.graph.dims import names_in, substitute
from gorgo.loopir.ir import START, Launch
from gorgo.loopir.loop_nest import Affine, Buffer, LoopNest, Value

STREAMED_BYTES = 1 << 20  # a smaller array is likely to be in a core's own cache already


def add_prefetches(launch: Launch) -> None:
    """Give the busiest nest of each shape a prefetch of each stream that its fellows start."""
    seen: set[Buffer] = set(launch.local)
    nests = launch.nests
    for first, nest in enumerate(list(nests)):
        for buffer, at in nest.accesses():
            if buffer is None or buffer in seen:
                continue
            seen.add(buffer)
            fellows = [i for i, other in enumerate(nests) if i != first and _alike(nest, other)]
            if not fellows or not _streams(nest, buffer, at):
                continue
            host = max(fellows, key=lambda i: sum(value.cost for value in nests[i].values))
            offset = at.offset
            if host > first:  # this block's part has arrived by then, so ask for the next one's
                offset = substitute(offset, {str(START): START + launch.step})
            ahead = Value("prefetch", buffer.dtype, buffer, at=Affine(offset, at.strides), cost=0)
            nests[host] = replace(nests[host], values=[*nests[host].values, ahead])


def _alike(a: LoopNest, b: LoopNest) -> bool:
    """Whether two nests go through the same points, row after row."""
    same = a.shape == b.shape != () and a.vector == b.vector
    return same and "r" not in (a.roles[0], b.roles[0])


def _streams(nest: LoopNest, buffer: Buffer, at: Affine) -> bool:
    large = not isinstance(buffer.nbytes, int) or buffer.nbytes >= STREAMED_BYTES
    along = nest.vector is not None and at.strides[nest.vector[0]] == 1
    return large and along and str(START) in names_in(at.offset)
