"""The rewrites that prepare a portable graph for one device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from gorgo.graph.function import all_nodes
from gorgo.graph.node import Node
from gorgo.rewrite import Rule, apply_rules, simplify
from gorgo.rewrite.rewriter import any_rule_applies


class HasRules(Protocol):
    """A device, as the graph passes see it."""

    rules: Sequence[Rule]


def expand_composites(outputs: Sequence[Node], device: HasRules, optimize: bool) -> list[Node]:
    """The outputs in terms of the ops that a device has kernels for."""
    if optimize and not any_rule_applies(all_nodes(outputs), device.rules):
        return list(outputs)  # they have been simplified already
    return (simplify if optimize else apply_rules)(outputs, device.rules)
