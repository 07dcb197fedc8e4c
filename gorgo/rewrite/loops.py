"""Rules for ops with bodies: move work out of loops, and drop results that nobody reads."""

from __future__ import annotations

from collections.abc import Iterable

from gorgo.graph.bodies import Body, Control, arguments_like
from gorgo.graph.leaves import Constant
from gorgo.graph.node import Multiple, Node, Result
from gorgo.graph.origins import Inheriting
from gorgo.graph.traversal import dependents, substituted, toposort
from gorgo.ops.gathering import CheckIndex
from gorgo.ops.views import Broadcast, View
from gorgo.rewrite.driver import rewrite


def _recaptured(node: Control, inner: dict[Node, Node], new: dict[Node, Node]) -> Control:
    """`node` with some nodes of its bodies replaced, and more arguments for `new` outer values."""
    bodies = [
        Body((*body.arguments, *new), tuple(substituted(body.outputs, inner)))
        for body in node.bodies
    ]
    return node.changed([*node.inputs, *new.values()], bodies)


def _captured(node: Control) -> dict[Node, Node]:
    """The outer value of each argument that is the same in every run."""
    arguments = node.bodies[0].arguments
    pairs = zip(arguments[::-1][: node.captures], node.inputs[::-1], strict=False)
    return dict(pairs)


@rewrite(Control)
def see_captured(node: Control) -> Node | None:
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


@rewrite(Control)
def hoist_invariants(node: Control) -> Node | None:
    """What a loop's body computes alike at every step is computed once, before the loop."""
    if not node.repeats:
        return None
    (body,), captured = node.bodies, _captured(node)
    order = toposort(body.outputs)
    stays = [x for x in order if not x.pure or isinstance(x, CheckIndex | Control)]  # may not run
    varying = dependents(order, [*(x for x in body.arguments if x not in captured), *stays])
    outer = dependents(order, captured) - varying
    hoisted: dict[Node, None] = {}
    for x in [*(x for user in order if user in varying for x in user.inputs), *body.outputs]:
        while isinstance(x, View):  # free where it is
            x = x.inputs[0]
        if x in outer and x not in captured and not isinstance(x, Multiple):
            hoisted[x] = None
    if not hoisted:
        return None
    arguments = arguments_like(hoisted)
    values = substituted(hoisted, captured)
    return _recaptured(
        node, dict(zip(hoisted, arguments, strict=True)), dict(zip(arguments, values, strict=True))
    )


RULES = [see_captured, hoist_invariants]


def pruned(outputs: Iterable[Node]) -> list[Node]:
    """The outputs, with each loop or branch computing only the results that are read."""
    outputs = list(outputs)
    order = toposort(outputs)
    if not any(isinstance(node, Control) for node in order):
        return outputs
    live, used = set(outputs), dict[Node, set[int]]()
    smaller: dict[Node, tuple[Node, dict[int, int]]] = {}
    for node in reversed(order):
        if node not in live:
            continue
        if isinstance(node, Result):
            used.setdefault(node.inputs[0], set()).add(node.index)
        elif isinstance(node, Control):
            with Inheriting(node.origin):
                smaller[node] = _pruned_within(node, used[node])
            node = smaller[node][0]
        live.update(node.inputs)
    new: dict[Node, Node] = {}
    for node in filter(live.__contains__, order):
        if isinstance(node, Result) and node.inputs[0] in smaller:
            op, positions = new[node.inputs[0]], smaller[node.inputs[0]][1]
            assert isinstance(op, Multiple)
            with Inheriting(node.origin):
                new[node] = Result(op, positions[node.index])
        else:
            op = smaller[node][0] if node in smaller else node
            new[node] = op.with_inputs(new[x] for x in op.inputs)
    return [new[node] for node in outputs]


def _pruned_within(node: Control, used: set[int]) -> tuple[Control, dict[int, int]]:
    node, positions = node.pruned(used)
    bodies = [Body(body.arguments, tuple(pruned(body.outputs))) for body in node.bodies]
    node, again = node.changed(node.inputs, bodies).pruned({positions[i] for i in used})
    return node, {i: again[positions[i]] for i in used}
