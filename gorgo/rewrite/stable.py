"""The stabilising rules. They alone may turn a NaN or an infinity into the value that was meant.

Each replaces a pattern by one op on an operand found within it.
"""

from __future__ import annotations

from collections.abc import Container

from gorgo.graph.leaves import Constant
from gorgo.graph.node import Node, next_serial
from gorgo.graph.traversal import toposort
from gorgo.ops.arithmetic import Add, Div, Sub
from gorgo.ops.exponential import Exp, Log, Log1p, Sigmoid, Softplus
from gorgo.ops.normalising import LogSoftmax, LogSumExp, Softmax
from gorgo.ops.reductions import Max, Reduce, Sum
from gorgo.ops.views import Broadcast, Reshape, reshaped
from gorgo.rewrite.driver import identity, rewrite

MAX_COMPARED = 256


def equivalent(a: Node, b: Node, distinct: Container[Node] = ()) -> bool:
    """Whether two nodes were written alike. A `distinct` node equals only itself."""
    pairs = [(a, b)]
    for count, (a, b) in enumerate(pairs):  # grows as it goes
        if a is b:
            continue
        if count > MAX_COMPARED or a in distinct or b in distinct:
            return False
        if identity(a) != identity(b) or len(a.inputs) != len(b.inputs):
            return False
        pairs += zip(a.inputs, b.inputs, strict=True)
    return True


def _spread_reduction(node: Node) -> Reduce | None:
    """The reduction that `node` repeats along the very axes that it collapsed."""
    inner = node.inputs[0] if isinstance(node, Broadcast) else node
    shape = (1,) * (node.ndim - inner.ndim) + inner.shape
    while isinstance(inner, Reshape):
        inner = inner.inputs[0]
    if isinstance(inner, Reduce) and inner.kept_shape == shape:
        return inner if inner.inputs[0].shape == node.shape else None
    return None


def _softmax_of(node: Node) -> tuple[Node, tuple[int, ...]] | None:
    """The operand and the axes, if `node` is a softmax, written out or not."""
    if isinstance(node, Softmax):
        return node.inputs[0], node.axis
    if not isinstance(node, Div) or node.dtype.kind != "f":
        return None
    terms, total = node.inputs[0], _spread_reduction(node.inputs[1])
    if not (isinstance(terms, Exp) and isinstance(total, Sum)):
        return None
    if not equivalent(terms, total.inputs[0]):
        return None
    (x,) = terms.inputs
    peak = _spread_reduction(x.inputs[1]) if isinstance(x, Sub) else None
    shifted = isinstance(peak, Max) and equivalent(peak.inputs[0], x.inputs[0])
    if peak is not None and shifted and peak.axis == total.axis:
        x = x.inputs[0]  # Softmax subtracts the maximum itself
    return x, total.axis


def _one_plus(node: Node) -> Node | None:
    match node:
        case Add(Constant(1), x) | Add(x, Constant(1)) if x.type == node.type:
            return x if node.dtype.kind == "f" else None
    return None


@rewrite(Div)
def softmax(node: Div) -> Node | None:
    """exp(x) / sum(exp(x)) -> softmax(x), because exp would overflow."""
    found = _softmax_of(node)
    return Softmax(*found) if found else None


@rewrite(Log)
def log_of_softmax(node: Log) -> Node | None:
    """log(softmax(x)) -> log_softmax(x), because a small probability would underflow to 0."""
    found = _softmax_of(node.inputs[0])
    return LogSoftmax(*found) if found else None


@rewrite(Log)
def log_of_summed_exp(node: Log) -> Node | None:
    """log(sum(exp(x))) -> logsumexp(x), because exp would overflow or underflow."""
    (total,) = node.inputs
    total = total.inputs[0] if isinstance(total, Reshape) else total
    if node.dtype.kind != "f" or not isinstance(total, Sum):
        return None
    (terms,) = total.inputs
    if not isinstance(terms, Exp):
        return None
    return reshaped(LogSumExp(terms.inputs[0], total.axis), node.shape)


@rewrite(Log, Log1p)
def log_of_one_plus(node: Log | Log1p) -> Node | None:
    """log(1 + exp(x)) -> softplus(x), because exp would overflow; else log(1 + x) -> log1p(x),
    because the addition would round a tiny x away."""
    x = _one_plus(node.inputs[0]) if isinstance(node, Log) else node.inputs[0]
    if isinstance(x, Exp) and x.dtype.kind == "f":
        return Softplus(x.inputs[0])
    return Log1p(x) if x is not None and isinstance(node, Log) else None


@rewrite(Div)
def sigmoid(node: Div) -> Node | None:
    """1 / (1 + exp(-x)) -> sigmoid(x), because its gradient would be inf / inf."""
    match node.first, _one_plus(node.inputs[1]):
        case Constant(1), Exp() as power:
            return Sigmoid(-power.inputs[0])
    return None


RULES = [softmax, log_of_softmax, log_of_summed_exp, log_of_one_plus, sigmoid]
_OPS = tuple({op for rule in RULES for op in rule.ops})


def stable_form(node: Node, protected: Container[Node]) -> list[Node]:
    """The new nodes, in order, of a stable equal of `node` that leaves out no protected node."""
    if not isinstance(node, _OPS):
        return []
    for rule in RULES:
        start = next_serial()
        if isinstance(node, rule.ops) and (new := rule.apply(node)) is not None:
            nodes = toposort([new], lambda x: x.serial < start)  # noqa: B023
            return [] if _bypasses(node, nodes[0], protected) else nodes[1:]
    return []


def _bypasses(root: Node, operand: Node, protected: Container[Node]) -> bool:
    """Whether anything protected lies between a pattern's root and its operand, or beside it."""
    between = list(root.inputs)
    for count, node in enumerate(between):  # grows as it goes
        if equivalent(node, operand, protected):
            continue
        if node in protected or count > MAX_COMPARED:
            return True
        if not node.inputs and not isinstance(node, Constant):
            return True
        between += node.inputs
    return False
