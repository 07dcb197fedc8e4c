"""The register tile: a few rows by a few vectors of a matrix product, summed with explicit FMAs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gorgo.codegen.writer import Writer

FMA_LATENCY = 8  # independent sums that keep two FMA units busy
PANEL_LOAD = 3  # FMAs in the time that a vector takes to come from the second-level cache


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
    body = "\n".join("    " + line for line in _body(own, w.variant(tile.type_, tile.lanes)))
    type_ = tile.type_
    parameters = [f"const {type_} *a", f"const {type_} *b", f"{type_} *c", "int onto"]
    parameters += [f"i64 {parameter}" for parameter in arguments.values()]
    name = w.function("tile", f"({', '.join(parameters)}) {{\n{body}\n}}")
    return f"{name}({', '.join([left, right, result, onto, *arguments])});"


def _body(tile: Tile, vector: str) -> list[str]:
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
    depths = list(enumerate(tile.depths))
    loops = [f"for (i64 k{d} = 0; k{d} < {depth.length}; k{d}++)" for d, depth in depths]
    left = " + ".join(f"k{d} * {depth.left}" for d, depth in depths) or "0"
    right = " + ".join(f"k{d} * {depth.right}" for d, depth in depths) or "0"
    lines += [*loops, "{"]
    for j in vectors:
        lines.append(
            f"    {vector} b{j} = {access('load', f'b + {right} + {j * lanes}', j, tile.padded)};"
        )
    for i in rows:
        lines.append(f"    {vector} x{i} = gg_splat_{vector}(a{i}[{left}]);")
        lines += [f"    s{i}_{j} = gg_fma_{vector}(x{i}, b{j}, s{i}_{j});" for j in vectors]
    lines.append("}")
    if any(tile.strong):
        lines += _strong_retry(tile, vector, loops, left, right)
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


def _strong_retry(tile: Tile, vector: str, loops: list[str], left: str, right: str) -> list[str]:
    """Strong zeros matter only where a sum is NaN, so only such a tile is summed again for them."""
    sums = {f"s{i}_{j}": f"again[{i}][{j}]" for i in range(tile.rows) for j in range(tile.vectors)}
    place, count = f"b + {right} + j * {tile.lanes}", f"{tile.used_columns} - j * {tile.lanes}"
    load = f"gg_load_n_{vector}({place}, gg_least({tile.lanes}, {count}))"
    row = f"gg_least(i, {tile.used_rows} - 1) * {tile.left_pitch}"
    zero = " | ".join(f"({x} == 0)" for x, strong in zip("xy", tile.strong, strict=True) if strong)
    return [
        f"{vector} probe = {' + '.join(sums)};",
        f"if (GG_UNLIKELY(gg_any_{vector}(probe != probe))) {{",
        f"    {vector} again[{tile.rows}][{tile.vectors}];",
        f"    for (i64 i = 0; i < {tile.rows}; i++)",
        f"    for (i64 j = 0; j < {tile.vectors}; j++) {{",
        f"        {vector} sum = {{0}};",
        *(f"        {loop}" for loop in loops),
        "        {",
        f"            {vector} x = gg_splat_{vector}(a[{row} + {left}]);",
        f"            {vector} y = {f'gg_load_{vector}({place})' if tile.padded else load};",
        f"            sum = gg_select_{vector}({zero}, sum, gg_fma_{vector}(x, y, sum));",
        "        }",
        "        again[i][j] = sum;",
        "    }",
        *(f"    {register} = {value};" for register, value in sums.items()),
        "}",
    ]
