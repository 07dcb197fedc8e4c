"""Computing at compile time what depends on constants alone."""

from __future__ import annotations

import numpy as np

from gorgo.errors import GorgoError
from gorgo.graph.bodies import Control
from gorgo.graph.dims import names_in
from gorgo.graph.dtypes import Array
from gorgo.graph.leaves import Constant, Iota, SizeValue
from gorgo.graph.node import Composite, Multiple, Node, Result
from gorgo.ops.views import Broadcast, View
from gorgo.rewrite.driver import rewrite

SMALL = 4096  # elements; a result may grow to this size however small its operands are
MAX_VIEWS = 8


def _named(node: Node) -> bool:
    return bool(names_in((node.shape, *node.attrs.values())))


def constant_value(node: Node) -> tuple[Array, int] | None:
    """The value of a constant or of views of one, and how many elements are stored for it."""
    views: list[Node] = []
    while isinstance(node, View) and len(views) < MAX_VIEWS:
        views.append(node)
        node = node.inputs[0]
    if not isinstance(node, Constant | Iota) or any(map(_named, [node, *views])):
        return None
    if isinstance(node, Iota) and node.attrs["length"] > SMALL:
        return None
    value = node.evaluate([], {})
    stored = value.size
    for view in reversed(views):
        if isinstance(view.size, int) and view.size > max(stored, SMALL) and view is not views[0]:
            return None  # a reshape further on could copy it
        value = view.evaluate([value], {})
    return value, stored


@rewrite(Node)
def fold(node: Node) -> Node | None:
    """An op on constants -> a constant, unless that would take much more memory than they do.

    Large views stay, so that they share their source's memory.
    """
    if isinstance(node, SizeValue) and isinstance(node.of, int):
        return Constant(node.of, node.dtype)
    op = node.inputs[0] if isinstance(node, Result) else node
    if not op.inputs or not op.pure or isinstance(op, Control | Composite | Broadcast):
        return None
    if isinstance(node, Multiple) or not isinstance(node.size, int):
        return None
    if isinstance(node, View) and (node.size > 16 or not isinstance(node.inputs[0], Constant)):
        return None
    found = []
    for x in op.inputs:
        if (value := constant_value(x)) is None:
            return None
        found.append(value)
    if _named(op) or any(value.size > 64 * max(stored, SMALL) for value, stored in found):
        return None
    if node.size > max(2 * sum(stored for _, stored in found), SMALL):
        return None
    try:
        with np.errstate(all="ignore"):
            result = op.evaluate([value for value, _ in found], {})
    except GorgoError:  # a bad index, say: the call reports it, if it gets that far
        return None
    return Constant(result[node.index] if isinstance(node, Result) else result, node.dtype)


RULES = [fold]
