"""Which bodies `vmap` may run for the items that would not have run them.

That lets a branch or a loop run in SIMD lanes across a batch. It is right only if the body cannot
fail, hang or be seen to run. Any other is mapped item by item.
"""

from __future__ import annotations

from collections.abc import Sequence

from gorgo.autodiff.vmap import batch_graph, with_batch
from gorgo.control.indexed_updates import in_place_results
from gorgo.graph.collectives import Collective
from gorgo.graph.digest import is_builtin
from gorgo.graph.dims import Size
from gorgo.graph.function import Function, HigherOrderOp, arguments_like
from gorgo.graph.leaves import Constant
from gorgo.graph.node import Composite, Node
from gorgo.graph.requirements import open_requirements
from gorgo.graph.traversal import toposort
from gorgo.ops.elementwise import Elementwise, Where
from gorgo.ops.gather_scatter import CheckIndex
from gorgo.ops.views import reshaped


def can_speculate(op: HigherOrderOp) -> bool:
    """Whether all items may run an op's bodies. Choosing between updated arrays would copy them."""
    return all(map(_is_total, op.bodies)) and not in_place_results(op)


def updates_conditionally(loop: HigherOrderOp) -> bool:
    """Whether a loop updates a carry by index within a branch or a loop, where items may differ."""
    return bool(in_place_results(loop)) and any(map(in_place_results, loop.bodies[0].nodes))


def _is_total(body: Function) -> bool:
    return body.cached(_is_total, lambda: all(map(_always_ends, body.nodes)))


def _always_ends(node: Node) -> bool:
    """Whether an op gives a value for any operands, and does nothing else."""
    if any(open_requirements(node)):
        return False
    if isinstance(node, HigherOrderOp):
        bounded = not node.repeats or "length" in node.attrs
        return bounded and all(map(_is_total, node.bodies))
    rules = (value for value in node.attrs.values() if isinstance(value, Function))
    if not all(map(_is_total, rules)):  # a derivative would run them
        return False
    if isinstance(node, CheckIndex):  # the constructor has checked a constant
        return isinstance(node.inputs[0], Constant) and isinstance(node.length, int)
    if isinstance(node, Composite):
        return all(
            map(_always_ends, toposort([node.with_inputs(arguments_like(node.inputs)).expand()]))
        )
    known = is_builtin(type(node)) or (isinstance(node, Elementwise) and node.c is not None)
    return known and (node.pure or isinstance(node, Collective))


def batch_function(
    body: Function, inputs: Sequence[Node], mapped: Sequence[bool], size: Size
) -> list[Node]:
    """A body's outputs, all with the leading axis that the `mapped` inputs have."""
    results, flags = batch_outputs(body, inputs, mapped)
    return [with_batch(y, flag, size) for y, flag in zip(results, flags, strict=True)]


def batch_outputs(
    body: Function, inputs: Sequence[Node], mapped: Sequence[bool]
) -> tuple[list[Node], list[bool]]:
    """A body's outputs when the `mapped` inputs have a leading axis, and which have it too."""
    triples = list(zip(arguments_like(body.arguments), inputs, mapped, strict=True))
    outputs = body(*(stand_in if flag else x for stand_in, x, flag in triples))
    return batch_graph(outputs, {stand_in: x for stand_in, x, flag in triples if flag})


def select_items(condition: Node, a: Node, b: Node) -> Node:
    """`where`, with a condition for each item of a batch."""
    return Where(reshaped(condition, condition.shape + (1,) * (a.ndim - 1)), a, b)
