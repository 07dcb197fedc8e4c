"""The two classification losses. ONNX's bodies for them let a negative label count from the end."""

from __future__ import annotations

import gorgo as gg
from gorgo.errors import FormatError
from gorgo.graph.node import Node
from gorgo.onnx.converters.reductions import log_softmax
from gorgo.onnx.registry import converter
from gorgo.onnx.values import conform


@converter("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Node, target: Node, weight: Node | None = None, *, ignore_index: int | None, reduction: str
) -> Node:
    if x.ndim < 2 or target.ndim != x.ndim - 1 or reduction not in ("none", "sum", "mean"):
        raise FormatError(f"no {reduction!r} loss of scores {x.shape} at labels {target.shape}")
    x = gg.moveaxis(x, 1, -1)
    labels = conform(target, x.shape[:-1]).astype("int64")
    counted = gg.ones(labels.shape, bool) if ignore_index is None else labels != ignore_index
    labels = gg.where(labels < 0, labels - x.shape[-1], labels)  # out of range, not from the end
    labels = gg.where(counted, labels, 0)
    weights = counted.astype(x.dtype) if weight is None else gg.where(counted, weight[labels], 0)
    terms = gg.where(counted, -gg.take_along_axis(x, labels[..., None])[..., 0] * weights, 0)
    if reduction == "none":
        return terms
    return gg.sum(terms) if reduction == "sum" else gg.sum(terms) / gg.sum(weights)


@converter("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    x: Node, labels: Node, weight: Node | None = None, *, ignore_index: int | None, reduction: str
) -> tuple[Node, Node]:
    logs = log_softmax(x, 1)
    loss = negative_log_likelihood(
        logs, labels, weight, ignore_index=ignore_index, reduction=reduction
    )
    return loss, logs
