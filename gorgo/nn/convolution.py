"""Convolution and transposed convolution, each one contraction of a kernel with input windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gorgo.errors import ShapeError
from gorgo.graph.dims import Shape, Size, exact_quotient
from gorgo.graph.node import Node, Type
from gorgo.graph.regularity import Regularity
from gorgo.nn.windows import (
    WindowAxis,
    WindowOp,
    as_attrs,
    at_least,
    channels_first,
    channels_last,
    count_windows,
    make_window_axes,
    per_axis,
    spatial_axes,
    windows,
)
from gorgo.ops.contraction import Contract, Labels
from gorgo.ops.operands import as_node, common_size, promote_all
from gorgo.ops.shapes import swapaxes
from gorgo.ops.views import Broadcast, Slice, filled, reshaped, stretched, transposed

if TYPE_CHECKING:
    from gorgo.nn.windows import Padding, PerAxis
    from gorgo.ops.operands import Operand

BATCH, GROUP, CHANNEL, FILTER = -1, -2, -3, -4  # labels; positions and windows count from 0


class Convolution(WindowOp):
    """The cross-correlation of x with a kernel (filters, channels of a group, window...)."""

    groups: Size
    regularity = Regularity.POLYNOMIAL

    def __init__(self, x: Node, kernel: Node, windows: Sequence[WindowAxis], groups: Size) -> None:
        positions = count_windows([WindowAxis(*sweep) for sweep in windows], x.shape[2:])
        type_ = Type((x.shape[0], kernel.shape[0], *positions), x.dtype)
        super().__init__([x, kernel], type_, windows=as_attrs(windows), groups=groups)

    def _split(self, size: Size) -> Shape:
        """Split a channel axis into (groups, channels per group). A single group gets no axis."""
        return (size,) if self.groups == 1 else (self.groups, size // self.groups)

    def _group_channels(self, x: Node) -> Node:
        """Rearrange (batch, channels, spatial...) as (batch, spatial..., group, channel)."""
        return reshaped(channels_last(x), (x.shape[0], *x.shape[2:], *self._split(x.shape[1])))

    def _patches(self) -> Node:
        return windows(self._group_channels(self.inputs[0]), self.sweeps, self.ndim - 1)

    def _labels(self) -> tuple[Labels, Labels, Labels]:
        """The einsum labels of the patches, the grouped kernel and the grouped result."""
        axes, group = self.ndim - 2, () if self.groups == 1 else (GROUP,)
        positions, window = range(axes), range(axes, 2 * axes)
        return (
            (BATCH, *positions, *window, *group, CHANNEL),
            (*group, FILTER, CHANNEL, *window),
            (BATCH, *positions, *group, FILTER),
        )

    def expand(self) -> Node:
        kernel = self.inputs[1]
        filters = reshaped(kernel, (*self._split(kernel.shape[0]), *kernel.shape[1:]))
        out = Contract(self._patches(), filters, self._labels())
        return channels_first(reshaped(out, (self.shape[0], *self.shape[2:], self.shape[1])))

    def vjp(self, grad: Node) -> tuple[Node, Node]:
        x, kernel = self.inputs
        patches, filters, out = self._labels()
        # The product comes out with the windows' axes as its rows and the filters as its columns.
        product_labels = (
            *filters[: filters.index(FILTER)],
            *filters[2 - self.ndim :],
            CHANNEL,
            FILTER,
        )
        product = Contract(
            self._patches().conj(), self._group_channels(grad), (patches, out, product_labels)
        )
        return (
            _transposed_convolution(grad, kernel.conj(), self.sweeps, self.groups, x.shape[2:]),
            reshaped(transposed(product, map(product_labels.index, filters)), kernel.shape),
        )

    def on_masked(
        self, inputs: Sequence[Node], position: int, mask: Node
    ) -> tuple[Node, Node] | None:
        if position == 1:
            return None
        x, kernel = inputs
        used = mask.any(1, keepdims=True)
        if any(length != 1 for length in used.shape[2:]):
            image = stretched(used.astype("float32"), (used.shape[0], 1, *x.shape[2:]))
            window = filled(Type((1, 1, *kernel.shape[2:]), image.dtype), 1)
            used = Convolution(image, window, self.sweeps, 1) != 0
        return self.with_inputs(inputs), used

    def batched(self, *inputs: Node) -> Node:
        x, kernel = inputs
        copies, batch, channels, *lengths = x.shape
        if isinstance(kernel, Broadcast) and kernel.inputs[0].shape == kernel.shape[1:]:
            x = reshaped(x, (copies * batch, channels, *lengths))  # one kernel: a longer batch
            out = Convolution(x, kernel.inputs[0], self.sweeps, self.groups)
            return reshaped(out, (copies, *self.shape))
        # Each copy has its own kernel, so the copies are further groups.
        x = reshaped(swapaxes(x, 0, 1), (batch, copies * channels, *lengths))
        kernel = reshaped(kernel, (copies * kernel.shape[1], *kernel.shape[2:]))
        out = Convolution(x, kernel, self.sweeps, copies * self.groups)
        return swapaxes(reshaped(out, (batch, copies, *self.shape[1:])), 0, 1)


def _transposed_convolution(
    x: Node, kernel: Node, sweeps: Sequence[WindowAxis], groups: Size, lengths: Shape
) -> Node:
    """The adjoint of a convolution whose input has these spatial lengths."""
    filters, channels, *window = kernel.shape
    starts = (0, 0, *(size - 1 for size in window))
    moves = tuple((axis, 1 if axis < 2 else -1) for axis in range(kernel.ndim))
    flipped = Slice(kernel, kernel.shape, starts, moves)
    if groups == 1:
        swapped = swapaxes(flipped, 0, 1)
    else:
        swapped = swapaxes(reshaped(flipped, (groups, filters // groups, channels, *window)), 1, 2)
        swapped = reshaped(swapped, (groups * channels, filters // groups, *window))
    return Convolution(
        x, swapped, list(map(WindowAxis.adjoint, sweeps, x.shape[2:], lengths)), groups
    )


def _check_operands(
    op: str, x: Operand, kernel: Operand, groups: int, transpose: bool
) -> tuple[Node, Node, int]:
    """Check that the kernel fits the input and the groups, and promote both to one dtype."""
    x, kernel, groups = as_node(x), as_node(kernel), at_least(1, op, "groups", groups)
    layout = "channels, filters / groups" if transpose else "filters, channels / groups"
    problem = (
        f"{op}: the kernel {kernel.name} {kernel.shape} does not fit {x.name} {x.shape} with "
        f"groups={groups}. For an input (batch, channels, spatial...), it must be ({layout}, "
        "window...)"
    )
    if kernel.ndim != spatial_axes(op, x) + 2:
        raise ShapeError(f"{problem}, with as many axes.")
    channels = kernel.shape[0] if transpose else kernel.shape[1] * groups
    if common_size(channels, x.shape[1]) is None:
        raise ShapeError(f"{problem}: it takes {channels} channels, not {x.shape[1]}.")
    if exact_quotient(kernel.shape[0], groups) is None:
        raise ShapeError(f"{problem}: {kernel.shape[0]} is not a multiple of {groups}.")
    x, kernel = promote_all([x, kernel])
    return reshaped(x, (x.shape[0], channels, *x.shape[2:])), kernel, groups


def conv(
    x: Operand,
    kernel: Operand,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Node:
    """The cross-correlation of `x`, (batch, channels, spatial...), with each filter of a kernel.

    The kernel is (filters, channels / groups, window...). `stride`, `padding` and `dilation` are
    one integer, or one for each spatial axis. An axis may also be padded by a pair (before, after),
    and `padding` may be "valid" (none) or "same" (enough for ceil(length / stride) results).
    """
    x, kernel, groups = _check_operands("conv", x, kernel, groups, transpose=False)
    sweeps = make_window_axes("conv", x.shape[2:], kernel.shape[2:], stride, padding, dilation)
    return Convolution(x, kernel, sweeps, groups)


def conv_transpose(
    x: Operand,
    kernel: Operand,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    output_padding: PerAxis = 0,
) -> Node:
    """The adjoint of `conv` with the same kernel, (channels, filters / groups, window...).

    The result has the shortest lengths from which `conv` would give those of `x`, or with padding
    "same", `stride` times those of `x`. `output_padding` adds to them, at the end.
    """
    op = "conv_transpose"
    x, kernel, groups = _check_operands(op, x, kernel, groups, transpose=True)
    strides = per_axis(op, "stride", stride, x.ndim - 2)
    extras = per_axis(op, "output_padding", output_padding, x.ndim - 2, least=0)
    enlarged = tuple(length * step for length, step in zip(x.shape[2:], strides, strict=True))
    sweeps = make_window_axes(op, enlarged, kernel.shape[2:], strides, padding, dilation)
    lengths = tuple(
        (length - 1) * sweep.stride + sweep.span - sweep.before - sweep.after + extra
        for length, sweep, extra in zip(x.shape[2:], sweeps, extras, strict=True)
    )
    if any(isinstance(length, int) and length < 1 for length in lengths):
        raise ShapeError(f"{op}: padding={padding} leaves nothing: the lengths would be {lengths}.")
    return _transposed_convolution(x, kernel, sweeps, groups, lengths)
