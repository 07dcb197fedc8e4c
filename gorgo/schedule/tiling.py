"""Tiling: rewrites a kernel's loop nests for one block of rows, with partial results per task.

Every choice here follows from shapes alone, so results have the same bits on any number of threads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gorgo.graph.dims import Shape, Size, size_max, size_min
from gorgo.graph.leaves import CACHE_LINE
from gorgo.loopir.ir import COUNT, START, TASK, Kernel, Launch, row_index
from gorgo.loopir.loop_nest import (
    Affine,
    Buffer,
    Combine,
    LoopNest,
    Store,
    Value,
    fill_nest,
    retarget,
)

MAX_CHUNK = 32  # blocks that one task reduces sequentially


class BlockSize(NamedTuple):
    """A block takes one index of `depth - 1` axes, and `step` (at most `most`) of the next."""

    depth: int
    most: int
    step: Size


def collapse_rows(kernel: Kernel) -> Kernel:
    """Collapse adjacent row axes of a kernel wherever all of its loop nests allow it."""
    rows, nests = kernel.rows, kernel.nests
    for axis in reversed(range(len(rows) - 1)):
        if all(nest.joinable(axis) for nest in nests):
            nests = [nest.joined(axis) for nest in nests]
            rows = nests[0].shape[: len(rows) - 1]
    return Kernel(rows, nests)


def row_size(kernel: Kernel, buffer: Buffer, depth: int) -> Size:
    """The number of elements in one row of a kernel's private buffer."""
    at = next(at for nest in kernel.nests for used, at in nest.accesses() if used is buffer)
    return at.strides[depth - 1]


class Tiling:
    """One tiling of a kernel. Its private buffers, `own`, shrink to the size of one block.

    With `rows_last`, they are stored transposed, so that the row axis is contiguous.
    """

    def __init__(
        self, kernel: Kernel, own: Sequence[Buffer], block_size: BlockSize, rows_last: bool = False
    ) -> None:
        depth, block, step = block_size
        rows, length = kernel.rows[:depth], kernel.rows[depth - 1]
        if isinstance(length, int):
            block = step = min(block, length)
        self._depth, self._rows_last = depth, rows_last
        self._count: Size = block if isinstance(length, int) and length % block == 0 else COUNT
        self.launch = launch = Launch(rows, [], block, step)
        self._local = {b: Buffer(b.dtype, row_size(kernel, b, depth) * block) for b in own}
        launch.local += self._local.values()
        self._over_rows: list[bool] = []
        for whole in kernel.nests:
            nest, over_rows = (
                self._restrict_to_block(whole),
                whole.roles[0] == "r" and launch.blocks != 1,
            )
            if over_rows:
                nest.stores = [s._replace(onto=True) if s.combine else s for s in nest.stores]
            added = self._finish_nest(whole, nest)
            launch.nests += added
            self._over_rows += [False] * (len(added) - 1) + [over_rows]

    def _finish_nest(self, whole: LoopNest, part: LoopNest) -> list[LoopNest]:
        """Return a block's part of a nest in its final form, after any nests that stage data."""
        return [part.collapse()]

    def _restrict_to_block(self, nest: LoopNest) -> LoopNest:
        """Restrict a loop nest to one block."""
        last, block = self._depth - 1, self.launch.block
        indices = [*map(row_index, range(last)), 0 if self.launch.rows[last] == block else START]

        def localize(access: Any, buffer: Buffer) -> Any:
            if buffer not in self._local:
                return access
            offset, strides = access.at
            scale, step = (block, 1) if self._rows_last else (1, strides[last])
            inner = (stride * scale for stride in strides[last + 1 :])
            at = Affine(offset * scale, (*[0] * last, step, *inner))
            scales = tuple(own * scale for own in access.scales)
            return retarget(access, self._local[buffer])._replace(at=at, scales=scales)

        def shift(at: Affine) -> Affine:
            offset = at.offset + sum(a * b for a, b in zip(at.strides, indices, strict=False))
            return Affine(offset, at.strides[last:])

        locals_ = set(self._local.values())
        nest = nest.map_accesses(localize)
        moved = nest.reindex((self._count, *nest.shape[last + 1 :]), nest.roles[last:], shift)

        def rebase(access: Any, buffer: Buffer) -> Any:
            if buffer not in locals_:
                return access
            offset, strides = access.at
            return access._replace(at=Affine(offset - strides[0] * indices[-1], strides))

        return moved.map_accesses(rebase)

    def split_reductions(self, tasks: int, min_rows: int) -> list[LoopNest]:
        """Split each reduction over the rows into partial results for about `tasks` tasks.

        Returns the loop nests that merge them. Each task takes at least `min_rows` rows, which
        limits the memory for partial results.
        """
        launch, merges = self.launch, list[LoopNest]()
        if any(self._over_rows):
            least = -(-min_rows // launch.block)
            launch.chunk = size_min(
                size_max((launch.blocks + tasks - 1) // tasks, least), MAX_CHUNK
            )
        for nest, over_rows in zip(launch.nests, self._over_rows, strict=True):
            if over_rows:
                nest.stores = [
                    self._split_store(nest, s, s.combine, merges) if s.combine else s
                    for s in nest.stores
                ]
        return merges

    def _split_store(
        self, nest: LoopNest, store: Store, combine: Combine, merges: list[LoopNest]
    ) -> Store:
        launch, total = self.launch, store.buffer
        if launch.tasks == 1:
            return self._redirect_store(nest, store, combine, total, 0)
        line = CACHE_LINE // total.dtype.itemsize  # padding avoids false sharing between tasks
        pitch = (total.size + line - 1) // line * line
        part = Buffer(total.dtype, launch.tasks * pitch)
        merge = reduction_nest((total.size, launch.tasks), part, (1, pitch), total, 0, combine)
        merges.append(replace(merge, nodes=nest.nodes).without_unit_axes())
        return self._redirect_store(nest, store, combine, part, TASK * pitch)

    def _redirect_store(
        self, nest: LoopNest, store: Store, combine: Combine, part: Buffer, offset: Size
    ) -> Store:
        """Redirect a store to a task's partial result, which lies at an offset in `part`."""
        self.launch.before.append(fill_nest(part, combine.identity, store.buffer.size, offset))
        return store._replace(buffer=part, at=Affine(store.at.offset + offset, store.at.strides))


def reduction_nest(
    shape: Shape, source: Buffer, strides: Shape, target: Buffer, offset: Size, combine: Combine
) -> LoopNest:
    """Build the loop nest that reduces each row of a matrix."""
    load = Value("load", source.dtype, source, at=Affine(0, strides))
    return LoopNest(shape, "pr", [load], [Store(target, Affine(offset, (1, 0)), 0, combine)])
