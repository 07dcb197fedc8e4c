"""The GEMM microkernel: a register tile of a few rows by a few vectors, summed by explicit FMAs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gorgo.codegen.writer import Writer

SMALL_SIZE = 32  # a length or a pitch up to this is worth having as a constant
STRONG_ROWS = 4  # rows at a time in the strong-zero fallback, which hides most FMA latency


class Depth(NamedTuple):
    """One reduced (K) axis, as C expressions: its length, and each operand's stride along it."""

    length: str
    left: str
    right: str


class Tile(NamedTuple):
    """A tile's shape. Counts and strides are C, so each is a number or becomes an argument."""

    type_: str
    lanes: int
    rows: int
    vectors: int
    used_rows: str  # if fewer than `rows`, the last is computed again for the others
    used_columns: str
    padded: bool  # the right operand can be read past `used_columns`
    left_pitch: str
    result_pitch: str
    depths: Sequence[Depth]
    strong: tuple[bool, bool]  # whether a 0 on the left, or on the right, beats inf and NaN
    unrolled: bool  # which pays where the right operand's rows lie far apart


def call_microkernel(w: Writer, tile: Tile, left: str, right: str, result: str, onto: str) -> str:
    """Return a call that computes a tile, and accumulates into the result if `onto` is true."""
    arguments: dict[str, str] = {}

    def as_argument(text: str, most: float = math.inf) -> str:
        """A number above `most` is passed too, so that layers of all sizes share one function."""
        if (digits := text.strip("(-)")).isdigit() and int(digits) <= most:
            return text
        arguments[name := f"n{len(arguments)}"] = text
        return name

    *outer, last = tile.depths
    depths = [Depth(*(as_argument(text, SMALL_SIZE) for text in depth)) for depth in outer]
    depths.append(Depth(as_argument(last.length, SMALL_SIZE), *map(as_argument, last[1:])))
    own = tile._replace(
        used_rows=as_argument(tile.used_rows),
        used_columns=as_argument(tile.used_columns),
        left_pitch=as_argument(tile.left_pitch, SMALL_SIZE if tile.rows <= 6 else math.inf),
        result_pitch=as_argument(tile.result_pitch, SMALL_SIZE),
        depths=depths,
    )
    name = _define(w, "tile", tile.type_, arguments, _render_body(w, own))
    return f"{name}({', '.join([left, right, result, onto, *arguments.values()])});"


def _define(w: Writer, kind: str, type_: str, sizes: Iterable[str], lines: list[str]) -> str:
    """Define a function of two operands, a result, `onto` and `sizes`, and return its name."""
    parameters = [f"const {type_} *a", f"const {type_} *b", f"{type_} *c", "int onto"]
    parameters += [f"i64 {size}" for size in sizes]
    body = "\n".join("    " + line for line in lines)
    return w.function(kind, f"({', '.join(parameters)}) {{\n{body}\n}}")


def _render_loops(depths: Sequence[Depth]) -> tuple[list[str], str, str]:
    """The loops over the reduced axes, and the offsets of the two operands within them."""
    numbered = list(enumerate(depths))
    loops = [f"for (i64 k{d} = 0; k{d} < {depth.length}; k{d}++)" for d, depth in numbered]
    left = " + ".join(f"k{d} * {depth.left}" for d, depth in numbered) or "0"
    right = " + ".join(f"k{d} * {depth.right}" for d, depth in numbered) or "0"
    return loops, left, right


def _render_body(w: Writer, tile: Tile) -> list[str]:
    vector = w.variant(tile.type_, tile.lanes)
    rows, vectors, lanes = range(tile.rows), range(tile.vectors), tile.lanes
    fixed_rows, fixed_columns = tile.used_rows.isdigit(), tile.used_columns.isdigit()

    def access(action: str, place: str, j: int, whole: bool, value: str = "") -> str:
        left = f"gg_least({lanes}, {tile.used_columns} - {j * lanes})"
        if whole or (fixed_columns and int(tile.used_columns) >= (j + 1) * lanes):
            return f"gg_{action}_{vector}({place}{value})"
        return f"gg_{action}_n_{vector}({place}{value}, {left})"

    lines = [f"{vector} " + ", ".join(f"s{i}_{j} = {{0}}" for j in vectors) + ";" for i in rows]
    for i in rows:
        row = i if fixed_rows else f"gg_least({i}, {tile.used_rows} - 1)"
        lines.append(f"const {tile.type_} *a{i} = a + {row} * {tile.left_pitch};")
    loops, left, right = _render_loops(tile.depths)
    lines += [*loops[:-1], *["GG_UNROLL_BY_4"] * tile.unrolled, loops[-1], "{"]
    for j in vectors:
        lines.append(
            f"    {vector} b{j} = {access('load', f'b + {right} + {j * lanes}', j, tile.padded)};"
        )
    for i in rows:
        lines.append(f"    {tile.type_} x{i} = a{i}[{left}];")
        lines += [f"    s{i}_{j} = gg_axpy_{vector}(x{i}, b{j}, s{i}_{j});" for j in vectors]
    lines.append("}")
    if any(tile.strong):  # strong zeros can matter only where a sum is NaN
        lines += [
            f"{vector} probe = {' + '.join(f's{i}_{j}' for i in rows for j in vectors)};",
            f"if (GG_UNLIKELY(gg_has_nan_{vector}(probe))) {{",
            f"    {_call_strong_zero_kernel(w, tile)}",
            "    return;",
            "}",
        ]
    adds, stores = [], []
    for i in rows:
        for j in vectors:
            tests = [f"{i} < {tile.used_rows}"] if not fixed_rows and i > 0 else []
            tests += [f"{j * lanes} < {tile.used_columns}"] if not fixed_columns and j > 0 else []
            guard = f"if ({' && '.join(tests)}) " if tests else ""
            place = f"c + {i} * {tile.result_pitch} + {j * lanes}"
            adds.append(f"    {guard}s{i}_{j} += {access('load', place, j, False)};")
            stores.append(f"{guard}{access('store', place, j, False, f', s{i}_{j}')};")
    return [*lines, "if (onto) {", *adds, "}", *stores]


def _call_strong_zero_kernel(w: Writer, tile: Tile) -> str:
    """Return a call that recomputes a tile with strong zeros. One function serves every shape."""
    vector, lanes, rows = w.variant(tile.type_, tile.lanes), tile.lanes, range(STRONG_ROWS)
    depths = [Depth(f"length{d}", f"left{d}", f"right{d}") for d in range(len(tile.depths))]
    loops, left, right = _render_loops(depths)
    zero = f"({vector}){{0}}"
    x = f"gg_select_{vector}(gg_iszero_{vector}(y), {zero}, x)" if tile.strong[1] else "x"
    y = f"gg_select_{vector}(gg_iszero_{vector}(x), {zero}, y)" if tile.strong[0] else "y"
    lines = [
        f"for (i64 i = 0; i < rows; i += {STRONG_ROWS})",
        f"for (i64 j = 0; j < columns; j += {lanes}) {{",
        f"    const i64 count = gg_least({lanes}, columns - j);",
        f"    {vector} {', '.join(f's{i} = {{0}}' for i in rows)};",
        *(f"    {loop}" for loop in loops),
        "    {",
        f"        {vector} x, y = gg_load_n_{vector}(b + {right} + j, count);",
    ]
    for i in rows:
        lines += [
            f"        x = gg_splat_{vector}(a[gg_least(i + {i}, rows - 1) * pitch + {left}]);",
            f"        s{i} = gg_fma_{vector}({x}, {y}, s{i});",
        ]
    lines += [
        "    }",
        f"    const {vector} sums[] = {{{', '.join(f's{i}' for i in rows)}}};",
        f"    for (i64 k = 0; k < gg_least({STRONG_ROWS}, rows - i); k++) {{",
        f"        {tile.type_} *place = c + (i + k) * result_pitch + j;",
        f"        {vector} old = onto ? gg_load_n_{vector}(place, count) : {zero};",
        f"        gg_store_n_{vector}(place, sums[k] + old, count);",
        "    }",
        "}",
    ]
    sizes = {
        "rows": f"gg_least({tile.rows}, {tile.used_rows})",
        "columns": tile.used_columns,
        "pitch": tile.left_pitch,
        "result_pitch": tile.result_pitch,
    }
    for names, depth in zip(depths, tile.depths, strict=True):
        sizes.update(zip(names, depth, strict=True))
    name = _define(w, "strong_tile", tile.type_, sizes, lines)
    return f"{name}(a, b, c, onto, {', '.join(sizes.values())});"
