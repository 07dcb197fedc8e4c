"""SciPy's optimisers, given a graph's value and exact derivatives."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gorgo.autodiff.derivatives import (
    grad,
    jacobian,
    jvp,
    params as params_of,
    replace,
)
from gorgo.errors import DTypeError, GraphError, ShapeError
from gorgo.graph.dtypes import Array
from gorgo.graph.feed import by_name, match_inputs
from gorgo.graph.leaves import Input, Param
from gorgo.graph.node import Node
from gorgo.graph.origins import warn_user
from gorgo.graph.traversal import toposort
from gorgo.graph.tree import flatten
from gorgo.ops.moving_average import AffineUpdate
from gorgo.ops.shapes import concatenate, ravel
from gorgo.optim.base import FLOAT, distinct_params
from gorgo.passes.implicit_updates import with_implicit_updates
from gorgo.vm import compile

# What each of SciPy's methods needs besides the value. Any other gets the gradient.
DERIVATIVE_FREE = ("nelder-mead", "powell", "cobyla", "cobyqa")
WITH_HESSIAN = ("dogleg", "trust-exact")
WITH_HESSIAN_PRODUCTS = ("newton-cg", "trust-ncg", "trust-krylov", "trust-constr")
WITH_GRADIENT = ("cg", "bfgs", "l-bfgs-b", "tnc", "slsqp")
MAX_DENSE = 1000  # unknowns; beyond this, the matrix that BFGS keeps costs more than it saves
STOPPED_BY_CALLBACK = 99  # SciPy's status after a callback raises StopIteration


def _split(vector: Any, params: Sequence[Param]) -> dict[Node, Any]:
    """Each Param's part of a flat array or node."""
    ends = itertools.accumulate(param.storage.size for param in params)
    return {
        param: vector[end - param.size : end].reshape(param.shape).astype(param.dtype)
        for param, end in zip(params, ends, strict=True)
    }


def _expand_bounds(param: Param, pair: Any) -> Array:
    """A Param's (low, high) as a row for each of its elements."""
    try:
        low, high = (None, None) if pair is None else pair
        ends = -np.inf if low is None else low, np.inf if high is None else high
        rows = np.stack([np.broadcast_to(end, param.storage.shape).ravel() for end in ends], 1)
        return rows.astype(FLOAT)
    except (TypeError, ValueError):
        raise ShapeError(
            f"minimize: the bounds of {param.name} must be a pair (low, high), each None, a number "
            f"or an array that broadcasts to {param.shape}, not {pair!r:.60}."
        ) from None


def _flatten_bounds(bounds: Any, tree: Any, params: Sequence[Param]) -> Any:
    """Bounds on Params as a pair for each element. SciPy's own forms pass through."""
    if isinstance(bounds, Mapping):
        known: dict[Any, Any] = {param.given_name: param for param in params if param.given_name}
        known |= (tree if isinstance(tree, dict) else {}) | {param: param for param in params}
        if unknown := [key for key in bounds if key not in known]:
            raise GraphError(f"minimize: bounds has {unknown}, which are not among the Params.")
        pairs = {param: pair for key, pair in bounds.items() for param in flatten(known[key])}
    elif not isinstance(bounds, tuple | list):
        return bounds
    elif len(bounds) == 2 and all(end is None or np.isscalar(end) for end in bounds):
        pairs = dict.fromkeys(params, bounds)
    elif len(bounds) == len(params):
        pairs = dict(zip(params, bounds, strict=True))
    else:
        return bounds
    return np.concatenate([_expand_bounds(param, pairs.get(param)) for param in params])


def _gradient(loss: Node, params: list[Param]) -> Node:
    parts = grad(loss, params)
    return concatenate([ravel(part).astype(FLOAT) for part in parts])


def _method_name(method: Any) -> str | None:
    methods = (*WITH_GRADIENT, *WITH_HESSIAN_PRODUCTS, *WITH_HESSIAN, *DERIVATIVE_FREE)
    if method is None or callable(method):
        return None
    if str(method).lower() not in methods:
        raise GraphError(f"minimize: there is no method {method!r:.60}. Use {', '.join(methods)}.")
    return str(method).lower()


def _store(result: Any, values: Mapping[Any, Array]) -> None:
    """Set the Params, unless the result is not finite. Warn if it is not known to be a minimum."""
    reason = result.get("message", "the method gave no reason")
    if not (np.isfinite(result.x).all() and np.isfinite(result.get("fun", 0)).all()):
        warn_user(
            f"minimize ended where the loss or a Param is not finite ({reason}), so the Params are "
            "unchanged. Check the data and the starting values, or add bounds."
        )
        return
    if not result.get("success", True) and result.get("status") != STOPPED_BY_CALLBACK:
        warn_user(
            f"minimize did not converge ({reason}). The Params hold its last point, which may not "
            "be a minimum. Try other starting values, another method, or other `tol` or `options`."
        )
    for param, value in values.items():
        param.value = value


def minimize(
    loss: Node,
    params: Any = None,
    inputs: Mapping[Any, Any] | None = None,
    *,
    method: str | Callable[..., Any] | None = None,
    bounds: Any = None,
    constraints: Any = (),
    tol: float | None = None,
    callback: Callable[..., Any] | None = None,
    options: Mapping[str, Any] | None = None,
    backend: str = "auto",
    **data: Any,
) -> Any:
    """Minimise `loss` with `scipy.optimize.minimize`, set the Params, and return SciPy's result.

    `params` is any tree of real Params; by default, all that the loss uses. Data for the loss's
    Inputs is given by name, as keywords or in `inputs`. `bounds` is {Param: (low, high)}, one such
    pair for all, or any of SciPy's forms. The rest goes to SciPy, which sees one float64 vector:
    the Params, flattened in order. A search that does not converge gives a RuntimeWarning. If
    anything raises, or the search ends where the loss is not finite, no Param changes.
    """
    import scipy.optimize

    if not isinstance(loss, Node) or loss.shape != () or loss.dtype.kind != "f":
        error = ShapeError if isinstance(loss, Node) and loss.shape else DTypeError
        raise error(f"minimize: the loss must be a real scalar node, not {loss!r:.60}.")
    # Trial points are no data to learn from, so running statistics take their values at the end.
    (loss,), statistics = with_implicit_updates([loss], {}, AffineUpdate.settled)
    targets = distinct_params("minimize", params_of(loss) if params is None else params)
    used = set(toposort([loss]))
    for param in targets:
        if param.dtype.kind == "c":
            raise DTypeError(f"minimize: {param.name} is complex. Build it from two real Params.")
        if param not in used:
            raise GraphError(f"minimize: the loss does not use {param.name} ({param.origin}).")
    name = _method_name(method)
    given = match_inputs(
        "minimize", [loss], inputs, data, " A method's settings go in options={...}."
    )
    names = {x.name for x in given}
    if unused := [key for key in by_name("minimize", inputs, data) if key not in names]:
        warn_user(f"minimize: the loss does not use {unused}, so that data has no part in the fit.")
    limits = _flatten_bounds(bounds, params, targets)
    start = np.concatenate([param.value.ravel() for param in targets], dtype=FLOAT)
    if method is None and start.size > MAX_DENSE and not constraints:
        method = "L-BFGS-B"

    # The search runs on an Input that stands for the Params, so they are untouched until it ends.
    point, direction = (Input(f"minimize: {role}", start.shape) for role in ("point", "direction"))

    def function(outputs: Any, *arguments: Input) -> Callable[..., Any]:
        vm = compile([*arguments, *given], outputs, backend=backend)
        signature, values = vm.portable_tape.signature, [start] * len(arguments)
        arrays = signature.arrays([*values, *given.values()], {})[len(arguments) :]
        return lambda *vectors: vm(*vectors, *arrays)

    derivatives: dict[str, Any] = {}
    if name in DERIVATIVE_FREE:
        objective = function(replace(loss.astype(FLOAT), _split(point, targets)), point)
    else:
        both = replace((loss.astype(FLOAT), _gradient(loss, targets)), _split(point, targets))
        objective, derivatives["jac"] = function(both, point), True
        if name in WITH_HESSIAN:
            derivatives["hess"] = function(jacobian(both[1], point), point)
        elif name in WITH_HESSIAN_PRODUCTS:
            derivatives["hessp"] = function(jvp(both[1], point, direction), point, direction)
    result = scipy.optimize.minimize(
        objective,
        start,
        method=method,
        bounds=limits,
        constraints=constraints,
        tol=tol,
        callback=callback,
        options=None if options is None else dict(options),
        **derivatives,
    )
    values = _split(result.x, targets)
    if statistics:
        settled = replace([*statistics.values()], _split(point, targets), allow_unused=True)
        values |= dict(zip(statistics, function(settled, point)(result.x), strict=True))
    _store(result, values)
    return result
