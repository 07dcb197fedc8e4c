"""The normalisations."""

from __future__ import annotations

import numpy as np

import gorgo as gg
from gorgo import nn
from gorgo.errors import FormatError, UnsupportedError
from gorgo.graph.node import Node
from gorgo.onnx.converters.windows import by_channel, power, root, with_channels
from gorgo.onnx.registry import converter
from gorgo.onnx.values import broadcast, dtype_of, try_static_value
from gorgo.ops.operands import one_axis, with_dtype
from gorgo.ops.views import reshaped


def _cast_to_stash_type(x: Node, stash_type: int) -> Node:
    """`x` with at least the precision that the model asks for."""
    return with_dtype(x, np.promote_types(x.dtype, dtype_of(stash_type)))


def _affine(x: Node, scale: Node, bias: Node | None = None) -> Node:
    y = gg.multiply(*broadcast(x, scale))
    return y if bias is None else gg.add(*broadcast(y, bias))


def _batch_norm_inference(
    x: Node, scale: Node, bias: Node, mean: Node, variance: Node, eps: float
) -> Node:
    """With constant statistics this is one multiply and one add, which a convolution can absorb."""
    values = [try_static_value(node) for node in (scale, bias, mean, variance)]
    constants = [value.astype(np.float64) for value in values if value is not None]
    if len(constants) < len(values):
        return _affine(x - mean, scale / gg.sqrt(variance + eps), bias)
    gain, shift, centre, spread = constants
    with np.errstate(all="ignore"):
        factor = (gain / np.sqrt(spread + eps)).astype(x.dtype)
        return x * gg.Constant(factor) + gg.Constant(shift - centre * factor, x.dtype)


@converter("BatchNormalization")
def batch_normalization(
    x: Node,
    scale: Node,
    bias: Node,
    mean: Node,
    variance: Node,
    *,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int,
) -> tuple[Node, ...]:
    if outputs > 1 and not training_mode:
        raise UnsupportedError("the outputs for training need training_mode, from opset 14 on")
    shape, channels = x.shape, scale.shape if scale.ndim else (1,)
    if x.ndim == 1:
        x = x[:, None]
    x = reshaped(x, (x.shape[0], *channels, *x.shape[1 + len(channels) :]))
    operands = [
        reshaped(with_dtype(node, x.dtype), (*channels, *[1] * (x.ndim - 1 - len(channels))))
        for node in (scale, bias, mean, variance)
    ]
    if not training_mode:
        gain, shift, centre, spread = operands
        return (reshaped(_batch_norm_inference(x, gain, shift, centre, spread, epsilon), shape),)
    y = _affine(nn.batch_norm(x, eps=epsilon), *operands[:2])
    others = (0, *range(2, x.ndim))
    running = (
        old * momentum + with_dtype(new, old.dtype) * (1 - momentum)
        for old, new in ((mean, gg.mean(x, others)), (variance, gg.var(x, others)))
    )
    return reshaped(y, shape), *running


@converter("InstanceNormalization")
def instance_normalization(x: Node, scale: Node, bias: Node, *, epsilon: float) -> Node:
    x = with_channels(x, scale.size)
    y = nn.layer_norm(x, eps=epsilon, axis=tuple(range(2, x.ndim)))
    return _affine(y, by_channel(scale, x), by_channel(bias, x))


@converter("GroupNormalization")
def group_normalization(
    x: Node,
    scale: Node,
    bias: Node,
    *,
    epsilon: float,
    num_groups: int,
    stash_type: int = 1,
    opset: int,
) -> Node:
    if x.ndim < 2 or num_groups < 1:
        raise FormatError(f"{x.shape} cannot be split into num_groups={num_groups}")
    if opset >= 21:
        x = reshaped(x, (x.shape[0], scale.size, *x.shape[2:]))
    groups = x.reshape((x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    y = nn.layer_norm(
        _cast_to_stash_type(groups, stash_type), eps=epsilon, axis=tuple(range(2, groups.ndim))
    )
    y = with_dtype(y, x.dtype)
    if opset >= 21:  # before that, the scale and the bias are by group
        y = y.reshape(x.shape)
    return reshaped(_affine(y, by_channel(scale, y), by_channel(bias, y)), x.shape)


@converter("LayerNormalization")
def layer_normalization(
    x: Node,
    scale: Node,
    bias: Node | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
    outputs: int,
) -> tuple[Node, ...]:
    axes = tuple(range(one_axis("LayerNormalization", axis, x.ndim), x.ndim))
    wide = _cast_to_stash_type(x, stash_type)
    y = _affine(with_dtype(nn.layer_norm(wide, eps=epsilon, axis=axes), x.dtype), scale, bias)
    if outputs == 1:
        return (y,)
    reciprocal = 1 / gg.sqrt(gg.var(wide, axes, keepdims=True) + epsilon)
    statistics = gg.mean(wide, axes, keepdims=True), reciprocal
    return y, *(with_dtype(value, dtype_of(stash_type)) for value in statistics)


@converter("RMSNormalization")
def rms_normalization(x: Node, scale: Node, *, axis: int, epsilon: float, stash_type: int) -> Node:
    axes = tuple(range(one_axis("RMSNormalization", axis, x.ndim), x.ndim))
    x = _cast_to_stash_type(x, stash_type)
    reciprocal = 1 / gg.sqrt(gg.mean(x * x, axes, keepdims=True) + epsilon)
    return _affine(with_dtype(x * reciprocal, scale.dtype), scale)


@converter("MeanVarianceNormalization")
def mean_variance_normalization(x: Node, *, axes: list[int], epsilon: float = 1e-9) -> Node:
    centred = x - gg.mean(x, axes or None, keepdims=True)
    return centred / (root(gg.mean(centred * centred, axes or None, keepdims=True), 2) + epsilon)


@converter("LpNormalization")
def lp_normalization(x: Node, *, axis: int, p: int) -> Node:
    return gg.div_no_nan(x, root(gg.sum(power(x, p), axis, keepdims=True), p))


@converter("LRN")
def lrn(x: Node, *, alpha: float, beta: float, bias: float, size: int) -> Node:
    if x.ndim < 2 or size < 1:
        raise FormatError(f"{x.shape} has no windows of size={size} across its channels")
    channels = x.shape[1]
    reach = min(size, 2 * channels + 1) if isinstance(channels, int) else size
    squares = gg.pad(x * x, {1: ((reach - 1) // 2, reach // 2)})
    shifted = [squares[:, start : start + channels] for start in range(reach)]
    base = bias + alpha / size * sum(shifted[1:], shifted[0])
    if beta not in (0.5, 0.75):
        return x / base**beta
    half = gg.sqrt(base)  # square roots cost a fraction of a general power
    return x / (half if beta == 0.5 else half * gg.sqrt(half))
