"""Software prefetching, which overlaps a kernel's memory traffic with its arithmetic.

A block's loop nests run in sequence: one streams rows in, the next computes on them in cache, and
another streams results out. The one that computes can prefetch for the others.
"""

from __future__ import annotations

from dataclasses import replace

from gorgo.graph.dims import names_in, substitute
from gorgo.loopir.ir import Launch
from gorgo.loopir.loop_nest import Affine, Buffer, LoopNest, Value
from gorgo.schedule.machine import Machine


def add_prefetches(launch: Launch, machine: Machine) -> None:
    """Insert prefetches for streamed buffers into the most compute-heavy nest of the same shape."""
    seen: set[Buffer] = set(launch.local)
    nests, grid = launch.nests, launch.grid
    start, step = grid.start(len(grid.axes) - 1), grid.axes[-1].step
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
            if not peers or not _is_streamed(nest, buffer, at, str(start), machine):
                continue
            host = max(peers, key=lambda i: sum(value.cost for value in nests[i].values))
            offset = at.offset
            if host > first:  # this block's data is loaded by then, so prefetch the next block's
                offset = substitute(offset, {str(start): start + step})
            prefetch = Value(
                "prefetch", buffer.dtype, buffer, at=Affine(offset, at.strides), cost=0
            )
            nests[host] = replace(nests[host], values=[*nests[host].values, prefetch])


def _same_iteration_space(a: LoopNest, b: LoopNest) -> bool:
    """Whether two loop nests have the same iteration space, and traverse it row by row."""
    same = a.shape == b.shape != () and a.vector == b.vector
    return same and "r" not in (a.roles[0], b.roles[0])


def _is_streamed(nest: LoopNest, buffer: Buffer, at: Affine, start: str, machine: Machine) -> bool:
    """Whether an access moves with the block, through more than two cores' caches would hold."""
    large = not isinstance(buffer.nbytes, int) or buffer.nbytes >= 2 * machine.l2_bytes
    along = nest.vector is not None and at.strides[nest.vector[0]] == 1
    return large and along and start in names_in(at.offset)
