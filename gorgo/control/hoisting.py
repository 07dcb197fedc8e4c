"""Takes costly work out of a scan, to do it for all steps at once, in vectors and on threads.

Work that needs no carry moves before the loop. In a gradient's loop that is the whole forward pass.
Work that no carry needs moves after it, as do sums over the steps: a weight's gradient is then one
matrix product. Both store a value for each step, so they are done only where that takes little more
memory than the loop's own sequences do.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from gorgo.autodiff.batching import vectorise, with_batch
from gorgo.control.scanning import Scan
from gorgo.graph.bodies import Body, Control, all_nodes, arguments_like
from gorgo.graph.dims import guess, product
from gorgo.graph.leaves import Iota
from gorgo.graph.node import Multiple, Node, Result
from gorgo.graph.origins import Inheriting
from gorgo.graph.traversal import dependents, substituted, toposort
from gorgo.ops.arithmetic import Add
from gorgo.ops.contraction import Contract
from gorgo.ops.elementwise import Elementwise
from gorgo.ops.views import View

COSTLY = 8  # in additions; cheaper ops are quicker to do again than to store
GROWTH = 12  # how many times a loop's own sequences the stored values may take
FREE_BYTES = 8 << 20  # or this much in all


def hoisted(outputs: Iterable[Node]) -> list[Node]:
    """The outputs, with the scans in their graph and in its bodies relieved of what can move."""
    outputs = list(outputs)
    if not any(isinstance(node, Scan) for node in all_nodes(outputs)):
        return outputs
    new: dict[Node, Node] = {}
    results: dict[Node, Sequence[Node]] = {}
    for node in toposort(outputs):
        if isinstance(node, Result) and node.inputs[0] in results:
            new[node] = results[node.inputs[0]][node.index]
        elif isinstance(node, Control):
            with Inheriting(node.origin):
                bodies = [Body(b.arguments, tuple(hoisted(b.outputs))) for b in node.bodies]
                op = node.changed((new[x] for x in node.inputs), bodies)
                results[node] = _after(_before(_turned(op))) if isinstance(op, Scan) else op.results
        else:
            new[node] = node.with_inputs(new[x] for x in node.inputs)
    return [new[node] for node in outputs]


def _costly(node: Node) -> bool:
    if isinstance(node, Elementwise):
        return node.cost >= COSTLY
    return isinstance(node, Multiple) or (
        isinstance(node, Contract) and guess(node.size) * 4 < guess(product(node.sizes.values()))
    )


def _stays(node: Node) -> bool:
    unbatchable = bool(node.inputs) and type(node).batched is Node.batched
    return not node.pure or (unbatchable and not isinstance(node, Result))


def _bytes(nodes: Iterable[Node]) -> int:
    return sum(guess(node.size) * node.dtype.itemsize for node in nodes)


def _affordable(scan: Scan, stored: Iterable[Node]) -> bool:
    pairs = zip(scan.body.arguments, scan.inputs, strict=True)
    sequences = [
        x
        for x, value in list(pairs)[scan.carries :][: scan.sequences]
        if not isinstance(value, Iota)
    ]
    each = _bytes(stored)
    if isinstance(scan.length, int) and each * scan.length <= FREE_BYTES:
        return True
    return each <= GROWTH * _bytes([*sequences, *scan.body.outputs[scan.carries :]])


def _for_all_steps(scan: Scan, nodes: Sequence[Node], stacks: dict[Node, Node]) -> list[Node]:
    """Nodes of the body, outside it and stacked, given the stacks of some that they depend on."""
    pairs = list(zip(scan.body.arguments, scan.inputs, strict=True))[scan.carries :]
    stacks = stacks | dict(pairs[: scan.sequences])
    stand_ins = arguments_like(stacks)
    outer = dict(pairs[scan.sequences :]) | dict(zip(stacks, stand_ins, strict=True))
    batches = dict(zip(stand_ins, stacks.values(), strict=True))
    found, flags = vectorise(substituted(nodes, outer), batches)
    return [with_batch(node, flag, scan.length) for node, flag in zip(found, flags, strict=True)]


def _before(scan: Scan) -> Scan:
    """The loop, given as sequences the costly values that depend on its sequences alone."""
    body, end = scan.body, scan.carries + scan.sequences
    order = toposort(body.outputs)
    inside = dependents(order, [*body.arguments[: scan.carries], *filter(_stays, order)])
    free = dependents(order, body.arguments[scan.carries : end]) - inside
    moved = set(toposort(node for node in order if node in free and _costly(node)))
    moved |= {node for node in order if isinstance(node, Result) and node.inputs[0] in moved}
    # What is read from a moved value's inputs instead, or is a mere view, is not stored.
    reached = toposort(body.outputs, lambda node: node in moved and not isinstance(node, View))
    stored = [
        x for x in reached if x in moved and x in free and x.inputs and not isinstance(x, View)
    ]
    if not stored or not _affordable(scan, stored):
        return scan
    elements = arguments_like(stored)
    outputs = substituted(body.outputs, dict(zip(stored, elements, strict=True)))
    arguments = (*body.arguments[:end], *elements, *body.arguments[end:])
    inputs = [*scan.inputs[:end], *_for_all_steps(scan, stored, {}), *scan.inputs[end:]]
    body = Body(arguments, tuple(outputs))
    return scan.changed(inputs, [body], sequences=scan.sequences + len(stored))


def _turned(scan: Scan) -> Scan:
    """The loop, given a transposed copy of each fixed matrix that its products would transpose."""
    body, end = scan.body, scan.carries + scan.sequences
    captured = dict(zip(body.arguments[end:], scan.inputs[end:], strict=True))
    added: dict[Node, Node] = {}
    new: dict[Node, Node] = {}
    for node in toposort(body.outputs):
        inputs = [new[x] for x in node.inputs]
        if isinstance(node, Contract) and _costly(node) and node.ndim:
            for i, x in enumerate(inputs):
                if x in captured and x.ndim == 2 and node.labels[i][0] == node.labels[2][-1]:
                    (argument,) = arguments_like([value := captured[x].T])
                    added[argument], inputs[i] = value, argument.T
        new[node] = node.with_inputs(inputs)
    outputs = tuple(new[y] for y in body.outputs)
    new_body = Body((*body.arguments, *added), outputs)
    return scan.changed([*scan.inputs, *added.values()], [new_body])


def _terms(scan: Scan) -> dict[int, Node]:
    """For each carry that only adds something up, what it adds at each step."""
    body = scan.body
    uses = Counter([*(x for node in toposort(body.outputs) for x in node.inputs), *body.outputs])
    found: dict[int, Node] = {}
    for i, (carry, new) in enumerate(
        zip(body.arguments[: scan.carries], body.outputs, strict=False)
    ):
        if isinstance(new, Add) and uses[carry] == uses[new] == 1 and new.dtype.kind == "f":
            others = [x for x in new.inputs if x is not carry]
            found |= {i: others[0]} if len(others) == 1 else {}
    return found


def _after(scan: Scan) -> list[Node]:
    """The loop's results, with the costly ones that no carry needs computed afterwards."""
    body, terms = scan.body, _terms(scan)
    ends = terms | dict(list(enumerate(body.outputs))[scan.carries :])
    order = toposort(body.outputs)
    needed = [y for i, y in enumerate(body.outputs) if i not in ends]
    core = set(toposort([*needed, *filter(_stays, order), *body.arguments[: scan.carries]]))
    core |= {node for node in order if isinstance(node, Result) and node.inputs[0] in core}
    varying = dependents(order, body.arguments[: scan.carries + scan.sequences])
    varying |= dependents(order, filter(_stays, order))
    worth = dependents(order, (x for x in order if x not in core and x in varying and _costly(x)))
    late = {i: y for i, y in ends.items() if y in worth and y not in core}

    def stored(node: Node) -> bool:
        return node in core and node in varying and not isinstance(node, View)

    sequences = set(body.arguments[scan.carries :])
    read = [x for x in toposort(late.values(), stored) if stored(x) and x not in sequences]
    stacked = {y: i for i, y in enumerate(body.outputs) if i >= scan.carries}
    extra = [x for x in read if x not in stacked]
    if not late or not _affordable(scan, extra):
        return list(scan.results)
    results = scan.changed(scan.inputs, [Body(body.arguments, (*body.outputs, *extra))]).results
    stacked |= {x: i for i, x in enumerate(extra, len(body.outputs))}
    values = _for_all_steps(scan, [*late.values()], {x: results[stacked[x]] for x in read})
    found = dict(zip(late, values, strict=True))
    found |= {i: scan.inputs[i] + found[i].sum(0) for i in late if i in terms}
    return [found.get(i, result) for i, result in enumerate(results[: len(body.outputs)])]
