"""The walk that turns gorgo's nodes into ONNX's, and the table of converters that it follows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from gorgo.graph.function import Function
from gorgo.graph.leaves import Constant, Iota, SizeValue
from gorgo.graph.node import Composite, MultiOutputOp, Node, Result
from gorgo.graph.origins import OriginScope
from gorgo.graph.signature import axis_name
from gorgo.graph.traversal import toposort
from gorgo.onnx.exporter.builder import Graph, Inexpressible, Value
from gorgo.tape import Tape

F = TypeVar("F", bound=Callable[..., Any])
# By exact class: a subclass may mean something else.
CONVERTERS: dict[type[Node], Callable[..., Any]] = {}


def converts(*ops: type[Node]) -> Callable[[F], F]:
    """Register `function(exporter, node, *operands)`, which gives the node's value or values.

    For a composite it may give None, to have the node expanded.
    """

    def register(function: F) -> F:
        CONVERTERS.update(dict.fromkeys(ops, function))
        return function

    return register


class Exporter(Graph):
    """The ONNX graph of a tape. What cannot be written is noted, and the walk goes on."""

    def __init__(self, tape: Tape, outputs: Iterable[str]) -> None:
        names = [*(x.name for x in tape.inputs), *tape.params, *outputs]
        super().__init__(names, tape.signature.bindings)
        self.refusals: dict[str, list[str]] = {}  # the source lines, by what is wrong there
        self.values: dict[Node, Any] = {}
        for position, x in enumerate(tape.inputs):
            self.values[x] = value = self.input(x.dtype, x.shape, x.name)
            self.axes |= {axis_name(position, axis): (value, axis) for axis in range(x.ndim)}
        for name, param in tape.params.items():
            self.values[param], self.arrays[name] = Value(self, name, param.dtype), param.value
        for leaf in self.values:
            if leaf.dtype.kind == "c":
                self.refuse(f"{leaf.name}: ONNX has no arithmetic on complex numbers", leaf)

    def refuse(self, what: str, node: Node) -> None:
        lines = self.refusals.setdefault(what, [])
        if node.source not in lines:
            lines.append(node.source)

    def convert(self, outputs: Sequence[Node]) -> list[Value]:
        """The values of some nodes, after all that they need."""
        for node in toposort(outputs, self.values.__contains__):
            if node not in self.values:
                try:
                    self.values[node] = self._converted(node)
                except Inexpressible as reason:
                    self.refuse(f"{node.name}: {reason}", node)
                    types = node.types if isinstance(node, MultiOutputOp) else [node.type]
                    missing = [self.fresh("missing", dtype) for _, dtype in types]
                    self.values[node] = missing if isinstance(node, MultiOutputOp) else missing[0]
        return [self.values[node] for node in outputs]

    def call(self, body: Function, arguments: Sequence[Value]) -> list[Value]:
        """The outputs of a body, written into the innermost scope."""
        outer, self.values = self.values, dict(zip(body.arguments, arguments, strict=True))
        try:
            return self.convert(body.outputs)
        finally:
            self.values = outer

    def _converted(self, node: Node) -> Any:
        if any(x.dtype.kind == "c" for x in (node, *node.inputs)):
            raise Inexpressible("ONNX has no arithmetic on complex numbers")
        if 0 in node.shape:  # runtimes are least reliable on empty operands
            return self.full(node.shape, 0, node.dtype)
        converter = CONVERTERS.get(type(node))
        if converter and (value := converter(self, node, *(self.values[x] for x in node.inputs))):
            return value
        if not isinstance(node, Composite):
            builtin = type(node).__module__.startswith("gorgo.")
            raise Inexpressible("ONNX has no such op" if builtin else "it is a user-defined op")
        with OriginScope(node.origin):
            return self.convert([node.expand()])[0]


@converts(Constant)
def _constant(graph: Exporter, node: Constant) -> Value:
    return graph.constant(node.value)


@converts(SizeValue)
def _size(graph: Exporter, node: SizeValue) -> Value:
    return graph.size(node.of)


@converts(Iota)
def _iota(graph: Exporter, node: Iota) -> Value:
    return graph.range(node.shape[0]).cast(node.dtype)


@converts(Result)
def _result(graph: Exporter, node: Result, results: Sequence[Value]) -> Value:
    return results[node.index]
