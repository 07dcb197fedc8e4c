"""Cuts a kernel for a processor: into blocks that stay in cache, whose loops run in SIMD lanes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from typing import Any

from gorgo.graph.dims import Shape, Size, guess, product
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
    LARGEST_BLOCK_BYTES,
    choose_block_size,
    live_bytes,
)
from gorgo.schedule.prefetch import add_prefetches
from gorgo.schedule.tiling import BlockSize, Tiling, reduction_nest, with_fewest_rows

TASKS = 16  # for a sum over rows, unless they would then be too long
MAX_LANE_BYTES = 32 * 1024  # of a sum over blocks that keeps its lanes apart


def schedule_kernel(kernel: Kernel, private: Set[Buffer], vector_bytes: int) -> list[Launch]:
    """A kernel's launch, and after it any that add up its tasks' partial sums."""
    own = [buffer for buffer in kernel.writes if buffer in private]
    kernel = with_fewest_rows(kernel)
    if not kernel.rows:
        choices = [vectorize(nest.collapse(), vector_bytes, {}) for nest in kernel.nests]
        cycles = sum(_cycles(nest, vector_bytes) for nest, _ in choices)
        return [Launch((), [nest for nest, _ in choices], local=own, cycles=cycles)]
    lanes = vector_bytes // max((buffer.dtype.itemsize for buffer in kernel.writes), default=8)
    grain = choose_block_size(kernel, own, lanes)
    options = [_InLanes(kernel, own, grain, vector_bytes, rows_last=False)]
    for turned in _across_rows(kernel, own, grain, lanes):
        options.append(_InLanes(kernel, own, turned, vector_bytes, rows_last=True))
    best = min(options, key=lambda option: option.cost)
    launch = best.launch
    ends = best.carry_sums(TASKS, 1 if any(nest.is_product for nest in launch.nests) else 16)
    for nests in (launch.before, launch.after):
        nests[:] = [vectorize(nest.collapse(), vector_bytes, {})[0] for nest in nests]
    add_prefetches(launch)
    if ends and all(guess(end.stores[0].buffer.size) <= BLOCK_POINTS for end in ends):
        kernels = [Kernel((), ends)]
    else:
        kernels = [Kernel(rows_of(end), [end]) for end in ends]
    return [
        launch,
        *(last for end in kernels for last in schedule_kernel(end, set(), vector_bytes)),
    ]


def _across_rows(
    kernel: Kernel, own: Sequence[Buffer], grain: BlockSize, lanes: int
) -> Iterator[BlockSize]:
    """Blocks of whole vectors of rows. With short rows, it may pay to run the lanes across them."""
    if any(nest.is_product for nest in kernel.nests):
        return
    for depth in range(1, grain.depth + 1):
        row_bytes = live_bytes(kernel, own) // max(1, guess(product(kernel.rows[:depth])))
        if (
            guess(kernel.rows[depth - 1]) >= lanes // 2
            and row_bytes * lanes <= LARGEST_BLOCK_BYTES
            and any(len(nest.shape) > depth for nest in kernel.nests)
        ):
            rows = max(lanes, grain.most // lanes * lanes if depth == grain.depth else 0)
            yield BlockSize(depth, rows, rows)


def _cycles(nest: LoopNest, vector_bytes: int) -> Size:
    lanes = (
        vector_bytes // nest.values[0].dtype.itemsize
        if nest.is_product
        else (nest.vector or (0, 1))[1]
    )
    return nest.work // (2 * lanes)


class _InLanes(Tiling):
    """A cutting whose nests have vector axes, and its `cost` in cycles."""

    def __init__(
        self,
        kernel: Kernel,
        own: Sequence[Buffer],
        grain: BlockSize,
        vector_bytes: int,
        rows_last: bool,
    ) -> None:
        self._vector_bytes, self.cost = vector_bytes, 0.0
        self._staged: dict[tuple[Buffer, Affine, Shape], Buffer] = {}
        super().__init__(kernel, own, grain, rows_last)
        blocks = guess(product(self.launch.rows)) / self.launch.block
        self.cost *= blocks * (1.15 if rows_last else 1)

    def _written(self, whole: LoopNest, part: LoopNest) -> list[LoopNest]:
        launch, nests = self.launch, []
        for nest in self._with_staging(part) if self._rows_last else [part]:
            nest, cost = vectorize(nest.collapse(), self._vector_bytes, {str(COUNT): launch.block})
            nests.append(nest)
            self.cost += cost + 10
        launch.cycles += _cycles(replace(whole, vector=nests[-1].vector), self._vector_bytes)
        return nests

    def _with_staging(self, nest: LoopNest) -> list[LoopNest]:
        """The nest, after copies that turn the rows of its operands into lanes."""
        copies = []

        def staged(access: Any, buffer: Buffer) -> Any:
            if isinstance(access, Store) or access.args or access.at.strides[0] in (0, 1):
                return access
            offset, strides = access.at
            axes = [axis for axis, stride in enumerate(strides) if stride != 0]
            shape = tuple(nest.shape[axis] for axis in axes)
            turned = (1, *(stride * self.launch.block for stride in c_strides(shape[1:])))
            key = (buffer, Affine(offset, tuple(strides[axis] for axis in axes)), shape)
            if key not in self._staged:
                self._staged[key] = Buffer(buffer.dtype, product(shape[1:]) * self.launch.block)
                self.launch.local.append(self._staged[key])
                copies.append(
                    copy_nest(shape, buffer, key[1], self._staged[key], Affine(0, turned))
                )
            by_axis = dict(zip(axes, turned, strict=True))
            at = Affine(0, tuple(by_axis.get(axis, 0) for axis in range(len(strides))))
            return access._replace(what=self._staged[key], at=at)

        fed = nest.map_accesses(staged)
        return [*copies, fed]

    def _summing_into(
        self, nest: LoopNest, store: Store, combine: Combine, part: Buffer, offset: Size
    ) -> Store:
        """A small sum along the vector axis keeps its lanes apart until the task ends."""
        launch, size = self.launch, store.buffer.size
        axis, lanes = nest.vector or (0, 0)
        across = lanes and nest.roles[axis] == "r" and part.dtype.kind != "b"
        if not across or not isinstance(size, int) or size * self._vector_bytes > MAX_LANE_BYTES:
            return super()._summing_into(nest, store, combine, part, offset)
        apart = Buffer(part.dtype, size * lanes)
        launch.local.append(apart)
        launch.before.append(fill_nest(apart, combine.identity, size * lanes))
        launch.after.append(reduction_nest((size, lanes), apart, (lanes, 1), part, offset, combine))
        at = Affine(store.at.offset * lanes, tuple(stride * lanes for stride in store.at.strides))
        return store._replace(buffer=apart, at=at, lanes=True)
