"""Mapping a graph over a new leading axis."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gorgo.errors import ArgumentError, ShapeError
from gorgo.graph.dims import Size
from gorgo.graph.dtypes import INDEX
from gorgo.graph.function import HigherOrderOp
from gorgo.graph.leaves import Argument, Iota
from gorgo.graph.node import MultiOutputOp, Node, Result, Type
from gorgo.graph.origins import OriginScope
from gorgo.graph.trace_context import iteration_scope
from gorgo.graph.traversal import toposort
from gorgo.graph.tree import flatten, map_tree, unflatten
from gorgo.ops.operands import as_node, common_size, one_axis
from gorgo.ops.shapes import moveaxis
from gorgo.ops.views import Broadcast, reshaped


def with_batch(x: Node, mapped: bool, size: Size) -> Node:
    """`x` with the leading axis, repeated along it if it has none yet."""
    return x if mapped else Broadcast(x, (size, *x.shape))


def batch_graph(
    outputs: Sequence[Node], batches: Mapping[Node, Node]
) -> tuple[list[Node], list[bool]]:
    """The outputs when some nodes are replaced by batches of them, and which become batches."""
    if not batches:
        return list(outputs), [False] * len(outputs)
    size = next(iter(batches.values())).shape[0]
    oldest = min(node.serial for node in batches)
    new = {node: (batch, True) for node, batch in batches.items()}
    results: dict[Node, list[tuple[Node, bool]]] = {}
    for node in toposort(outputs, lambda node: node.serial <= oldest or node in batches):
        if isinstance(node, Result) and node.inputs[0] in results:
            new[node] = results[node.inputs[0]][node.index]
        if node in new or not any(x in new for x in node.inputs):
            continue
        inputs, mapped = zip(*(new.get(x, (x, False)) for x in node.inputs), strict=True)
        with OriginScope(node.origin):
            if not any(mapped):
                done, flag = node.with_inputs(inputs), False
            elif isinstance(node, HigherOrderOp):
                results[node] = list(zip(*node.batch_results(inputs, mapped), strict=True))
                continue
            else:
                done, flag = (
                    node.batched(*map(with_batch, inputs, mapped, [size] * len(mapped))),
                    True,
                )
            if isinstance(done, MultiOutputOp):
                results[node] = [(result, flag) for result in done.results]
            else:
                new[node] = done, flag
    found = [new.get(node, (node, False)) for node in outputs]
    return [node for node, _ in found], [flag for _, flag in found]


def _axes_for(tree: Any, axes: Any, what: str) -> list[Any]:
    """An axis or None for each leaf. Wherever `axes` has one, it serves that whole part."""
    if not isinstance(axes, tuple | list | dict):
        return [axes] * len(flatten(tree))
    if isinstance(axes, dict) and isinstance(tree, dict) and axes.keys() == tree.keys():
        pairs = [(tree[key], axes[key]) for key in tree]
    elif (
        isinstance(axes, tuple | list) and isinstance(tree, tuple | list) and len(axes) == len(tree)
    ):
        pairs = list(zip(tree, axes, strict=True))
    else:
        raise ArgumentError(f"vmap: {what}={axes} does not have one entry for each value.")
    return [axis for part, own in pairs for axis in _axes_for(part, own, what)]


def vmap(fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that applies `fn` to every slice of its arguments at once, and stacks the results.

    `in_axes` names the axis to map over: one for all arguments, or one for each, with None for an
    argument that is passed whole. `out_axes` says where that axis goes in the results. It equals a
    loop over the slices, in errors too, and a random draw that `fn` makes differs between them.
    """

    def mapped(*args: Any) -> Any:
        leaves = flatten(args)
        batches: dict[Node, Node] = {}
        for i, axis in enumerate(_axes_for(args, in_axes, "in_axes")):
            if axis is not None:
                x = as_node(leaves[i])
                batch = moveaxis(x, one_axis("vmap", axis, x.ndim), 0)
                leaves[i] = Argument(Type(batch.shape[1:], batch.dtype))
                batches[leaves[i]] = batch
        sizes = list(dict.fromkeys(batch.shape[0] for batch in batches.values()))
        if not sizes:
            raise ArgumentError("vmap: no argument is mapped: in_axes must name an axis.")
        if any(common_size(sizes[0], other) is None for other in sizes):
            raise ShapeError(f"vmap: the mapped axes must have one length, but have {sizes}.")
        batches = {x: reshaped(batch, (sizes[0], *x.shape)) for x, batch in batches.items()}
        with iteration_scope(item := Argument(Type((), INDEX))):
            result = map_tree(as_node, fn(*unflatten(args, leaves)))
        outputs, flags = batch_graph(flatten(result), batches | {item: Iota(sizes[0])})
        axes = _axes_for(result, out_axes, "out_axes")
        stacked = map(with_batch, outputs, flags, sizes[:1] * len(flags))
        return unflatten(result, map(moveaxis, stacked, [0] * len(axes), axes))

    return mapped
