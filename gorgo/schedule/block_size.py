"""Chooses how many rows a block has: enough to run at speed, few enough to stay in cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from gorgo.graph.dims import product, size_max
from gorgo.graph.estimates import guess
from gorgo.loopir.ir import Kernel
from gorgo.loopir.loop_nest import Buffer, LoopNest
from gorgo.loopir.lower_contract import extent
from gorgo.loopir.vectorize import transpose_axes
from gorgo.schedule.tiling import BlockSize

BLOCK_POINTS = 4096  # iterations of a block's largest loop nest
BLOCK_BYTES = 32 * 1024  # of a block's private buffers, which should stay in the L1 cache
MAX_BLOCK_BYTES = 512 * 1024  # for GEMMs, or vectorising across rows, which need more rows
MIN_GEMM_POINTS = 1 << 17  # multiply-adds in one block of a GEMM
MAX_GEMM_ROWS = 256  # in one block of a GEMM


def live_bytes(kernel: Kernel, own: Sequence[Buffer]) -> int:
    """The peak live bytes of a kernel's private buffers, if it ran all its rows as one block."""
    lives: dict[Buffer, list[int]] = {buffer: [] for buffer in own}
    for time, nest in enumerate(kernel.nests):
        for buffer in filter(lives.__contains__, (*nest.reads, *nest.writes)):
            lives[buffer].append(time)
    changes = [0] * (len(kernel.nests) + 1)
    for buffer, times in lives.items():
        changes[times[0]] += guess(buffer.nbytes)
        changes[times[-1] + 1] -= guess(buffer.nbytes)
    return max(itertools.accumulate(changes))


def _count_gemm_blocks(nest: LoopNest) -> float:
    """The number of blocks for a GEMM. Each block packs panels, so blocks must not be short."""
    lead, batch = nest.roles.lstrip("p")[0], extent(nest, "p")
    length = extent(nest, lead)
    if lead != "m":
        rows = 256 if lead == "r" else 64
    elif batch >= 4:
        rows = min(length, MAX_GEMM_ROWS)
    else:
        rows = max(12, min(MAX_GEMM_ROWS, -(-length // 2), max(64, 8 * math.isqrt(length))))
    return min(batch * length / rows, nest.points / MIN_GEMM_POINTS)


def _gemm_cache_budget(kernel: Kernel) -> int:
    """The cache budget of a GEMM block. It grows with the weights, which each block reads."""
    rights = (nest.values[1] for nest in kernel.nests if nest.is_product)
    weights = sum(guess(v.what.nbytes) for v in rights if v.at and v.at.strides[0] == 0)
    return min(max(weights // 4, MAX_BLOCK_BYTES), 2 * MAX_BLOCK_BYTES)


def choose_block_size(kernel: Kernel, own: Sequence[Buffer], lanes: int) -> BlockSize:
    """Choose the block size for a kernel whose private buffers are `own`."""
    heaviest = max(kernel.nests, key=lambda nest: (nest.is_product, nest.points))
    if heaviest.is_product:
        blocks = max(
            _count_gemm_blocks(heaviest), live_bytes(kernel, own) / _gemm_cache_budget(kernel)
        )
    else:
        blocks = max(heaviest.points / BLOCK_POINTS, live_bytes(kernel, own) / BLOCK_BYTES)
    counts = [guess(product(kernel.rows[: i + 1])) for i in range(len(kernel.rows))]
    depth = next((i + 1 for i, count in enumerate(counts) if count >= blocks), len(counts))
    wanted, length = max(1.0, counts[depth - 1] / max(blocks, 1e-9)), kernel.rows[depth - 1]
    if any(depth - 1 in (transpose_axes(nest) or ()) for nest in kernel.nests):
        wanted = max(wanted, lanes)  # a transpose works on tiles of lanes x lanes elements
    unit = lanes if wanted >= (4 if heaviest.is_product else 1) * lanes else 1
    if isinstance(length, int):
        most = _choose_static_block(length, counts[depth - 1], wanted, unit)
        return BlockSize(depth, most, most)
    most = int(wanted) // unit * unit
    if not heaviest.is_product or most < 4:
        return BlockSize(depth, most, most)
    # There are few blocks, so balance their sizes and make their number even at any length.
    outer = product(kernel.rows[: depth - 1])
    multiple = 1 + outer - 2 * (outer // 2)
    parts = multiple * ((length + multiple * most - 1) // (multiple * most))
    return BlockSize(depth, most, size_max((length + parts - 1) // parts, max(1, most // 8)))


def _choose_static_block(length: int, rows: int, wanted: float, unit: int) -> int:
    if wanted >= length * 0.8:
        return length
    # A size that divides the rows needs no remainder block, and whole vectors need no masks.
    near = range(max(unit, int(wanted * 0.6) // unit * unit), int(wanted * 1.45) + 1, unit)
    even = [size for size in near if length % size == 0]
    even = [size for size in even if rows // size % 2 == 0 or rows // size > 16]
    if even:
        return min(even, key=lambda size: abs(math.log(size / wanted)))
    parts = 2 * max(1, round(length / wanted / 2))
    return -(-length // (parts * unit)) * unit if parts > 8 else -(-length // parts)
