"""A graph as a flat list of instructions over numbered slots, and as text."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gorgo.graph.function import Function, HigherOrderOp
from gorgo.graph.leaves import Constant, Input, Param
from gorgo.graph.node import MultiOutputOp, Node
from gorgo.graph.traversal import toposort

_UNSHOWN = ("shape", "dtype", "bodies", "body", "needs")


class Instruction(NamedTuple):
    """One op. Its result goes to the slot numbered by its own place on the tape."""

    op: Node
    slots: tuple[int, ...]


def instructions_for(leaves: Sequence[Node], outputs: Iterable[Node]) -> list[Instruction]:
    """An instruction for each node that the outputs need, starting with the given leaves."""
    slot = {node: i for i, node in enumerate(toposort([*leaves, *outputs]))}
    return [Instruction(node, tuple(slot[x] for x in node.inputs)) for node in slot]


def print_graph(
    outputs: Sequence[Node],
    leaves: Sequence[Node] = (),
    names: Mapping[Any, str] = {},
    updates: Mapping[Param, Node] = {},
) -> str:
    """A line for each node. Bodies follow their ops, and called functions come last, each once."""
    callees: dict[Function, int] = {}

    def block(leaves: Sequence[Node], outputs: Sequence[Node], indent: str) -> list[str]:
        """The lines, and then one that has the outputs' slots."""
        lines, slot = [], dict[Node, str]()
        for op, slots in instructions_for(leaves, outputs):
            slot[op], parts = f"%{len(slot)}", [f"%{i}" for i in slots]
            if isinstance(op, Input | Param):
                parts = [repr(names.get(op, op.name))]
            elif isinstance(op, Constant):
                parts = ["..." if op.scalar is None else repr(op.scalar)]
            else:
                parts += [
                    f"{key}={value}" for key, value in op.attrs.items() if key not in _UNSHOWN
                ]
            bodies = op.bodies if isinstance(op, HigherOrderOp) else ()
            if isinstance(op, HigherOrderOp) and op.shared:
                parts, bodies = (
                    [f"function {callees.setdefault(bodies[0], len(callees))}", *parts],
                    (),
                )
            type_ = ", ".join(map(str, op.types)) if isinstance(op, MultiOutputOp) else op.type
            lines.append(f"{indent}{slot[op]}: {type_} = {type(op).__name__}({', '.join(parts)})")
            lines += (line for body in bodies for line in print_body(body, indent + "    "))
        return [*lines, " ".join(slot[y] for y in outputs)]

    def print_body(body: Function, indent: str) -> list[str]:
        *lines, slots = block(body.arguments, body.outputs, indent)
        return [*lines, f"{indent}yield {', '.join(slots.split())}"]

    *lines, slots = block(leaves, [*outputs, *updates.values()], "")
    returned, new = slots.split()[: len(outputs)], slots.split()[len(outputs) :]
    lines += [f"update {names[param]} = {y}" for param, y in zip(updates, new, strict=True)]
    lines.append(f"return {', '.join(returned)}")
    shown = 0
    while shown < len(callees):
        lines += [f"function {shown}", *print_body(list(callees)[shown], "    ")]
        shown += 1
    return "\n".join(lines)
