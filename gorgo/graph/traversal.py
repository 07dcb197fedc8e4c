"""Walking and rebuilding graphs, without recursion."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from gorgo.graph.node import Node


def toposort(outputs: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Every node that the outputs need, each after its inputs; `stop` marks nodes as leaves."""
    order: list[Node] = []
    seen: set[Node] = set()
    path: list[Node] = []
    remaining = [iter(outputs)]  # the outputs, then the inputs of each node on the path
    while remaining:
        for node in remaining[-1]:
            if node not in seen:
                seen.add(node)
                if node.inputs and not (stop and stop(node)):
                    path.append(node)
                    remaining.append(iter(node.inputs))
                    break
                order.append(node)
        else:
            remaining.pop()
            if path:
                order.append(path.pop())
    return order


def replace_nodes(outputs: Iterable[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """The outputs, rebuilt with some nodes replaced by others of the same types."""
    outputs = list(outputs)
    oldest = min((node.serial for node in replacements), default=math.inf)  # none older changes
    new = dict(replacements)
    for node in toposort(outputs, lambda node: node.serial < oldest or node in replacements):
        if node not in new and node.serial > oldest:
            new[node] = node.with_inputs(new.get(x, x) for x in node.inputs)
    return [new.get(node, node) for node in outputs]


def bind_arguments(
    outputs: Iterable[Node], stand_ins: Sequence[Node], values: Sequence[Node]
) -> list[Node]:
    """The outputs, with values in place of their stand-ins."""
    return replace_nodes(outputs, dict(zip(stand_ins, values, strict=True)))


def dependents(order: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """The sources, and the nodes of a topological order that are computed from them."""
    found = set(sources)
    for node in order:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found
