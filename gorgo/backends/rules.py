"""Rewrites that the compiling backends apply to every tape."""

from __future__ import annotations

import numpy as np

from gorgo.graph.dims import guess
from gorgo.graph.node import Node
from gorgo.ops.gathering import ScatterAdd
from gorgo.rewrite import rewrite

LONG_SCATTER = 1024  # indices


@rewrite(ScatterAdd)
def wide_scatter(node: ScatterAdd) -> Node | None:
    """A long scatter-add -> one in double precision, since its sums cannot go by blocks."""
    base, values, *indices = node.inputs
    wide, count = np.promote_types(node.dtype, "float64"), indices[0].size
    if node.dtype.kind not in "fc" or wide == node.dtype:
        return None
    if (isinstance(count, int) and count < LONG_SCATTER) or guess(base.size) > guess(values.size):
        return None
    return ScatterAdd(base.astype(wide), values.astype(wide), *indices).astype(node.dtype)
