"""Transposing copies, which shuffle one square tile at a time in SIMD registers."""

from __future__ import annotations

from contextlib import ExitStack

from gorgo.codegen.writer import Writer, tag
from gorgo.graph.dtypes import DType
from gorgo.graph.estimates import guess
from gorgo.loopir.loop_nest import LoopNest


def write_transpose(w: Writer, nest: LoopNest, source_axis: int, target_axis: int) -> None:
    """Write a copy whose source is contiguous along one axis and whose target is along another."""
    (load,), (store,) = nest.values, nest.stores
    assert load.at is not None
    sizes = [nest.shape[target_axis], nest.shape[source_axis]]
    lanes = w.machine.lanes(load.dtype.itemsize)
    while lanes > 2 and lanes // 2 >= min(map(guess, sizes)):
        lanes //= 2
    transpose = _define_transpose(w, load.dtype, lanes)
    indices: list[str | None] = [None] * len(nest.shape)
    with ExitStack() as loops:
        for axis, size in enumerate(nest.shape):
            if axis not in (source_axis, target_axis):
                indices[axis] = i = w.fresh("x")
                loops.enter_context(w.block(f"for (i64 {i} = 0; {i} < {w.size(size)}; {i}++)"))
        source = f"&{w.operand(load.what)}[{w.position(load.at, indices)}]"
        target = f"&{w.operand(store.buffer)}[{w.position(store.at, indices)}]"
        pitches = w.size(load.at.strides[target_axis]), w.size(store.at.strides[source_axis])
        extents = ", ".join(map(w.size, sizes))
        w.line(f"{transpose}({source}, {pitches[0]}, {target}, {pitches[1]}, {extents});")


def _define_transpose(w: Writer, dtype: DType, lanes: int) -> str:
    """Define a C function that transposes a matrix, and return its name.

    Shuffles are cheapest within 16 bytes, so it transposes sub-tiles that wide and then swaps them.
    """
    type_, side = tag(dtype), min(lanes, 16 // dtype.itemsize)
    vector = w.variant(type_, lanes)
    rounds = _interleave(vector, lanes, side, 1)
    if side < lanes:
        rounds += "\n" + _interleave(vector, lanes, lanes // side, side)
    w.helper(f"""\
static GG_OUTLINED void transpose_{vector}(
    const {type_} *from, i64 from_pitch, {type_} *to, i64 to_pitch, i64 rows, i64 columns) {{
    for (i64 i = 0; i < rows; i += {lanes})
        for (i64 j = 0; j < columns; j += {lanes}) {{
            const i64 height = gg_least({lanes}, rows - i), width = gg_least({lanes}, columns - j);
            const {type_} *p = from + i * from_pitch + j;
            {type_} *q = to + j * to_pitch + i;
            {vector} v[{lanes}], u[{lanes}], edge[{lanes}];
            const int full = height == {lanes} && width == {lanes};
            i64 pitch = from_pitch;
            if (!full) {{
                for (int k = 0; k < {lanes}; k++)
                    edge[k] = gg_load_n_{vector}(p + gg_least(k, height - 1) * from_pitch, width);
                p = (const {type_} *)edge, pitch = {lanes};
            }}
            GG_UNROLL for (int k = 0; k < {lanes}; k++) v[k] = gg_load_{vector}(p + k * pitch);
{rounds}
            {type_} *out = full ? q : ({type_} *)edge;
            pitch = full ? to_pitch : {lanes};
            GG_UNROLL for (int k = 0; k < {lanes}; k++) gg_store_{vector}(out + k * pitch, v[k]);
            for (int k = 0; !full && k < width; k++)
                gg_store_n_{vector}(q + k * to_pitch, edge[k], height);
        }}
}}""")
    return f"transpose_{vector}"


def _interleave(vector: str, lanes: int, count: int, step: int) -> str:
    """C that transposes each tile of `count` rows by `count` lanes, which are `step` apart.

    It interleaves the first half of the rows with the second half, log2(count) times.
    """
    half = count // 2 * step
    places = [(lane, lane // step % count) for lane in range(lanes)]
    picks = [lane - (i + 1) // 2 * step + i % 2 * lanes for lane, i in places]
    low, high = (", ".join(str(start + pick) for pick in picks) for start in (0, half))
    return f"""\
            GG_UNROLL for (int round = 1; round < {count}; round *= 2) {{
                GG_UNROLL for (int k = 0; k < {lanes}; k++) {{
                    const int place = k / {step} % {count}, first = k - (place + 1) / 2 * {step};
                    const {vector} a = v[first], b = v[first + {half}];
                    u[k] = place % 2 ? GG_SHUFFLE({vector}, a, b, {high})
                                     : GG_SHUFFLE({vector}, a, b, {low});
                }}
                GG_UNROLL for (int k = 0; k < {lanes}; k++) v[k] = u[k];
            }}"""
