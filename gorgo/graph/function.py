"""Bodies: graphs with arguments, and the ops that hold them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Any, Self

from gorgo.graph.leaves import Argument, Input, Param
from gorgo.graph.node import MultiOutputOp, Node, Result, Type, next_serial
from gorgo.graph.traversal import replace_nodes, toposort


@dataclass(frozen=True, eq=False)
class Function:
    """A closed graph: its outputs depend on its arguments and on constants alone."""

    arguments: tuple[Node, ...]
    outputs: tuple[Node, ...]

    def __call__(self, *values: Node) -> list[Node]:
        """A copy of the outputs, computed from these values. All of its nodes are new."""
        new = dict(zip(self.arguments, values, strict=True))
        for node in toposort(self.outputs):
            if node not in new:
                new[node] = node.clone(new[x] for x in node.inputs)
        return [new[node] for node in self.outputs]

    def needed(self, outputs: Iterable[int]) -> set[int]:
        """The positions of the arguments that some outputs depend on."""
        nodes = set(toposort(self.outputs[i] for i in outputs))
        return {i for i, argument in enumerate(self.arguments) if argument in nodes}

    def verify(self, op: Node, arguments: Iterable[Type], outputs: Iterable[Type]) -> None:
        """For `op.verify`: its body takes and gives these types."""
        op.insist(
            [x.type for x in self.arguments] == [*arguments], "a body's arguments do not match"
        )
        op.insist([y.type for y in self.outputs] == [*outputs], "a body's outputs do not match")


def arguments_like(values: Iterable[Node]) -> list[Node]:
    """A new Argument of each value's type."""
    return [Argument(value.type) for value in values]


class Trace:
    """Notes the time, so that the nodes made afterwards can be closed into bodies."""

    def __init__(self) -> None:
        self._start = next_serial()

    def _outer(self, node: Node) -> bool:
        if isinstance(node, Result):  # a body can capture values, but not the op that gives them
            node = node.inputs[0]
        return node.serial < self._start or isinstance(node, Input | Param)

    def close(
        self, arguments: Sequence[Node], *branches: Sequence[Node]
    ) -> tuple[list[Function], list[Node]]:
        """A body for each list of outputs, and the older nodes that they capture.

        The bodies take the captured values after `arguments`.
        """
        nodes = toposort((node for outputs in branches for node in outputs), self._outer)
        captured = list(filter(self._outer, nodes))
        inner = dict(zip(captured, arguments_like(captured), strict=True))
        signature = (*arguments, *inner.values())
        return [Function(signature, tuple(replace_nodes(out, inner))) for out in branches], captured


class HigherOrderOp(MultiOutputOp):
    """An op that runs bodies. Their arguments stand, one for one, for its last inputs."""

    bodies: tuple[Function, ...]

    def replace(self, inputs: Iterable[Node], bodies: Iterable[Function], **attrs: Any) -> Self:
        """The same op with other inputs and bodies, and perhaps other settings."""
        op: Callable[..., Self] = type(self)
        return op(*inputs, **{**self.attrs, "bodies": tuple(bodies), **attrs})

    @property
    def captures(self) -> int:
        """How many of the last inputs reach the bodies unchanged."""
        raise NotImplementedError

    @property
    def repeats(self) -> bool:
        """Whether the bodies may run many times."""
        return True

    def prune(self, used: Set[int]) -> tuple[HigherOrderOp, dict[int, int]]:
        """An op that computes only what the used results need, and their new positions."""
        raise NotImplementedError

    def cotangents(self, given: Sequence[Any], wanted: Sequence[bool], context: Any) -> list[Any]:
        """The `wanted` inputs' masked cotangents, given the results'; None stands for zero."""
        raise NotImplementedError

    def tangents(self, given: Sequence[Any], context: Any) -> list[Any]:
        """The results' masked tangents, given the inputs'; None stands for zero."""
        raise NotImplementedError

    def batch_results(
        self, inputs: Sequence[Node], mapped: Sequence[bool]
    ) -> tuple[Sequence[Node], Sequence[bool]]:
        """The results when the `mapped` inputs have a new leading axis, and which have it too."""
        raise NotImplementedError


def all_nodes(outputs: Iterable[Node]) -> list[Node]:
    """The nodes of a graph and, after them, those of the bodies within it."""
    nodes = toposort(outputs)
    for node in nodes:  # grows as it goes
        if isinstance(node, HigherOrderOp):
            nodes += toposort(out for body in node.bodies for out in body.outputs)
    return nodes
