"""Loop residuals: the values that a scan stacks, so that the loop of its gradient can read them.

A gradient's loop computes the forward body again. Where that is costly, the forward loop stacks
the values instead, provided they take little more memory than the loop's own sequences do.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence, Set

from gorgo.control.indexed_updates import in_place_results, is_indexed_update, permuted_from
from gorgo.control.scan import Scan
from gorgo.graph.dims import Dim, Size, names_in, never_negative, product, substitute
from gorgo.graph.estimates import guess
from gorgo.graph.function import Function, HigherOrderOp, arguments_like, map_graph
from gorgo.graph.leaves import Iota
from gorgo.graph.node import MultiOutputOp, Node, Result
from gorgo.graph.traversal import dependents, replace_nodes, toposort
from gorgo.ops.contraction import Contract
from gorgo.ops.elementwise import Elementwise
from gorgo.ops.gather_scatter import CheckIndex, Gather
from gorgo.ops.views import Slice, View

COSTLY = 8  # in additions; cheaper ops are quicker to do again than to store
SCALARS = 8  # a step on so few elements waits for each op in turn, so a long chain is costly too
LONG_CHAIN = 8
GROWTH = 12  # how many times a loop's own sequences the stored values may take
CHECKPOINT_GROWTH = 1  # the same, where the user has asked to save memory
FREE_BYTES = 8 << 20  # or this much in all


def is_costly(node: Node) -> bool:
    """Whether storing a node's value costs less than computing it at each step."""
    if isinstance(node, Elementwise):
        return node.cost >= COSTLY
    if isinstance(node, Contract):
        return guess(node.size) * 4 < guess(product(node.sizes.values()))
    return isinstance(node, MultiOutputOp)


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


def is_affordable(scan: Scan, stored: Iterable[Node], growth: int = GROWTH) -> bool:
    """Whether there is memory for these nodes' values at every step, whatever the named sizes."""

    def nbytes(nodes: Iterable[Node]) -> Size:
        return sum(node.size * node.dtype.itemsize for node in nodes)

    places = range(scan.carries, scan.carries + scan.sequences)
    sequences = [scan.body.arguments[i] for i in places if not isinstance(scan.inputs[i], Iota)]
    each, own = nbytes(stored), nbytes([*sequences, *scan.body.outputs[scan.carries :]])
    return never_negative(FREE_BYTES - each * scan.length) or _is_within(each, growth * own)


def _is_within(size: Size, bound: Size) -> bool:
    """Whether a size is at most a bound, once each name is at least 1."""
    return never_negative(
        substitute(bound - size, {n: Dim(n) + 1 for n in names_in((size, bound))})
    )


def _picks_little(node: Node, history: Set[Node]) -> bool:
    """Whether a node reads a small part of an array that would otherwise be stacked whole."""
    if not isinstance(node, Gather | Slice) or permuted_from(node.inputs[0]) not in history:
        return False
    return not never_negative(2 * node.size - node.inputs[0].size)


def choose_residuals(
    scan: Scan, known: Collection[Node], history: Set[Node] | None = None, growth: int = GROWTH
) -> list[Node]:
    """The values to give a loop as sequences, of those that follow from its `known` arguments.

    If an earlier loop is to compute them, `history` has the arguments that it updates by index.
    """
    body, end = scan.body, scan.carries + scan.sequences
    order, unknown = body.nodes, [x for x in body.arguments if x not in known]
    inside = dependents(order, [*unknown, *pinned_nodes(scan, order)])
    free = dependents(order, body.arguments[scan.carries : end]) - inside
    versions = set(history or ())
    for node in order if versions else ():
        if is_indexed_update(node) and permuted_from(node.inputs[0]) in versions:
            versions.add(node)
    picks = [x for x in order if x in free and _picks_little(x, versions)]
    chain: Counter[Node] = Counter()
    for node in filter(free.__contains__, order) if history is not None else ():
        own = isinstance(node, Elementwise) and guess(node.size) <= SCALARS
        chain[node] = own + max((chain[x] for x in node.inputs), default=0)
    costly = [x for x in order if x in free and (is_costly(x) or chain[x] >= LONG_CHAIN)]
    moved = set(toposort([*costly, *picks]))
    moved |= {node for node in order if isinstance(node, Result) and node.inputs[0] in moved}
    views = {x for x in order if isinstance(x, View)}.difference(picks)
    read = set(toposort(body.outputs, lambda node: node in moved and node not in views))
    at_hand, stored = {x for x in order if x not in free or not x.inputs}, []
    for node in filter(free.__contains__, order):
        one_step = isinstance(node, Elementwise) and not is_costly(node)
        if node in views and node.inputs[0] in at_hand:
            at_hand.add(node)
        elif node in read and node in moved and node.inputs and node not in views:
            stored += [] if one_step and at_hand.issuperset(node.inputs) else [node]
            at_hand.update(stored[-1:])
    return stored if is_affordable(scan, stored, growth) else picks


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


def save_residuals(outputs: Sequence[Node], growth: int = GROWTH) -> list[Node]:
    """The outputs, with loops stacking what a later loop would compute again from their stacks."""

    def within(node: Node, inputs: list[Node]) -> Node | None:
        if not isinstance(node, HigherOrderOp):
            return None
        own = CHECKPOINT_GROWTH if node.attrs.get("recompute") else growth

        def save(body: Function) -> Function:
            derive = lambda: body.with_outputs(save_residuals(body.outputs, own))  # noqa: E731
            return body.cached((save_residuals, own), derive)

        return node.replace(inputs, map(save, node.bodies))

    order = toposort(outputs)
    if not any(isinstance(node, HigherOrderOp) for node in order):
        return list(outputs)
    outputs = map_graph(outputs, within, order)
    extra: dict[Node, list[Node]] = defaultdict(list)
    wanted: dict[Node, tuple[list[Node], Scan, int]] = {}
    for later in toposort(outputs):
        if isinstance(later, Scan):
            sequences = later.inputs[later.carries :][: later.sequences]
            for earlier in [scan for x in sequences if (scan := _stacked_by(x)) is not None][:1]:
                known = _counterparts(later, earlier)
                updated = {earlier.body.arguments[i] for i in in_place_results(earlier)}
                history = {x for x, value in known.items() if value in updated}
                stored = choose_residuals(later, known, history, growth)
                wanted[later] = stored, earlier, len(earlier.types) + len(extra[earlier])
                extra[earlier] += replace_nodes(stored, known)
    results: dict[Node, Sequence[Node]] = {}

    def change(old: Node, inputs: list[Node]) -> Sequence[Node] | None:
        if not isinstance(old, Scan):
            return None
        scan = old.replace(inputs, [old.body.with_outputs([*old.body.outputs, *extra[old]])])
        if old in wanted:
            stored, earlier, start = wanted[old]
            scan = read_from_sequences(scan, stored, results[earlier][start : start + len(stored)])
        results[old] = scan.results
        return results[old]

    return map_graph(outputs, change)
