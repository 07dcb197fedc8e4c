"""Attention, built directly so that named lengths stay simple and its softmax is one op."""

from __future__ import annotations

import math

import numpy as np

import gorgo as gg
from gorgo.errors import FormatError
from gorgo.graph.dims import size_max
from gorgo.graph.node import Node
from gorgo.onnx.registry import converter
from gorgo.onnx.values import broadcast, conform, dtype_of, require
from gorgo.ops.operands import with_dtype
from gorgo.ops.softmax_family import SoftmaxOrZero
from gorgo.ops.views import reshaped


def _split_heads(x: Node, heads: int | None) -> Node:
    """As (batch, heads, length, width)."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or not heads:
        raise FormatError(f"{x.shape} must have four axes, or three and a number of heads")
    return x.reshape((*x.shape[:2], heads, x.shape[2] // heads)).swapaxes(1, 2)


def _append_to_cache(past: Node | None, new: Node) -> Node:
    if past is None:
        return new
    past = conform(past, (*new.shape[:2], *past.shape[2:3], new.shape[3]))
    return gg.concatenate([past, new], 2)


def _grouped_matmul(a: Node, b: Node) -> Node:
    """a @ b for grouped-query attention: consecutive heads of `a` share one head of `b`."""
    batch, heads, rows, width = a.shape
    grouped = reshaped(a, (batch, b.shape[1], heads // b.shape[1] * rows, width))
    return reshaped(grouped @ b, (batch, heads, rows, b.shape[3]))


def _apply_mask(scores: Node, mask: Node, pads: bool) -> Node:
    keys, boolean = scores.shape[3], mask.dtype.kind == "b"
    if pads and mask.ndim and mask.shape[-1] != keys:
        missing = keys - mask.shape[-1]
        require(missing, f"the mask {mask.shape} is longer than the {keys} keys")
        mask = mask if boolean else with_dtype(mask, scores.dtype)
        fill = False if boolean else -math.inf
        mask = gg.pad(mask, {-1: (0, size_max(missing, 0))}, constant_values=fill)
    stretched, mask = broadcast(scores, mask)
    if boolean:
        return reshaped(gg.where(mask, stretched, -math.inf), scores.shape)
    return reshaped(stretched + with_dtype(mask, scores.dtype), scores.shape)


@converter("Attention")
def attention(
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    valid_keys: Node | None = None,
    *,
    is_causal: int,
    kv_num_heads: int | None,
    left_window_size: int = -1,
    q_num_heads: int | None,
    qk_matmul_output_mode: int,
    right_window_size: int = -1,
    scale: float | None,
    softcap: float,
    softmax_precision: int | None,
    opset: int,
) -> tuple[Node, ...]:
    if qk_matmul_output_mode not in range(4) or (past_key is not None and valid_keys is not None):
        raise FormatError("there is no such qk_matmul_output_mode, or there are two caches")
    packed = q.ndim == 3
    q, k, v = (
        _split_heads(q, q_num_heads),
        _split_heads(k, kv_num_heads),
        _split_heads(v, kv_num_heads),
    )
    batch, heads, queries, width = q.shape
    k = _append_to_cache(past_key, conform(k, (batch, *k.shape[1:3], width)))
    v = _append_to_cache(past_value, conform(v, (batch, k.shape[1], *v.shape[2:])))
    v = conform(v, (*k.shape[:3], v.shape[3]))

    factor = 1 / gg.sqrt(gg.asarray(width, q.dtype)) if scale is None else scale
    raw = _grouped_matmul(q * factor, k.swapaxes(2, 3))
    capped = softcap * gg.tanh(raw / softcap) if softcap else raw
    scores = capped if mask is None else _apply_mask(capped, mask, pads=opset >= 24)
    key, query = gg.arange(k.shape[2]), gg.arange(queries)[:, None]
    if valid_keys is not None:
        valid_keys = valid_keys.reshape((batch, 1, 1, 1))
        scores, query = (
            gg.where(key < valid_keys, scores, -math.inf),
            query + (valid_keys - queries),
        )
    elif past_key is not None:
        query = query + past_key.shape[2]
    if is_causal or right_window_size >= 0:
        scores = gg.where(key - query <= (0 if is_causal else right_window_size), scores, -math.inf)
    if left_window_size >= 0:
        scores = gg.where(query - key <= left_window_size, scores, -math.inf)

    work = np.promote_types(q.dtype, dtype_of(softmax_precision)) if softmax_precision else q.dtype
    softmax = gg.softmax if scores is capped else SoftmaxOrZero
    weights = with_dtype(softmax(with_dtype(scores, work)), q.dtype)
    y = with_dtype(_grouped_matmul(weights, v), q.dtype)
    if packed:
        y = y.swapaxes(1, 2).reshape((batch, queries, heads * v.shape[3]))
    return y, k, v, (raw, capped, scores, weights)[qk_matmul_output_mode]
