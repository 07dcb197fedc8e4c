"""Copies that transpose, a square of vectors at a time."""

from __future__ import annotations

from contextlib import ExitStack

from gorgo.codegen.writer import Writer, tag
from gorgo.compiler.nests import Nest
from gorgo.graph.dims import guess


def write_turning(w: Writer, nest: Nest, source_axis: int, target_axis: int) -> None:
    """Write a copy whose source is contiguous along one axis and whose target is along another."""
    (load,), (store,) = nest.values, nest.stores
    assert load.at is not None
    sizes = [nest.shape[target_axis], nest.shape[source_axis]]
    lanes = w.vector_bytes // load.dtype.itemsize
    while lanes > 2 and lanes // 2 >= min(map(guess, sizes)):
        lanes //= 2
    turn = _turn(w, tag(load.dtype), lanes)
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
        w.line(f"{turn}({source}, {pitches[0]}, {target}, {pitches[1]}, {extents});")


def _turn(w: Writer, type_: str, lanes: int) -> str:
    """A function that transposes a matrix. Interleaving rows log2(lanes) times turns a square."""
    vector, half = w.variant(type_, lanes), lanes // 2
    low, high = (
        ", ".join(f"{start + i}, {lanes + start + i}" for i in range(half)) for start in (0, half)
    )
    w.helper(f"""\
static GG_OUTLINED void turn_{vector}(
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
            GG_UNROLL for (int round = 1; round < {lanes}; round *= 2) {{
                GG_UNROLL for (int k = 0; k < {half}; k++) {{
                    u[2 * k] = GG_SHUFFLE({vector}, v[k], v[k + {half}], {low});
                    u[2 * k + 1] = GG_SHUFFLE({vector}, v[k], v[k + {half}], {high});
                }}
                GG_UNROLL for (int k = 0; k < {lanes}; k++) v[k] = u[k];
            }}
            {type_} *out = full ? q : ({type_} *)edge;
            pitch = full ? to_pitch : {lanes};
            GG_UNROLL for (int k = 0; k < {lanes}; k++) gg_store_{vector}(out + k * pitch, v[k]);
            for (int k = 0; !full && k < width; k++)
                gg_store_n_{vector}(q + k * to_pitch, edge[k], height);
        }}
}}""")
    return f"turn_{vector}"
