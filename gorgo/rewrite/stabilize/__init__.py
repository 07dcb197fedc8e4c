"""The stabilising rules. They alone may turn a NaN or an infinity into the value that was meant.

The optimiser applies them from the leaves up, and differentiation from the result down, so each
must recognise its operands both as they were written and as the other rules leave them.
"""

from __future__ import annotations

import functools
from collections.abc import Container

from gorgo.graph.node import Node, next_serial
from gorgo.graph.traversal import toposort
from gorgo.rewrite.rewriter import Rule
from gorgo.rewrite.stabilize import idioms, kinks, logarithms
from gorgo.rewrite.stabilize.patterns import Matcher, Pattern, opaque

PATTERNS = [*idioms.PATTERNS, *logarithms.PATTERNS, *kinks.PATTERNS]


def _rule(pattern: Pattern) -> Rule:
    matcher = Matcher()

    @functools.wraps(pattern.function)
    def apply(node: Node) -> Node | None:
        return pattern.apply(node, matcher)

    return Rule(pattern.ops, apply, pattern.guard)


RULES = [_rule(pattern) for pattern in PATTERNS]
_FOR_DERIVATIVES = list(zip(PATTERNS, RULES, strict=True))


def add_derivative_pattern(pattern: Pattern) -> None:
    """Have derivatives, but not values, go through a stable form of a library's ops."""
    _FOR_DERIVATIVES.append((pattern, _rule(pattern)))
    _patterns_for.cache_clear()


@functools.lru_cache(maxsize=4096)
def _patterns_for(*ops: type[Node]) -> list[Pattern]:
    return [pattern for pattern, rule in _FOR_DERIVATIVES if rule.accepts(*ops)]


def may_be_unstable(node: Node) -> bool:
    """A quick test that most nodes with no `stable_form` fail."""
    return bool(_patterns_for(type(node), *map(type, node.inputs)))


def stable_form(node: Node, protected: Container[Node]) -> list[Node]:
    """The new nodes, in order, of a stable equal of `node`, which is the last of them.

    There are none if no rule applies. No rule looks into a protected node or a `stop_gradient`.
    """
    start, matcher = next_serial(), Matcher(protected)
    for pattern in _patterns_for(type(node), *map(type, node.inputs)):
        if (new := pattern.apply(node, matcher)) is not None:
            new = opaque(new) if new.serial < start else new
            return [x for x in toposort([new], lambda x: x.serial < start) if x.serial > start]
    return []
