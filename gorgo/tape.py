"""The tape: a function as a flat list of instructions over numbered slots."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from gorgo.errors import ArgumentError, GraphError, ShapeError
from gorgo.graph.collectives import Collective
from gorgo.graph.dims import names_in, never_negative
from gorgo.graph.function import HigherOrderOp, all_nodes
from gorgo.graph.leaves import Argument, Constant, Input, Param
from gorgo.graph.node import MultiOutputOp, Node, Requirement
from gorgo.graph.signature import Signature
from gorgo.graph.traversal import toposort
from gorgo.graph.tree import flatten, map_tree
from gorgo.ops.moving_average import RunningStatistic, moves_statistics
from gorgo.ops.operands import as_node, coerce
from gorgo.passes.collective_order import order_collectives
from gorgo.passes.implicit_updates import with_implicit_updates
from gorgo.rewrite import optimize_graph


class Instruction(NamedTuple):
    """One op. Its result goes to the slot numbered by its own place on the tape."""

    op: Node
    slots: tuple[int, ...]


def instructions_for(leaves: Sequence[Node], outputs: Iterable[Node]) -> list[Instruction]:
    """An instruction for each node that the outputs need, starting with the given leaves."""
    slot = {node: i for i, node in enumerate(toposort([*leaves, *outputs]))}
    return [Instruction(node, tuple(slot[x] for x in node.inputs)) for node in slot]


@dataclass(frozen=True, eq=False, repr=False)
class Tape:
    """A function, ready for any backend. `lower` makes one; `print` shows it."""

    signature: Signature
    outputs: tuple[Node, ...]
    structure: Any  # the nest that the outputs are returned in
    updates: Mapping[Param, Node]
    params: Mapping[str, Param]
    optimize: bool

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self.signature.inputs

    @property
    def results(self) -> list[Node]:
        """The outputs, and then the new values of the updated Params."""
        return [*self.outputs, *self.updates.values()]

    @cached_property
    def instructions(self) -> list[Instruction]:
        return instructions_for([*self.inputs, *self.params.values()], self.results)

    def with_fixed_statistics(self) -> Tape:
        """The same outputs, with running statistics that stay as they are, as in an export."""
        updates = {p: new for p, new in self.updates.items() if not isinstance(p, RunningStatistic)}
        if len(updates) == len(self.updates):
            return self
        used = set(toposort([*self.outputs, *updates.values(), *updates]))
        params = {name: param for name, param in self.params.items() if param in used}
        return replace(self, updates=updates, params=params)

    def __len__(self) -> int:
        return len(self.instructions)

    def __iter__(self) -> Iterator[Instruction]:
        return iter(self.instructions)

    def __repr__(self) -> str:
        names = {param: name for name, param in self.params.items()}
        slot = {op: f"%{i}" for i, (op, _) in enumerate(self.instructions)}
        lines = _listing(self.instructions, names, "")
        lines += [f"update {names[param]} = {slot[new]}" for param, new in self.updates.items()]
        return "\n".join([*lines, f"return {', '.join(slot[y] for y in self.outputs)}"])


def _listing(
    instructions: Sequence[Instruction], names: Mapping[Any, str], indent: str
) -> list[str]:
    lines = []
    for i, (op, slots) in enumerate(instructions):
        parts = [f"%{slot}" for slot in slots]
        if isinstance(op, Input | Param):
            parts = [repr(names.get(op, op.name))]
        elif isinstance(op, Constant):
            parts = ["..." if op.scalar is None else repr(op.scalar)]
        else:
            hidden = ("shape", "dtype", "bodies", "body", "needs")
            parts += [f"{key}={value}" for key, value in op.attrs.items() if key not in hidden]
        type_ = ", ".join(map(str, op.types)) if isinstance(op, MultiOutputOp) else op.type
        lines.append(f"{indent}%{i}: {type_} = {type(op).__name__}({', '.join(parts)})")
        for body in op.bodies if isinstance(op, HigherOrderOp) else ():
            inner = instructions_for(body.arguments, body.outputs)
            slot = {node: f"%{k}" for k, (node, _) in enumerate(inner)}
            lines += _listing(inner, names, indent + "    ")
            lines.append(f"{indent}    yield {', '.join(slot[y] for y in body.outputs)}")
    return lines


def lower(
    inputs: Iterable[Input],
    outputs: Any,
    updates: Mapping[Param, Any] | None = None,
    *,
    optimize: bool = True,
) -> Tape:
    """The tape of the function from `inputs` to `outputs`, a node or a nest of them.

    `updates` gives Params their values after each call. With `optimize=False` the nodes are
    lowered as they stand.
    """
    declared = _checked_inputs(inputs)
    structure = map_tree(as_node, outputs)
    returned, new = flatten(structure), _checked_updates(updates)
    nodes = toposort([*returned, *new.values(), *new])
    if moves_statistics(nodes):
        returned, new = with_implicit_updates(returned, new)
        nodes = toposort([*returned, *new.values(), *new])
    for param in [node for node in nodes if isinstance(node, Param) and node not in new]:
        if (advanced := param.default_update()) is not None:
            new[param] = advanced
    results = [*returned, *new.values()]
    _check_leaves(nodes, declared)
    params = _named([node for node in nodes if isinstance(node, Param)], declared)
    everything = all_nodes(results)
    signature = Signature(declared, _requirements(everything))
    _check_names([*declared, *everything], signature)
    if any(isinstance(node, Collective) for node in everything):
        results = order_collectives(results)
    results = optimize_graph(results) if optimize else results
    return Tape(
        signature,
        tuple(results[: len(returned)]),
        map_tree(lambda _: 0, structure),
        dict(zip(new, results[len(returned) :], strict=True)),
        params,
        optimize,
    )


def _checked_inputs(inputs: Any) -> tuple[Input, ...]:
    listed = (
        [inputs] if isinstance(inputs, Node | str) or not isinstance(inputs, Iterable) else inputs
    )
    found = tuple(flatten(listed if isinstance(listed, dict) else list(listed)))
    for x in found:
        if not isinstance(x, Input):
            hint = " A Param needs no listing: the function finds it." * isinstance(x, Param)
            raise ArgumentError(f"compile: inputs must be gorgo.Input nodes, not {x!r:.60}.{hint}")
    return found


def _checked_updates(updates: Any) -> dict[Param, Node]:
    if updates is not None and not isinstance(updates, Mapping):
        raise ArgumentError("compile: updates must be a dict {param: new value}.")
    new = {}
    for param, value in (updates or {}).items():
        if not isinstance(param, Param):
            raise ArgumentError(f"compile: only a Param can be updated, not {param!r:.60}.")
        new[param] = coerce(value, param.type, f"compile: the update of {param.name}")
    return new


def _check_leaves(nodes: Iterable[Node], inputs: Sequence[Input]) -> None:
    declared = set(inputs)
    for node in nodes:
        if isinstance(node, Input) and node not in declared:
            twin = any(x.name == node.name for x in inputs)
            raise GraphError(
                f"compile: the graph needs the input {node.name!r} (made at {node.origin}), which "
                f"is missing from the inputs {[x.name for x in inputs]}."
                + " The one listed is another node with the same name."
                * twin
            )
        if isinstance(node, Argument):
            raise GraphError(
                f"compile: a value from inside the function given to scan, while_loop or vmap "
                f"(at {node.origin}) is used outside it. Return it from that function instead."
            )


def _named(params: Iterable[Param], inputs: Sequence[Input]) -> dict[str, Param]:
    """The Params by name, oldest first. Those with no name are numbered."""
    ordered = sorted(params, key=lambda param: param.serial)
    owners: dict[str, Node] = {}
    for node in [*inputs, *(param for param in ordered if param.given_name)]:
        if node.name in owners:
            raise GraphError(
                f"compile: two inputs or Params have the name {node.name!r} (made at "
                f"{owners[node.name].origin} and {node.origin}). Each needs its own."
            )
        owners[node.name] = node
    free = (name for i in range(len(owners) + len(ordered)) if (name := f"param{i}") not in owners)
    return {param.given_name or next(free): param for param in ordered}


def _requirements(nodes: Iterable[Node]) -> list[Requirement]:
    """What the sizes must satisfy, taken before rewrites can remove the nodes that ask for it."""
    found: dict[Any, Requirement] = {}
    for node in nodes:
        for margin, error, message in node.requirements():
            if not isinstance(margin, int) and margin not in found:
                found[margin] = Requirement(
                    margin, error, f"{node.name} at {node.origin}: {message}"
                )
        for size in node.shape:
            if not isinstance(size, int) and size not in found:
                message = (
                    f"{node.name} at {node.origin}: the shape {node.shape} has a negative size"
                )
                found[size] = Requirement(size, ShapeError, message)
    return [requirement for margin, requirement in found.items() if not never_negative(margin)]


def _check_names(nodes: Iterable[Node], signature: Signature) -> None:
    for node in nodes:
        for name in names_in((node.shape, *node.attrs.values())):
            if name not in signature.bindings:
                raise GraphError(
                    f"compile: {node.name} at {node.origin} uses the dimension {name!r}, but no "
                    "input's shape gives its size."
                )
