"""Implicit updates: the new values that a graph's `MovingAverage` ops give their statistics.

Each op gives an affine update. A loop composes those of its body in two more carries, and a branch
returns them as two more results. The updates of one statistic apply in the order of their numbers.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from typing import TYPE_CHECKING

from gorgo.graph.function import Function, HigherOrderOp, map_graph
from gorgo.graph.leaves import Param
from gorgo.graph.node import Node
from gorgo.graph.origins import OriginScope
from gorgo.graph.traversal import toposort
from gorgo.ops.elementwise import StopGradient
from gorgo.ops.moving_average import AffineUpdate, MovingAverage, moves_statistics
from gorgo.rewrite.dce import dce
from gorgo.rewrite.rewriter import identity

if TYPE_CHECKING:
    from fractions import Fraction

Scope = Mapping[Node, Param]  # the statistic that each of some leaves stands for
Call = tuple[Param, int]  # a statistic, and the number of an op that moves it
# An op's number and serial. A copy that `replace` made follows its original.
Turn = tuple[int, "int | Fraction"]
Updates = dict[Param, tuple[Turn, AffineUpdate]]  # each with the first turn that went into it


def with_implicit_updates(
    outputs: Sequence[Node],
    updates: Mapping[Param, Node],
    effect: Callable[[AffineUpdate, Node], Node] = AffineUpdate.applied_to,
) -> tuple[list[Node], dict[Param, Node]]:
    """The outputs and the updates without their `MovingAverage` ops, and with what those do.

    A statistic keeps an update that it was given, unless that is only a view of one of its own ops,
    as the values of `BatchNorm.updates` are. Such a view counts only if no other op moves it.
    """
    views = {
        param: new
        for param, new in updates.items()
        if isinstance(new, MovingAverage) and new.replay and new.inputs[1] is param
    }
    explicit = {param: new for param, new in updates.items() if param not in views}
    results = [*outputs, *explicit.values()]
    leaves = toposort([*results, *views])
    scope: Scope = {x: x for x in leaves if isinstance(x, Param) and x not in explicit}
    used = {call for call, _ in _calls(dce(results), scope)}
    moving = {param for param, _ in used}
    asked = {(param, view.number): view for param, view in views.items() if param not in moving}
    results += asked.values()
    originals = {call for call, op in _calls(results, scope) if not op.replay}
    new, implicit = _Collector({*used, *asked}, originals).through(results, scope)
    found = dict(zip(explicit, new[len(outputs) :], strict=False))
    for param, (_, update) in implicit.items():
        with OriginScope(update.added.origin):
            found[param] = effect(update, param)
    return new[: len(outputs)], found


def without_implicit_updates(outputs: Sequence[Node]) -> list[Node]:
    """The same values, from a graph that moves no statistic."""
    if not moves_statistics(toposort(outputs)):
        return list(outputs)
    return _Collector(set(), set()).through(outputs, {})[0]


def _inner_scope(node: HigherOrderOp, scope: Scope) -> Scope:
    pairs = zip(node.bodies[0].arguments[::-1][: node.captures], node.inputs[::-1], strict=False)
    return {argument: scope[x] for argument, x in pairs if x in scope}


def _calls(outputs: Iterable[Node], scope: Scope) -> Iterator[tuple[Call, MovingAverage]]:
    """The ops that move a statistic in scope, within bodies too."""
    for node in toposort(outputs):
        if isinstance(node, MovingAverage) and node.inputs[1] in scope:
            yield (scope[node.inputs[1]], node.number), node
        elif (
            isinstance(node, HigherOrderOp)
            and moves_statistics([node])
            and (inner := _inner_scope(node, scope))
        ):
            yield from _calls((y for body in node.bodies for y in body.outputs), inner)


def _distinct(order: Iterable[Node]) -> set[Node]:
    """The nodes that compute something which no earlier one does."""
    first: dict[Hashable, Node] = {}
    equal: dict[Node, Node] = {}
    for node in order:
        inputs = [equal[x] for x in node.inputs]
        key = (identity(node), *map(id, inputs))
        equal[node] = inputs[0] if isinstance(node, StopGradient) else first.setdefault(key, node)
    return set(first.values())


class _Collector:
    """Rebuilds a graph without its `MovingAverage` ops, and collects the updates of those used."""

    def __init__(self, used: Set[Call], originals: Set[Call]) -> None:
        self._used, self._counted = used, set(originals)

    def _counts(self, call: Call, op: MovingAverage) -> bool:
        """A replay counts only if it is the first, and the graph lacks the op that it replays."""
        counts = call in self._used and not (op.replay and call in self._counted)
        self._counted.add(call)
        return counts

    def through(self, outputs: Sequence[Node], scope: Scope) -> tuple[list[Node], Updates]:
        order = toposort(outputs)
        distinct = _distinct(order) if scope else set()
        found: dict[Param, list[tuple[Turn, AffineUpdate]]] = defaultdict(list)

        def visit(node: Node, inputs: list[Node]) -> Node | list[Node] | None:
            own = scope if node in distinct else {}
            if isinstance(node, MovingAverage):
                param = own.get(node.inputs[1])
                if param is not None and self._counts((param, node.number), node):
                    turn = node.number, node.serial
                    found[param].append((turn, node.with_inputs(inputs).update()))
                return inputs[0]
            if not isinstance(node, HigherOrderOp) or not moves_statistics([node]):
                return None
            results, updates = self._through_op(node, inputs, _inner_scope(node, own))
            for param, update in updates.items():
                found[param].append(update)
            return results

        new = map_graph(outputs, visit, order)
        return new, {param: _compose(steps) for param, steps in found.items()}

    def _through_op(
        self, node: HigherOrderOp, inputs: list[Node], scope: Scope
    ) -> tuple[list[Node], Updates]:
        """The results of a loop, a branch or a call, and the updates of all its runs."""
        parts = {body: self.through(body.outputs, scope) for body in node.bodies}
        turns = {param: turn for _, own in parts.values() for param, (turn, _) in own.items()}

        def step(body: Function, state: list[Node]) -> tuple[list[Node], list[Node]]:
            (outputs, own), new = parts[body], list[Node]()
            for param, before in zip(turns, _pairs(state), strict=True):
                new += before.then(own[param][1]) if param in own else before
            return outputs, new

        first = [x for param in turns for x in AffineUpdate.identity(param.type)]
        results, last = node.with_state(inputs, first, step)
        return results, dict(
            zip(turns, zip(turns.values(), _pairs(last), strict=True), strict=True)
        )


def _pairs(nodes: Sequence[Node]) -> Iterator[AffineUpdate]:
    return map(AffineUpdate, nodes[::2], nodes[1::2])


def _compose(steps: Iterable[tuple[Turn, AffineUpdate]]) -> tuple[Turn, AffineUpdate]:
    turns, updates = zip(*sorted(steps, key=lambda step: step[0]), strict=True)
    with OriginScope(updates[0].added.origin):
        return turns[0], functools.reduce(AffineUpdate.then, updates)
