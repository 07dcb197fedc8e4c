"""The public derivatives. Each takes graphs and gives graphs, so they compose to any order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gorgo.autodiff.batching import vectorise, with_batch
from gorgo.autodiff.forward import push_forward
from gorgo.autodiff.reverse import backpropagate
from gorgo.autodiff.sharing import crossings, shared
from gorgo.errors import ArgumentError, DTypeError, GraphError, ShapeError, UnsupportedError
from gorgo.graph.dims import guess
from gorgo.graph.leaves import Argument, Iota, Param
from gorgo.graph.nests import flatten, flatten_like, map_nest, unflatten
from gorgo.graph.node import Node
from gorgo.graph.origins import Inheriting, current_origin
from gorgo.graph.traversal import substituted, toposort
from gorgo.ops.operands import as_node, fitted
from gorgo.ops.shapes import moveaxis
from gorgo.ops.views import filled, reshaped


def nodes_of(nest: Any, what: str) -> list[Node]:
    """The leaves of a nest that must be made of nodes."""
    leaves = flatten(nest)
    for leaf in leaves:
        if not isinstance(leaf, Node):
            raise ArgumentError(f"{what} must be made of nodes, but holds a {type(leaf).__name__}.")
    return leaves


def _variables(op: str, nest: Any) -> list[Node]:
    variables = nodes_of(nest, f"{op}: what to differentiate against")
    for x in variables:
        if x.dtype.kind not in "fc":
            raise DTypeError(f"{op}: {x.name} is {x.dtype}, which has no gradient. Use a float.")
    return variables


def _or_zeros(found: Sequence[Node | None], like: Sequence[Node]) -> list[Node]:
    with Inheriting(current_origin()._replace(gradient=True)):
        return [filled(x.type, 0) if g is None else g for g, x in zip(found, like, strict=True)]


def _paired(op: str, what: str, nest: Any, given: Any) -> list[tuple[Node, Node]]:
    nodes = nodes_of(nest, f"{op}: the values that the {what} belongs to")
    values = flatten_like(nest, given, f"{op}: the {what}")
    return [
        (node, fitted(value, node.type, f"{op}: the {what} of {node.name}"))
        for node, value in zip(nodes, values, strict=True)
    ]


def grad(loss: Node, params: Any = None, *, allow_unused: bool = False) -> Any:
    """The gradient of a real scalar with respect to a node, or to each node of a nest.

    A node that the loss does not use is an error, unless `allow_unused` asks for zeros.
    """
    if not isinstance(loss, Node):
        raise ArgumentError(
            f"grad: the loss must be a node, not a {type(loss).__name__}. Build it from gorgo "
            "Inputs and Params, then call grad(loss, params)."
        )
    if params is None:
        raise ArgumentError("grad: say what to differentiate against, such as gorgo.params(loss).")
    if loss.shape != ():
        raise ShapeError(
            f"grad: the loss must be a scalar, but {loss.name} has shape {loss.shape}. "
            "Reduce it with gorgo.sum or gorgo.mean, or use gorgo.jacobian."
        )
    if loss.dtype.kind != "f":
        raise DTypeError(f"grad: the loss must be a real float, but {loss.name} is {loss.dtype}.")
    variables = _variables("grad", params)
    with Inheriting(loss.origin._replace(gradient=True)):
        seed = filled(loss.type, 1)
    found = shared([loss], variables, backpropagate([(loss, seed)], variables))
    if not allow_unused and any(g is None for g in found):
        used = set(toposort([loss]))
        if unused := [f"{x.name} (made at {x.origin})" for x in variables if x not in used]:
            computed = any(x.inputs and x not in used for x in variables)
            advice = "Pass allow_unused=True to get zeros."
            if computed:
                advice = "Writing an expression again makes a new node: pass the one in the loss."
            raise GraphError(f"grad: the loss does not use {', '.join(unused)}. {advice}")
    return unflatten(params, _or_zeros(found, variables))


def vjp(y: Any, x: Any, cotangent: Any) -> Any:
    """The gradient of `sum(y * cotangent)` with respect to `x`, the cotangent being held fixed."""
    variables = _variables("vjp", x)
    found = backpropagate(_paired("vjp", "cotangent", y, cotangent), variables)
    found = shared(flatten(y), variables, found)
    return unflatten(x, _or_zeros(found, variables))


def jvp(y: Any, x: Any, tangent: Any) -> Any:
    """How fast `y` changes as `x` moves along `tangent`."""
    _variables("jvp", x)
    seeds: dict[Node, Node] = {}
    for node, seed in _paired("jvp", "tangent", x, tangent):
        seeds[node] = seeds[node] + seed if node in seeds else seed
    outputs = nodes_of(y, "jvp: y")
    return unflatten(y, _or_zeros(push_forward(outputs, seeds), outputs))


def _over_basis(seed: Node, results: Sequence[Node]) -> list[Node]:
    """Each result for every unit seed in turn, along a new leading axis."""
    count = Iota(seed.size)
    basis = reshaped((count[:, None] == count).astype(seed.dtype), (seed.size, *seed.shape))
    stacked, flags = vectorise(results, {seed: basis})
    return [with_batch(x, flag, seed.size) for x, flag in zip(stacked, flags, strict=True)]


def _jacobians(y: Node, variables: Sequence[Node]) -> list[Node]:
    if any(x.dtype.kind == "c" for x in variables):
        raise DTypeError("jacobian: x must be real. Build the complex value from two real parts.")
    fewer_rows = guess(y.size) < sum(guess(x.size) for x in variables)
    # Across ranks the two modes answer different questions, so sizes must not choose.
    if y.dtype.kind == "f" and fewer_rows and not crossings([y], variables):
        seed = Argument(y.type)
        try:
            rows = _over_basis(seed, vjp(y, list(variables), seed))
        except NoReverseMode:
            pass  # forward mode gives the same numbers
        else:
            return [reshaped(r, y.shape + x.shape) for r, x in zip(rows, variables, strict=True)]
    found = []
    for x in variables:
        seed = Argument(x.type)
        (columns,) = _over_basis(seed, [jvp(y, x, seed)])
        found.append(reshaped(moveaxis(columns, 0, -1), y.shape + x.shape))
    return found


class NoReverseMode(UnsupportedError):
    """An op that has a forward derivative only."""


def jacobian(y: Any, x: Any) -> Any:
    """Every derivative of `y` by `x`, of shape `y.shape + x.shape`, by the cheaper mode.

    With nests, the result is `y`'s nest of `x`'s nests.
    """
    variables = _variables("jacobian", x)
    outputs = nodes_of(y, "jacobian: y")
    return unflatten(y, [unflatten(x, _jacobians(output, variables)) for output in outputs])


def hessian(loss: Node, x: Any) -> Any:
    """The second derivatives of a real scalar, of shape `x.shape + x.shape`."""
    try:
        return jacobian(grad(loss, x), x)
    except NoReverseMode:
        return jacobian(jacobian(loss, x), x)


def hvp(loss: Node, x: Any, v: Any) -> Any:
    """The Hessian times `v`, without forming the Hessian."""
    return jvp(grad(loss, x), x, v)


def params(outputs: Any) -> list[Param]:
    """The Params that a graph uses, oldest first, except for state that advances by itself."""
    found = [x for x in toposort(nodes_of(outputs, "params: the graph")) if isinstance(x, Param)]
    return sorted((x for x in found if x.trainable), key=lambda x: x.serial)


def replace(outputs: Any, replacements: Mapping[Node, Any]) -> Any:
    """The outputs, rebuilt with some nodes replaced by values of the same shapes and dtypes."""
    if not isinstance(replacements, Mapping):
        raise ArgumentError("replace: the replacements must be a dict {old: new}.")
    new = {
        old: fitted(replacements[old], old.type, f"replace: the replacement of {old.name}")
        for old in nodes_of(list(replacements), "replace: the keys")
    }
    return unflatten(outputs, substituted(flatten(map_nest(as_node, outputs)), new))
