"""Software prefetching, which overlaps a kernel's memory traffic with its arithmetic.

A block's loop nests run in sequence: one streams rows in, the next computes on them in cache, and
another streams results out. The one that computes can prefetch for the others.
"""

from __future__ import annotations

from dataclasses import replace

from gorgo.graph.dims import names_in, substitute
from gorgo.loopir.ir import START, Launch
from gorgo.loopir.loop_nest import Affine, Buffer, LoopNest, Value

STREAMED_BYTES = 1 << 20  # a smaller array is likely to be in a core's own cache already


def add_prefetches(launch: Launch) -> None:
    """Insert prefetches for streamed buffers into the most compute-heavy nest of the same shape."""
    seen: set[Buffer] = set(launch.local)
    nests = launch.nests
    for first, nest in enumerate(list(nests)):
        for buffer, at in nest.accesses():
            if buffer is None or buffer in seen:
                continue
            seen.add(buffer)
            peers = [
                i
                for i, other in enumerate(nests)
                if i != first and _same_iteration_space(nest, other)
            ]
            if not peers or not _is_streamed(nest, buffer, at):
                continue
            host = max(peers, key=lambda i: sum(value.cost for value in nests[i].values))
            offset = at.offset
            if host > first:  # this block's data is loaded by then, so prefetch the next block's
                offset = substitute(offset, {str(START): START + launch.step})
            prefetch = Value(
                "prefetch", buffer.dtype, buffer, at=Affine(offset, at.strides), cost=0
            )
            nests[host] = replace(nests[host], values=[*nests[host].values, prefetch])


def _same_iteration_space(a: LoopNest, b: LoopNest) -> bool:
    """Whether two loop nests have the same iteration space, and traverse it row by row."""
    same = a.shape == b.shape != () and a.vector == b.vector
    return same and "r" not in (a.roles[0], b.roles[0])


def _is_streamed(nest: LoopNest, buffer: Buffer, at: Affine) -> bool:
    large = not isinstance(buffer.nbytes, int) or buffer.nbytes >= STREAMED_BYTES
    along = nest.vector is not None and at.strides[nest.vector[0]] == 1
    return large and along and str(START) in names_in(at.offset)
