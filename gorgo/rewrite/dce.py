"""Dead code elimination. A graph has no dead node, but an op may have dead results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from gorgo.graph.function import Function, HigherOrderOp
from gorgo.graph.node import MultiOutputOp, Node, Result
from gorgo.graph.origins import OriginScope
from gorgo.graph.traversal import toposort


def dce(outputs: Iterable[Node]) -> list[Node]:
    """The outputs, with each loop, branch, call or factorisation computing only what is read."""
    outputs = list(outputs)
    order = toposort(outputs)
    if not any(isinstance(node, MultiOutputOp) for node in order):
        return outputs
    common: dict[Function, set[int]] = defaultdict(set)
    while True:  # until the calls of each body agree on its results
        count = sum(map(len, common.values()))
        live, smaller = _find_live(outputs, order, common)
        if sum(map(len, common.values())) == count:
            break
    if all(op is old for old, (op, _) in smaller.items()):
        return outputs
    new: dict[Node, Node] = {}
    for node in filter(live.__contains__, order):
        if isinstance(node, Result) and node.inputs[0] in smaller:
            op, positions = new[node.inputs[0]], smaller[node.inputs[0]][1]
            assert isinstance(op, MultiOutputOp)
            with OriginScope(node.origin):
                new[node] = Result(op, positions[node.index])
        else:
            op = smaller[node][0] if node in smaller else node
            new[node] = op.with_inputs(new[x] for x in op.inputs)
    return [new[node] for node in outputs]


def _find_live(
    outputs: list[Node], order: list[Node], common: dict[Function, set[int]]
) -> tuple[set[Node], dict[Node, tuple[Node, dict[int, int]]]]:
    """The live nodes, and each op with several results as pruned, with their new positions.

    `common` gathers the results that any call of a body reads, so that one form can serve all.
    """
    live, used = set(outputs), defaultdict[Node, set[int]](set)
    smaller: dict[Node, tuple[Node, dict[int, int]]] = {}
    for node in filter(live.__contains__, reversed(order)):
        if isinstance(node, Result):
            used[node.inputs[0]].add(node.index)
        elif isinstance(node, MultiOutputOp):
            shares = isinstance(node, HigherOrderOp) and node.may_do_more()
            kept = common[node.attrs["bodies"][0]] if shares else set()
            kept |= used[node]
            with OriginScope(node.origin):
                smaller[node] = node.prune(kept)
            node = smaller[node][0]
        live.update(node.inputs)
    return live, smaller
