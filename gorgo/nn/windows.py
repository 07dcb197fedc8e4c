"""Sliding windows over the spatial axes of an array, for convolution and pooling."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from gorgo.errors import ArgumentError, GraphError, ShapeError
from gorgo.graph.attrs import Stride
from gorgo.graph.dims import Dim, Shape, Size, size_max
from gorgo.graph.node import Composite, Node, Requirement
from gorgo.ops.assembly import Place
from gorgo.ops.operands import as_integer, is_sequence
from gorgo.ops.views import Slice, transposed

PerAxis: TypeAlias = "int | Sequence[int]"
Padding: TypeAlias = "Size | str | Sequence[Size | Sequence[Size]]"


class WindowAxis(NamedTuple):
    """The geometry of a sliding window along one axis."""

    size: Size
    stride: Stride
    dilation: Stride  # the step between the window's elements
    before: Size  # padding; a negative amount crops
    after: Size
    # The input dilation: the step between its elements, with padding in the gaps.
    spacing: Stride = 1

    @property
    def span(self) -> Size:
        """The effective size of a dilated window."""
        return (self.size - 1) * self.dilation + 1

    def extent(self, length: Size) -> Size:
        """The distance that an input of this length covers, without padding."""
        return (length - 1) * self.spacing + 1

    def slack(self, length: Size) -> Size:
        """How far the window can move."""
        return self.before + self.extent(length) + self.after - self.span

    def positions(self, length: Size) -> Size:
        """The number of windows."""
        return self.slack(length) // self.stride + 1

    def adjoint(self, length: Size, result: Size) -> WindowAxis:
        """The adjoint: from `length` windows back to an input of length `result`."""
        before = self.span - 1 - self.before
        swapped = self._replace(stride=self.spacing, spacing=self.stride, before=before, after=0)
        return swapped._replace(after=self.extent(result) - 1 - swapped.slack(length))

    def same(self, length: Size) -> WindowAxis:
        """Padded to give ceil(length / stride) windows. An odd element of padding goes last."""
        total = (length - 1) // self.stride * self.stride + self.span - length
        before = size_max(total, 0) // 2
        return self._replace(before=before, after=total - before)


def spatial_axes(op: str, x: Node) -> int:
    """How many axes follow the batch and the channels."""
    if x.ndim < 3:
        raise ShapeError(
            f"{op}: {x.name} {x.shape} must have the axes (batch, channels, spatial...). "
            "Add those that are missing with x[None] or x[:, None]."
        )
    return x.ndim - 2


def _expand_per_axis(op: str, what: str, value: Any, axes: int) -> list[Any]:
    values = list(value) if is_sequence(value) else [value] * axes
    if len(values) != axes:
        raise ShapeError(
            f"{op}: {what}={value} must be one value, or one for each of the {axes} spatial axes."
        )
    return values


def at_least(least: int, op: str, what: str, value: Any) -> int:
    """Check that a setting is an integer of at least `least`, and return it."""
    number = as_integer(op, what, value)
    if number < least:
        raise GraphError(f"{op}: {what} must be at least {least}, but is {number}.")
    return number


def per_axis(op: str, what: str, value: PerAxis, axes: int, least: int = 1) -> list[int]:
    """A setting, given once or for each spatial axis, as a list."""
    return [at_least(least, op, what, item) for item in _expand_per_axis(op, what, value, axes)]


def _as_padding_pair(op: str, padding: Any) -> list[Size]:
    ends = padding if is_sequence(padding) else [padding] * 2
    if len(ends) != 2:
        raise ArgumentError(f"{op}: an axis is padded by (before, after), not by {padding}.")
    return [end if isinstance(end, Dim) else at_least(0, op, "padding", end) for end in ends]


def make_window_axes(
    op: str,
    lengths: Shape,
    sizes: Sequence[Size],
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
) -> list[WindowAxis]:
    """Build the window geometry that a user's settings describe, for these spatial lengths."""
    axes = len(lengths)
    steps = per_axis(op, "stride", stride, axes), per_axis(op, "dilation", dilation, axes)
    unpadded = [WindowAxis(size, s, d, 0, 0) for size, s, d in zip(sizes, *steps, strict=True)]
    if not isinstance(padding, str):
        pairs = [
            _as_padding_pair(op, item) for item in _expand_per_axis(op, "padding", padding, axes)
        ]
        return [s._replace(before=a, after=b) for s, (a, b) in zip(unpadded, pairs, strict=True)]
    if padding.lower() not in ("same", "valid"):
        raise GraphError(f"{op}: padding must be 'same', 'valid' or integers, not {padding!r:.60}.")
    return list(map(WindowAxis.same, unpadded, lengths)) if padding.lower() == "same" else unpadded


def count_windows(sweeps: Sequence[WindowAxis], lengths: Shape) -> Shape:
    """The number of windows along each axis."""
    return tuple(map(WindowAxis.positions, sweeps, lengths))


def channels_last(x: Node) -> Node:
    """(batch, channels, spatial...) as (batch, spatial..., channels)."""
    return transposed(x, (0, *range(2, x.ndim), 1))


def channels_first(x: Node) -> Node:
    """(batch, spatial..., channels) as (batch, channels, spatial...)."""
    return transposed(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))


def _pad(x: Node, sweeps: Sequence[WindowAxis], fill: float) -> Node:
    shape = list(x.shape)
    starts: list[Size] = [0] * x.ndim
    moves = [(axis, 1) for axis in range(x.ndim)]
    for axis, sweep in enumerate(sweeps, 1):
        starts[axis], moves[axis] = size_max(sweep.before, 0), (axis, sweep.spacing)
        shape[axis] = starts[axis] + sweep.extent(shape[axis]) + size_max(sweep.after, 0)
    if tuple(shape) == x.shape:
        return x
    return Place(x, shape=tuple(shape), regions=[(tuple(starts), tuple(moves))], fill=fill)


def windows(x: Node, sweeps: Sequence[WindowAxis], at: int, fill: float = 0) -> Node:
    """The windows of `x`, which is (batch, spatial..., others...), as a view of it once padded.

    Positions take the place of the spatial axes, and the window's own axes go in at axis `at`.
    """
    others = range(len(sweeps) + 1, x.ndim)
    shape = [x.shape[0], *count_windows(sweeps, x.shape[1:]), *x.shape[others.start :]]
    starts = (0, *(size_max(-sweep.before, 0) for sweep in sweeps), *[0] * len(others))
    moves = list(enumerate([1, *(sweep.stride for sweep in sweeps), *[1] * len(others)]))
    shape[at:at] = [sweep.size for sweep in sweeps]
    moves[at:at] = [(axis, sweep.dilation) for axis, sweep in enumerate(sweeps, 1)]
    return Slice(_pad(x, sweeps, fill), tuple(shape), starts, tuple(moves))


class WindowOp(Composite):
    """An op on the windows of its first input, which is (batch, channels, spatial...)."""

    @property
    def sweeps(self) -> list[WindowAxis]:
        return [WindowAxis(*fields) for fields in self.attrs["windows"]]

    def requirements(self) -> Iterator[Requirement]:
        x = self.inputs[0]
        for axis, sweep in enumerate(self.sweeps, 2):
            where = f"axis {axis} of {x.name} {x.shape}"
            yield Requirement(x.shape[axis] - 1, ShapeError, f"{where} is empty")
            yield Requirement(sweep.size - 1, ShapeError, f"the window on {where} is empty")
            yield Requirement(
                sweep.slack(x.shape[axis]),
                ShapeError,
                f"a window that spans {sweep.span} does not fit {where}, padded by "
                f"({sweep.before}, {sweep.after})",
            )


def as_attrs(sweeps: Sequence[Sequence[Any]]) -> tuple[tuple[Any, ...], ...]:
    """Convert window geometry to the plain tuples that an op's attrs hold."""
    return tuple(map(tuple, sweeps))
