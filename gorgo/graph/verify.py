"""The invariants of a graph, which every pass must keep."""

from __future__ import annotations

from collections.abc import Sequence

from gorgo.graph.function import HigherOrderOp, all_nodes
from gorgo.graph.leaves import Argument, Input, Param
from gorgo.graph.node import MultiOutputOp, Node, Result


def verify_graph(outputs: Sequence[Node]) -> None:
    """Run each op's own checks, and check that nodes are in order and that bodies are closed."""
    for node in all_nodes(outputs):
        list(node.verify())
        for x in node.inputs:
            node.insist(x.serial < node.serial, "it is older than an input")
            read_whole = isinstance(x, MultiOutputOp) != isinstance(node, Result)
            node.insist(not read_whole, "only a Result reads an op with several results")
        for body in node.bodies if isinstance(node, HigherOrderOp) else ():
            leaves = {x for x in body.nodes if isinstance(x, Argument | Input | Param)}
            node.insist(leaves <= set(body.arguments), "a body is not closed")
