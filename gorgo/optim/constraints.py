"""Bounds and constraints, from the forms that users give to rows with two limits each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gorgo.errors import DTypeError, GraphError, ShapeError
from gorgo.graph.dtypes import Array
from gorgo.graph.leaves import Constant, Param
from gorgo.graph.node import Node
from gorgo.graph.traversal import replace_nodes, toposort
from gorgo.graph.tree import flatten
from gorgo.ops.bitwise import BitwiseAnd
from gorgo.ops.creation import full_like
from gorgo.ops.elementwise import Cast
from gorgo.ops.gather_scatter import CheckIndex, Gather
from gorgo.ops.logic import Equal, Greater, GreaterEqual, Less, LessEqual, LogicalAnd
from gorgo.ops.views import View, unstretched
from gorgo.optim.base import FLOAT


class Rows(NamedTuple):
    """low <= values <= high, for three vectors. The limits do not depend on the unknowns."""

    values: Node
    low: Node
    high: Node


def split_forms(constraints: Any) -> tuple[list[Node], list[Any]]:
    """The comparisons of nodes, and SciPy's own forms."""
    if isinstance(constraints, Mapping) and "fun" not in constraints:
        constraints = list(constraints.values())
    given = list(constraints) if isinstance(constraints, list | tuple | Iterator) else [constraints]
    nodes, others = list[Node](), list[Any]()
    for item in given:
        if isinstance(item, list | tuple):
            for part, own in zip((nodes, others), split_forms(item), strict=True):
                part += own
        elif isinstance(item, bool | np.bool | np.ndarray):
            raise GraphError("minimize: a constraint compares only numbers, so it has no Param.")
        elif item is not None:
            (nodes if isinstance(item, Node) else others).append(item)
    return nodes, others


def _comparisons(node: Node, views: tuple[Node, ...] = ()) -> Iterator[tuple[Node, Sequence[Node]]]:
    """Each comparison, and those elements of its sides that the `views` of its result keep."""
    if isinstance(node, BitwiseAnd | LogicalAnd | View):
        for x in node.inputs:
            yield from _comparisons(x, (node, *views) if isinstance(node, View) else views)
    elif isinstance(node, Equal | Less | LessEqual | Greater | GreaterEqual):
        sides = node.inputs
        if any(unstretched(view).size != unstretched(view.inputs[0]).size for view in views):
            for view in views:
                make: Any = type(view)
                sides = tuple(make(x, **view.attrs) for x in sides)
        yield node, sides
    else:
        raise GraphError(
            f"minimize: a constraint compares nodes by ==, <= or >=, but {node.name} "
            f"(made at {node.origin}) does not."
        )


def as_rows(constraint: Node, unknowns: Sequence[Node]) -> Iterator[tuple[Rows, bool]]:
    """Each comparison in a constraint, and whether it is an equation."""
    for node, operands in _comparisons(constraint):
        if node.inputs[0].dtype.kind == "c":
            raise DTypeError(
                f"minimize: the constraint at {node.origin} is complex. Compare parts."
            )
        sides = operands[:: -1 if isinstance(node, Greater | GreaterEqual) else 1]
        small, large = (x.ravel().astype(FLOAT) for x in sides)
        varies = [not set(toposort([x])).isdisjoint(unknowns) for x in sides]
        if not any(varies):
            raise GraphError(f"minimize: the constraint at {node.origin} uses none of the Params.")
        if all(varies):
            small, large = small - large, full_like(small, 0)
        values, limit = (small, large) if varies[0] else (large, small)
        if isinstance(node, Equal):
            yield Rows(values, limit, limit), True
        elif varies[0]:
            yield Rows(values, full_like(limit, -np.inf), limit), False
        else:
            yield Rows(values, limit, full_like(limit, np.inf)), False


def selection(values: Node, point: Node) -> Array | None:
    """Which elements of the point some values are, if they are no more than that."""
    nodes = [x for x in toposort([values]) if x is not point]
    moves = all(isinstance(x, View | Gather | CheckIndex | Constant | Cast) for x in nodes)
    if not moves or not isinstance(values.size, int):
        return None
    if any(isinstance(x, Cast) and x.dtype != FLOAT for x in nodes):
        return None
    (places,) = replace_nodes([values], {point: Constant(np.arange(float(point.size)))})
    return np.asarray(places.eval(), int)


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


def flatten_bounds(bounds: Any, tree: Any, params: Sequence[Param]) -> Any:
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
