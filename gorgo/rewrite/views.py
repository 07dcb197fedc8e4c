"""Rules that shorten chains of views, and keep work off the copies that a broadcast makes."""

from __future__ import annotations

from gorgo.errors import GorgoError
from gorgo.graph.dims import never_negative
from gorgo.graph.node import Node
from gorgo.ops.assembly import Concatenate
from gorgo.ops.contraction import Contract, contract
from gorgo.ops.elementwise import Elementwise
from gorgo.ops.reductions import Any, Sum
from gorgo.ops.views import (
    Broadcast,
    Reshape,
    Slice,
    Transpose,
    reshaped,
    stretched,
    transposed,
    unstretched,
)
from gorgo.rewrite.rewriter import all_inputs, rewrite


@rewrite(Reshape, Broadcast, Concatenate)
def same_shape(node: Node) -> Node | None:
    """A change of shape to the same shape -> its input."""
    return node.inputs[0] if len(node.inputs) == 1 and node.inputs[0].shape == node.shape else None


@rewrite(Reshape, Broadcast, Transpose, guard=all_inputs(Reshape, Broadcast, Transpose))
def view_of_view(node: Node) -> Node | None:
    """Two views of one kind -> one."""
    (x,) = node.inputs
    if isinstance(node, Transpose) and isinstance(x, Transpose):
        return transposed(x.inputs[0], [x.axes[axis] for axis in node.axes])
    if isinstance(node, Reshape | Broadcast) and type(x) is type(node):
        return type(node)(x.inputs[0], node.shape)
    return None


@rewrite(Transpose, Broadcast)
def only_unit_axes_move(node: Node) -> Node | None:
    """A view that only adds or moves axes of length 1 -> a reshape."""
    (x,) = node.inputs
    if isinstance(node, Transpose):
        moved = [axis for axis in node.axes if x.shape[axis] != 1]
        return reshaped(x, node.shape) if moved == sorted(moved) else None
    return reshaped(x, node.shape) if node.size == x.size != 0 else None


@rewrite(Reshape, Transpose, Slice)
def view_of_broadcast(node: Node) -> Node | None:
    """A view of a broadcast -> a broadcast of a view, where it is clear what is repeated."""
    (x,) = node.inputs
    if not isinstance(x, Broadcast):
        return None
    source = unstretched(x)
    if source.size == 1:
        return stretched(reshaped(source, ()), node.shape)
    if isinstance(node, Transpose):
        return stretched(transposed(source, node.axes), node.shape)
    old = [pair for pair in zip(x.shape, source.shape, strict=True) if pair[0] != 1]
    if isinstance(node, Reshape) and [n for n, _ in old] == [n for n in node.shape if n != 1]:
        own = (size for _, size in old)
        return stretched(
            reshaped(source, [1 if n == 1 else next(own) for n in node.shape]), node.shape
        )
    return None


@rewrite(Elementwise, guard=all_inputs(Broadcast))
def compute_before_broadcast(node: Elementwise) -> Node | None:
    """An elementwise op whose operands all repeat along an axis -> the op once, then repeated."""
    if not node.pure:
        return None
    sources = [unstretched(x) for x in node.inputs]
    sizes = enumerate(node.shape)
    shape = tuple(size if any(x.shape[i] != 1 for x in sources) else 1 for i, size in sizes)
    if shape == node.shape:
        return None
    while shape and shape[0] == 1:
        shape, sources = shape[1:], [reshaped(x, x.shape[1:]) for x in sources]
    try:
        once = type(node)(*(stretched(x, shape) for x in sources), **node.attrs)
    except GorgoError:  # a bad constant has come into view: the call reports it, if it gets there
        return None
    return stretched(once, node.shape)


@rewrite(Contract)
def contract_through_views(node: Contract) -> Node | None:
    """A product absorbs its operands' transposes, and batch axes that they only repeat along."""
    operands, labels = list(node.inputs), list(node.labels)
    for side, x in enumerate(node.inputs):
        own = labels[side]
        if isinstance(x, Transpose):
            operands[side] = x.inputs[0]
            labels[side] = tuple(own[x.axes.index(axis)] for axis in range(x.ndim))
        elif isinstance(x, Broadcast):
            source = unstretched(x)
            shared = set(labels[1 - side]) & set(labels[2])
            kept = [i for i in range(x.ndim) if source.shape[i] != 1 or own[i] not in shared]
            if len(kept) < x.ndim:
                source = reshaped(source, [source.shape[i] for i in kept])
                operands[side] = stretched(source, [x.shape[i] for i in kept])
                labels[side] = tuple(own[i] for i in kept)
    if all(new is old for new, old in zip(operands, node.inputs, strict=True)):
        return None
    return contract(operands[0], operands[1], (labels[0], labels[1], labels[2]), node.strong)


@rewrite(Sum)
def sum_within_contract(node: Sum) -> Node | None:
    """A sum over a product's batch axes -> one longer product, as in a weight's gradient."""
    (x,) = node.inputs
    if not isinstance(x, Contract) or not node.axis:
        return None
    left, right, out = x.labels
    if not all(out[axis] in left and out[axis] in right for axis in node.axis):
        return None
    kept = tuple(label for axis, label in enumerate(out) if axis not in node.axis)
    return reshaped(contract(x.inputs[0], x.inputs[1], (left, right, kept), x.strong), node.shape)


@rewrite(Any)
def any_before_broadcast(node: Any) -> Node | None:
    """any of a broadcast -> a broadcast of any, unless an axis that it repeats may be empty."""
    (x,) = node.inputs
    source = unstretched(x)
    repeated = [x.shape[axis] for axis in node.axis if source.shape[axis] == 1]
    if source is x or not all(never_negative(size - 1) for size in repeated):
        return None
    return stretched(Any(source, node.axis, node.keepdims), node.shape)


RULES = [
    same_shape,
    view_of_view,
    only_unit_axes_move,
    view_of_broadcast,
    compute_before_broadcast,
    contract_through_views,
    sum_within_contract,
    any_before_broadcast,
]
