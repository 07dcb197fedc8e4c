"""Reductions, softmax and sorting."""

from __future__ import annotations

import math

from gorgo.graph.dims import Shape, product
from gorgo.graph.dtypes import INDEX
from gorgo.onnx.exporter.builder import Value, where
from gorgo.onnx.exporter.control import running_product
from gorgo.onnx.exporter.converter import Exporter, converts
from gorgo.ops.arithmetic import Maximum
from gorgo.ops.reductions import All, Any, Extreme, Max, Min, Prod, Reduce, Sum
from gorgo.ops.softmax_family import Peak, Softmax
from gorgo.ops.sort_family import ArgSort

SHORT_SUM = 1024  # terms; a longer float32 sum uses float64, as a runtime may add serially


def _emit_reduce(op: str, node: Reduce, x: Value) -> Value:
    return x.apply(op, x.graph.sizes(node.axis), keepdims=int(node.keepdims)) if node.axis else x


def _as_columns(node: Reduce, x: Value) -> tuple[Value, Shape]:
    """`x` as a matrix with a column for each result, and the shape of that."""
    kept = [axis for axis in range(node.inputs[0].ndim) if axis not in node.axis]
    shape = (node.count, product(node.shape))
    return x.transpose([*node.axis, *kept]).reshape(shape), shape


@converts(Sum)
def _sum(graph: Exporter, node: Sum, x: Value) -> Value:
    if node.dtype.kind != "f":  # onnxruntime's ReduceSum rounds large integers
        ones = graph.full([1, node.count], 1, node.dtype)
        return ones.apply("MatMul", _as_columns(node, x)[0]).reshape(node.shape)
    short = isinstance(node.count, int) and node.count <= SHORT_SUM
    return _emit_reduce("ReduceSum", node, x if short else x.cast("float64")).cast(node.dtype)


@converts(Prod)
def _prod(graph: Exporter, node: Prod, x: Value) -> Value:
    if node.dtype.kind == "f":
        return _emit_reduce("ReduceProd", node, x)
    columns, shape = _as_columns(node, x)  # and so does its ReduceProd
    return running_product(graph, shape, columns)[0].reshape(node.shape)


def _as_signed(x: Value) -> Value:
    """Integers as int32 or int64, in the same order."""
    if x.dtype == "uint64":
        x = x.apply("BitwiseXor", 2**63)
    return x.cast("int32" if x.dtype.itemsize < 4 or x.dtype == "int32" else INDEX)


@converts(Max, Min, Peak, Any, All)
def _extreme(graph: Exporter, node: Extreme, x: Value) -> Value:
    op = "ReduceMax" if node.combine is Maximum else "ReduceMin"
    if node.dtype.kind == "f":  # ONNX does not say what becomes of a NaN
        spoilt = _emit_reduce("ReduceMax", node, x.apply("IsNaN").cast("int32")) > 0
        return where(spoilt, math.nan, _emit_reduce(op, node, x))
    value = _emit_reduce(op, node, _as_signed(x))
    if node.dtype.kind == "b":
        return value > 0  # right for no elements too, which give the lowest or highest integer
    value = value.cast(node.dtype)
    return value.apply("BitwiseXor", 2**63) if node.dtype == "uint64" else value


@converts(Softmax)
def _softmax(graph: Exporter, node: Softmax, x: Value) -> Value | None:
    return x.apply("Softmax", axis=node.axis[0]) if len(node.axis) == 1 else None


@converts(ArgSort)
def _argsort(graph: Exporter, node: ArgSort, x: Value) -> Value:
    def order(keys: Value) -> Value:
        operands = [keys, graph.sizes(node.shape[-1:])]
        return graph.several("TopK", operands, [keys.dtype, INDEX], largest=0)[1]

    if x.dtype.kind != "f":
        return order(_as_signed(x))
    # TopK keeps ties in order, so a second sort moves the NaNs behind the infinities.
    missing = x.apply("IsNaN")
    first = order(where(missing, math.inf, x))
    second = order(missing.cast("int32").apply("GatherElements", first, axis=-1))
    return first.apply("GatherElements", second, axis=-1)
