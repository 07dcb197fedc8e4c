"""The rewrites that prepare a portable graph for one device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from gorgo.graph.function import HigherOrderOp
from gorgo.graph.node import Node
from gorgo.graph.traversal import toposort
from gorgo.rewrite import Rule, apply_rules, simplify


class HasRules(Protocol):
    """A device, as the graph passes see it."""

    rules: Sequence[Rule]


def expand_composites(outputs: Sequence[Node], device: HasRules, optimize: bool) -> list[Node]:
    """The outputs in terms of the ops that a device has kernels for."""
    ops = tuple({op for rule in device.rules for op in rule.ops} | {HigherOrderOp})
    if optimize and not any(issubclass(op, ops) for op in set(map(type, toposort(outputs)))):
        return list(outputs)  # they have been simplified already
    return (simplify if optimize else apply_rules)(outputs, device.rules)


def simplify_loops(outputs: Sequence[Node]) -> list[Node]:
    """The outputs, simplified again if the passes on loops may have changed them."""
    changed = any(isinstance(node, HigherOrderOp) for node in toposort(outputs))
    return simplify(outputs) if changed else list(outputs)
