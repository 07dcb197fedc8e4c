"""The register tile: a few rows by a few vectors of a matrix product, summed with explicit FMAs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gorgo.codegen.writer import Writer

FMA_LATENCY = 8  # independent sums that keep two FMA units busy
PANEL_LOAD = 3  # FMAs in the time that a vector takes to come from the second-level cache
STRONG_ROWS = 4  # at a time, which is enough to hide most of an FMA's latency


class Depth(NamedTuple):
    """One summed axis, as C: its length, and the operands' strides along it."""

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


def tile_cost(rows: int, vectors: int) -> float:
    """The time of one step of a tile, in FMAs: it is bound by them, by loads or by latency."""
    loads = max(1.15 * (rows + vectors), PANEL_LOAD * vectors)
    return max(rows * vectors, loads, FMA_LATENCY) + 0.37 * rows + 0.24 * vectors + 0.5


def most_rows(vectors: int, registers: int) -> int:
    """The tallest tile whose sums, right operand and one left element all stay in registers."""
    return min(14, (registers - vectors - 1) // vectors)


def tile_call(w: Writer, tile: Tile, left: str, right: str, result: str, onto: str) -> str:
    """A call that computes a tile, and adds it to the result's old value if `onto` is true."""
    arguments: dict[str, str] = {}

    def given(text: str) -> str:
        if text.strip("(-)").isdigit():
            return text
        return arguments.setdefault(text, f"n{len(arguments)}")

    depths = [Depth(*map(given, depth)) for depth in tile.depths]
    own = tile._replace(
        used_rows=given(tile.used_rows),
        used_columns=given(tile.used_columns),
        left_pitch=given(tile.left_pitch),
        result_pitch=given(tile.result_pitch),
        depths=depths,
    )
    name = _define(w, "tile", tile.type_, arguments.values(), _body(w, own))
    return f"{name}({', '.join([left, right, result, onto, *arguments])});"


def _define(w: Writer, kind: str, type_: str, sizes: Iterable[str], lines: list[str]) -> str:
    """The name of a function of two operands, a result, `onto` and some sizes."""
    parameters = [f"const {type_} *a", f"const {type_} *b", f"{type_} *c", "int onto"]
    parameters += [f"i64 {size}" for size in sizes]
    body = "\n".join("    " + line for line in lines)
    return w.function(kind, f"({', '.join(parameters)}) {{\n{body}\n}}")


def _loops(depths: Sequence[Depth]) -> tuple[list[str], str, str]:
    """The loops over the summed axes, and the left and the right operand's offsets within them."""
    numbered = list(enumerate(depths))
    loops = [f"for (i64 k{d} = 0; k{d} < {depth.length}; k{d}++)" for d, depth in numbered]
    left = " + ".join(f"k{d} * {depth.left}" for d, depth in numbered) or "0"
    right = " + ".join(f"k{d} * {depth.right}" for d, depth in numbered) or "0"
    return loops, left, right


def _body(w: Writer, tile: Tile) -> list[str]:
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
    loops, left, right = _loops(tile.depths)
    lines += [*loops, "{"]
    for j in vectors:
        lines.append(
            f"    {vector} b{j} = {access('load', f'b + {right} + {j * lanes}', j, tile.padded)};"
        )
    for i in rows:
        lines.append(f"    {vector} x{i} = gg_splat_{vector}(a{i}[{left}]);")
        lines += [f"    s{i}_{j} = gg_fma_{vector}(x{i}, b{j}, s{i}_{j});" for j in vectors]
    lines.append("}")
    if any(tile.strong):  # strong zeros can matter only where a sum is NaN
        lines += [
            f"{vector} probe = {' + '.join(f's{i}_{j}' for i in rows for j in vectors)};",
            f"if (GG_UNLIKELY(gg_any_{vector}(probe != probe))) {{",
            f"    {_strong_call(w, tile)}",
            "    return;",
            "}",
        ]
    adds, stores = [], []
    for i in rows:
        for j in vectors:
            tests = [f"{i} < {tile.used_rows}"] * (not fixed_rows and i > 0)
            tests += [f"{j * lanes} < {tile.used_columns}"] * (not fixed_columns and j > 0)
            guard = f"if ({' && '.join(tests)}) " * bool(tests)
            place = f"c + {i} * {tile.result_pitch} + {j * lanes}"
            adds.append(f"    {guard}s{i}_{j} += {access('load', place, j, False)};")
            stores.append(f"{guard}{access('store', place, j, False, f', s{i}_{j}')};")
    return [*lines, "if (onto) {", *adds, "}", *stores]


def _strong_call(w: Writer, tile: Tile) -> str:
    """A call that computes a tile again with strong zeros. One function serves every shape."""
    vector, lanes, rows = w.variant(tile.type_, tile.lanes), tile.lanes, range(STRONG_ROWS)
    depths = [Depth(f"length{d}", f"left{d}", f"right{d}") for d in range(len(tile.depths))]
    loops, left, right = _loops(depths)
    zero = f"({vector}){{0}}"
    x = f"gg_select_{vector}(y == 0, {zero}, x)" if tile.strong[1] else "x"
    y = f"gg_select_{vector}(x == 0, {zero}, y)" if tile.strong[0] else "y"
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
