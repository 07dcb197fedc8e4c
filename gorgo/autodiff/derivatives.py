"""The public derivatives. Each takes graphs and gives graphs, so they compose to any order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from gorgo.autodiff.activity import SINGULAR, WHOLE, Activity, masked_seed
from gorgo.autodiff.batching import vectorise, with_batch
from gorgo.autodiff.forward import push_forward
from gorgo.autodiff.masks import Masked, total
from gorgo.autodiff.reverse import backpropagate
from gorgo.autodiff.sharing import crossings, shared
from gorgo.errors import ArgumentError, DTypeError, GraphError, ShapeError, UnsupportedError
from gorgo.graph.dims import guess
from gorgo.graph.dtypes import BOOL
from gorgo.graph.leaves import Argument, Input, Iota, Param
from gorgo.graph.nests import flatten, flatten_like, map_nest, unflatten
from gorgo.graph.node import Node, Type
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


def _differentiating() -> Inheriting:
    return Inheriting(current_origin()._replace(gradient=True))


def _cleaned(found: Sequence[Masked | None]) -> list[Node | None]:
    with _differentiating():
        return [None if derivative is None else derivative.clean for derivative in found]


def _or_zeros(found: Sequence[Node | None], like: Sequence[Node]) -> list[Node]:
    with _differentiating():
        return [filled(x.type, 0) if g is None else g for g, x in zip(found, like, strict=True)]


def _check_used(op: str, outputs: Sequence[Node], nodes: Collection[Node], advice: str) -> None:
    """Refuse a node that the outputs lack, where they may have been meant to have it.

    That is so if it was computed from what they use, or is a second Input of one name. Any other
    node is unrelated to them.
    """
    oldest = min((x.serial for x in nodes), default=0)
    if set(toposort(outputs, lambda node: node.serial <= oldest)).issuperset(nodes):
        return
    used = set(toposort(outputs))
    names = {x.name for x in used if isinstance(x, Input)}
    for x in nodes:
        sources = [] if x in used else toposort([x], used.__contains__)
        if any(y in used or (isinstance(y, Input) and y.name in names) for y in sources):
            raise GraphError(
                f"{op}: the graph does not use {x.name} (made at {x.origin}). Writing an "
                f"expression again makes a new node: pass the one in the graph. {advice}"
            )


def _check_variables(op: str, y: Any, x: Any, allow_unused: bool) -> tuple[list[Node], list[Node]]:
    """The outputs and the variables of a derivative."""
    variables, outputs = _variables(op, x), nodes_of(y, f"{op}: y")
    if not allow_unused:
        _check_used(op, outputs, variables, "Pass allow_unused=True to get zeros.")
    return outputs, variables


def _pulled_back(
    seeds: Sequence[tuple[Node, Masked]], variables: Sequence[Node]
) -> list[Node | None]:
    return shared([y for y, _ in seeds], variables, _cleaned(backpropagate(seeds, variables)))


def _seeds(
    op: str, what: str, nest: Any, given: Any, activity: Activity
) -> list[tuple[Node, Masked]]:
    """Each node of a nest, with the tangent or the cotangent that the user gave for it."""
    singular, seeds = SINGULAR in activity.before.values(), []
    for node, value in zip(
        flatten(nest), flatten_like(nest, given, f"{op}: the {what}"), strict=True
    ):
        seed = fitted(value, node.type, f"{op}: the {what} of {node.name}")
        of_nodes = any(isinstance(leaf, Node) for leaf in flatten(value))
        with _differentiating():
            seeds.append((node, masked_seed(seed, of_nodes, singular)))
    return seeds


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
    found = _pulled_back([(loss, Masked(seed))], variables)
    if not allow_unused and any(g is None for g in found):
        used = set(toposort([loss]))
        if unused := [f"{x.name} (made at {x.origin})" for x in variables if x not in used]:
            computed = any(x.inputs and x not in used for x in variables)
            advice = "Pass allow_unused=True to get zeros."
            if computed:
                advice = "Writing an expression again makes a new node: pass the one in the loss."
            raise GraphError(f"grad: the loss does not use {', '.join(unused)}. {advice}")
    return unflatten(params, _or_zeros(found, variables))


def vjp(y: Any, x: Any, cotangent: Any, *, allow_unused: bool = False) -> Any:
    """The gradient of `sum(y * cotangent)` with respect to `x`, the cotangent being held fixed."""
    outputs, variables = _check_variables("vjp", y, x, allow_unused)
    seeds = _seeds("vjp", "cotangent", y, cotangent, Activity(outputs, variables, WHOLE))
    return unflatten(x, _or_zeros(_pulled_back(seeds, variables), variables))


def jvp(y: Any, x: Any, tangent: Any, *, allow_unused: bool = False) -> Any:
    """How fast `y` changes as `x` moves along `tangent`."""
    outputs, variables = _check_variables("jvp", y, x, allow_unused)
    seeds: dict[Node, Masked] = {}
    for node, seed in _seeds("jvp", "tangent", x, tangent, Activity(outputs, variables, WHOLE)):
        seeds[node] = total([seeds[node], seed]) if node in seeds else seed
    return unflatten(y, _or_zeros(_cleaned(push_forward(outputs, seeds)), outputs))


def _over_basis(like: Node, derive: Callable[[Masked], list[Node]]) -> list[Node]:
    """The results of `derive(seed)` for every unit seed in turn, along a new leading axis."""
    with _differentiating():
        mask, count = Argument(Type(like.shape, BOOL)), Iota(like.size)
        basis = reshaped(count[:, None] == count, (like.size, *like.shape))
        seed = Masked(mask.astype(like.dtype), mask)
    stacked, flags = vectorise(derive(seed), {mask: basis})
    return [with_batch(x, flag, like.size) for x, flag in zip(stacked, flags, strict=True)]


def _jacobians(y: Node, variables: Sequence[Node]) -> list[Node]:
    if any(x.dtype.kind == "c" for x in variables):
        raise DTypeError("jacobian: x must be real. Build the complex value from two real parts.")

    def row(seed: Masked) -> list[Node]:
        return _or_zeros(_pulled_back([(y, seed)], variables), variables)

    def column(x: Node, seed: Masked) -> list[Node]:
        return _or_zeros(_cleaned(push_forward([y], {x: seed})), [y])

    fewer_rows = guess(y.size) < sum(guess(x.size) for x in variables)
    # Across ranks the two modes answer different questions, so sizes must not choose.
    if y.dtype.kind == "f" and fewer_rows and not crossings([y], variables):
        try:
            rows = _over_basis(y, row)
        except NoReverseMode:
            pass  # forward mode gives the same numbers
        else:
            return [reshaped(r, y.shape + x.shape) for r, x in zip(rows, variables, strict=True)]
    found = []
    for x in variables:
        (columns,) = _over_basis(x, partial(column, x))
        found.append(reshaped(moveaxis(columns, 0, -1), y.shape + x.shape))
    return found


class NoReverseMode(UnsupportedError):
    """An op that has a forward derivative only."""


def jacobian(y: Any, x: Any, *, allow_unused: bool = False) -> Any:
    """Every derivative of `y` by `x`, of shape `y.shape + x.shape`, by the cheaper mode.

    With nests, the result is `y`'s nest of `x`'s nests.
    """
    outputs, variables = _check_variables("jacobian", y, x, allow_unused)
    return unflatten(y, [unflatten(x, _jacobians(output, variables)) for output in outputs])


def hessian(loss: Node, x: Any) -> Any:
    """The second derivatives of a real scalar, of shape `x.shape + x.shape`."""
    try:
        return jacobian(grad(loss, x), x, allow_unused=True)
    except NoReverseMode:
        return jacobian(jacobian(loss, x), x, allow_unused=True)


def hvp(loss: Node, x: Any, v: Any) -> Any:
    """The Hessian times `v`, without forming the Hessian."""
    return jvp(grad(loss, x), x, v, allow_unused=True)


def params(outputs: Any) -> list[Param]:
    """The Params that a graph uses, oldest first, except for state that advances by itself."""
    found = [x for x in toposort(nodes_of(outputs, "params: the graph")) if isinstance(x, Param)]
    return sorted((x for x in found if x.trainable), key=lambda x: x.serial)


def replace(outputs: Any, replacements: Mapping[Node, Any], *, allow_unused: bool = False) -> Any:
    """The outputs, rebuilt with some nodes replaced by values of the same shapes and dtypes."""
    if not isinstance(replacements, Mapping):
        raise ArgumentError("replace: the replacements must be a dict {old: new}.")
    new = {
        old: fitted(replacements[old], old.type, f"replace: the replacement of {old.name}")
        for old in nodes_of(list(replacements), "replace: the keys")
    }
    nodes = flatten(map_nest(as_node, outputs))
    if not allow_unused:
        _check_used("replace", nodes, new, "Pass allow_unused=True to skip it.")
    return unflatten(outputs, substituted(nodes, new))
