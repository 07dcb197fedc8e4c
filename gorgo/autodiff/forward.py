"""Forward mode. An op's forward derivative is the transpose of its gradient, which is linear."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gorgo.autodiff.reverse import backpropagate, differentiable
from gorgo.graph.bodies import Control
from gorgo.graph.leaves import Argument
from gorgo.graph.node import Multiple, Node, Result
from gorgo.graph.origins import Inheriting
from gorgo.graph.traversal import dependents, substituted, toposort
from gorgo.ops.views import filled
from gorgo.rewrite.stable import stable_form


def push_forward(outputs: Sequence[Node], seeds: Mapping[Node, Node]) -> list[Node | None]:
    """The tangent of each output, given those of some nodes. None stands for zero."""
    oldest = min((node.serial for node in seeds), default=0)
    order = toposort(outputs, lambda node: node.serial <= oldest)
    active = dependents(filter(differentiable, order), seeds)
    tangents: dict[Node, Node | None] = {}
    of_results: dict[Node, Sequence[Node | None]] = {}
    for node in filter(active.__contains__, order):
        with Inheriting(node.origin):
            steps = stable_form(node, seeds) or [node]
        with Inheriting(node.origin._replace(gradient=True)):
            for step in steps:
                given = [tangents.get(x) for x in step.inputs]
                if isinstance(step, Result):
                    known = of_results.get(step.inputs[0])
                    tangents[step] = known[step.index] if known else None
                elif all(tangent is None for tangent in given):
                    tangents[step] = None
                elif isinstance(step, Control):
                    of_results[step] = step.pushforward(given)
                elif isinstance(step, Multiple):
                    of_results[step] = _transposed(step, given)
                else:
                    (tangents[step],) = _transposed(step, given)
            own, seed = tangents.get(steps[-1]), seeds.get(node)
            tangents[node] = own if seed is None else seed if own is None else own + seed
    return [tangents.get(node) for node in outputs]


def _transposed(node: Node, tangents: Sequence[Node | None]) -> list[Node | None]:
    """The tangents of an op's results: the gradient of its gradient, by the latter's seed."""
    stand_ins = [Argument(x.type) for x in node.inputs]
    pairs = [(x, t) for x, t in zip(stand_ins, tangents, strict=True) if t is not None]
    alone = node.with_inputs(
        x if t is None else stand_in
        for x, t, stand_in in zip(node.inputs, tangents, stand_ins, strict=True)
    )
    results = alone.results if isinstance(alone, Multiple) else (alone,)
    seeds = [Argument(result.type) for result in results]
    grads = backpropagate(zip(results, seeds, strict=True), [x for x, _ in pairs])
    found = backpropagate(
        [(grad, t) for grad, (_, t) in zip(grads, pairs, strict=True) if grad is not None], seeds
    )
    back: dict[Node, Node] = dict(zip(stand_ins, node.inputs, strict=True))
    back |= {alone: node} | {seed: filled(seed.type, 0) for seed in seeds}
    present = [tangent for tangent in found if tangent is not None]
    rebuilt = iter(substituted(present, back))
    return [None if tangent is None else next(rebuilt) for tangent in found]
