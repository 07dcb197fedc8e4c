"""Tracing and transposing the derivative rules of an `Op`, which are linear in their arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import compress

from gorgo.autodiff.activity import LINEAR, WHOLE, Activity
from gorgo.autodiff.linear_maps import LinearMap
from gorgo.autodiff.masks import Masked
from gorgo.autodiff.reverse import transpose
from gorgo.errors import GraphError, UnsupportedError
from gorgo.graph.leaves import Argument
from gorgo.graph.node import MultiOutputOp, Node, Type
from gorgo.graph.traversal import replace_nodes, toposort
from gorgo.ops.views import filled

Rule = Callable[[Sequence[Node]], Sequence[Node | None]]
_TRANSPOSING: ContextVar[tuple[type, ...]] = ContextVar("transposing", default=())


def apply_rule(
    rule: Rule, values: Sequence[Node | None], types: Sequence[Type]
) -> Sequence[Node | None]:
    """A rule on some values. For each None it gets a strong zero, which beats inf and NaN."""
    given = [Argument(type_) if x is None else x for x, type_ in zip(values, types, strict=True)]
    zeros = {x: Masked.zero(x.type) for x, old in zip(given, values, strict=True) if old is None}
    found = rule(given)
    if not zeros:
        return found
    masked = LinearMap(Activity((), (), WHOLE), LINEAR, LINEAR)(found, zeros)
    return [None if y is None else y.clean for y in masked]


def transpose_jvp(
    op: Node, jvp: Rule, grads: Sequence[Node | None], wanted: Sequence[bool]
) -> Sequence[Node | None]:
    """The gradients of an op's `wanted` inputs, from its forward rule."""
    if type(op) in _TRANSPOSING.get():
        raise UnsupportedError(
            f"{op.name}.jvp applies the op itself to a tangent, so reverse mode cannot follow from "
            "it. Define vjp, in place of jvp or beside it."
        )
    tangents = [
        Argument(x.type) if flag else filled(x.type, 0)
        for x, flag in zip(op.inputs, wanted, strict=True)
    ]
    pairs = zip(jvp(tangents), grads, strict=True)
    seeds = [(y, grad) for y, grad in pairs if y is not None and grad is not None]
    variables = list(compress(tangents, wanted))
    token = _TRANSPOSING.set((*_TRANSPOSING.get(), type(op)))
    try:
        transposed = transpose(seeds, variables)
    finally:
        _TRANSPOSING.reset(token)
    found = {x: grad for x, grad in zip(variables, transposed, strict=True) if grad is not None}
    # The gradient of a loop takes the loop's operands, even if it is linear and reads none of them.
    read = toposort(found.values(), lambda x: isinstance(x, MultiOutputOp) or x.serial <= op.serial)
    if not set(variables).isdisjoint(read):
        raise GraphError(f"{op.name}.jvp must be linear in the tangents.")
    at_zero = replace_nodes(found.values(), {x: filled(x.type, 0) for x in variables})
    return list(map(dict(zip(found, at_zero, strict=True)).get, tangents))
