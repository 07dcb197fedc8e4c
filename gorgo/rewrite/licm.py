"""Rules for ops with bodies: move work out of loops, and drop results that nobody reads."""

from __future__ import annotations

from collections.abc import Iterable

from gorgo.graph.function import Function, HigherOrderOp, arguments_like
from gorgo.graph.leaves import Constant
from gorgo.graph.node import MultiOutputOp, Node, Result
from gorgo.graph.origins import OriginScope
from gorgo.graph.traversal import dependents, replace_nodes, toposort
from gorgo.ops.gather_scatter import CheckIndex
from gorgo.ops.views import Broadcast, View
from gorgo.rewrite.rewriter import rewrite


def _recaptured(
    node: HigherOrderOp, inner: dict[Node, Node], new: dict[Node, Node]
) -> HigherOrderOp:
    """`node` with some nodes of its bodies replaced, and more arguments for `new` outer values."""
    bodies = [
        Function((*body.arguments, *new), tuple(replace_nodes(body.outputs, inner)))
        for body in node.bodies
    ]
    return node.replace([*node.inputs, *new.values()], bodies)


def _captured(node: HigherOrderOp) -> dict[Node, Node]:
    """The outer value of each argument that is the same in every run."""
    arguments = node.bodies[0].arguments
    pairs = zip(arguments[::-1][: node.captures], node.inputs[::-1], strict=False)
    return dict(pairs)


@rewrite(HigherOrderOp)
def see_captured(node: HigherOrderOp) -> Node | None:
    """A captured constant or broadcast moves into the body, and one value is captured once."""
    used = set(toposort(out for body in node.bodies for out in body.outputs))
    inner: dict[Node, Node] = {}
    new: dict[Node, Node] = {}
    first: dict[Node, Node] = {}
    for argument, value in _captured(node).items():
        if argument not in used:
            continue
        if isinstance(value, Constant):
            inner[argument] = value
        elif isinstance(value, Broadcast):
            (source,) = arguments_like(value.inputs)
            new[source], inner[argument] = value.inputs[0], value.with_inputs([source])
        elif first.setdefault(value, argument) is not argument:
            inner[argument] = first[value]
    return _recaptured(node, inner, new) if inner else None


@rewrite(HigherOrderOp)
def hoist_invariants(node: HigherOrderOp) -> Node | None:
    """What a loop's body computes alike at every step is computed once, before the loop."""
    if not node.repeats:
        return None
    (body,), captured = node.bodies, _captured(node)
    order = toposort(body.outputs)
    stays = [
        x for x in order if not x.pure or isinstance(x, CheckIndex | HigherOrderOp)
    ]  # may not run
    varying = dependents(order, [*(x for x in body.arguments if x not in captured), *stays])
    outer = dependents(order, captured) - varying
    hoisted: dict[Node, None] = {}
    for x in [*(x for user in order if user in varying for x in user.inputs), *body.outputs]:
        while isinstance(x, View):  # free where it is
            x = x.inputs[0]
        if x in outer and x not in captured and not isinstance(x, MultiOutputOp):
            hoisted[x] = None
    if not hoisted:
        return None
    arguments = arguments_like(hoisted)
    values = replace_nodes(hoisted, captured)
    return _recaptured(
        node, dict(zip(hoisted, arguments, strict=True)), dict(zip(arguments, values, strict=True))
    )


RULES = [see_captured, hoist_invariants]


def dce(outputs: Iterable[Node]) -> list[Node]:
    """The outputs, with each loop or branch computing only the results that are read."""
    outputs = list(outputs)
    order = toposort(outputs)
    if not any(isinstance(node, HigherOrderOp) for node in order):
        return outputs
    live, used = set(outputs), dict[Node, set[int]]()
    smaller: dict[Node, tuple[Node, dict[int, int]]] = {}
    for node in reversed(order):
        if node not in live:
            continue
        if isinstance(node, Result):
            used.setdefault(node.inputs[0], set()).add(node.index)
        elif isinstance(node, HigherOrderOp):
            with OriginScope(node.origin):
                smaller[node] = _pruned_within(node, used[node])
            node = smaller[node][0]
        live.update(node.inputs)
    new: dict[Node, Node] = {}
    for node in filter(live.__contains__, order):
        if isinstance(node, Result) and node.inputs[0] in smaller:
            op, positions = new[node.inputs[0]], smaller[node.inputs[0]][1]
            assert isinstance(op, MultiOutputOp)
            with OriginScope(node.origin):
                new[node] = Result(op, positions[node.index])
        else:
            op = smaller[node][0] if node in smaller else node
            new[node] = op.with_inputs(new[x] for x in op.inputs)
    return [new[node] for node in outputs]


def _pruned_within(node: HigherOrderOp, used: set[int]) -> tuple[HigherOrderOp, dict[int, int]]:
    node, positions = node.prune(used)
    bodies = [Function(body.arguments, tuple(dce(body.outputs))) for body in node.bodies]
    node, again = node.replace(node.inputs, bodies).prune({positions[i] for i in used})
    return node, {i: again[positions[i]] for i in used}
