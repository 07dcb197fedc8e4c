"""Dead code elimination. A graph has no dead node, but an op may have dead results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from gorgo.graph.function import HigherOrderOp
from gorgo.graph.node import Node, Result
from gorgo.graph.origins import OriginScope
from gorgo.graph.traversal import toposort


def dce(outputs: Iterable[Node]) -> list[Node]:
    """The outputs, with each loop, branch or call computing only the results that are read."""
    outputs = list(outputs)
    order = toposort(outputs)
    if not any(isinstance(node, HigherOrderOp) for node in order):
        return outputs
    live, used = set(outputs), defaultdict[Node, set[int]](set)
    smaller: dict[Node, tuple[Node, dict[int, int]]] = {}
    for node in reversed(order):
        if node not in live:
            continue
        if isinstance(node, Result):
            used[node.inputs[0]].add(node.index)
        elif isinstance(node, HigherOrderOp):
            with OriginScope(node.origin):
                smaller[node] = node.prune(used[node])
            node = smaller[node][0]
        live.update(node.inputs)
    new: dict[Node, Node] = {}
    for node in filter(live.__contains__, order):
        if isinstance(node, Result) and node.inputs[0] in smaller:
            op, positions = new[node.inputs[0]], smaller[node.inputs[0]][1]
            assert isinstance(op, HigherOrderOp)
            with OriginScope(node.origin):
                new[node] = Result(op, positions[node.index])
        else:
            op = smaller[node][0] if node in smaller else node
            new[node] = op.with_inputs(new[x] for x in op.inputs)
    return [new[node] for node in outputs]
