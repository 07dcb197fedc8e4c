"""NumPy's functions that pick, repeat, pad, cut up and mask arrays."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gorgo.errors import GraphError, ShapeError, UnsupportedError
from gorgo.graph.dims import (
    Dim,
    Shape,
    ShapeLike,
    Size,
    SizeLike,
    as_shape,
    as_size,
    as_sizes,
    never_negative,
    size_max,
    size_min,
)
from gorgo.graph.dtypes import BOOL, INDEX
from gorgo.graph.leaves import Constant, Iota
from gorgo.graph.node import Node
from gorgo.ops.arithmetic import Minimum, clip
from gorgo.ops.complexes import Complex
from gorgo.ops.creation import eye, full, tri
from gorgo.ops.elementwise import Where, astype
from gorgo.ops.gathering import CheckIndex, Gather
from gorgo.ops.logic import IsFinite
from gorgo.ops.operands import as_integer, as_node, common_shape, many_axes, one_axis, promoted
from gorgo.ops.placing import Concatenate, Place
from gorgo.ops.shapes import moveaxis, ravel
from gorgo.ops.statistics import sum as summed
from gorgo.ops.views import Region, Slice, reshaped, stretched

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from gorgo.ops.operands import Axes, Operand

__all__ = [
    "atleast_1d",
    "atleast_2d",
    "take",
    "take_along_axis",
    "pad",
    "split",
    "array_split",
    "unstack",
    "tile",
    "repeat",
    "roll",
    "flip",
    "diff",
    "diagonal",
    "diag",
    "trace",
    "tril",
    "triu",
    "isclose",
    "allclose",
    "nan_to_num",
]


def with_axis(op: str, x: Operand, axis: int | None) -> tuple[Node, int]:
    """A node and one of its axes, counted from the front. With None, the node is flattened."""
    x = as_node(x)
    return (ravel(x), 0) if axis is None else (x, one_axis(op, axis, x.ndim))


def _along(x: Node, axis: int, key: Any) -> Node:
    return x[(*[slice(None)] * axis, key)]


def _replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _at_least(ndim: int, x: Operand) -> Node:
    x = as_node(x)
    return reshaped(x, (1,) * (ndim - x.ndim) + x.shape)


def atleast_1d(*arrays: Operand) -> Any:
    """Each array with at least one axis; a tuple if there are several."""
    nodes = tuple(_at_least(1, x) for x in arrays)
    return nodes[0] if len(nodes) == 1 else nodes


def atleast_2d(*arrays: Operand) -> Any:
    """Each array with at least two axes; a tuple if there are several."""
    nodes = tuple(_at_least(2, x) for x in arrays)
    return nodes[0] if len(nodes) == 1 else nodes


def take(x: Operand, indices: Operand, axis: int | None = None, *, mode: str = "raise") -> Node:
    """The elements at `indices` along an axis. `mode` may be "raise", "wrap" or "clip"."""
    x, axis = with_axis("take", x, axis)
    if mode not in ("raise", "wrap", "clip"):
        raise GraphError(f"take: mode must be 'raise', 'wrap' or 'clip', not {mode!r}.")
    if mode == "raise" and (type(indices) is int or isinstance(indices, Dim)):
        return _along(x, axis, indices)
    places, length = as_node(indices), x.shape[axis]
    if places.dtype == BOOL or (mode != "raise" and places.dtype.kind in "iu"):
        places = places.astype(INDEX)
    if mode != "raise":
        places = places % length if mode == "wrap" else clip(places, 0, length - 1)
    return _along(x, axis, places)


def take_along_axis(x: Operand, indices: Operand, axis: int | None = -1) -> Node:
    """For each line along `axis`, the elements at that line's own indices."""
    x, axis = with_axis("take_along_axis", x, axis)
    return picked_along(x, CheckIndex(indices, x.shape[axis]), axis)


def picked_along(x: Node, indices: Node, axis: int) -> Node:
    """`take_along_axis`, for indices that are known to be in range."""
    try:
        if indices.ndim != x.ndim:
            raise ShapeError
        lines = full(_replaced(x.shape, axis, 1), False)
        shape = common_shape("take_along_axis", [lines, indices])
    except ShapeError:
        raise ShapeError(
            f"take_along_axis: indices of shape {indices.shape} do not fit {x.name} {x.shape}. "
            f"They need as many axes, and sizes that broadcast on every axis but {axis}."
        ) from None
    grids = [
        indices if i == axis else reshaped(Iota(size), (size, *[1] * (x.ndim - 1 - i)))
        for i, size in enumerate(x.shape)
    ]
    return Gather(x, *(stretched(grid, shape) for grid in grids))


def _sides(what: str, given: Any, ndim: int) -> list[tuple[Any, Any]]:
    """One value, a (before, after) pair or a pair for each axis, as a pair for each axis."""

    def spread(value: Any, count: int) -> list[Any]:
        items = list(value) if _listed(value) else [value]
        if len(items) not in (1, count):
            raise ShapeError(
                f"pad: {what} must be one value, a (before, after) pair, or a pair for each of "
                f"the {ndim} axes, not {given!r:.60}."
            )
        return items if len(items) == count else items * count

    nested = _listed(given) and all(map(_listed, given))
    pairs = [spread(row, 2) for row in spread(given if nested else [given], ndim)]
    return [(before, after) for before, after in pairs]


def _listed(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def pad(
    x: Operand, pad_width: Any, mode: str = "constant", *, constant_values: Operand = 0
) -> Node:
    """`x` with more elements at the ends of its axes.

    `pad_width` is one width, a (before, after) pair, a pair for each axis, or a dict from axes to
    widths. `mode` is "constant", "edge", "reflect", "symmetric" or "wrap".
    """
    x = as_node(x)
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise UnsupportedError(
            f"pad: there is no mode {mode!r}. Use constant, edge, reflect, symmetric or wrap."
        )
    if isinstance(pad_width, dict):
        given = {one_axis("pad", axis, x.ndim): width for axis, width in pad_width.items()}
        pad_width = [_sides("pad_width", given.get(axis, 0), 1)[0] for axis in range(x.ndim)]
    widths = [as_sizes(pair) for pair in _sides("pad_width", pad_width, x.ndim)]
    if any(never_negative(-width - 1) for pair in widths for width in pair):
        raise ShapeError(f"pad: the widths {widths} must not be negative. To crop, use a slice.")
    if mode == "constant":
        return _pad_with(x, widths, constant_values)
    for axis, (before, after) in enumerate(widths):
        if before != 0 or after != 0:
            length = x.shape[axis]
            if length == 0:
                raise ShapeError(f"pad: axis {axis} of {x.shape} has no elements for {mode!r}.")
            x = _along(x, axis, _source(Iota(before + length + after) - before, length, mode))
    return x


def _source(places: Node, length: Size, mode: str) -> Node:
    """The element that each place, inside the axis or beyond its ends, copies."""
    if mode == "edge":
        return clip(places, 0, length - 1)
    if mode == "wrap":
        return places % length
    repeats_edge = int(mode == "symmetric")
    period = size_max(2 * (length - 1 + repeats_edge), 1)
    phase = places % period
    return Minimum(phase, (period - repeats_edge) - phase)


def _pad_with(x: Node, widths: Sequence[Shape], values: Operand) -> Node:
    # Place trusts its region, so a width that might be negative goes where it is checked.
    safe = all(never_negative(width) for pair in widths for width in pair)
    if safe and isinstance(values, int | float) and any(pair != (0, 0) for pair in widths):
        fill = astype(values, x.dtype)
        assert isinstance(fill, Constant)
        shape = tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True))
        region = Region.box([before for before, _ in widths])
        return Place(x, shape=shape, regions=[region], fill=fill.scalar if values else 0)
    for axis, fills in enumerate(_sides("constant_values", values, x.ndim)):
        if widths[axis] != (0, 0):
            before, after = (
                full(_replaced(x.shape, axis, width), value, x.dtype)
                for width, value in zip(widths[axis], fills, strict=True)
            )
            x = Concatenate(before, x, after, axis=axis)
    return x


def _sections(op: str, count: Any) -> int:
    if (sections := as_integer(op, "the number of sections", count)) < 1:
        raise ShapeError(f"{op}: the number of sections must be at least 1, not {sections}.")
    return sections


def split(x: Operand, indices_or_sections: int | Sequence[SizeLike], axis: int = 0) -> list[Node]:
    """`x` cut along an axis: into a number of equal parts, or at some indices."""
    x, axis = with_axis("split", x, axis)
    if _listed(indices_or_sections) or isinstance(indices_or_sections, range):
        return array_split(x, indices_or_sections, axis)
    count, length = _sections("split", indices_or_sections), x.shape[axis]
    if isinstance(left := length % count, int) and left:
        raise ShapeError(
            f"split: axis {axis} of {x.name} {x.shape} does not divide into {count} equal parts. "
            "For unequal ones, use array_split."
        )
    if left == 0:
        return array_split(x, count, axis)
    # The reshape checks, at each call, that the length divides.
    return list(unstack(reshaped(x, _replaced(x.shape, axis, count, length // count)), axis))


def array_split(
    x: Operand, indices_or_sections: int | Sequence[SizeLike], axis: int = 0
) -> list[Node]:
    """As `split`, but if the length does not divide, the first parts are longer by one."""
    x, axis = with_axis("array_split", x, axis)
    if _listed(indices_or_sections) or isinstance(indices_or_sections, range):
        cuts = [None, *as_sizes(indices_or_sections), None]
        return [_along(x, axis, slice(*ends)) for ends in itertools.pairwise(cuts)]
    count, length = _sections("array_split", indices_or_sections), x.shape[axis]
    sizes = [(length + count - 1 - i) // count for i in range(count)]
    origin = (0,) * x.ndim
    return [
        Slice(x, _replaced(x.shape, axis, size), *Region.box(_replaced(origin, axis, start)))
        for start, size in zip(itertools.accumulate([0, *sizes[:-1]]), sizes, strict=True)
    ]


def unstack(x: Operand, axis: int = 0) -> tuple[Node, ...]:
    """The slices of `x` along an axis of known length."""
    x, axis = with_axis("unstack", x, axis)
    if not isinstance(length := x.shape[axis], int):
        raise ShapeError(
            f"unstack: axis {axis} of {x.name} {x.shape} has no fixed length. Use scan or vmap."
        )
    return tuple(_along(x, axis, i) for i in range(length))


def tile(x: Operand, reps: ShapeLike) -> Node:
    """Copies of the whole of `x`, so many along each axis."""
    counts = as_shape(reps)
    x = _at_least(len(counts), x)
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, x.shape, strict=True))
    single = reshaped(x, [size for _, length in pairs for size in (1, length)])
    copies = stretched(single, itertools.chain(*pairs))
    return reshaped(copies, [count * length for count, length in pairs])


def repeat(x: Operand, repeats: ShapeLike, axis: int | None = None) -> Node:
    """Each element along an axis, several times over. `repeats` is one count, or one for each."""
    x, axis = with_axis("repeat", x, axis)
    counts, length = as_shape(repeats), x.shape[axis]
    if len(counts) == 1:
        single = reshaped(x, _replaced(x.shape, axis, length, 1))
        copies = stretched(single, _replaced(x.shape, axis, length, counts[0]))
        return reshaped(copies, _replaced(x.shape, axis, length * counts[0]))
    if len(counts) != length or not all(isinstance(count, int) for count in counts):
        raise ShapeError(
            f"repeat: axis {axis} of {x.name} {x.shape} takes one count, or an integer for each "
            f"element, not {counts!r:.60}."
        )
    return _along(x, axis, np.repeat(np.arange(len(counts)), np.array(counts, INDEX)))


def roll(x: Operand, shift: Operand, axis: Axes = None) -> Node:
    """`x` moved round along some axes, by a `shift` that may be a node."""
    x = as_node(x)
    if axis is None:
        return reshaped(roll(ravel(x), shift, 0), x.shape)
    shifts, axes = (list(v) if _listed(v) else [v] for v in (shift, axis))  # type: ignore[arg-type]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"roll: {len(shifts)} shifts do not fit {len(axes)} axes.")
    count = len(axes) if len(shifts) == 1 else len(shifts)
    for by, along in zip((shifts * count)[:count], (axes * count)[:count], strict=True):
        x = _rolled(x, by, one_axis("roll", along, x.ndim))
    return x


def _rolled(x: Node, shift: Any, axis: int) -> Node:
    length = x.shape[axis]
    if isinstance(shift, Node):
        if shift.dtype.kind not in "iu" or shift.ndim:
            raise ShapeError(f"roll: a shift must be one integer, not {shift!r}.")
        shift = shift.astype(INDEX)
    elif not isinstance(shift, Dim):
        shift = as_integer("roll", "a shift", shift)
    if not isinstance(length, int) or not isinstance(shift, int):
        return _along(x, axis, (Iota(length) - shift) % length)
    cut = -shift % length if length else 0
    return Concatenate(*array_split(x, [cut], axis)[::-1], axis=axis) if cut else x


def flip(x: Operand, axis: Axes = None) -> Node:
    """`x` reversed along some axes; by default, all."""
    x = as_node(x)
    axes = many_axes("flip", axis, x.ndim)
    return x[tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim))]


def diff(
    x: Operand,
    n: int = 1,
    axis: int = -1,
    prepend: Operand | None = None,
    append: Operand | None = None,
) -> Node:
    """Each element minus the one before it, `n` times over."""
    x, axis = with_axis("diff", x, axis)
    if (order := as_integer("diff", "n", n)) < 0:
        raise GraphError(f"diff: n must not be negative, but is {order}.")
    if order and (prepend is not None or append is not None):
        edge = _replaced(x.shape, axis, 1)
        parts = [
            full(edge, part, np.result_type(x.dtype, part))
            if isinstance(part, int | float | complex)
            else (node if (node := as_node(part)).ndim else stretched(node, edge))
            for part in (prepend, x, append)
            if part is not None
        ]
        x = Concatenate(*parts, axis=axis)
    for _ in range(order):
        later, earlier = _along(x, axis, slice(1, None)), _along(x, axis, slice(-1))
        x = later != earlier if x.dtype == BOOL else later - earlier
    return x


def diagonal(x: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Node:
    """A diagonal of the matrices that two axes span, as a new last axis."""
    x, k = as_node(x), as_integer("diagonal", "the offset", offset)
    axes = many_axes("diagonal", (axis1, axis2), x.ndim)
    (rows, columns), (row, column) = (x.shape[axis] for axis in axes), (max(-k, 0), max(k, 0))
    count = size_max(size_min(rows - row, columns - column), 0)
    if isinstance(columns, int) and isinstance(rows, int):  # a fixed stride makes it a view
        flat = reshaped(moveaxis(x, axes, (-2, -1)), (*_others(x.shape, axes), rows * columns))
        return flat[..., row * columns + column :: columns + 1][..., :count]
    places = Iota(count)
    indices = (places + start if start else places for start in (row, column))
    return moveaxis(Gather(moveaxis(x, axes, (0, 1)), *indices), 0, -1)


def _others(shape: Shape, axes: Sequence[int]) -> list[Size]:
    return [size for axis, size in enumerate(shape) if axis not in axes]


def diag(x: Operand, k: int = 0) -> Node:
    """A matrix's `k`th diagonal; or a matrix with a vector on that diagonal."""
    x, k = as_node(x), as_integer("diag", "k", k)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ShapeError(f"diag: {x.name} {x.shape} must be a vector or a matrix. Try diagonal.")
    line = pad(x, (0, abs(k)))
    on = eye(line.size, k=k, dtype=BOOL)
    return Where(on, line[:, None] if k > 0 else line, Constant(0, x.dtype))


def trace(
    x: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None
) -> Node:
    """The sum of a diagonal."""
    return summed(diagonal(x, offset, axis1, axis2), -1, dtype)


def _below(op: str, x: Node, k: Size) -> Node:
    if not x.ndim:
        raise ShapeError(f"{op}: {x.name} is a scalar, but must be a matrix.")
    return tri(x.shape[-2:][0], x.shape[-1], k, BOOL)


def tril(x: Operand, k: SizeLike = 0) -> Node:
    """`x` with zeros above the `k`th diagonal of its last two axes."""
    x = as_node(x)
    return Where(_below("tril", x, as_size(k)), x, Constant(0, x.dtype))


def triu(x: Operand, k: SizeLike = 0) -> Node:
    """`x` with zeros below the `k`th diagonal of its last two axes."""
    x = as_node(x)
    return Where(_below("triu", x, as_size(k) - 1), Constant(0, x.dtype), x)


def isclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Node:
    """Whether |a - b| <= atol + rtol * |b|. An infinity is close only to itself."""
    a, b, _ = promoted([a, b, 0.0])  # as floats, so that the difference cannot wrap
    close = ((abs(a - b) <= abs(b) * rtol + atol) & IsFinite(b)) | (a == b)
    return close | ((a != a) & (b != b)) if equal_nan else close


def allclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Node:
    """Whether `isclose` holds everywhere."""
    return isclose(a, b, rtol, atol, equal_nan).all()


def nan_to_num(
    x: Operand, *, nan: Operand = 0.0, posinf: Operand | None = None, neginf: Operand | None = None
) -> Node:
    """`x` with numbers for NaN and the infinities; by default, 0 and the largest floats."""
    x = as_node(x)
    if x.dtype.kind == "c":
        real, imag = (
            nan_to_num(p, nan=nan, posinf=posinf, neginf=neginf) for p in (x.real, x.imag)
        )
        return Complex(real, imag)
    if x.dtype.kind != "f":
        return x
    most = float(np.finfo(x.dtype).max)
    high = astype(most if posinf is None else posinf, x.dtype)
    low = astype(-most if neginf is None else neginf, x.dtype)
    return Where(IsFinite(x), x, Where(x > 0, high, Where(x < 0, low, astype(nan, x.dtype))))
