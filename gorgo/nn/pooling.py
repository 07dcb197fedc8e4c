"""Pooling: a reduction over each window of each channel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from gorgo.autodiff.reverse import pull_back
from gorgo.graph.dims import Shape, Size, product, size_max, size_min
from gorgo.graph.dtypes import BOOL
from gorgo.graph.leaves import Iota
from gorgo.graph.node import Node, Type
from gorgo.graph.regularity import Regularity
from gorgo.nn.windows import (
    WindowAxis,
    WindowOp,
    as_attrs,
    channels_first,
    channels_last,
    count_windows,
    make_window_axes,
    per_axis,
    spatial_axes,
    windows,
)
from gorgo.ops.elementwise import Where
from gorgo.ops.operands import as_inexact, as_ordered
from gorgo.ops.reductions import Max, Min, Reduce, Sum
from gorgo.ops.views import filled, reshaped, stretched

if TYPE_CHECKING:
    from gorgo.nn.windows import Padding, PerAxis
    from gorgo.ops.operands import Operand


class Pool(WindowOp):
    """The reduction of each window. Padding holds the reduction's identity."""

    reduction: ClassVar[type[Reduce]]
    regularity = Regularity.LINEAR

    def __init__(self, x: Node, windows: Sequence[WindowAxis]) -> None:
        positions = count_windows([WindowAxis(*sweep) for sweep in windows], x.shape[2:])
        super().__init__([x], Type((*x.shape[:2], *positions), x.dtype), windows=as_attrs(windows))

    @property
    def window_axes(self) -> range:
        return range(self.ndim, 2 * self.ndim - 2)

    def _windows(self, x: Node) -> Node:
        """(batch, positions..., channel, window...), so that each window is a short row."""
        return windows(channels_last(x), self.sweeps, self.ndim, self.reduction.identity(x.dtype))

    def _broadcast_to_windows(self, value: Node, shape: Shape) -> Node:
        """Broadcast a value of the result's shape over each window."""
        value = channels_last(value)
        return stretched(reshaped(value, (*value.shape, *[1] * (self.ndim - 2))), shape)

    def expand(self) -> Node:
        return channels_first(self.reduction(self._windows(self.inputs[0]), self.window_axes))

    def batched(self, *inputs: Node) -> Node:
        copies, batch, *rest = inputs[0].shape
        out = type(self)(reshaped(inputs[0], (copies * batch, *rest)), self.sweeps)
        return reshaped(out, (copies, *self.shape))


class SumPool(Pool):
    """The sum of each window."""

    reduction = Sum

    def vjp(self, grad: Node) -> tuple[Node]:
        (x,) = self.inputs
        values = self._windows(x)
        return (pull_back(values, x, self._broadcast_to_windows(grad, values.shape)),)


class MaxPool(Pool):
    """The largest element of each window, or NaN if it has one. The first gets the gradient."""

    reduction = Max

    def vjp(self, grad: Node) -> tuple[Node]:
        (x,) = self.inputs
        values, sizes = self._windows(x), [sweep.size for sweep in self.sweeps]
        found = (values == self._broadcast_to_windows(self, values.shape)) | (values != values)
        if any(sweep.before != 0 for sweep in self.sweeps):  # it would come before an -inf in x
            found &= self._windows(filled(Type((1, 1, *x.shape[2:]), BOOL), True))
        places = reshaped(Iota(product(sizes), "int32"), sizes)
        first = Min(Where(found, places, product(sizes)), self.window_axes, keepdims=True)
        return (
            pull_back(
                values, x, Where(places == first, self._broadcast_to_windows(grad, values.shape), 0)
            ),
        )


def pad_for_ceil_mode(sweep: WindowAxis, length: Size) -> WindowAxis:
    """Add padding for a last, partial window, unless that would start beyond the input."""
    count = (sweep.slack(length) + sweep.stride - 1) // sweep.stride + 1
    starts = (sweep.before + length + sweep.stride - 1) // sweep.stride
    count = size_max(size_min(count, starts), count - 1)
    return sweep._replace(after=sweep.after + (count - 1) * sweep.stride - sweep.slack(length))


def _make_sweeps(
    op: str, x: Node, size: PerAxis, stride: PerAxis | None, padding: Padding, dilation: PerAxis
) -> list[WindowAxis]:
    sizes = per_axis(op, "size", size, spatial_axes(op, x))
    return make_window_axes(
        op, x.shape[2:], sizes, sizes if stride is None else stride, padding, dilation
    )


def max_pool(
    x: Operand,
    size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    ceil_mode: bool = False,
) -> Node:
    """The largest element of each window of `x`, which is (batch, channels, spatial...).

    The stride is the size unless it is given, and the other settings are as `conv`'s. `ceil_mode`
    keeps a last, partial window. A tie gives the gradient to the first element.
    """
    x = as_ordered("max_pool", x)
    sweeps = _make_sweeps("max_pool", x, size, stride, padding, dilation)
    return MaxPool(x, list(map(pad_for_ceil_mode, sweeps, x.shape[2:])) if ceil_mode else sweeps)


def avg_pool(
    x: Operand,
    size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Node:
    """The mean of each window, with the settings of `max_pool`.

    Padding counts as zeros unless `count_include_pad` is false. What `ceil_mode` adds never counts.
    """
    x = as_inexact(x)
    lengths = x.shape[2:]
    asked = _make_sweeps("avg_pool", x, size, stride, padding, dilation)
    sweeps = list(map(pad_for_ceil_mode, asked, lengths)) if ceil_mode else asked
    total = SumPool(x, sweeps)
    if count_include_pad:  # count over an input that takes in the padding
        pairs = list(zip(asked, sweeps, strict=True))
        lengths = tuple(a.before + n + a.after for a, n in zip(asked, lengths, strict=True))
        sweeps = [used._replace(before=0, after=used.after - a.after) for a, used in pairs]
    if all(sweep.before == sweep.after == 0 for sweep in sweeps):
        return total / product(sweep.size for sweep in sweeps)
    return total / SumPool(filled(Type((1, 1, *lengths), x.dtype), 1), sweeps)
