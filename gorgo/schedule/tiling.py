"""A kernel's nests in terms of one block of rows, with a partial sum for each task.

Every choice here follows from shapes alone, so results have the same bits on any number of threads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gorgo.graph.dims import Shape, Size, size_max, size_min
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

MAX_CHUNK = 32  # blocks that are summed one after another


class BlockSize(NamedTuple):
    """A block takes one index of `depth - 1` axes, and `step` (at most `most`) of the next."""

    depth: int
    most: int
    step: Size


def with_fewest_rows(kernel: Kernel) -> Kernel:
    """The kernel with those of its rows joined that all its nests can join."""
    rows, nests = kernel.rows, kernel.nests
    for axis in reversed(range(len(rows) - 1)):
        if all(nest.joinable(axis) for nest in nests):
            nests = [nest.joined(axis) for nest in nests]
            rows = nests[0].shape[: len(rows) - 1]
    return Kernel(rows, nests)


def row_size(kernel: Kernel, buffer: Buffer, depth: int) -> Size:
    """The elements of a kernel's own buffer that belong to one row."""
    at = next(at for nest in kernel.nests for used, at in nest.accesses() if used is buffer)
    return at.strides[depth - 1]


class Tiling:
    """One way to cut a kernel. The `own` buffers shrink to one block's part of them.

    With `rows_last`, that part has its rows adjacent.
    """

    def __init__(
        self, kernel: Kernel, own: Sequence[Buffer], grain: BlockSize, rows_last: bool = False
    ) -> None:
        depth, block, step = grain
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
            nest, over_rows = self._in_block(whole), whole.roles[0] == "r" and launch.blocks != 1
            if over_rows:
                nest.stores = [s._replace(onto=True) if s.combine else s for s in nest.stores]
            added = self._written(whole, nest)
            launch.nests += added
            self._over_rows += [False] * (len(added) - 1) + [over_rows]

    def _written(self, whole: LoopNest, part: LoopNest) -> list[LoopNest]:
        """A block's part of a nest as it will run, after any nests that prepare for it."""
        return [part.collapse()]

    def _in_block(self, nest: LoopNest) -> LoopNest:
        """The part of a nest that one block does."""
        last, block = self._depth - 1, self.launch.block
        indices = [*map(row_index, range(last)), 0 if self.launch.rows[last] == block else START]

        def localised(access: Any, buffer: Buffer) -> Any:
            if buffer not in self._local:
                return access
            offset, strides = access.at
            scale, step = (block, 1) if self._rows_last else (1, strides[last])
            inner = (stride * scale for stride in strides[last + 1 :])
            at = Affine(offset * scale, (*[0] * last, step, *inner))
            scales = tuple(own * scale for own in access.scales)
            return retarget(access, self._local[buffer])._replace(at=at, scales=scales)

        def shifted(at: Affine) -> Affine:
            offset = at.offset + sum(a * b for a, b in zip(at.strides, indices, strict=False))
            return Affine(offset, at.strides[last:])

        locals_ = set(self._local.values())
        nest = nest.map_accesses(localised)
        moved = nest.reindex((self._count, *nest.shape[last + 1 :]), nest.roles[last:], shifted)

        def from_zero(access: Any, buffer: Buffer) -> Any:
            if buffer not in locals_:
                return access
            offset, strides = access.at
            return access._replace(at=Affine(offset - strides[0] * indices[-1], strides))

        return moved.map_accesses(from_zero)

    def carry_sums(self, tasks: int, fewest_rows: int) -> list[LoopNest]:
        """Give each reduction over the rows a partial result for each of about `tasks` tasks.

        Returns the nests that then merge those. `fewest_rows` to a task keeps them small.
        """
        launch, ends = self.launch, list[LoopNest]()
        if any(self._over_rows):
            least = -(-fewest_rows // launch.block)
            launch.chunk = size_min(
                size_max((launch.blocks + tasks - 1) // tasks, least), MAX_CHUNK
            )
        for nest, over_rows in zip(launch.nests, self._over_rows, strict=True):
            if over_rows:
                nest.stores = [
                    self._partial(nest, s, s.combine, ends) if s.combine else s for s in nest.stores
                ]
        return ends

    def _partial(
        self, nest: LoopNest, store: Store, combine: Combine, ends: list[LoopNest]
    ) -> Store:
        launch, total = self.launch, store.buffer
        if launch.tasks == 1:
            return self._summing_into(nest, store, combine, total, 0)
        line = 64 // total.dtype.itemsize  # tasks on different threads share no cache line
        pitch = (total.size + line - 1) // line * line
        part = Buffer(total.dtype, launch.tasks * pitch)
        end = reduction_nest((total.size, launch.tasks), part, (1, pitch), total, 0, combine)
        ends.append(replace(end, nodes=nest.nodes).without_unit_axes())
        return self._summing_into(nest, store, combine, part, TASK * pitch)

    def _summing_into(
        self, nest: LoopNest, store: Store, combine: Combine, part: Buffer, offset: Size
    ) -> Store:
        """The store that leaves a task's partial result at an offset in a buffer."""
        self.launch.before.append(fill_nest(part, combine.identity, store.buffer.size, offset))
        return store._replace(buffer=part, at=Affine(store.at.offset + offset, store.at.strides))


def reduction_nest(
    shape: Shape, source: Buffer, strides: Shape, target: Buffer, offset: Size, combine: Combine
) -> LoopNest:
    """The nest that reduces each row of a matrix."""
    load = Value("load", source.dtype, source, at=Affine(0, strides))
    return LoopNest(shape, "pr", [load], [Store(target, Affine(offset, (1, 0)), 0, combine)])
