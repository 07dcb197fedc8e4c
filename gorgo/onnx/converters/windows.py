"""Convolution, pooling and the ops that undo them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import gorgo as gg
from gorgo import nn
from gorgo.errors import FormatError, UnsupportedError
from gorgo.graph.dims import Size, product, size_max
from gorgo.graph.node import Node
from gorgo.nn.pooling import MaxPool, SumPool, pad_for_ceil_mode
from gorgo.nn.windows import (
    WindowAxis,
    channels_first,
    channels_last,
    count_windows,
    make_window_axes,
    spatial_axes,
    windows,
)
from gorgo.onnx.registry import converter
from gorgo.onnx.values import conform, require, sizes, unify_sizes
from gorgo.ops.assembly import Place
from gorgo.ops.views import Slice, reshaped

Ints: TypeAlias = "list[int] | None"
Pairs: TypeAlias = "list[tuple[Size, Size]]"
PADDING_INDEX = 2**62  # the index of padding, after every element's


def _pad_pairs(pads: Ints, axes: int) -> Pairs:
    pads = pads or [0] * (2 * axes)
    if len(pads) != 2 * axes:
        raise FormatError(f"pads={pads} must have two values for each of {axes} spatial axes")
    return list(zip(pads[:axes], pads[axes:], strict=True))


def _split_padding(total: Size, auto_pad: str) -> tuple[Size, Size]:
    """Padding split between two ends. A negative amount all goes to the last."""
    before = (size_max(total, 0) + int(auto_pad != "SAME_UPPER")) // 2
    return before, total - before


def _is_same(auto_pad: str) -> bool:
    if auto_pad not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise FormatError(f"there is no auto_pad={auto_pad!r}")
    return auto_pad.startswith("SAME")


def _resolve_padding(
    x: Node, window: Sequence[Size], auto_pad: str, pads: Ints, strides: Ints, dilations: Ints
) -> Pairs:
    axes = spatial_axes("the op", x)
    if len(window) != axes:
        raise FormatError(f"the window {tuple(window)} does not fit the input {x.shape}")
    if not _is_same(auto_pad):
        return _pad_pairs(None if auto_pad == "VALID" else pads, axes)
    sweeps = make_window_axes("the op", x.shape[2:], window, strides or 1, "same", dilations or 1)
    totals = (sweep.before + sweep.after for sweep in sweeps)
    return [_split_padding(max(t, 0) if isinstance(t, int) else t, auto_pad) for t in totals]


def by_channel(value: Node, x: Node) -> Node:
    """A value for each channel, shaped to broadcast against (batch, channels, spatial...)."""
    return reshaped(value, (x.shape[1], *[1] * (x.ndim - 2)))


def with_channels(x: Node, channels: Size) -> Node:
    """`x`, whose channels may be a name in the file though its weights fix their number."""
    spatial_axes("the op", x)
    unify_sizes(x.shape[1], channels)
    return reshaped(x, (x.shape[0], channels, *x.shape[2:]))


def window_of(w: Node, kernel_shape: Ints) -> tuple[Size, ...]:
    """The window of a kernel, which the attribute may only repeat."""
    if w.ndim < 3 or (kernel_shape and len(kernel_shape) != w.ndim - 2):
        raise FormatError(f"the kernel {w.shape} does not fit kernel_shape={kernel_shape}")
    for size, stated in zip(w.shape[2:], kernel_shape or (), strict=False):
        unify_sizes(size, stated)
    return w.shape[2:]


@converter("Conv")
def conv(
    x: Node,
    w: Node,
    b: Node | None = None,
    *,
    auto_pad: str,
    dilations: Ints,
    group: int,
    kernel_shape: Ints,
    pads: Ints,
    strides: Ints,
) -> Node:
    padding = _resolve_padding(x, window_of(w, kernel_shape), auto_pad, pads, strides, dilations)
    y = nn.conv(
        with_channels(x, w.shape[1] * group), w, strides or 1, padding, dilations or 1, group
    )
    return y if b is None else y + by_channel(b, y)


@converter("ConvTranspose")
def conv_transpose(
    x: Node,
    w: Node,
    b: Node | None = None,
    *,
    auto_pad: str,
    dilations: Ints,
    group: int,
    kernel_shape: Ints,
    output_padding: Ints,
    output_shape: Ints,
    pads: Ints,
    strides: Ints,
) -> Node:
    window, lengths = window_of(w, kernel_shape), x.shape[2:]
    extras = list(output_padding or [0] * len(lengths))
    padding = _resolve_padding(
        x, window, "VALID" if _is_same(auto_pad) else auto_pad, pads, None, None
    )
    if output_shape or _is_same(auto_pad):
        sweeps = make_window_axes("ConvTranspose", lengths, window, strides or 1, 0, dilations or 1)
        if len(extras) != len(lengths) or len(output_shape or lengths) < len(lengths):
            raise FormatError("output_shape and output_padding take a value for each spatial axis")
        for axis, (length, sweep) in enumerate(zip(lengths, sweeps, strict=True)):
            wanted = output_shape[axis - len(lengths)] if output_shape else length * sweep.stride
            full = (length - 1) * sweep.stride + sweep.span + extras[axis]
            before, after = _split_padding(full - wanted, auto_pad)
            if isinstance(after, int) and after < 0:
                extras[axis], after = extras[axis] - after, 0
            padding[axis] = before, after
    x = with_channels(x, w.shape[0])
    y = nn.conv_transpose(x, w, strides or 1, padding, dilations or 1, group, output_padding=extras)
    return y if b is None else y + by_channel(b, y)


def pool_sweeps(
    x: Node,
    window: Sequence[Size],
    auto_pad: str,
    pads: Ints,
    strides: Ints,
    dilations: Ints,
    ceil_mode: int = 0,
) -> list[WindowAxis]:
    """How a window moves along each spatial axis of `x`."""
    padding = _resolve_padding(x, window, auto_pad, pads, strides, dilations)
    sweeps = make_window_axes("the op", x.shape[2:], window, strides or 1, padding, dilations or 1)
    if ceil_mode and not _is_same(auto_pad):
        return list(map(pad_for_ceil_mode, sweeps, x.shape[2:]))
    return sweeps


def _max_pool_indices(x: Node, y: Node, sweeps: Sequence[WindowAxis], storage_order: int) -> Node:
    """The flat index in `x` of the first element of each window that equals the result `y`."""
    places = gg.arange(x.size).reshape(x.shape)
    values, indices = (
        windows(channels_last(array), sweeps, x.ndim, fill)
        for array, fill in ((x, 0), (places, PADDING_INDEX))
    )
    window = tuple(range(x.ndim, values.ndim))
    found = (values == gg.expand_dims(channels_last(y), window)) | (values != values)
    first = channels_first(gg.min(gg.where(found, indices, PADDING_INDEX), window))
    if not storage_order:
        return first
    by_column = gg.arange(x.size).reshape((*x.shape[:2], *x.shape[:1:-1]))
    return gg.take(gg.transpose(by_column, (0, 1, *range(x.ndim - 1, 1, -1))), first, mode="clip")


@converter("MaxPool")
def max_pool(
    x: Node,
    *,
    auto_pad: str,
    ceil_mode: int = 0,
    dilations: Ints,
    kernel_shape: list[int],
    pads: Ints,
    storage_order: int = 0,
    strides: Ints,
    outputs: int,
) -> Node | tuple[Node, Node]:
    sweeps = pool_sweeps(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    y = MaxPool(x, sweeps)
    return y if outputs < 2 else (y, _max_pool_indices(x, y, sweeps, storage_order))


def _refuse_dilated_overhang(x: Node, sweeps: Sequence[WindowAxis]) -> None:
    """ONNX's conformance cases count such a window's missing elements, and onnxruntime does not.

    A named length must serve every size, so it is not refused, and follows onnxruntime.
    """
    for sweep, length in zip(sweeps, x.shape[2:], strict=True):
        overhang = pad_for_ceil_mode(sweep, length).after - sweep.after
        if (
            sweep.dilation > 1
            and sweep.stride > 1
            and isinstance(length, int)
            and int(overhang) > 0
        ):
            raise UnsupportedError(
                "count_include_pad=1 has no agreed meaning for a dilated window that ceil_mode=1 "
                "takes beyond the padding"
            )


@converter("AveragePool")
def average_pool(
    x: Node,
    *,
    auto_pad: str,
    ceil_mode: int = 0,
    count_include_pad: int,
    dilations: Ints,
    kernel_shape: list[int],
    pads: Ints,
    strides: Ints,
) -> Node:
    ceil = bool(ceil_mode) and not _is_same(auto_pad)
    if ceil and count_include_pad:
        _refuse_dilated_overhang(
            x, pool_sweeps(x, kernel_shape, auto_pad, pads, strides, dilations)
        )
    return nn.avg_pool(
        x,
        kernel_shape,
        strides or 1,
        _resolve_padding(x, kernel_shape, auto_pad, pads, strides, dilations),
        dilations or 1,
        ceil_mode=ceil,
        count_include_pad=bool(count_include_pad),
    )


def power(x: Node, p: float) -> Node:
    """abs(x) ** p, the terms of a norm."""
    if p <= 0:
        raise FormatError(f"p={p} must be positive")
    return abs(x) if p == 1 else x * x if p == 2 else abs(x) ** p


def root(total: Node, p: float) -> Node:
    """The norm from the sum of its terms, with a gradient of 0 at 0."""
    if p == 1:
        return total
    return gg.where(total == 0, 0, gg.sqrt(total) if p == 2 else total ** (1 / p))


@converter("LpPool")
def lp_pool(
    x: Node,
    *,
    auto_pad: str,
    ceil_mode: int = 0,
    dilations: Ints,
    kernel_shape: list[int],
    p: int,
    pads: Ints,
    strides: Ints,
) -> Node:
    sweeps = pool_sweeps(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return root(SumPool(power(x, p), sweeps), p)


@converter("GlobalAveragePool")
def global_average_pool(x: Node) -> Node:
    return gg.mean(x, tuple(range(2, x.ndim)), keepdims=True)


@converter("GlobalMaxPool")
def global_max_pool(x: Node) -> Node:
    return gg.max(x, tuple(range(2, x.ndim)), keepdims=True)


@converter("GlobalLpPool")
def global_lp_pool(x: Node, *, p: int) -> Node:
    return root(gg.sum(power(x, p), tuple(range(2, x.ndim)), keepdims=True), p)


@converter("MaxUnpool")
def max_unpool(
    x: Node,
    indices: Node,
    output_shape: Node | None = None,
    *,
    kernel_shape: list[int],
    pads: Ints,
    strides: Ints,
) -> Node:
    if output_shape is None:
        sweeps = pool_sweeps(x, kernel_shape, "NOTSET", pads, strides, None)
        pairs = zip(x.shape[2:], sweeps, strict=True)
        shape = [
            *x.shape[:2],
            *((n - 1) * s.stride + s.span - s.before - s.after for n, s in pairs),
        ]
    else:
        shape = sizes(output_shape)
    values = reshaped(x, indices.shape)
    return reshaped(gg.zeros(product(shape), x.dtype).at[indices].set(values), shape)


@converter("Col2Im")
def col2im(
    x: Node, image_shape: Node, block_shape: Node, *, dilations: Ints, pads: Ints, strides: Ints
) -> Node:
    lengths, block = tuple(sizes(image_shape)), sizes(block_shape)
    if x.ndim != 3 or len(block) != len(lengths):
        raise FormatError(f"{x.shape} does not hold blocks {block} of an image {lengths}")
    padding = _pad_pairs(pads, len(lengths))
    sweeps = make_window_axes("Col2Im", lengths, block, strides or 1, padding, dilations or 1)
    for sweep, length in zip(sweeps, lengths, strict=True):
        require(sweep.slack(length), f"the blocks {block} do not fit the image {lengths}")
    positions, leading = count_windows(sweeps, lengths), (x.shape[0], x.shape[1] // product(block))
    unify_sizes(x.shape[2], product(positions))
    moves = (
        *((0, 1), (1, 1)),
        *((axis, sweep.dilation) for axis, sweep in enumerate(sweeps, 2)),
        *((axis, sweep.stride) for axis, sweep in enumerate(sweeps, 2)),
    )
    padded = (*leading, *(s.before + n + s.after for s, n in zip(sweeps, lengths, strict=True)))
    blocks = x.reshape((*leading, *block, *positions))
    image = Place(blocks, shape=padded, regions=[((0,) * len(padded), moves)])
    starts = (0, 0, *(sweep.before for sweep in sweeps))
    return Slice(image, (*leading, *lengths), starts, tuple((i, 1) for i in range(image.ndim)))


@converter("CausalConvWithState")
def causal_conv_with_state(
    x: Node,
    w: Node,
    b: Node | None = None,
    past: Node | None = None,
    *,
    activation: str,
    dilation: int = 1,
) -> tuple[Node, Node]:
    """ONNX has a body for this only where the channels are a number in the file."""
    if w.ndim != 3 or dilation < 1 or activation not in ("none", "silu", "swish"):
        raise FormatError(f"no such op for {w.shape}, dilation={dilation} and {activation!r}")
    x = with_channels(x, w.shape[0])
    length, state = x.shape[-1], (*x.shape[:2], (w.shape[2] - 1) * dilation)
    seen = gg.concatenate(
        [gg.zeros(state, x.dtype) if past is None else conform(past, state), x], 2
    )
    moves = (0, 1), (1, 1), (2, 1), (2, dilation)
    y = gg.sum(Slice(seen, (*x.shape, w.shape[2]), (0, 0, 0), moves) * w, -1)
    y = y if b is None else y + by_channel(b, y)
    return y if activation == "none" else nn.silu(y), seen[:, :, length:]
