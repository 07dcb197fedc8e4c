"""Cuts each kernel into blocks of rows, and the blocks into tasks for threads.

Every choice here follows from shapes alone, so results have the same bits on any number of threads.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from typing import Any

from gorgo.compiler.fusion import private_buffers, rows_of
from gorgo.compiler.granularity import (
    BLOCK_POINTS,
    LARGEST_BLOCK_BYTES,
    Grain,
    grain_of,
    live_bytes,
)
from gorgo.compiler.nests import (
    Affine,
    Buffer,
    Combine,
    Nest,
    Store,
    Value,
    c_strides,
    copying,
    filling,
    pointed_at,
)
from gorgo.compiler.prefetching import add_prefetches
from gorgo.compiler.steps import COUNT, START, TASK, Call, Kernel, Launch, Plan, Step, row_index
from gorgo.compiler.vectorising import vectorised
from gorgo.graph.dims import Shape, Size, guess, product, size_max, size_min

TASKS = 16  # for a sum over rows, unless they would then be too long
MAX_CHUNK = 32  # blocks that are summed one after another
MAX_LANE_BYTES = 32 * 1024  # of a sum over blocks that keeps its lanes apart


def blocked(plan: Plan, vector_bytes: int) -> Plan:
    """The plan with each kernel, in its bodies too, as launches."""
    private = private_buffers(plan)
    steps: list[Step] = []
    for step in plan.steps:
        if isinstance(step, Call):
            step.plans = [blocked(body, vector_bytes) for body in step.plans]
        steps += _launches(step, private, vector_bytes) if isinstance(step, Kernel) else [step]
    return Plan(plan.arguments, steps, plan.results)


def _launches(kernel: Kernel, private: Set[Buffer], vector_bytes: int) -> list[Launch]:
    """A kernel's launch, and after it any that add up its tasks' partial sums."""
    own = [buffer for buffer in kernel.writes if buffer in private]
    kernel = _with_fewest_rows(kernel)
    if not kernel.rows:
        choices = [vectorised(nest.collapsed(), vector_bytes, {}) for nest in kernel.nests]
        cycles = sum(_cycles(nest, vector_bytes) for nest, _ in choices)
        return [Launch((), [nest for nest, _ in choices], local=own, cycles=cycles)]
    lanes = vector_bytes // max((buffer.dtype.itemsize for buffer in kernel.writes), default=8)
    grain = grain_of(kernel, own, lanes)
    options = [_Cutting(kernel, own, grain, vector_bytes, rows_last=False)]
    for turned in _across_rows(kernel, own, grain, lanes):
        options.append(_Cutting(kernel, own, turned, vector_bytes, rows_last=True))
    best = min(options, key=lambda option: option.cost)
    best.carry_sums()
    add_prefetches(best.launch)
    ends = [launch for end in best.ends for launch in _launches(end, set(), vector_bytes)]
    return [best.launch, *ends]


def _with_fewest_rows(kernel: Kernel) -> Kernel:
    rows, nests = kernel.rows, kernel.nests
    for axis in reversed(range(len(rows) - 1)):
        if all(nest.joinable(axis) for nest in nests):
            nests = [nest.joined(axis) for nest in nests]
            rows = nests[0].shape[: len(rows) - 1]
    return Kernel(rows, nests)


def _across_rows(
    kernel: Kernel, own: Sequence[Buffer], grain: Grain, lanes: int
) -> Iterator[Grain]:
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
            yield Grain(depth, rows, rows)


def _cycles(nest: Nest, vector_bytes: int) -> Size:
    lanes = (
        vector_bytes // nest.values[0].dtype.itemsize
        if nest.is_product
        else (nest.vector or (0, 1))[1]
    )
    return nest.work // (2 * lanes)


class _Cutting:
    """One way to cut a kernel. With `rows_last`, a block's own data has its rows adjacent."""

    def __init__(
        self,
        kernel: Kernel,
        own: Sequence[Buffer],
        grain: Grain,
        vector_bytes: int,
        rows_last: bool,
    ) -> None:
        depth, block, step = grain
        rows, length = kernel.rows[:depth], kernel.rows[depth - 1]
        if isinstance(length, int):
            block = step = min(block, length)
        self._depth, self._vector_bytes, self._rows_last = depth, vector_bytes, rows_last
        self._count: Size = block if isinstance(length, int) and length % block == 0 else COUNT
        self._known = {str(COUNT): block}
        self.launch = launch = Launch(rows, [], block, step)
        self.ends: list[Kernel] = []
        self._local = {buffer: self._local_for(buffer, kernel) for buffer in own}
        self._staged: dict[tuple[Buffer, Affine, Shape], Buffer] = {}
        launch.local += self._local.values()
        self._over_rows: list[bool] = []
        self.cost = 0.0
        for whole in kernel.nests:
            nest, over_rows = self._in_block(whole), whole.roles[0] == "r" and launch.blocks != 1
            if over_rows:
                nest.stores = [s._replace(onto=True) if s.combine else s for s in nest.stores]
            *copies, nest = self._with_staging(nest) if rows_last else [nest]
            for copy in copies:
                self._add(copy, over_rows=False)
            nest = self._add(nest, over_rows)
            launch.cycles = launch.cycles + _cycles(
                replace(whole, vector=nest.vector), vector_bytes
            )
        self.cost *= guess(product(rows)) / block * (1.15 if rows_last else 1)

    def _add(self, nest: Nest, over_rows: bool) -> Nest:
        nest, cost = vectorised(nest.collapsed(), self._vector_bytes, self._known)
        self.launch.nests.append(nest)
        self._over_rows.append(over_rows)
        self.cost += cost + 10
        return nest

    def _local_for(self, buffer: Buffer, kernel: Kernel) -> Buffer:
        at = next(at for nest in kernel.nests for used, at in nest.accesses() if used is buffer)
        return Buffer(buffer.dtype, at.strides[self._depth - 1] * self.launch.block)

    def _in_block(self, nest: Nest) -> Nest:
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
            return pointed_at(access, self._local[buffer])._replace(at=at, scales=scales)

        def shifted(at: Affine) -> Affine:
            offset = at.offset + sum(a * b for a, b in zip(at.strides, indices, strict=False))
            return Affine(offset, at.strides[last:])

        locals_ = set(self._local.values())
        nest = nest.rebuffered(localised)
        moved = nest.reindexed((self._count, *nest.shape[last + 1 :]), nest.roles[last:], shifted)

        def from_zero(access: Any, buffer: Buffer) -> Any:
            if buffer not in locals_:
                return access
            offset, strides = access.at
            return access._replace(at=Affine(offset - strides[0] * indices[-1], strides))

        return moved.rebuffered(from_zero)

    def _with_staging(self, nest: Nest) -> list[Nest]:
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
                copies.append(copying(shape, buffer, key[1], self._staged[key], Affine(0, turned)))
            by_axis = dict(zip(axes, turned, strict=True))
            at = Affine(0, tuple(by_axis.get(axis, 0) for axis in range(len(strides))))
            return access._replace(what=self._staged[key], at=at)

        fed = nest.rebuffered(staged)
        return [*copies, fed]

    def carry_sums(self) -> None:
        """Give each reduction over the rows a partial result for each task."""
        launch = self.launch
        if not any(self._over_rows):
            return
        heavy = any(nest.is_product for nest in launch.nests)
        least = 1 if heavy else -(-16 // launch.block)  # so that partial sums stay small
        launch.chunk = size_min(size_max((launch.blocks + TASKS - 1) // TASKS, least), MAX_CHUNK)
        ends: list[Nest] = []
        for nest, over_rows in zip(launch.nests, self._over_rows, strict=True):
            if over_rows:
                nest.stores = [
                    self._partial(nest, s, s.combine, ends) if s.combine else s for s in nest.stores
                ]
        for nests in (launch.before, launch.after):
            nests[:] = [vectorised(nest.collapsed(), self._vector_bytes, {})[0] for nest in nests]
        if all(guess(end.stores[0].buffer.size) <= BLOCK_POINTS for end in ends):
            self.ends = [Kernel((), ends)] if ends else []
        else:
            self.ends = [Kernel(rows_of(end), [end]) for end in ends]

    def _partial(self, nest: Nest, store: Store, combine: Combine, ends: list[Nest]) -> Store:
        launch, total = self.launch, store.buffer
        size, part = total.size, total
        offset: Size = 0
        if launch.tasks != 1:
            line = 64 // total.dtype.itemsize  # tasks on different threads share no cache line
            pitch = (size + line - 1) // line * line
            part, offset = Buffer(total.dtype, launch.tasks * pitch), TASK * pitch
            end = _reducing((size, launch.tasks), part, (1, pitch), total, 0, combine)
            ends.append(replace(end, nodes=nest.nodes).without_unit_axes())
        axis, lanes = nest.vector or (0, 0)
        across = lanes and nest.roles[axis] == "r" and total.dtype.kind != "b"
        if not across or not isinstance(size, int) or size * self._vector_bytes > MAX_LANE_BYTES:
            launch.before.append(filling(part, combine.identity, size, offset))
            return store._replace(
                buffer=part, at=Affine(store.at.offset + offset, store.at.strides)
            )
        apart = Buffer(total.dtype, size * lanes)
        launch.local.append(apart)
        launch.before.append(filling(apart, combine.identity, size * lanes))
        launch.after.append(_reducing((size, lanes), apart, (lanes, 1), part, offset, combine))
        at = Affine(store.at.offset * lanes, tuple(stride * lanes for stride in store.at.strides))
        return store._replace(buffer=apart, at=at, lanes=True)


def _reducing(
    shape: Shape, source: Buffer, strides: Shape, target: Buffer, offset: Size, combine: Combine
) -> Nest:
    """The nest that reduces each row of a matrix."""
    load = Value("load", source.dtype, source, at=Affine(0, strides))
    return Nest(shape, "pr", [load], [Store(target, Affine(offset, (1, 0)), 0, combine)])
