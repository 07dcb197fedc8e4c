"""How many rows a kernel takes at a time: enough to run at speed, few enough to stay in cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from gorgo.graph.dims import guess, product, size_max
from gorgo.loopir.ir import Kernel
from gorgo.loopir.loop_nest import Buffer, LoopNest
from gorgo.loopir.lower_contract import extent
from gorgo.loopir.vectorize import transpose_axes
from gorgo.schedule.tiling import BlockSize

BLOCK_POINTS = 4096  # in a block's largest nest
BLOCK_BYTES = 32 * 1024  # of a block's own data, which should stay in the first-level cache
LARGEST_BLOCK_BYTES = 512 * 1024  # where matrix products or lanes of rows need more rows than that
LEAST_PRODUCT_POINTS = 1 << 17
MOST_PRODUCT_ROWS = 256


def live_bytes(kernel: Kernel, own: Sequence[Buffer]) -> int:
    """The most that a kernel's own buffers would hold at once, if it took all its rows together."""
    lives: dict[Buffer, list[int]] = {buffer: [] for buffer in own}
    for time, nest in enumerate(kernel.nests):
        for buffer in filter(lives.__contains__, (*nest.reads, *nest.writes)):
            lives[buffer].append(time)
    changes = [0] * (len(kernel.nests) + 1)
    for buffer, times in lives.items():
        changes[times[0]] += guess(buffer.nbytes)
        changes[times[-1] + 1] -= guess(buffer.nbytes)
    return max(itertools.accumulate(changes))


def _product_blocks(nest: LoopNest) -> float:
    """Into how many blocks to cut a matrix product. Each packs panels, so they cannot be short."""
    lead, batch = nest.roles.lstrip("p")[0], extent(nest, "p")
    length = extent(nest, lead)
    if lead != "m":
        rows = 256 if lead == "r" else 64
    elif batch >= 4:
        rows = min(length, MOST_PRODUCT_ROWS)
    else:
        rows = max(12, min(MOST_PRODUCT_ROWS, -(-length // 2), max(64, 8 * math.isqrt(length))))
    return min(batch * length / rows, nest.points / LEAST_PRODUCT_POINTS)


def _room(kernel: Kernel) -> int:
    """The bytes for a block of products. Each block reads all the weights, so many earn it more."""
    rights = (nest.values[1] for nest in kernel.nests if nest.is_product)
    weights = sum(guess(v.what.nbytes) for v in rights if v.at and v.at.strides[0] == 0)
    return min(max(weights // 4, LARGEST_BLOCK_BYTES), 2 * LARGEST_BLOCK_BYTES)


def choose_block_size(kernel: Kernel, own: Sequence[Buffer], lanes: int) -> BlockSize:
    """The blocks for a kernel, whose own buffers are `own`."""
    heaviest = max(kernel.nests, key=lambda nest: (nest.is_product, nest.points))
    if heaviest.is_product:
        blocks = max(_product_blocks(heaviest), live_bytes(kernel, own) / _room(kernel))
    else:
        blocks = max(heaviest.points / BLOCK_POINTS, live_bytes(kernel, own) / BLOCK_BYTES)
    counts = [guess(product(kernel.rows[: i + 1])) for i in range(len(kernel.rows))]
    depth = next((i + 1 for i, count in enumerate(counts) if count >= blocks), len(counts))
    wanted, length = max(1.0, counts[depth - 1] / max(blocks, 1e-9)), kernel.rows[depth - 1]
    if any(depth - 1 in (transpose_axes(nest) or ()) for nest in kernel.nests):
        wanted = max(wanted, lanes)  # a transpose goes by squares of vectors
    unit = lanes if wanted >= (4 if heaviest.is_product else 1) * lanes else 1
    if isinstance(length, int):
        most = _fixed_block(length, counts[depth - 1], wanted, unit)
        return BlockSize(depth, most, most)
    most = int(wanted) // unit * unit
    if not heaviest.is_product or most < 4:
        return BlockSize(depth, most, most)
    # Blocks are few, so they must be even in size and in number, whatever the length turns out.
    outer = product(kernel.rows[: depth - 1])
    multiple = 1 + outer - 2 * (outer // 2)
    parts = multiple * ((length + multiple * most - 1) // (multiple * most))
    return BlockSize(depth, most, size_max((length + parts - 1) // parts, max(1, most // 8)))


def _fixed_block(length: int, rows: int, wanted: float, unit: int) -> int:
    if wanted >= length * 0.8:
        return length
    # A block that divides the rows saves the code for a short one; whole vectors save masks.
    near = range(max(unit, int(wanted * 0.6) // unit * unit), int(wanted * 1.45) + 1, unit)
    even = [size for size in near if length % size == 0]
    even = [size for size in even if rows // size % 2 == 0 or rows // size > 16]
    if even:
        return min(even, key=lambda size: abs(math.log(size / wanted)))
    parts = 2 * max(1, round(length / wanted / 2))
    return -(-length // (parts * unit)) * unit if parts > 8 else -(-length // parts)
