"""Renders a GEMM as C: it splits the right operand into panels, and a microkernel sweeps each."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from gorgo.codegen.cpu.loops import write_nest
from gorgo.codegen.cpu.microkernel import (
    MAX_TILE_ROWS,
    Depth,
    Tile,
    call_microkernel,
    max_tile_rows,
    tile_cost,
)
from gorgo.codegen.writer import Writer, tag
from gorgo.graph.dims import Dim, Size, product, substitute
from gorgo.graph.estimates import guess
from gorgo.graph.leaves import CACHE_LINE
from gorgo.loopir.layout import magnitude
from gorgo.loopir.loop_nest import Affine, Buffer, LoopNest, c_strides, copy_nest
from gorgo.loopir.nest_builder import strong_sides
from gorgo.loopir.vectorize import vectorize
from gorgo.schedule.block_size import MAX_GEMM_ROWS

PANEL_DEPTH = 512  # terms (KC): a panel stays in cache, and no accumulation is longer
MAX_STRIDED_ROWS = 8  # in a tile whose row stride or row count is not constant
REMAINDER_PENALTY = 1.02  # a factor on the cost of a remainder tile or panel, for its compile time
FEW_ROWS = 24  # packing a panel for at most this many rows costs more than it saves
FEW_PANELS = 3  # so does transposing the left operand for at most this many panels
FEW_LINES = 160  # cache lines of the left operand that L1 keeps from one tile to the next


def write_product(w: Writer, nest: LoopNest, known: dict[str, int]) -> None:
    """Write a GEMM nest. `known` bounds the sizes that vary from block to block."""
    with w.block():
        _GemmWriter(w, nest, known).write()


class _GemmWriter:
    def __init__(self, w: Writer, nest: LoopNest, known: dict[str, int]) -> None:
        for role in "mr":  # a block may have taken the only such axis
            if role not in nest.roles:
                nest = nest.reindex(
                    (*nest.shape, 1),
                    nest.roles + role,
                    lambda at: Affine(at.offset, (*at.strides, 0)),
                )
        self.w, self.nest, self._known = w, nest, known
        self._sizes = [guess(substitute(size, known)) for size in nest.shape]
        self._row, self._column = nest.roles.rindex("m"), nest.roles.rindex("n")
        (self._store,) = nest.stores
        left, right = (nest.values[i] for i in nest.values[self._store.value].args)
        assert left.at is not None and right.at is not None
        self._left, self._right = (left.what, left.at), (right.what, right.at)
        self._dtype = left.dtype
        self._lanes = w.vector_bytes // left.dtype.itemsize
        self._vectors = self._choose_width()
        self._indices: list[str | None] = [None] * len(nest.shape)

    def _choose_height(self, vectors: int) -> tuple[float, int]:
        """The cost of one step along K for a panel of this width, and the best tile height."""
        rows, count = self.nest.shape[self._row], self._sizes[self._row]

        def cost(height: int) -> float:
            rest = count % height if isinstance(rows, int) else height
            last = bool(rest) * tile_cost(rest, vectors)
            return (
                count // height * tile_cost(height, vectors) + last
            ) * REMAINDER_PENALTY ** bool(rest)

        # With a stride that is not constant, each row needs an integer register.
        fixed = isinstance(self._left[1].strides[self._row], int) and isinstance(rows, int)
        tallest = min(
            count,
            MAX_TILE_ROWS if fixed else MAX_STRIDED_ROWS,
            max_tile_rows(vectors, self.w.registers),
        )
        return min((cost(height), height) for height in range(1, tallest + 1))

    def _choose_width(self) -> int:
        needed = -(-self._sizes[self._column] // self._lanes)

        def cost(vectors: int) -> float:
            whole, rest = divmod(needed, vectors)
            last = self._choose_height(rest)[0] if rest else 0
            return (whole * self._choose_height(vectors)[0] + last) * REMAINDER_PENALTY ** bool(
                rest
            )

        widest = min(needed, 4 if isinstance(self.nest.shape[self._column], int) else 2)
        return min(range(1, widest + 1), key=cost)

    @contextmanager
    def _loops(self, axes: Sequence[int]) -> Iterator[None]:
        with ExitStack() as stack:
            for axis in axes:
                self._indices[axis] = i = self.w.fresh("x")
                size = self.w.size(self.nest.shape[axis])
                stack.enter_context(self.w.block(f"for (i64 {i} = 0; {i} < {size}; {i}++)"))
            yield

    def _axes(self, roles: str) -> list[int]:
        tiled = (self._row, self._column)
        return [i for i, role in enumerate(self.nest.roles) if role in roles and i not in tiled]

    def write(self) -> None:
        w, shape, summed = self.w, self.nest.shape, self._axes("r")
        tiled_axis = len(summed) - 1  # the reduced axis that is tiled; later ones are taken whole
        while (
            tiled_axis
            and isinstance(shape[summed[tiled_axis]], int)
            and self._span(summed[tiled_axis:]) <= PANEL_DEPTH
        ):
            tiled_axis -= 1
        axis, inner = summed[tiled_axis], summed[tiled_axis + 1 :]
        size, max_depth = shape[axis], max(1, PANEL_DEPTH // self._span(inner))
        step = -(-size // max(1, round(size / max_depth))) if isinstance(size, int) else max_depth
        if not isinstance(product(shape[i] for i in summed), int) and not self._store.onto:
            with w.block(f"if (!{w.size(product(shape[i] for i in summed))})"):
                self._write_zeros()
        packs_left = len(summed) == 1 and self._should_pack_left(axis, step)
        with self._loops([*self._axes("p" if packs_left else "pn"), *summed[:tiled_axis]]):
            self._indices[axis] = k = w.fresh("k")
            with w.block(f"for (i64 {k} = 0; {k} < {w.size(size)}; {k} += {step})"):
                depth: Size = step
                if not isinstance(size, int) or size % step:
                    w.line(f"const i64 {k}_count = gg_least({step}, {w.size(size)} - {k});")
                    depth = Dim(f"@{k}_count")
                begun = " || ".join(str(self._indices[i]) for i in summed[: tiled_axis + 1])
                onto = "1" if self._store.onto else begun
                if packs_left:
                    self._pack_left(axis, depth, step)
                with self._loops(
                    self._axes("n") if packs_left else []
                ):  # all share the packed copy
                    self._write_panels([axis, *inner], depth, step, onto)

    def _should_pack_left(self, summed: int, max_depth: int) -> bool:
        """Whether the left operand is column-major, so that each step along K would miss cache."""
        strides, rows = self._left[1].strides, substitute(self.nest.shape[self._row], self._known)
        columns = self._span([self._column, *self._axes("n")])
        return (
            strides[self._row] == 1
            and magnitude(strides[summed]) * self._dtype.itemsize >= 4 * CACHE_LINE
            and max_depth > FEW_LINES
            and columns > FEW_PANELS * self._vectors * self._lanes
            and isinstance(rows, int)
            and self._lanes <= rows <= MAX_GEMM_ROWS
            and not self._axes("m")
        )

    def _pack_left(self, summed: int, depth: Size, max_depth: int) -> None:
        """Pack this block of the left operand row-major, and read the copy from now on."""
        at, row = self._left[1], self._row
        pitch = max_depth + CACHE_LINE // self._dtype.itemsize  # so rows do not share cache sets
        source = self._buffer_at(self._pointer(*self._left))
        packed = self._scratch(self._sizes[row] * pitch)
        read, write = Affine(0, (1, at.strides[summed])), Affine(0, (pitch, 1))
        copy = copy_nest((self.nest.shape[row], depth), source, read, packed, write)
        self._write_copy(copy, self._known | {str(depth): max_depth})
        strides = ({row: pitch, summed: 1}.get(axis, 0) for axis in range(len(at.strides)))
        self._left = packed, Affine(-Dim(f"@{self._indices[summed]}"), tuple(strides))

    def _buffer_at(self, address: str) -> Buffer:
        buffer = Buffer(self._dtype, 0)
        self.w.bind(buffer, address)
        return buffer

    def _scratch(self, size: Size) -> Buffer:
        buffer = Buffer(self._dtype, size)
        self.w.bind(buffer, self.w.scratch(buffer.nbytes))
        return buffer

    def _write_copy(self, copy: LoopNest, known: dict[str, int]) -> None:
        write_nest(self.w, vectorize(copy.collapse(), self.w.vector_bytes, known)[0], known)

    def _span(self, axes: Sequence[int]) -> int:
        return math.prod(self._sizes[axis] for axis in axes)

    def _write_zeros(self) -> None:
        nest, combine = self.nest, self._store.combine
        assert combine is not None
        store = self._store._replace(value=0, combine=None)
        zeros = LoopNest(nest.shape, "p" * len(nest.shape), [combine.identity], [store])
        write_nest(
            self.w, zeros.with_axes([i for i, role in enumerate(nest.roles) if role != "r"]), {}
        )

    def _write_panels(self, summed: Sequence[int], depth: Size, max_depth: int, onto: str) -> None:
        w, size, width = self.w, self.nest.shape[self._column], self._vectors * self._lanes
        self._indices[self._column] = j = w.fresh("j")
        if not isinstance(size, int):
            with w.block(f"for (i64 {j} = 0; {j} < {w.size(size)}; {j} += {width})"):
                w.line(f"const i64 {j}_count = gg_least({width}, {w.size(size)} - {j});")
                self._write_panel(summed, depth, max_depth, Dim(f"@{j}_count"), onto)
            return
        if size >= width:
            with w.block(f"for (i64 {j} = 0; {j} < {size // width * width}; {j} += {width})"):
                self._write_panel(summed, depth, max_depth, width, onto)
        if size % width:
            with w.block():
                w.line(f"const i64 {j} = {size // width * width};")
                self._write_panel(summed, depth, max_depth, size % width, onto)

    def _write_panel(
        self, summed: Sequence[int], depth: Size, max_depth: int, columns: Size, onto: str
    ) -> None:
        w, (buffer, at) = self.w, self._right
        vectors = -(-columns // self._lanes) if isinstance(columns, int) else self._vectors
        lengths = [depth, *(self.nest.shape[axis] for axis in summed[1:])]
        right, strides = self._pointer(buffer, at), [at.strides[axis] for axis in summed]
        rows = self._span([self._row, *self._axes("m")])
        compact = magnitude(strides[-1]) <= 4 * self._lanes or rows <= FEW_ROWS
        packs = bool(at.strides[self._column] != 1) or not isinstance(columns, int) or not compact
        if packs:
            width = vectors * self._lanes
            source, panel = (
                self._buffer_at(right),
                self._scratch(product([max_depth, *lengths[1:], width])),
            )
            right = w.operand(panel)
            if columns != width:  # zero the padding, since subnormals there would be slow
                w.line(f"if ({w.size(columns)} < {width})")
                w.line(f"    __builtin_memset({right}, 0, {w.size(panel.nbytes)});")
            read = Affine(0, (*strides, at.strides[self._column]))
            *strides, _ = c_strides([*lengths, width])
            copy = copy_nest((*lengths, columns), source, read, panel, Affine(0, (*strides, 1)))
            self._write_copy(copy, {str(depth): max_depth, str(columns): width})
        left = self._left[1].strides
        depths = [
            Depth(w.size(length), w.size(left[axis]), w.size(stride))
            for axis, length, stride in zip(summed, lengths, strides, strict=True)
        ]
        pitches = w.size(left[self._row]), w.size(self._store.at.strides[self._row])
        shape = self._lanes, 0, vectors, "", w.size(columns)
        tile = Tile(tag(self._dtype), *shape, packs, *pitches, depths, strong_sides(self.nest))
        with self._loops(self._axes("m")):
            self._write_tiles(tile, right, onto)
        for axis in (self._row, *self._axes("m")):
            self._indices[axis] = None

    def _write_tiles(self, tile: Tile, right: str, onto: str) -> None:
        w, size, height = self.w, self.nest.shape[self._row], self._choose_height(tile.vectors)[1]
        self._indices[self._row] = i = w.fresh("x")
        left, result = self._pointer(*self._left), self._pointer(self._store.buffer, self._store.at)

        def call(rows: int, used: str) -> str:
            return call_microkernel(
                w, tile._replace(rows=rows, used_rows=used), left, right, result, onto
            )

        w.line(f"i64 {i} = 0;")
        w.line(f"for (; {i} + {height} <= {w.size(size)}; {i} += {height})")
        w.line(f"    {call(height, str(height))}")
        if isinstance(size, int) and size % height:
            w.line(call(size % height, str(size % height)))
        elif not isinstance(size, int) and height > 1:
            short = (height + 1) // 2
            w.line(f"for (; {i} < {w.size(size)}; {i} += {short})")
            w.line(f"    {call(short, f'{w.size(size)} - {i}')}")

    def _pointer(self, buffer: Buffer, at: Affine) -> str:
        return f"&{self.w.operand(buffer)}[{self.w.position(at, self._indices)}]"
