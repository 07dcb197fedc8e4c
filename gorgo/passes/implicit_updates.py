"""Implicit updates: the new values that a graph's `MovingAverage` ops give their statistics.

Each op gives an affine update. A loop composes those of its body in two more carries, and a branch
returns them as two more results. The updates of one statistic apply in the order of their numbers.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from fractions import Fraction

from gorgo.control.cond import Cond
from gorgo.control.scan import Scan
from gorgo.control.while_loop import While
from gorgo.graph.function import Function, HigherOrderOp, arguments_like
from gorgo.graph.leaves import Param
from gorgo.graph.node import Node, Result
from gorgo.graph.origins import OriginScope
from gorgo.graph.traversal import toposort
from gorgo.ops.elementwise import StopGradient
from gorgo.ops.moving_average import AffineUpdate, MovingAverage, moves_statistics
from gorgo.rewrite.licm import dce
from gorgo.rewrite.rewriter import identity

Scope = Mapping[Node, Param]  # the statistic that each of some leaves stands for
Call = tuple[Param, int]  # a statistic, and the number of an op that moves it
# An op's number and serial. A copy that `replace` made follows its original.
Turn = tuple[int, int | Fraction]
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
        elif isinstance(node, HigherOrderOp) and (inner := _inner_scope(node, scope)):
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
        new: dict[Node, Node] = {}
        results: dict[Node, list[Node]] = {}
        found: dict[Param, list[tuple[Turn, AffineUpdate]]] = defaultdict(list)
        for node in order:
            if isinstance(node, Result) and node.inputs[0] in results:
                new[node] = results[node.inputs[0]][node.index]
                continue
            inputs, own = [new[x] for x in node.inputs], scope if node in distinct else {}
            with OriginScope(node.origin):
                if isinstance(node, MovingAverage):
                    new[node], param = inputs[0], own.get(node.inputs[1])
                    if param is not None and self._counts((param, node.number), node):
                        turn = node.number, node.serial
                        found[param].append((turn, node.with_inputs(inputs).update()))
                elif isinstance(node, HigherOrderOp):
                    results[node], updates = self._control(node, inputs, _inner_scope(node, own))
                    for param, update in updates.items():
                        found[param].append(update)
                else:
                    new[node] = node.with_inputs(inputs)
        return [new[y] for y in outputs], {p: _composed(steps) for p, steps in found.items()}

    def _control(
        self, node: HigherOrderOp, inputs: list[Node], scope: Scope
    ) -> tuple[list[Node], Updates]:
        """The results of a loop or a branch, and the updates of all its runs."""
        assert isinstance(node, Cond | Scan | While)
        parts = [self.through(body.outputs, scope) for body in node.bodies]
        turns = {param: turn for _, own in parts for param, (turn, _) in own.items()}
        first = [x for param in turns for x in AffineUpdate.identity(param.type)]
        # A loop's updates are its last carries, and a branch's are its first results.
        at, carried = (0, []) if isinstance(node, Cond) else (node.carries, arguments_like(first))
        old = node.bodies[0].arguments
        arguments, bodies = (*old[:at], *carried, *old[at:]), []
        for outputs, own in parts:
            more: list[Node] = []
            for param, before in zip(turns, _pairs(carried or first), strict=True):
                more += before.then(own[param][1]) if param in own else before
            bodies.append(Function(arguments, (*outputs[:at], *more, *outputs[at:])))
        inputs[at:at] = first if carried else []
        counts = {"carries": at + len(first)} if isinstance(node, Scan) else {}
        results, end = node.replace(inputs, bodies, **counts).results, at + len(first)
        updates = zip(turns.values(), _pairs(results[at:end]), strict=True)
        return [*results[:at], *results[end:]], dict(zip(turns, updates, strict=True))


def _pairs(nodes: Sequence[Node]) -> Iterator[AffineUpdate]:
    return map(AffineUpdate, nodes[::2], nodes[1::2])


def _composed(steps: Iterable[tuple[Turn, AffineUpdate]]) -> tuple[Turn, AffineUpdate]:
    turns, updates = zip(*sorted(steps, key=lambda step: step[0]), strict=True)
    with OriginScope(updates[0].added.origin):
        return turns[0], functools.reduce(AffineUpdate.then, updates)
