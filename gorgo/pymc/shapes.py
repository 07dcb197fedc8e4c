"""Converters for the ops that make, rearrange and index arrays."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
from pytensor.tensor.subtensor import indices_from_subtensor

import gorgo as gg
from gorgo.errors import ShapeError
from gorgo.graph.node import Node
from gorgo.graph.traversal import toposort
from gorgo.ops.elementwise import Cast
from gorgo.ops.views import reshaped, stretched, transposed
from gorgo.pymc.translator import Site, class_names, converts, fixed_value, is_variable


@converts("ViewOp", "DeepCopyOp", "TensorFromScalar", "ScalarFromTensor", "CpuContiguous")
@converts("SpecifyAssumptions", "Print", "TensorFromXTensor", "XTensorFromTensor")
def identity(site: Site, x: Node) -> Node:
    return x


@converts("ZeroGrad", "DisconnectedGrad")
def stop_gradient(site: Site, x: Node) -> Node:
    return gg.StopGradient(x)


@converts("Shape")
def shape(site: Site, x: Node) -> Node:
    return gg.Constant(np.array(x.shape, "int64"))


@converts("Shape_i")
def length(site: Site, x: Node) -> Node:
    return gg.Constant(x.shape[site.op.i])


@converts("SpecifyShape")
def specify_shape(site: Site, x: Node, *sizes: Node | None) -> Node:
    wanted = [size if size is None else site.integers(size) for size in sizes]
    if any(size not in (None, own) for size, own in zip(wanted, x.shape, strict=True)):
        raise ShapeError(f"an array has the shape {x.shape}, but must have {tuple(wanted)}.")
    return x


@converts("DimShuffle")
def dimshuffle(site: Site, x: Node) -> Node:
    order = site.op.new_order
    kept = [axis for axis in order if axis != "x"]
    sizes = [1 if axis == "x" else x.shape[axis] for axis in order]
    return reshaped(transposed(x, [*kept, *(i for i in range(x.ndim) if i not in kept)]), sizes)


@converts("Reshape")
def reshape(site: Site, x: Node, *sizes: Node) -> Node:
    return gg.reshape(x, [n for size in sizes for n in np.ravel(site.integers(size)).tolist()])


@converts("JoinDims")
def join_dims(site: Site, x: Node) -> Node:
    start, stop = site.op.start_axis, site.op.start_axis + site.op.n_axes
    return reshaped(x, (*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))


@converts("SplitDims")
def split_dims(site: Site, x: Node, sizes: Node) -> Node:
    axis = site.op.axis
    return gg.reshape(x, (*x.shape[:axis], *site.integers(sizes), *x.shape[axis + 1 :]))


@converts("Alloc")
def alloc(site: Site, x: Node, *sizes: Node) -> Node:
    return stretched(x, tuple(map(site.integers, sizes)))


@converts("AllocEmpty")
def alloc_empty(site: Site, *sizes: Node) -> Node:
    return gg.zeros(tuple(map(site.integers, sizes)), site.dtype)


@converts("MakeVector")
def make_vector(site: Site, *items: Node) -> Node:
    return gg.stack([x.astype(site.dtype) for x in items]) if items else gg.zeros(0, site.dtype)


@converts("Join")
def join(site: Site, *parts: Node) -> Node:
    return gg.concatenate([x.astype(site.dtype) for x in parts], site.op.axis)


@converts("Split")
def split(site: Site, x: Node, sizes: Node) -> list[Node]:
    *cuts, end = itertools.accumulate(site.integers(sizes))
    if end != x.shape[site.op.axis]:
        raise ShapeError(f"the parts add up to {end}, which does not fit {x.shape}.")
    return list(gg.split(x, cuts, site.op.axis))


@converts("Repeat")
def repeat(site: Site, x: Node, counts: Node) -> Node:
    return gg.repeat(x, site.integers(counts), site.op.axis)


@converts("ExtractDiag")
def diagonal(site: Site, x: Node) -> Node:
    return gg.diagonal(x, site.op.offset, site.op.axis1, site.op.axis2)


@converts("FillDiagonal")
def fill_diagonal(site: Site, x: Node, value: Node) -> Any:
    return gg.fill_diagonal(x, value, inplace=False)


@converts("BatchedDiag")
def batched_diag(site: Site, x: Node) -> Node:
    if x.ndim == 3:
        return gg.diagonal(x, 0, 1, 2)
    return gg.where(np.eye(int(x.shape[1]), dtype=bool), x[..., None], 0)


@converts("SortOp")
def sort(site: Site, x: Node) -> Node:
    return gg.sort(x, site.op.axis)


@converts("ArgSortOp")
def argsort(site: Site, x: Node) -> Node:
    return gg.argsort(x, site.op.axis)


@converts("SearchsortedOp")
def searchsorted(site: Site, table: Node, x: Node, sorter: Node | None = None) -> Node:
    return gg.searchsorted(table if sorter is None else table[sorter], x, site.op.side)


def _offset(x: Node) -> tuple[Node, int]:
    """An integer as a node and a constant that is added to it."""
    if isinstance(x, Cast) and x.inputs[0].dtype.kind in "iu":
        return _offset(x.inputs[0])
    if isinstance(x, gg.Add | gg.Sub):
        for own, other in (x.inputs, x.inputs[::-1])[: 1 + isinstance(x, gg.Add)]:
            if not is_variable(other) and not _uses_data(other):
                base, offset = _offset(own)
                return base, offset + int(other.eval()) * (1 if isinstance(x, gg.Add) else -1)
    return x, 0


def _uses_data(x: Node) -> bool:
    return any(isinstance(node, gg.Param) for node in toposort([x]))


def _key(site: Site, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """NumPy's index. A lone window whose place moves, as `x[t - 3 : t]`, becomes an array."""
    parts = indices_from_subtensor(operands, site.op.idx_list)

    def convert(part: Any) -> Any:
        if not isinstance(part, slice):
            is_known = part.dtype == bool or (not part.ndim and fixed_value(part) is not None)
            return site.array(part)[()] if is_known else part
        ends = part.start, part.stop
        is_alone = all(other is part or isinstance(other, slice) for other in parts)
        if is_alone and part.step is None and all(x is not None and is_variable(x) for x in ends):
            (base, start), (other, stop) = map(_offset, ends)
            if base is other:
                return part.start + np.arange(stop - start)
        return slice(*(x if x is None else site.integers(x) for x in (*ends, part.step)))

    key = tuple(map(convert, parts))
    if (
        sum(isinstance(a, slice) > isinstance(b, slice) for a, b in zip(parts, key, strict=True))
        > 1
    ):
        raise gg.UnsupportedError("two slices of one index both depend on a parameter.")
    return key


@converts("Subtensor", "AdvancedSubtensor")
def subtensor(site: Site, x: Node, *indices: Any) -> Node:
    return x[_key(site, indices)]


@converts("IncSubtensor", "AdvancedIncSubtensor")
def inc_subtensor(site: Site, x: Node, values: Node, *indices: Any) -> Any:
    key, values = _key(site, indices), values.astype(x.dtype)
    if site.op.set_instead_of_inc:
        return x.at[key].set(values)
    if "AdvancedIncSubtensor" in class_names(site.op) and site.op.ignore_duplicates:
        return x.at[key].set(x[key] + values)
    return x.at[key].add(values)
