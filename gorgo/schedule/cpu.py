"""Schedules a kernel for a CPU: tiles it into blocks that fit in cache and vectorises its loops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from typing import Any

from gorgo.graph.dims import Shape, Size, product
from gorgo.graph.estimates import guess
from gorgo.loopir.fuse_kernels import rows_of
from gorgo.loopir.ir import COUNT, Kernel, Launch
from gorgo.loopir.loop_nest import (
    Affine,
    Buffer,
    Combine,
    LoopNest,
    Store,
    c_strides,
    copy_nest,
    fill_nest,
)
from gorgo.loopir.vectorize import vectorize
from gorgo.schedule.block_size import (
    BLOCK_POINTS,
    MAX_BLOCK_BYTES,
    choose_block_size,
    live_bytes,
)
from gorgo.schedule.prefetch import add_prefetches
from gorgo.schedule.tiling import BlockSize, Tiling, collapse_rows, reduction_nest

TASKS = 16  # in a reduction over rows, unless each would then exceed MAX_CHUNK blocks
MAX_LANE_BYTES = 32 * 1024  # of the per-lane accumulators of a reduction over blocks
MIN_TASK_ROWS = 16  # in a reduction with no GEMM, so that the partial results stay small
NEST_CYCLES = 10  # the fixed cost of entering a loop nest
ROWS_LAST_PENALTY = 1.15  # a factor on the cost of vectorising across rows


def schedule_kernel(kernel: Kernel, private: Set[Buffer], vector_bytes: int) -> list[Launch]:
    """Return a kernel's launch, followed by any launches that merge its tasks' partial results."""
    own = [buffer for buffer in kernel.writes if buffer in private]
    kernel = collapse_rows(kernel)
    if not kernel.rows:
        choices = [vectorize(nest.collapse(), vector_bytes, {}) for nest in kernel.nests]
        cycles = sum(_count_cycles(nest, vector_bytes) for nest, _ in choices)
        return [Launch((), [nest for nest, _ in choices], local=own, cycles=cycles)]
    lanes = vector_bytes // max((buffer.dtype.itemsize for buffer in kernel.writes), default=8)
    block_size = choose_block_size(kernel, own, lanes)
    options = [_VectorTiling(kernel, own, block_size, vector_bytes, rows_last=False)]
    for across in _block_sizes_across_rows(kernel, own, block_size, lanes):
        options.append(_VectorTiling(kernel, own, across, vector_bytes, rows_last=True))
    best = min(options, key=lambda option: option.cost)
    launch = best.launch
    min_rows = 1 if any(nest.is_product for nest in launch.nests) else MIN_TASK_ROWS
    merges = best.split_reductions(TASKS, min_rows)
    for nests in (launch.before, launch.after):
        nests[:] = [vectorize(nest.collapse(), vector_bytes, {})[0] for nest in nests]
    add_prefetches(launch)
    if merges and all(guess(merge.stores[0].buffer.size) <= BLOCK_POINTS for merge in merges):
        kernels = [Kernel((), merges)]
    else:
        kernels = [Kernel(rows_of(merge), [merge]) for merge in merges]
    return [
        launch,
        *(last for merge in kernels for last in schedule_kernel(merge, set(), vector_bytes)),
    ]


def _block_sizes_across_rows(
    kernel: Kernel, own: Sequence[Buffer], block_size: BlockSize, lanes: int
) -> Iterator[BlockSize]:
    """Block sizes for vectorising across rows (the outer loop), which can pay for short rows."""
    if any(nest.is_product for nest in kernel.nests):
        return
    for depth in range(1, block_size.depth + 1):
        row_bytes = live_bytes(kernel, own) // max(1, guess(product(kernel.rows[:depth])))
        if (
            guess(kernel.rows[depth - 1]) >= lanes // 2
            and row_bytes * lanes <= MAX_BLOCK_BYTES
            and any(len(nest.shape) > depth for nest in kernel.nests)
        ):
            rows = max(lanes, block_size.most // lanes * lanes if depth == block_size.depth else 0)
            yield BlockSize(depth, rows, rows)


def _count_cycles(nest: LoopNest, vector_bytes: int) -> Size:
    lanes = (
        vector_bytes // nest.values[0].dtype.itemsize
        if nest.is_product
        else (nest.vector or (0, 1))[1]
    )
    return nest.work // (2 * lanes)


class _VectorTiling(Tiling):
    """A tiling whose loop nests are vectorised, with its estimated `cost` in cycles."""

    def __init__(
        self,
        kernel: Kernel,
        own: Sequence[Buffer],
        block_size: BlockSize,
        vector_bytes: int,
        rows_last: bool,
    ) -> None:
        self._vector_bytes, self.cost = vector_bytes, 0.0
        self._staged: dict[tuple[Buffer, Affine, Shape], Buffer] = {}
        super().__init__(kernel, own, block_size, rows_last)
        blocks = guess(product(self.launch.rows)) / self.launch.block
        self.cost *= blocks * (ROWS_LAST_PENALTY if rows_last else 1)

    def _finish_nest(self, whole: LoopNest, part: LoopNest) -> list[LoopNest]:
        launch, nests = self.launch, []
        for nest in self._stage_operands(part) if self._rows_last else [part]:
            nest, cost = vectorize(nest.collapse(), self._vector_bytes, {str(COUNT): launch.block})
            nests.append(nest)
            self.cost += cost + NEST_CYCLES
        launch.cycles += _count_cycles(replace(whole, vector=nests[-1].vector), self._vector_bytes)
        return nests

    def _stage_operands(self, nest: LoopNest) -> list[LoopNest]:
        """Return copies that transpose the operands so that rows are contiguous, then the nest."""
        copies = []

        def stage(access: Any, buffer: Buffer) -> Any:
            if isinstance(access, Store) or access.args or access.at.strides[0] in (0, 1):
                return access
            offset, strides = access.at
            axes = [axis for axis, stride in enumerate(strides) if stride != 0]
            shape = tuple(nest.shape[axis] for axis in axes)
            transposed = (1, *(stride * self.launch.block for stride in c_strides(shape[1:])))
            key = (buffer, Affine(offset, tuple(strides[axis] for axis in axes)), shape)
            if key not in self._staged:
                self._staged[key] = Buffer(buffer.dtype, product(shape[1:]) * self.launch.block)
                self.launch.local.append(self._staged[key])
                copies.append(
                    copy_nest(shape, buffer, key[1], self._staged[key], Affine(0, transposed))
                )
            by_axis = dict(zip(axes, transposed, strict=True))
            at = Affine(0, tuple(by_axis.get(axis, 0) for axis in range(len(strides))))
            return access._replace(what=self._staged[key], at=at)

        rewired = nest.map_accesses(stage)
        return [*copies, rewired]

    def _redirect_store(
        self, nest: LoopNest, store: Store, combine: Combine, part: Buffer, offset: Size
    ) -> Store:
        """A small reduction along the vector axis keeps an accumulator per lane in each task."""
        launch, size = self.launch, store.buffer.size
        axis, lanes = nest.vector or (0, 0)
        across = lanes and nest.roles[axis] == "r" and part.dtype.kind != "b"
        if not across or not isinstance(size, int) or size * self._vector_bytes > MAX_LANE_BYTES:
            return super()._redirect_store(nest, store, combine, part, offset)
        accs = Buffer(part.dtype, size * lanes)
        launch.local.append(accs)
        launch.before.append(fill_nest(accs, combine.identity, size * lanes))
        launch.after.append(reduction_nest((size, lanes), accs, (lanes, 1), part, offset, combine))
        at = Affine(store.at.offset * lanes, tuple(stride * lanes for stride in store.at.strides))
        return store._replace(buffer=accs, at=at, lanes=True)
