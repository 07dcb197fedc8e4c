"""Ops that interpolate an image: resizing, and sampling at computed coordinates."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial, reduce
from typing import NamedTuple, TypeAlias

import numpy as np

import gorgo as gg
from gorgo.errors import FormatError, UnsupportedError
from gorgo.graph.dims import Size, product, size_max
from gorgo.graph.node import Node
from gorgo.nn.windows import channels_first, channels_last, count_windows, spatial_axes
from gorgo.onnx.converters.windows import Ints, by_channel, pool_sweeps, window_of, with_channels
from gorgo.onnx.registry import converter
from gorgo.onnx.symbols import NotFixed
from gorgo.onnx.values import sizes, static_value, try_static_value, unify_sizes
from gorgo.ops.operands import many_axes, with_dtype
from gorgo.ops.views import reshaped

Taps: TypeAlias = "list[tuple[Node, Node]]"  # the pixels to read along an axis, and their weights
MAX_COORDINATE = 2**40  # a coordinate is clamped to this before it is cast to an index
ROUNDINGS: dict[str, Callable[[Node], Node]] = {
    "round_prefer_floor": lambda coordinate: gg.ceil(coordinate - 0.5),
    "round_prefer_ceil": lambda coordinate: gg.floor(coordinate + 0.5),
    "floor": gg.floor,
    "ceil": gg.ceil,
}


def _triangle(distance: Node) -> Node:
    return gg.maximum(1 - distance, 0)


def _cubic(distance: Node, a: float = -0.75) -> Node:
    """Keys' cubic convolution kernel, in factors so that it is exactly 0 at 1 and 2."""
    near = (distance - 1) * (((a + 2) * distance - 1) * distance - 1)
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return gg.where(distance <= 1, near, gg.where(distance >= 2, 0, far))


def _index(coordinate: Node) -> Node:
    return gg.where(
        coordinate > -MAX_COORDINATE, gg.minimum(coordinate, MAX_COORDINATE), -MAX_COORDINATE
    ).astype("int64")


def _constant_fold(table: Node) -> Node:
    value = try_static_value(table)
    return table if value is None else gg.Constant(value)


class AxisResize(NamedTuple):
    """How one axis is resized."""

    old: Size
    new: Size
    scale: float | None = None  # where it is not simply new / old
    start: float = 0.0  # the region of interest
    end: float = 1.0

    def coordinates(self, mode: str) -> Node:
        """The source coordinate of each output pixel."""
        old, new, scale, start, end = self
        i = gg.arange(new).astype("float64")
        exact = gg.asarray(new, "float64") if scale is None else gg.asarray(old, "float64") * scale

        def to_source(coordinate: Node) -> Node:  # multiplied first, so that a tie is exactly one
            return coordinate * old / new if scale is None else coordinate / scale

        several = gg.asarray(new) > 1
        match mode:
            case "half_pixel":
                return to_source(i + 0.5) - 0.5
            case "half_pixel_symmetric":
                return (1 - new / exact) * old / 2 + to_source(i + 0.5) - 0.5
            case "pytorch_half_pixel":
                return gg.where(several, to_source(i + 0.5) - 0.5, 0)
            case "tf_half_pixel_for_nn":
                return to_source(i + 0.5)
            case "asymmetric":
                return to_source(i)
            case "align_corners":
                return i * (old - 1) / size_max(new - 1, 1)
            case "tf_crop_and_resize":
                fraction = start + i * (end - start) / size_max(new - 1, 1)
                return gg.where(several, fraction, (start + end) / 2) * (old - 1)
        raise UnsupportedError(f"coordinate_transformation_mode={mode!r} is not supported")

    def antialias_scale(self) -> float:
        """The antialiasing factor on distances, which widens a filter when downsampling."""
        if self.scale is not None:
            return min(self.scale, 1)
        if isinstance(self.old, int) and isinstance(self.new, int):
            return min(self.new / self.old, 1) if self.old and self.new else 1
        raise NotFixed


def _resize_by_scale(length: Size, scale: float) -> AxisResize:
    if not 0 < scale < math.inf:
        raise FormatError(f"the scale {scale} must be positive")
    if isinstance(length, int):  # in float32, where 10 * 0.7 is 7
        return AxisResize(length, int(np.float32(length * scale)), scale)
    ratio = Fraction(scale)
    if (
        ratio.denominator > 1024
    ):  # not a short binary fraction, so the rounding depends on the length
        raise NotFixed
    return AxisResize(length, length * ratio.numerator // ratio.denominator, scale)


def _resize_to_sizes(lengths: list[Size], wanted: Sequence[Size], policy: str) -> list[AxisResize]:
    if policy == "stretch":
        return list(map(AxisResize, lengths, wanted))
    pairs = [
        (old, new)
        for old, new in zip(lengths, wanted, strict=True)
        if isinstance(old, int) and isinstance(new, int) and old
    ]
    if len(pairs) < len(lengths):
        raise NotFixed
    if policy not in ("not_larger", "not_smaller"):
        raise UnsupportedError(f"keep_aspect_ratio_policy={policy!r} is not supported")
    scale = (min if policy == "not_larger" else max)(Fraction(new, old) for old, new in pairs)
    return [AxisResize(old, int(old * scale + Fraction(1, 2)), float(scale)) for old, _ in pairs]


def _interpolate(
    x: Node,
    axis: int,
    coordinates: Node,
    kernel: Callable[[Node], Node],
    radius: int,
    antialias_scale: float,
    exclude_outside: int,
) -> Node:
    """Interpolate `x` at `coordinates` along an axis, with a table of pixels and one of weights."""
    last, reach = x.shape[axis] - 1, math.ceil(radius / antialias_scale)
    pixels = gg.floor(coordinates) + np.arange(1 - reach, 1 + reach)[:, None]
    weights = kernel(abs(pixels - coordinates) * antialias_scale)
    if exclude_outside:
        weights = gg.where((pixels >= 0) & (pixels <= last), weights, 0)
    weights = _constant_fold(gg.div_no_nan(weights, gg.sum(weights, 0)).astype(x.dtype))
    indices, rest = _constant_fold(gg.clip(_index(pixels), 0, last)), [1] * (x.ndim - 1 - axis)
    if reach > 2:
        return gg.sum(gg.take(x, indices, axis) * weights.reshape((*weights.shape, *rest)), axis)
    terms = (
        gg.take(x, indices[tap], axis) * weights[tap].reshape((*coordinates.shape, *rest))
        for tap in range(2 * reach)
    )
    return reduce(gg.add, terms)


def _nearest(x: Node, axis: int, coordinates: Node, rounding: str) -> Node:
    if rounding not in ROUNDINGS:
        raise UnsupportedError(f"nearest_mode={rounding!r} is not supported")
    coordinates = coordinates.astype("float32")  # the scale's own precision, in which 3 / 0.6 is 5
    indices = gg.clip(_index(ROUNDINGS[rounding](coordinates)), 0, x.shape[axis] - 1)
    return gg.take(x, _constant_fold(indices), axis)


@converter("Resize", since=11)
def resize(
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    new_sizes: Node | None = None,
    *,
    antialias: int = 0,
    axes: Ints = None,
    coordinate_transformation_mode: str,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str,
    nearest_mode: str,
) -> Node:
    if mode not in ("nearest", "linear", "cubic") or (mode != "nearest" and x.dtype.kind != "f"):
        raise UnsupportedError(f"mode={mode!r} is not supported for {x.dtype}")
    chosen = many_axes("Resize", axes or None, x.ndim)
    lengths = [x.shape[axis] for axis in chosen]
    given = [node for node in (scales, new_sizes) if node is not None and node.size != 0]
    if len(given) != 1 or given[0].size != len(chosen):
        raise FormatError(f"it takes either scales or sizes, for each of {len(chosen)} axes")
    if given[0] is scales:
        specs = list(map(_resize_by_scale, lengths, static_value(given[0]).ravel().tolist()))
    else:
        specs = _resize_to_sizes(lengths, sizes(given[0]), keep_aspect_ratio_policy)
    cropping = coordinate_transformation_mode == "tf_crop_and_resize"
    if cropping and roi is not None and roi.size != 0:
        starts, ends = static_value(roi.reshape((2, len(chosen)))).tolist()
        regions = zip(specs, starts, ends, strict=True)
        specs = [spec._replace(start=a, end=b) for spec, a, b in regions]
    kernel, radius = (_triangle, 1) if mode == "linear" else (partial(_cubic, a=cubic_coeff_a), 2)
    outside = []
    for axis, spec in zip(chosen, specs, strict=True):
        if spec.new == spec.old and spec[2:] in ((None, 0, 1), (1, 0, 1)):
            continue
        coordinates = spec.coordinates(coordinate_transformation_mode)
        if mode == "nearest":
            x = _nearest(x, axis, coordinates, nearest_mode)
        else:
            antialias_scale = spec.antialias_scale() if antialias else 1
            x = _interpolate(x, axis, coordinates, kernel, radius, antialias_scale, exclude_outside)
        if cropping:
            coordinates = coordinates.astype("float32").reshape(
                (spec.new, *[1] * (x.ndim - 1 - axis))
            )
            outside.append(_constant_fold((coordinates < 0) | (coordinates > spec.old - 1)))
    for mask in outside:
        x = gg.where(mask, with_dtype(extrapolation_value, x.dtype), x)
    return x


@converter("Upsample", since=9)
@converter("Resize", until=11)
def resize_from_corner(x: Node, scales: Node, *, mode: str) -> Node:
    """The oldest resizing, whose nearest pixel is the one before, or when shrinking, after."""
    factors = static_value(scales).ravel()
    for rounding, part in (("ceil", np.minimum(factors, 1)), ("floor", np.maximum(factors, 1))):
        x = resize(
            x,
            scales=gg.Constant(part),
            coordinate_transformation_mode="asymmetric",
            mode="linear" if mode == "bilinear" else mode,
            nearest_mode=rounding,
        )
    return x


@converter("Upsample", until=9)
def upsample(x: Node, *, mode: str, scales: list[float]) -> Node:
    return resize_from_corner(x, gg.Constant(scales, "float32"), mode=mode)


def _taps(coordinate: Node, mode: str = "linear") -> Taps:
    if mode == "nearest":
        return [(_index(gg.round(coordinate)), gg.Constant(1, coordinate.dtype))]
    floor = gg.floor(coordinate)
    index, part = _index(floor), coordinate - floor
    if mode == "linear":
        return [(index, 1 - part), (index + 1, part)]
    return [(index + k, _cubic(part - k if k <= 0 else k - part)) for k in (-1, 0, 1, 2)]


def _terms(image: Node, leading: Sequence[Node], taps: Sequence[Taps]) -> Iterator[Node]:
    """Each weighted neighbour in (leading..., spatial..., channels). Beyond the image it is 0."""
    lasts = [length - 1 for length in image.shape[len(leading) : -1]]
    for corner in itertools.product(*taps):
        indices, weights = zip(*corner, strict=True)
        clipped = [gg.clip(index, 0, last) for index, last in zip(indices, lasts, strict=True)]
        inside = reduce(operator.and_, map(operator.eq, indices, clipped))
        weight = with_dtype(reduce(gg.multiply, weights), image.dtype)
        yield gg.where(inside[..., None], image[(*leading, *clipped)] * weight[..., None], 0)


def _axis_index(length: Size, after: int) -> Node:
    """0, 1, ... along an axis that has others after it."""
    return gg.arange(length).reshape((length, *[1] * after))


def _apply_padding_mode(index: Node, length: Size, padding_mode: str, align_corners: int) -> Node:
    if padding_mode == "zeros":
        return index
    if padding_mode == "border":
        return gg.clip(index, 0, length - 1)
    if padding_mode != "reflection":
        raise UnsupportedError(f"padding_mode={padding_mode!r} is not supported")
    repeats_edge = int(not align_corners)
    period = size_max(2 * (length - 1 + repeats_edge), 1)
    return gg.minimum(index % period, (period - repeats_edge) - index % period)


@converter("GridSample")
def grid_sample(x: Node, grid: Node, *, align_corners: int, mode: str, padding_mode: str) -> Node:
    mode, axes = mode.removeprefix("bi"), spatial_axes("GridSample", x)
    if mode not in ("nearest", "linear", "cubic") or (mode != "nearest" and x.dtype.kind != "f"):
        raise UnsupportedError(f"mode={mode!r} is not supported for {x.dtype}")
    if grid.ndim != x.ndim:
        raise FormatError(f"the grid {grid.shape} does not fit the input {x.shape}")
    unify_sizes(grid.shape[0], x.shape[0])
    unify_sizes(grid.shape[-1], axes)
    taps = []
    for axis, length in enumerate(x.shape[2:]):
        unit = grid[..., axes - 1 - axis] + 1
        coordinate = unit / 2 * (length - 1) if align_corners else (unit * length - 1) / 2
        taps.append(
            [
                (_apply_padding_mode(index, length, padding_mode, align_corners), weight)
                for index, weight in _taps(coordinate, mode)
            ]
        )
    terms = _terms(channels_last(x), [_axis_index(grid.shape[0], axes)], taps)
    return with_dtype(channels_first(reduce(gg.add, terms)), x.dtype)


@converter("AffineGrid")
def affine_grid(theta: Node, size: Node, *, align_corners: int) -> Node:
    lengths = tuple(sizes(size)[2:])
    axes = len(lengths)
    if theta.ndim != 3:
        raise FormatError(f"theta {theta.shape} must hold a matrix for each image")
    theta = theta.reshape((theta.shape[0], *[1] * axes, axes, axes + 1))
    grid = theta[..., axes]
    for axis, length in enumerate(lengths):
        twice = 2 * _axis_index(length, axes - axis).astype(theta.dtype)
        coordinate = twice / size_max(length - 1, 1) if align_corners else (twice + 1) / length
        grid = grid + theta[..., axes - 1 - axis] * (coordinate - 1)
    return grid


@converter("RoiAlign")
def roi_align(
    x: Node,
    rois: Node,
    batch_indices: Node,
    *,
    coordinate_transformation_mode: str = "output_half_pixel",
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
) -> Node:
    shift = {"half_pixel": 0.5, "output_half_pixel": 0}.get(coordinate_transformation_mode)
    if shift is None or mode not in ("avg", "max") or x.ndim != 4 or rois.ndim != 2:
        raise FormatError("it takes images, a matrix of boxes, and the modes that ONNX defines")
    boxes = (rois * spatial_scale - shift).reshape((rois.shape[0], 4, 1, 1, 1, 1))
    taps, wanted, inside = [], [], []  # by (box, row, column, sample's row, sample's column)
    for axis, (length, bins) in enumerate(
        zip(x.shape[2:], (output_height, output_width), strict=True)
    ):
        start = boxes[:, 1 - axis]
        extent = boxes[:, 3 - axis] - start
        step = (extent if shift else gg.maximum(extent, 1)) / bins
        count = gg.full((), sampling_ratio, x.dtype) if sampling_ratio > 0 else gg.ceil(step)
        sample = _axis_index(int(static_value(count).max(initial=1)), 1 - axis).astype(x.dtype)
        coordinate = start + _axis_index(bins, 3 - axis).astype(x.dtype) * step
        coordinate = coordinate + (sample + 0.5) * step / gg.maximum(count, 1)
        taps.append(_taps(gg.clip(coordinate, 0, length - 1)))
        wanted.append(sample < count)
        inside.append((coordinate >= -1) & (coordinate <= length))
    images = batch_indices.reshape((rois.shape[0], 1, 1, 1, 1))
    values = reduce(
        gg.add if mode == "avg" else gg.maximum, _terms(channels_last(x), [images], taps)
    )
    values = gg.where((inside[0] & inside[1])[..., None], values, 0)
    used = gg.broadcast_to((wanted[0] & wanted[1])[..., None], (*values.shape[:-1], 1))
    if mode == "max":
        largest = gg.max(gg.where(used, values, -math.inf), (3, 4))
        return channels_first(gg.where(gg.any(used, (3, 4)), largest, 0))
    total = gg.sum(gg.where(used, values, 0), (3, 4))
    return channels_first(gg.div_no_nan(total, gg.sum(used.astype(x.dtype), (3, 4))))


@converter("DeformConv")
def deform_conv(
    x: Node,
    w: Node,
    offset: Node,
    b: Node | None = None,
    mask: Node | None = None,
    *,
    dilations: Ints,
    group: int = 1,
    kernel_shape: Ints,
    offset_group: int = 1,
    pads: Ints,
    strides: Ints,
) -> Node:
    window = window_of(w, kernel_shape)
    x = with_channels(x, w.shape[1] * group)
    (batch, channels, *lengths), axes = x.shape, len(window)
    sweeps = pool_sweeps(x, window, "NOTSET", pads, strides, dilations)
    positions = count_windows(sweeps, x.shape[2:])
    shape = (batch, offset_group, *window, *positions)
    offset = offset.reshape((batch, offset_group, *window, axes, *positions))
    taps = []
    for axis, sweep in enumerate(sweeps):
        regular = _axis_index(sweep.size, 2 * axes - 1 - axis) * sweep.dilation - sweep.before
        regular = regular + _axis_index(positions[axis], axes - 1 - axis) * sweep.stride
        taps.append(_taps(regular.astype(x.dtype) + gg.take(offset, axis, 2 + axes)))
    image = gg.moveaxis(x.reshape((batch, offset_group, channels // offset_group, *lengths)), 2, -1)
    leading = [_axis_index(batch, 2 * axes + 1), _axis_index(offset_group, 2 * axes)]
    patches = reduce(gg.add, _terms(image, leading, taps))
    if mask is not None:
        patches = patches * mask.reshape((*shape, 1))
    depth = product(w.shape[1:])
    columns = gg.moveaxis(patches, -1, 2).reshape((batch, group, depth, product(positions)))
    y = w.reshape((group, w.shape[0] // group, depth)) @ columns
    y = reshaped(y, (batch, w.shape[0], *positions))
    return y if b is None else y + by_channel(b, y)
