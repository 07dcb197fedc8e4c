"""What the named sizes must satisfy for a graph to make sense."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from gorgo.errors import ShapeError
from gorgo.graph.dims import Size, never_negative
from gorgo.graph.function import Function, HigherOrderOp
from gorgo.graph.node import Node, Requirement

RequirementsOf = Callable[[Node], Iterable[Requirement]]


def open_requirements(node: Node) -> Iterator[Requirement]:
    """A node's requirements that may fail. Their messages name its line."""
    for margin, error, message in node.requirements():
        if not never_negative(margin):
            yield Requirement(margin, error, f"{node.name} at {node.origin}: {message}")
    for size in node.shape:
        if not never_negative(size):
            message = f"{node.name} at {node.origin}: the shape {node.shape} has a negative size"
            yield Requirement(size, ShapeError, message)


def collect_requirements(nodes: Iterable[Node], of: RequirementsOf) -> list[Requirement]:
    """Those of some nodes and their bodies, but not of branches. Each margin is given once."""
    found: dict[Size, Requirement] = {}
    nodes, seen = list(nodes), set[Function]()
    for node in nodes:  # grows as it goes
        for requirement in of(node):
            found.setdefault(requirement.margin, requirement)
        if isinstance(node, HigherOrderOp) and not node.conditional:
            nodes += (x for body in node.bodies if body not in seen for x in body.nodes)
            seen.update(node.bodies)
    return list(found.values())
