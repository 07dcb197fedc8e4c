"""Ops that make arrays: constants, ranges, masks and random numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import gorgo as gg
from gorgo.errors import FormatError
from gorgo.graph.dims import Size
from gorgo.graph.dtypes import Array, DType
from gorgo.graph.node import Node
from gorgo.onnx.registry import converter
from gorgo.onnx.values import dtype_of, sizes, static_value
from gorgo.ops.operands import one_axis


@converter("Constant")
def constant(
    *,
    value: Array | None,
    sparse_value: Array | None,
    value_float: float | None,
    value_floats: list[float] | None,
    value_int: int | None,
    value_ints: list[int] | None,
) -> Node:
    options: list[tuple[Any, str | None]] = [(value, None), (sparse_value, None)]
    options += [(value_float, "f4"), (value_floats, "f4"), (value_int, "i8"), (value_ints, "i8")]
    given = [option for option in options if option[0] is not None]
    if len(given) != 1:
        raise FormatError(f"it must have one value, not {len(given)}.")
    return gg.Constant(*given[0])


@converter("ConstantOfShape")
def constant_of_shape(shape: Node, *, value: Array | None) -> Node:
    return gg.full(sizes(shape), np.float32(0) if value is None else value.reshape(()))


@converter("Range")
def range_(start: Node, limit: Node, delta: Node, *, stash_type: int) -> Node:
    """`stash_type` applies to 16-bit floats alone, which are refused."""
    step = static_value(delta).item()
    if step == 0:
        raise FormatError("its step is 0.")
    if start.dtype.kind == "i":
        (first,), (last,) = sizes(start), sizes(limit)
        return gg.arange(first, last, step, start.dtype)
    (count,) = sizes(gg.maximum(gg.ceil((limit - start) / step), 0))
    return start.reshape(()) + gg.arange(count, dtype=start.dtype) * float(step)


@converter("EyeLike")
def eye_like(x: Node, *, dtype: int | None, k: int) -> Node:
    rows, columns = x.shape
    return gg.eye(rows, columns, k, dtype_of(dtype) if dtype else x.dtype)


@converter("Trilu")
def trilu(x: Node, k: Node | None, *, upper: int) -> Node:
    diagonals = gg.arange(x.shape[-1]) - gg.arange(x.shape[-2])[:, None]
    offset = 0 if k is None else k.reshape(())
    return gg.where(diagonals >= offset if upper else diagonals <= offset, x, gg.zeros((), x.dtype))


@converter("OneHot")
def one_hot(indices: Node, depth: Node, values: Node, *, axis: int, opset: int) -> Node:
    (count,) = sizes(depth.astype("int64"))
    places = indices.astype("int64")[..., None]
    if opset >= 11:
        places = gg.where(places < 0, places + count, places)
    hot = gg.where(places == gg.arange(count), values[1], values[0])
    return gg.moveaxis(hot, -1, one_axis("axis", axis, hot.ndim))


def _generator(seed: float | None) -> gg.random.Generator:
    """A seed fixes the sequence, but ONNX does not define it, so other runtimes' differ."""
    return gg.random.default_rng(None if seed is None else int(np.float32(seed).view(np.uint32)))


def _draw_type(
    like: Node | None, shape: Sequence[Size], dtype: int | None
) -> tuple[Sequence[Size], DType]:
    if like is None:
        return tuple(shape), dtype_of(dtype or 0)
    return like.shape, dtype_of(dtype) if dtype else like.dtype


@converter("RandomNormal", "RandomNormalLike")
def random_normal(
    like: Node | None, *, shape: list[int], dtype: int, mean: float, scale: float, seed: float
) -> Node:
    size, kind = _draw_type(like, shape, dtype)
    return _generator(seed).normal(mean, scale, size, dtype=kind)


@converter("RandomUniform", "RandomUniformLike")
def random_uniform(
    like: Node | None, *, shape: list[int], dtype: int, low: float, high: float, seed: float
) -> Node:
    size, kind = _draw_type(like, shape, dtype)
    return _generator(seed).uniform(low, high, size, dtype=kind)
