"""Cuts a kernel for a GPU: each task is a work-group, whose threads share the points of each nest.

What passes between a kernel's nests stays in the group's own memory, where it fits. Large matrix
products and scatters are kernels of their own, which are cut by their results.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from gorgo.graph.dims import Size, guess, never_negative, product
from gorgo.loopir.fuse_kernels import distinct_places, rows_of
from gorgo.loopir.ir import Kernel, Launch
from gorgo.loopir.loop_nest import Affine, Buffer, LoopNest
from gorgo.loopir.lower_contract import extent
from gorgo.loopir.nest_builder import strong_sides
from gorgo.schedule.tiling import BlockSize, Tiling, reduction_nest, row_size, with_fewest_rows

GROUP_POINTS = 1024  # in the largest nest of a group's block
GROUPS = 256  # so many keep a large GPU busy
ADJACENT = 32  # threads whose reads are merged, if their elements are adjacent too
MANY_RESULTS = 4096  # of a reduction, which then needs no partial sums
FEW_RESULTS, LONG_SUM = 64, 1 << 15  # a group for each result would leave most of a GPU idle
LEAST_TILED_POINTS = 1 << 13
LEAST_SPLIT_DEPTH = 128  # of each part, where a product's sums are split between groups
SCATTER_THREADS = 8192
MOST_OWNERS = 256


def power_of_two(least: int) -> int:
    """The first power of two from a number up."""
    return 1 << max(least - 1, 0).bit_length()


def scatters(nest: LoopNest) -> bool:
    """Whether where a nest writes depends on data."""
    return any(store.args for store in nest.stores)


def axes_of(nest: LoopNest, roles: str) -> list[int]:
    """The axes that have one of some roles."""
    return [axis for axis, role in enumerate(nest.roles) if role in roles]


def length_of(nest: LoopNest, axes: Iterable[int]) -> Size:
    """The number of points along some axes."""
    return product(nest.shape[axis] for axis in axes)


def independent_axes(nest: LoopNest) -> list[int]:
    """Axes along which threads may work at once, since they then add to different elements."""
    merging = [store.at for store in nest.stores if store.onto or store.args]

    def apart(axes: Sequence[int]) -> bool:
        shape = [nest.shape[axis] for axis in axes]
        return all(distinct_places(shape, [at.strides[axis] for axis in axes]) for at in merging)

    moving = [i for i in range(len(nest.shape)) if all(at.strides[i] != 0 for at in merging)]
    if apart(moving):
        return moving
    chosen: list[int] = []
    # A scatter has no barriers between its steps, so for it all of them must be apart, or none.
    for axis in () if scatters(nest) else sorted(moving, key=lambda i: -guess(nest.shape[i])):
        chosen += [axis] if apart([*chosen, axis]) else []
    return sorted(chosen)


@dataclass(eq=False)
class ScatterLaunch(Launch):
    """A scatter. Each thread reads all the indices, and writes only where it is the owner.

    That needs no atomic operation, and adds in one order on every run.
    """

    owners: int = 1  # a power of two

    @property
    def description(self) -> str:
        return f"scatter with {self.owners} owner(s)"


@dataclass(eq=False)
class GemmLaunch(Launch):
    """A matrix product. Each task is a tile of the result, for one of `splits` parts of the sums.

    A tile has `side` threads each way, each with `rows_each` by `columns_each` results. The parts'
    results lie one after another in the nest's buffer.
    """

    side: int = 1
    rows_each: int = 1
    columns_each: int = 1
    splits: int = 1
    in_library: bool = False  # the kernel then serves only the sizes that the library refuses

    @property
    def description(self) -> str:
        height, width = self.side * self.rows_each, self.side * self.columns_each
        return "product by cuBLAS" if self.in_library else f"product in tiles of {height}x{width}"


@dataclass(frozen=True)
class GpuScheduler:
    """How to cut kernels for groups of at most `threads`, with `shared_bytes` for their buffers.

    With `has_library`, plain products of matrices go whole to the device's library.
    """

    threads: int
    shared_bytes: int
    has_library: bool

    def arrange(self, nest: LoopNest) -> LoopNest:
        """A small product as a plain sum, and a reduction with its longer side to be cut."""
        order = "pr"
        if nest.is_product:
            if nest.points >= LEAST_TILED_POINTS:
                return nest.collapse()
            nest = replace(nest, roles="".join(r if r == "r" else "p" for r in nest.roles))
        elif extent(nest, "p") < FEW_RESULTS and extent(nest, "r") >= LONG_SUM:
            order = "rp"
        elif extent(nest, "p") < MANY_RESULTS:
            return nest
        return nest.with_axes(
            [i for role in order for i in axes_of(nest, role)]
        ).without_unit_axes()

    def schedule(self, kernel: Kernel, private: Set[Buffer]) -> list[Launch]:
        """A kernel's launch, and after it any that add up its tasks' partial sums."""
        if kernel.nests[0].is_product:
            launch, ends = self._tiling(kernel.nests[0])
        elif scatters(kernel.nests[0]):
            launch, ends = self._scattering(kernel.nests[0].collapse()), []
        else:
            own = [buffer for buffer in kernel.writes if buffer in private]
            launch, ends = self._by_rows(with_fewest_rows(kernel), own)
        small = [end for end in ends if end.points <= 8 * GROUP_POINTS or "p" not in end.roles]
        kernels = [Kernel(rows_of(end), [end]) for end in ends if end not in small]
        kernels += [Kernel((), small)] if small else []
        return [launch, *(last for end in kernels for last in self.schedule(end, set()))]

    def _by_rows(self, kernel: Kernel, own: Sequence[Buffer]) -> tuple[Launch, list[LoopNest]]:
        if not kernel.rows:
            local = self._fitting({buffer: buffer.size for buffer in own})
            return Launch((), [nest.collapse() for nest in kernel.nests], local=local), []
        grain = self._grain(kernel, own)
        local = self._fitting({b: row_size(kernel, b, grain.depth) * grain.most for b in own})
        cutting = Tiling(kernel, local, grain)
        return cutting.launch, cutting.carry_sums(GROUPS, fewest_rows=8)

    def _grain(self, kernel: Kernel, own: Sequence[Buffer]) -> BlockSize:
        heaviest = max(kernel.nests, key=lambda nest: nest.points)
        own_bytes = sum(guess(buffer.nbytes) for buffer in own)
        blocks = max(heaviest.points / GROUP_POINTS, own_bytes / self.shared_bytes, 1)
        counts = [guess(product(kernel.rows[: i + 1])) for i in range(len(kernel.rows))]
        depth = next((i + 1 for i, count in enumerate(counts) if count >= blocks), len(counts))
        wanted, length = int(counts[depth - 1] / blocks), kernel.rows[depth - 1]
        rows = max(power_of_two(wanted + 1) // 2, 1)
        strides = [load.at.strides[depth - 1 :] for load in heaviest.loads if load.at]
        if any(first == 1 and any(rest) for first, *rest in strides):  # it reads down the rows
            rows = max(rows, ADJACENT)
        if isinstance(length, int) and length <= max(rows, wanted):
            rows = length
        return BlockSize(depth, rows, rows)

    def _fitting(self, sizes: Mapping[Buffer, Size]) -> list[Buffer]:
        """Those of some buffers that go in a group's memory. The others stay in the arena."""
        room, chosen = self.shared_bytes, []
        for buffer, size in sizes.items():
            if isinstance(size, int) and (nbytes := size * buffer.dtype.itemsize + 16) <= room:
                room -= nbytes
                chosen.append(buffer)
        return chosen

    def _scattering(self, nest: LoopNest) -> Launch:
        parallel = independent_axes(nest)
        width = length_of(nest, parallel)
        steps = guess(length_of(nest, (i for i in range(len(nest.shape)) if i not in parallel)))
        targets = guess(nest.stores[0].buffer.size) // max(guess(width), 1)
        wanted = min(steps // 16, targets, SCATTER_THREADS // max(guess(width), 1), MOST_OWNERS)
        owners = power_of_two(wanted)
        return ScatterLaunch((owners * width,), [nest], self.threads, self.threads, owners=owners)

    def _tiling(self, nest: LoopNest) -> tuple[Launch, list[LoopNest]]:
        side = math.isqrt(self.threads)
        batch, rows, columns, depth = (length_of(nest, axes_of(nest, role)) for role in "pmnr")
        tall, wide = (min(4, power_of_two(-(-guess(n) // side))) for n in (rows, columns))
        across = [(n + k * side - 1) // (k * side) for n, k in ((rows, tall), (columns, wide))]
        tiles = batch * product(across)
        wanted = min(GROUPS // max(guess(tiles), 1), guess(depth) // LEAST_SPLIT_DEPTH)
        in_library = self.has_library and _is_plain(nest) and not any(strong_sides(nest))
        splits = 1 if in_library else max(wanted, 1)
        (store,), ends = nest.stores, []
        if splits > 1:
            assert store.combine is not None and store.at == Affine(0, store.at.strides)
            total = store.buffer
            parts = Buffer(total.dtype, splits * total.size)
            end = reduction_nest(
                (total.size, splits), parts, (1, total.size), total, 0, store.combine
            )
            ends = [replace(end, nodes=nest.nodes)]
            nest = replace(nest, stores=[store._replace(buffer=parts)])
        launch = GemmLaunch((splits, batch, *across), [nest], side=side, in_library=in_library)
        launch.rows_each, launch.columns_each, launch.splits = tall, wide, splits
        return launch, ends


def _is_plain(nest: LoopNest) -> bool:
    """Whether each operand is a batch of matrices, with adjacent rows or adjacent columns."""
    roles = nest.roles
    if sorted(roles) not in (sorted("mnr"), sorted("pmnr")):
        return False
    operands = (load.at.strides for load in nest.loads if load.at)
    for strides, pair in zip(operands, ("mr", "rn"), strict=True):
        near, far = sorted(map(roles.index, pair), key=lambda axis: bool(strides[axis] != 1))
        if strides[near] != 1 or not never_negative(strides[far] - nest.shape[near]):
            return False
    return True
