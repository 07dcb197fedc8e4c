"""Arithmetic on 8-bit and 16-bit integers that stand for real numbers."""

from __future__ import annotations

import numpy as np

import gorgo as gg
from gorgo.errors import FormatError, UnsupportedError
from gorgo.graph.dims import Size, product
from gorgo.graph.dtypes import DType
from gorgo.graph.node import Node
from gorgo.onnx.converters.windows import Ints, by_channel, conv
from gorgo.onnx.registry import converter
from gorgo.onnx.values import dtype_of
from gorgo.ops.operands import one_axis, with_dtype
from gorgo.ops.views import reshaped

FLOAT32, FLOAT64, INT32, UINT8 = map(np.dtype, ("float32", "float64", "int32", "uint8"))


def _expand_parameter(value: Node, x: Node, axis: int, block_size: int = 0) -> Node:
    """Shape a per-tensor, per-axis or per-block scale or zero point to broadcast with `x`."""
    if value.size == 1:
        return reshaped(value, ())
    axis = one_axis("the op", axis, x.ndim)
    if not block_size:
        return reshaped(value, (x.shape[axis], *[1] * (x.ndim - 1 - axis)))
    return reshaped(gg.take(value, gg.arange(x.shape[axis]) // block_size, axis), x.shape)


def _saturate(steps: Node, zero: Node | None, dtype: DType) -> Node:
    """Round `steps` to an integer, add the zero point, and saturate to the dtype's range."""
    if dtype.kind not in "iu" or dtype.itemsize > 2:
        raise UnsupportedError(f"quantising to {dtype} is not supported")
    y = gg.round(steps) if zero is None else gg.round(steps) + with_dtype(zero, steps.dtype)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return gg.where(y >= low, gg.minimum(y, high), low).astype(dtype)  # NaN is never cast


@converter("QuantizeLinear")
def quantize_linear(
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,  # concerns 8-bit floats alone
) -> Node:
    work = dtype_of(precision) if precision else scale.dtype
    if work.kind != "f":
        raise UnsupportedError(f"a scale of {work} is not supported")
    dtype = dtype_of(output_dtype) if output_dtype else UINT8 if zero is None else zero.dtype
    steps = with_dtype(x, work) / _expand_parameter(with_dtype(scale, work), x, axis, block_size)
    return _saturate(
        steps, None if zero is None else _expand_parameter(zero, x, axis, block_size), dtype
    )


@converter("DequantizeLinear")
def dequantize_linear(
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    if zero is not None:
        x = with_dtype(x, INT32) - _expand_parameter(zero, x, axis, block_size)
    return with_dtype(x, dtype) * _expand_parameter(with_dtype(scale, dtype), x, axis, block_size)


@converter("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Node) -> tuple[Node, Node, Node]:
    low, high = gg.minimum(gg.min(x), 0), gg.maximum(gg.max(x), 0)
    scale = gg.where(high == low, 1, (high - low) / 255)
    zero = _saturate(-low / scale, None, UINT8)
    return _saturate(x / scale, zero, UINT8), scale, zero


def _exact_dtype(depth: Size, *operands: Node) -> DType:
    """A float that holds every sum of `depth` products exactly, as products of floats are fast."""
    if any(x.dtype.kind not in "iu" or x.dtype.itemsize > 1 for x in operands):
        raise UnsupportedError("only products of 8-bit integers are supported")
    return FLOAT32 if isinstance(depth, int) and depth * 255**2 <= 2**24 else FLOAT64


def _subtract_zero_point(x: Node, zero: Node | None, dtype: DType) -> Node:
    return x.astype(dtype) if zero is None else x.astype(dtype) - zero.astype(dtype)


def _wrap_to_int32(total: Node) -> Node:
    """An exact sum as int32, which wraps if it must."""
    return (total if total.dtype == FLOAT32 else total.astype("int64")).astype(INT32)


def _per_row(value: Node) -> Node:
    return reshaped(value, ()) if value.size == 1 else value[:, None] if value.ndim == 1 else value


def _per_column(value: Node) -> Node:
    return reshaped(value, ()) if value.size == 1 else value


@converter("MatMulInteger")
def matmul_integer(
    a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None
) -> Node:
    if not a.ndim or not b.ndim:
        raise FormatError(f"{a.shape} and {b.shape} are not matrices")
    depth = b.shape[max(b.ndim - 2, 0)]
    dtype = _exact_dtype(depth, a, b)
    left = _subtract_zero_point(a, None if a_zero is None else _per_row(a_zero), dtype)
    right = _subtract_zero_point(b, None if b_zero is None else _per_column(b_zero), dtype)
    return _wrap_to_int32(reshaped(left, (*left.shape[:-1], depth)) @ right)


@converter("QLinearMatMul")
def qlinear_matmul(
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    y_scale: Node,
    y_zero: Node,
) -> Node:
    factor = _per_row(a_scale) * _per_column(b_scale) / _per_row(y_scale)
    total = matmul_integer(a, b, a_zero, b_zero)
    return _saturate(total.astype(factor.dtype) * factor, _per_row(y_zero), y_zero.dtype)


@converter("ConvInteger")
def conv_integer(
    x: Node,
    w: Node,
    x_zero: Node | None = None,
    w_zero: Node | None = None,
    *,
    auto_pad: str,
    dilations: Ints,
    group: int,
    kernel_shape: Ints,
    pads: Ints,
    strides: Ints,
) -> Node:
    dtype = _exact_dtype(product(w.shape[1:]), x, w)
    total = conv(
        _subtract_zero_point(x, None if x_zero is None else reshaped(x_zero, ()), dtype),
        _subtract_zero_point(w, None if w_zero is None else _expand_parameter(w_zero, w, 0), dtype),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return _wrap_to_int32(total)


@converter("QLinearConv")
def qlinear_conv(
    x: Node,
    x_scale: Node,
    x_zero: Node,
    w: Node,
    w_scale: Node,
    w_zero: Node,
    y_scale: Node,
    y_zero: Node,
    b: Node | None = None,
    *,
    auto_pad: str,
    dilations: Ints,
    group: int,
    kernel_shape: Ints,
    pads: Ints,
    strides: Ints,
) -> Node:
    total = conv_integer(
        *(x, w, x_zero, w_zero),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    total = total if b is None else total + by_channel(b, total)
    factor = reshaped(x_scale, ()) * _expand_parameter(w_scale, total, 1) / reshaped(y_scale, ())
    return _saturate(total.astype(factor.dtype) * factor, reshaped(y_zero, ()), y_zero.dtype)
