"""Which values of a scan's body are worth storing for each step, and keeping those for later loops.

A gradient's loop computes the forward body again. Where that is costly, the forward loop stacks
the values instead, provided they take little more memory than the loop's own sequences do.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from gorgo.control.scan import Scan
from gorgo.graph.dims import guess, product
from gorgo.graph.function import Function, HigherOrderOp, arguments_like
from gorgo.graph.leaves import Iota
from gorgo.graph.node import MultiOutputOp, Node, Result
from gorgo.graph.origins import OriginScope
from gorgo.graph.traversal import dependents, replace_nodes, toposort
from gorgo.ops.contraction import Contract
from gorgo.ops.elementwise import Elementwise
from gorgo.ops.gather_scatter import CheckIndex
from gorgo.ops.views import View

COSTLY = 8  # in additions; cheaper ops are quicker to do again than to store
SCALARS = 8  # a step on so few elements waits for each op in turn, so a long chain is costly too
LONG_CHAIN = 8
GROWTH = 12  # how many times a loop's own sequences the stored values may take
FREE_BYTES = 8 << 20  # or this much in all


def costly(node: Node) -> bool:
    """Whether storing a node's value costs less than computing it at each step."""
    if isinstance(node, Elementwise):
        return node.cost >= COSTLY
    return isinstance(node, MultiOutputOp) or (
        isinstance(node, Contract) and guess(node.size) * 4 < guess(product(node.sizes.values()))
    )


def pinned_nodes(scan: Scan, order: Sequence[Node]) -> list[Node]:
    """The nodes of a body that must run in their own loop."""
    varying = dependents(order, scan.body.arguments[: scan.carries + scan.sequences])
    may_not_run = not isinstance(scan.length, int) or scan.length == 0

    def stays(node: Node) -> bool:
        if isinstance(node, CheckIndex) and may_not_run and node not in varying:
            return True  # outside, it would fail even when there are no steps
        unbatchable = bool(node.inputs) and not node.has_batch_rule
        return not node.pure or (unbatchable and not isinstance(node, Result))

    return list(filter(stays, order))


def affordable(scan: Scan, stored: Iterable[Node]) -> bool:
    """Whether there is memory for these nodes' values at every step."""

    def nbytes(nodes: Iterable[Node]) -> int:
        return sum(guess(node.size) * node.dtype.itemsize for node in nodes)

    places = range(scan.carries, scan.carries + scan.sequences)
    sequences = [scan.body.arguments[i] for i in places if not isinstance(scan.inputs[i], Iota)]
    each = nbytes(stored)
    if isinstance(scan.length, int) and each * scan.length <= FREE_BYTES:
        return True
    return each <= GROWTH * nbytes([*sequences, *scan.body.outputs[scan.carries :]])


def choose_residuals(scan: Scan, known: Collection[Node], chains: bool) -> list[Node]:
    """The values to give a loop as sequences, of those that follow from its `known` arguments."""
    body, end = scan.body, scan.carries + scan.sequences
    order = toposort(body.outputs)
    inside = dependents(
        order, [*(x for x in body.arguments if x not in known), *pinned_nodes(scan, order)]
    )
    free = dependents(order, body.arguments[scan.carries : end]) - inside
    chain: Counter[Node] = Counter()
    for node in filter(free.__contains__, order) if chains else ():
        own = isinstance(node, Elementwise) and guess(node.size) <= SCALARS
        chain[node] = own + max((chain[x] for x in node.inputs), default=0)
    moved = set(toposort(x for x in order if x in free and (costly(x) or chain[x] >= LONG_CHAIN)))
    moved |= {node for node in order if isinstance(node, Result) and node.inputs[0] in moved}
    read = set(toposort(body.outputs, lambda node: node in moved and not isinstance(node, View)))
    at_hand, stored = {x for x in order if x not in free or not x.inputs}, []
    for node in filter(free.__contains__, order):
        one_step = isinstance(node, Elementwise) and not costly(node)
        if isinstance(node, View) and node.inputs[0] in at_hand:
            at_hand.add(node)
        elif node in read and node in moved and node.inputs and not isinstance(node, View):
            stored += [] if one_step and at_hand.issuperset(node.inputs) else [node]
            at_hand.update(stored[-1:])
    return stored if affordable(scan, stored) else []


def read_from_sequences(scan: Scan, stored: Sequence[Node], stacks: Sequence[Node]) -> Scan:
    """The loop, with some values of its body read from new sequences."""
    if not stored:
        return scan
    body, end = scan.body, scan.carries + scan.sequences
    elements = arguments_like(stored)
    outputs = replace_nodes(body.outputs, dict(zip(stored, elements, strict=True)))
    body = Function((*body.arguments[:end], *elements, *body.arguments[end:]), tuple(outputs))
    inputs = [*scan.inputs[:end], *stacks, *scan.inputs[end:]]
    return scan.replace(inputs, [body], sequences=scan.sequences + len(stored))


def with_scans_changed(
    outputs: Sequence[Node],
    within: Callable[[Sequence[Node]], list[Node]],
    change: Callable[[Node, Scan], Sequence[Node]],
) -> list[Node]:
    """The outputs, with `within` applied to bodies and `change(old, new)` as a scan's results."""
    new: dict[Node, Node] = {}
    results: dict[Node, Sequence[Node]] = {}
    for node in toposort(outputs):
        if isinstance(node, Result) and node.inputs[0] in results:
            new[node] = results[node.inputs[0]][node.index]
        elif isinstance(node, HigherOrderOp):
            with OriginScope(node.origin):
                bodies = [
                    Function(body.arguments, tuple(within(body.outputs))) for body in node.bodies
                ]
                op = node.replace((new[x] for x in node.inputs), bodies)
                results[node] = change(node, op) if isinstance(op, Scan) else op.results
        else:
            new[node] = node.with_inputs(new[x] for x in node.inputs)
    return [new[node] for node in outputs]


def _counterparts(later: Scan, earlier: Scan) -> dict[Node, Node]:
    """For arguments of a loop, the nodes of an earlier loop's body that have the same values."""
    ends = [scan.carries + scan.sequences for scan in (later, earlier)]
    pairs = list(zip(earlier.inputs, earlier.body.arguments, strict=True))
    sequences, captured = dict(pairs[earlier.carries : ends[1]]), dict(pairs[ends[1] :])
    found = {}
    for i in range(later.carries, len(later.inputs)):
        argument, value = later.body.arguments[i], later.inputs[i]
        if value in (same := sequences if i < ends[0] else captured):
            found[argument] = same[value]
        elif i < ends[0] and _stacked_by(value) is earlier:
            found[argument] = earlier.body.outputs[value.attrs["index"]]
    return found


def _stacked_by(node: Node) -> Scan | None:
    if isinstance(node, Result) and isinstance(scan := node.inputs[0], Scan):
        return scan if node.index >= scan.carries else None
    return None


def save_residuals(outputs: Sequence[Node]) -> list[Node]:
    """The outputs, with loops stacking what a later loop would compute again from their stacks."""
    outputs = with_scans_changed(outputs, save_residuals, lambda _, scan: scan.results)
    extra: dict[Node, list[Node]] = defaultdict(list)
    wanted: dict[Node, tuple[list[Node], Scan, int]] = {}
    for later in toposort(outputs):
        if isinstance(later, Scan):
            sequences = later.inputs[later.carries :][: later.sequences]
            for earlier in [scan for x in sequences if (scan := _stacked_by(x)) is not None][:1]:
                known = _counterparts(later, earlier)
                stored = choose_residuals(later, known, chains=True)
                wanted[later] = stored, earlier, len(earlier.types) + len(extra[earlier])
                extra[earlier] += replace_nodes(stored, known)
    results: dict[Node, Sequence[Node]] = {}

    def change(old: Node, scan: Scan) -> Sequence[Node]:
        body = Function(scan.body.arguments, (*scan.body.outputs, *extra[old]))
        scan = scan.replace(scan.inputs, [body])
        if old in wanted:
            stored, earlier, start = wanted[old]
            scan = read_from_sequences(scan, stored, results[earlier][start : start + len(stored)])
        results[old] = scan.results
        return results[old]

    return with_scans_changed(outputs, list, change)
