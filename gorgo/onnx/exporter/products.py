"""Matrix products, convolution and pooling."""

from __future__ import annotations

import math
from typing import Any

from gorgo.graph.dims import product
from gorgo.graph.node import Node
from gorgo.nn.convolution import Convolution
from gorgo.nn.pooling import MaxPool
from gorgo.nn.windows import WindowOp, count_windows
from gorgo.onnx.exporter.builder import Value, where
from gorgo.onnx.exporter.converter import Exporter, converts
from gorgo.onnx.exporter.layout import reshape_to
from gorgo.ops.contraction import Contract, Labels, MatMul, StrongContract, roles
from gorgo.ops.elementwise import Where
from gorgo.ops.logic import IsFinite


@converts(Contract, MatMul)
def _contract(graph: Exporter, node: Contract, a: Value, b: Value) -> Value:
    (left, right, out), sizes = node.labels, node.sizes
    batch, rows, columns, contract = roles(node.labels)

    def shape(*groups: Labels) -> list[Any]:
        return [product(sizes[label] for label in group) for group in groups]

    def matrices(x: Value, own: Labels, *groups: Labels) -> Value:
        labels = [label for group in (batch, *groups) for label in group]
        moved = x.transpose(map(own.index, labels))
        return reshape_to(moved, [sizes[label] for label in labels], shape(*zip(batch), *groups))

    if 0 in sizes.values():
        return graph.full(node.shape, 0, node.dtype)
    a, b = matrices(a, left, rows, contract), matrices(b, right, contract, columns)
    order = batch + rows + columns
    value = reshape_to(a.apply("MatMul", b), shape(*zip(batch), rows, columns), shape(*zip(order)))
    return value.transpose(map(order.index, out))


@converts(StrongContract)
def _strong_contract(graph: Exporter, node: StrongContract, *_: Value) -> Value:
    """The plain product where a NaN or an infinity counts, and elsewhere that of the rest."""
    pairs = list(zip(node.inputs, node.strong, strict=True))
    live = [(x != 0) | (not strong) for x, strong in pairs]
    bad = [~IsFinite(x) for x in node.inputs]

    def contract(a: Node, b: Node) -> Node:
        return Contract(a.astype(node.dtype), b.astype(node.dtype), node.labels)

    count_windows = contract(live[0], bad[1]) + contract(bad[0], live[1])
    finite = contract(*(Where(own, 0, x) for own, x in zip(bad, node.inputs, strict=True)))
    return graph.convert([Where(count_windows == 0, finite, contract(*node.inputs))])[0]


def _window_settings(node: WindowOp) -> dict[str, Any] | None:
    """The attributes of Conv and MaxPool, if onnxruntime has a kernel for these windows."""
    sizes, strides, dilations, before, after, spacings = zip(*node.sweeps, strict=True)
    if not all(isinstance(size, int) for size in (*sizes, *before, *after)):
        return None
    if node.dtype != "float32" or len(sizes) > 3 or max(spacings) > 1 or min(before) < 0:
        return None
    # Padding at the end may be negative. It can be left out if it crops no whole window.
    uncropped = [
        sweep._replace(after=max(n, 0)) for sweep, n in zip(node.sweeps, after, strict=True)
    ]
    if count_windows(uncropped, node.inputs[0].shape[2:]) != node.shape[2:]:
        return None
    pads = (*before, *(max(size, 0) for size in after))
    return {"kernel_shape": sizes, "strides": strides, "dilations": dilations, "pads": pads}


@converts(Convolution)
def _convolution(graph: Exporter, node: Convolution, x: Value, kernel: Value) -> Value | None:
    settings = _window_settings(node)
    if settings is None or not all(isinstance(n, int) and n for n in node.inputs[1].shape):
        return None
    return x.apply("Conv", kernel, group=node.groups, **settings)


@converts(MaxPool)
def _max_pool(graph: Exporter, node: MaxPool, x: Value) -> Value | None:
    settings = _window_settings(node)
    if settings is None or not isinstance(node.shape[1], int):
        return None
    if any(pad >= n for pad, n in zip(settings["pads"], settings["kernel_shape"] * 2, strict=True)):
        return None
    # onnxruntime skips NaN and never gives -inf, so a second pool finds the windows with those.
    kinds = where(x.apply("IsNaN"), 2, (x > -math.inf).cast(x.dtype)).apply("MaxPool", **settings)
    return where(kinds > 1, math.nan, where(kinds < 1, -math.inf, x.apply("MaxPool", **settings)))
