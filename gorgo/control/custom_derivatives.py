"""A hand-written gradient for any part of a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gorgo.autodiff.derivatives import is_duplicate, nodes_of
from gorgo.autodiff.skipped_nodes import expose_skipped
from gorgo.control.cond import batch_function
from gorgo.errors import ArgumentError, GraphError
from gorgo.graph.function import Function, Trace, arguments_like
from gorgo.graph.leaves import Argument
from gorgo.graph.node import Composite, Node, Requirement
from gorgo.graph.origins import OriginScope, current_origin
from gorgo.graph.traversal import replace_nodes, toposort
from gorgo.graph.tree import flatten_like
from gorgo.ops.elementwise import StopGradient
from gorgo.ops.operands import coerce


class CustomGradient(Composite):
    """Its first input, with a body that gives the gradients of the next few.

    The body takes the gradient, the value, and then all the inputs but the first.
    """

    body: Function

    def __init__(self, *inputs: Node, body: Function) -> None:
        super().__init__(inputs, inputs[0].type, body=body)

    def verify(self) -> Iterable[Requirement]:
        types = [x.type for x in self.inputs]
        self.body.verify(self, [self.type, *types], types[1:][: len(self.body.outputs)])
        return ()

    def expand(self) -> Node:
        return self.inputs[0]

    def vjp(self, grad: Node) -> Sequence[Node | None]:
        shares = self.body(grad, self, *self.inputs[1:])
        return [grad, *shares, *[None] * (len(self.inputs) - 1 - len(shares))]

    def batched(self, *inputs: Node) -> Node:
        arguments = arguments_like([inputs[0], *inputs])
        outputs = batch_function(self.body, arguments, [True] * len(arguments), inputs[0].shape[0])
        return CustomGradient(*inputs, body=Function(tuple(arguments), tuple(outputs)))


def _check_not_rewritten(y: Node, variables: Sequence[Node]) -> None:
    """Refuse a second copy of a node of `y`. The first would keep its gradient, and add it."""
    used = set(toposort([y]))
    for x in variables:
        if is_duplicate(x, used):
            raise GraphError(
                f"custom_gradient: y does not use {x.name} (made at {x.origin}). Writing an "
                "expression again makes a new node: pass the one that y was built from."
            )


def custom_gradient(y: Node, x: Any, vjp: Callable[[Node], Any]) -> Node:
    """`y`, whose gradient with respect to `x` (a node or a nest) is `vjp(gradient of y)`.

    `vjp` may use any nodes, `y` among them, and should be linear in its argument if forward mode
    is to use it too. Whatever else `y` depends on is differentiated as usual.
    """
    if not isinstance(y, Node) or not callable(vjp):
        raise ArgumentError(
            "custom_gradient takes a node y, the nodes x, and a function vjp(grad)."
        )
    variables = nodes_of(x, "custom_gradient: x")
    _check_not_rewritten(y, variables)
    exposed, held = expose_skipped("custom_gradient", [y], variables)
    (cut,) = replace_nodes(exposed, {variable: StopGradient(variable) for variable in held})
    recording = Trace()
    with OriginScope(current_origin()._replace(gradient=True)):  # so its zeros are not data
        grad = Argument(y.type)
    given = flatten_like(x, vjp(grad), "custom_gradient: what vjp returns")
    shares = [
        coerce(share, variable.type, f"custom_gradient: the gradient of {variable.name}")
        for share, variable in zip(given, variables, strict=True)
    ]
    value, *stand_ins = arguments_like([y, *variables])
    shares = replace_nodes(shares, {y: value, **dict(zip(variables, stand_ins, strict=True))})
    (body,), captured = recording.close([grad, value, *stand_ins], shares)
    return CustomGradient(cut, *variables, *captured, body=body)
