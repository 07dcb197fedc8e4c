"""Graph to graph: merge equal nodes, fold constants, simplify and stabilise."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gorgo.graph.node import Node
from gorgo.rewrite import algebra, folding, layout, loops, stable
from gorgo.rewrite.driver import Rule, rewrite, rewritten

__all__ = ["Rule", "optimised", "rewrite", "rewritten", "simplified"]

# Layout is first, so that an op on broadcast scalars folds to a scalar, which patterns can match.
EXACT: list[Rule] = [*layout.RULES, *folding.RULES, *algebra.RULES, *loops.RULES]


def simplified(outputs: Iterable[Node], extra: Sequence[Rule] = ()) -> list[Node]:
    """The outputs under the rules that keep every value, and any extra ones."""
    return loops.pruned(rewritten(loops.pruned(outputs), [*EXACT, *extra]))


def optimised(outputs: Iterable[Node]) -> list[Node]:
    """The outputs, stabilised first, since folding would hide a pattern of constants."""
    return simplified(rewritten(outputs, stable.RULES))
