"""Rewrites that the compiling backends apply to every tape."""

from __future__ import annotations

import numpy as np

from gorgo.graph.estimates import growth
from gorgo.graph.node import Node
from gorgo.ops.gather_scatter import ScatterAdd
from gorgo.rewrite import rewrite

LONG_SCATTER = 1024  # indices


def needs_doubles(node: Node) -> bool:
    """Whether a node is a scatter-add that is too long to sum in its own, single, precision."""
    if not isinstance(node, ScatterAdd) or node.dtype not in ("float32", "complex64"):
        return False
    base, values, index, *_ = node.inputs
    short = isinstance(index.size, int) and index.size < LONG_SCATTER
    return not short and growth(base.size) <= growth(values.size)


@rewrite(ScatterAdd)
def wide_scatter(node: ScatterAdd) -> Node | None:
    """A long scatter-add -> one in double precision, since its sums cannot go by blocks."""
    if not needs_doubles(node):
        return None
    base, values, *indices = node.inputs
    wide = np.promote_types(node.dtype, "float64")
    return ScatterAdd(base.astype(wide), values.astype(wide), *indices).astype(node.dtype)
