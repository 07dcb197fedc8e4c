"""Sequences that need no memory: a count becomes a carry, and a repeated value an invariant."""

from __future__ import annotations

from collections.abc import Sequence

from gorgo.control.scan import Scan
from gorgo.graph.function import Function, HigherOrderOp, map_ops
from gorgo.graph.leaves import Iota, SizeValue
from gorgo.graph.node import Node
from gorgo.ops.views import Broadcast, stretched, unstretched


def make_induction_variables(outputs: Sequence[Node]) -> list[Node]:
    """The outputs, with scans that store none of the sequences which they can compute."""
    return map_ops(outputs, _count_steps)


def _count_steps(_: Node, scan: HigherOrderOp) -> list[Node] | None:
    if not isinstance(scan, Scan):
        return None
    count, end, body = scan.carries, scan.carries + scan.sequences, scan.body
    # A scan with no carries keeps its count as a sequence, so that its steps stay independent.
    counts = [i for i in range(count, end) if count and _is_count(scan.inputs[i])]
    repeated = [i for i in range(count, end) if _repeats(scan.inputs[i])]
    if not counts and not repeated:
        return None
    inputs, outputs = list(scan.inputs), list(body.outputs)
    for i in counts:
        inputs[i] = SizeValue(scan.length - 1 if scan.reverse else 0).astype(inputs[i].dtype)
    for i in repeated:
        inputs[i] = stretched(unstretched(inputs[i])[0], inputs[i].shape[1:])
    outputs[count:count] = [
        body.arguments[i] - 1 if scan.reverse else body.arguments[i] + 1 for i in counts
    ]
    kept = [i for i in range(count, end) if i not in counts and i not in repeated]
    order = [*range(count), *counts, *kept, *repeated, *range(end, len(inputs))]
    new = Function(tuple(body.arguments[i] for i in order), tuple(outputs))
    sizes = {"carries": count + len(counts), "sequences": len(kept)}
    results = scan.replace((inputs[i] for i in order), [new], **sizes).results
    return [*results[:count], *results[count + len(counts) :]]


def _repeats(sequence: Node) -> bool:
    return isinstance(sequence, Broadcast) and unstretched(sequence).shape[0] == 1


def _is_count(sequence: Node) -> bool:
    return isinstance(sequence, Iota) and sequence.dtype.kind in "iu"
