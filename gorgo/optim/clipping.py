"""Gradient clipping. Each function takes a tree of gradients and keeps their dtypes."""

from __future__ import annotations

from typing import Any

from gorgo.autodiff.derivatives import nodes_of
from gorgo.errors import GraphError
from gorgo.graph.node import Node
from gorgo.graph.tree import unflatten
from gorgo.ops.arithmetic import Sqrt, clip
from gorgo.ops.elementwise import Where
from gorgo.ops.operands import as_node
from gorgo.ops.reductions import Sum
from gorgo.optim.base import cast_like, scalar


def global_norm(grads: Any) -> Node:
    """The Euclidean norm of all the elements of a tree together."""
    squares = [Sum((g * g.conj()).real) for g in nodes_of(grads, "global_norm: the gradients")]
    return Sqrt(sum(squares[1:], squares[0]) if squares else as_node(0.0))


def clip_by_global_norm(grads: Any, max_norm: float | Node) -> Any:
    """The gradients, all scaled by one factor so that their global norm is at most `max_norm`."""
    leaves = nodes_of(grads, "clip_by_global_norm: the gradients")
    limit, norm = scalar("clip_by_global_norm", "max_norm", max_norm), global_norm(leaves)
    factor = Where(norm <= limit, 1, limit / norm)
    return unflatten(grads, (g * cast_like(factor, g) for g in leaves))


def clip_by_value(grads: Any, low: float | Node, high: float | Node | None = None) -> Any:
    """The gradients with each element limited to [low, high], or without `high`, [-low, low]."""
    leaves = nodes_of(grads, "clip_by_value: the gradients")
    if high is None:
        high = scalar("clip_by_value", "the limit", low)
        low = -high
    elif not isinstance(low, Node) and not isinstance(high, Node) and not low <= high:
        raise GraphError(f"clip_by_value: low must not be above high, but they are {low}, {high}.")
    ends = as_node(low), as_node(high)
    return unflatten(grads, (clip(g, cast_like(ends[0], g), cast_like(ends[1], g)) for g in leaves))
