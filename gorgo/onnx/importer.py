"""Walking an ONNX graph: each node goes to its converter, or its function body is inlined."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx

import gorgo.onnx.converters  # noqa: F401
from gorgo.errors import FormatError, GorgoError, ShapeError, UnsupportedError
from gorgo.graph.dims import names_in
from gorgo.graph.dtypes import Array
from gorgo.graph.leaves import Constant, Input
from gorgo.graph.node import Node
from gorgo.graph.origins import Origin, OriginScope
from gorgo.graph.tree import flatten, map_tree
from gorgo.onnx import limits, selections
from gorgo.onnx.protobuf import read_sparse, read_tensor
from gorgo.onnx.refusals import Refusal, Refused
from gorgo.onnx.registry import CONTEXT, Converter, find_converter
from gorgo.onnx.schemas import (
    NEWEST,
    Definition,
    check_inputs,
    check_values,
    definition,
    function_body,
)
from gorgo.onnx.symbols import NotFixed
from gorgo.onnx.values import attach_checks, collect_requirements, dtype_of

DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
REFUSED: Any = object()  # the value of what a refused node gives


class Placeholder(Input):
    """The typed result of a refused node, which lets the nodes after it be checked too."""


@dataclass(frozen=True)
class Source:
    """What all the scopes of one model share."""

    origin: Origin
    path: Path | None
    functions: Mapping[limits.FunctionKey, onnx.FunctionProto]
    placeholder: Callable[[str], Any]


def opsets_of(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    """The version of each domain that a model or a function imports."""
    entries = sorted((_domain(entry.domain), entry.version) for entry in proto.opset_import)
    return dict(entries)  # of two versions, ONNX says that the higher holds


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


@dataclass(frozen=True)
class Subgraph:
    """A graph in an attribute. Calling it on values imports it, and gives a list of its outputs."""

    graph: onnx.GraphProto
    scope: Scope

    def __call__(self, *arguments: Any) -> list[Any]:
        if len(arguments) != len(self.graph.input):
            raise FormatError(
                f"its body takes {len(self.graph.input)} inputs, but is given {len(arguments)}."
            )
        outer = self.scope
        inner = replace(outer, values=outer.values.new_child(), depth=outer.depth + 1, refusals=[])
        inner.add_initializers(self.graph, lambda _, array: Constant(array))
        inner.values.update(zip((x.name for x in self.graph.input), arguments, strict=True))
        results = inner.run(self.graph.node, [y.name for y in self.graph.output])
        if any(isinstance(y, selections.Selection) for y in results):
            raise UnsupportedError("its body gives a value whose shape depends on data")
        return results


@dataclass(frozen=True)
class Scope:
    """The names that a graph or a function body can see."""

    source: Source
    opsets: Mapping[str, int]
    values: ChainMap[str, Any] = field(default_factory=ChainMap)
    arguments: Mapping[str, tuple[onnx.AttributeProto, Scope]] = field(default_factory=dict)
    caller: str = ""  # within a function body, the node that it stands for
    depth: int = 0
    may_select: bool = False  # whether the graph has the ops that begin and end a Selection
    refusals: list[Refusal] = field(default_factory=list)

    @contextmanager
    def record_refusal(self, op: str, name: str) -> Iterator[None]:
        """Record a refusal that the block raises, and continue."""
        try:
            yield
        except Refused as error:
            self.refusals.extend(error.refusals)
        except NotFixed as error:
            if not any(isinstance(x, Placeholder) for x in error.sources):
                names = tuple(x.name for x in error.sources if isinstance(x, Input))
                fixable = names if len(names) == len(error.sources) else ()
                self.refusals.append(Refusal(op, name, str(error), fixable, not error.sources))
        except UnsupportedError as error:
            self.refusals.append(Refusal(op, name, str(error).rstrip(".")))

    def add_initializers(self, graph: onnx.GraphProto, leaf: Callable[[str, Array], Node]) -> None:
        """Give each initializer that has no value yet the node that `leaf` makes of it."""
        tensors: list[tuple[str, Any, Any]] = [(t.name, t, read_tensor) for t in graph.initializer]
        tensors += [(t.values.name, t, read_sparse) for t in graph.sparse_initializer]
        for name, tensor, read in tensors:
            if name not in self.values.maps[0]:
                self.values[name] = REFUSED
                with self.record_refusal("initializer", name):
                    self.values[name] = leaf(name, read(tensor, self.source.path))

    def run(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[Any]:
        """Import the nodes and give the named values, or raise `Refused` with every reason."""
        limits.check_depth(self.depth)
        may_select = self.may_select or {"NonZero", "ScatterND"} <= {x.op_type for x in nodes}
        scope = replace(self, may_select=may_select)
        for position, node in enumerate(nodes):
            limits.spend(1)
            scope._add_node(node, position)
        results = [self._value(name, "an output") for name in outputs]
        if self.refusals or any(result is REFUSED for result in results):
            raise Refused(self.refusals)
        return results

    def _value(self, name: str, reader: str) -> Any:
        if name and name not in self.values:
            raise FormatError(f"{reader} reads {name!r}, which nothing before it defines.")
        return self.values[name] if name else None

    def _add_node(self, node: onnx.NodeProto, position: int) -> None:
        op = ".".join(filter(None, [_domain(node.domain), node.op_type]))
        own = node.name or next(filter(None, node.output), f"#{position}")
        name = f"{self.caller}/{own}" if self.caller else own
        inputs = [self._value(x, f"{op} {name!r}") for x in node.input]
        base = self.source.origin
        folders = tuple(filter(None, name.split("/")[:-1]))
        origin = Origin(f"<{base.file} {op} {name}>", position, base.scope + folders)
        results = None
        with self.record_refusal(op, name), OriginScope(origin):
            try:
                results = self._convert_node(node, name, inputs)
            except UnsupportedError:
                raise
            except (
                GorgoError,
                ArithmeticError,
                AttributeError,
                LookupError,
                MemoryError,
                TypeError,
                ValueError,
            ) as error:
                self._raise_for_node(error, op, name, inputs)
        for index, output in enumerate(node.output):
            if output and output in self.values.maps[0]:
                raise FormatError(f"{op} {name!r} defines {output!r}, which is defined already.")
            if results is None:
                self.values[output] = REFUSED if self.depth else self.source.placeholder(output)
            elif output:
                self.values[output] = results[index]

    def _raise_for_node(self, error: Exception, op: str, name: str, inputs: Sequence[Any]) -> None:
        """Raise an error under the node's name, unless a refusal explains it better."""
        if self.refusals:
            return  # it may come from a placeholder
        nodes = [x for x in flatten(list(inputs)) if isinstance(x, Node)]
        if isinstance(error, ShapeError) and names_in(tuple(x.shape for x in nodes)):
            reason = f"with named dimensions, which `shapes` can fix: {error}".rstrip(".")
            raise Refused([Refusal(op, name, reason, shapes=True)]) from error
        if isinstance(error, GorgoError):
            raise type(error)(f"{op} {name!r}: {error}") from None
        types = ", ".join(str(x.type) for x in nodes)
        raise FormatError(f"{op} {name!r} is not valid on {types}: {error}") from error

    def _convert_node(
        self, node: onnx.NodeProto, name: str, inputs: list[Any]
    ) -> Sequence[Any] | None:
        """A node's results; None if it is supported itself, but reads a refused value."""
        attributes: dict[str, tuple[onnx.AttributeProto, Scope]] = {}
        for attribute in node.attribute:
            if attribute.name in attributes:
                raise FormatError(f"it has the attribute {attribute.name} twice.")
            if not attribute.ref_attr_name:
                attributes[attribute.name] = (attribute, self)
            elif attribute.ref_attr_name in self.arguments:
                attributes[attribute.name] = self.arguments[attribute.ref_attr_name]
        count = max((i + 1 for i, output in enumerate(node.output) if output), default=1)
        domain = _domain(node.domain)
        body = self.source.functions.get((node.domain, node.op_type, node.overload))
        if body is not None:
            defaults = {a.name: a for a in body.attribute_proto}
            _refuse_others(attributes, {*body.attribute, *defaults})
        elif domain not in NEWEST:
            raise UnsupportedError(f"the domain {domain} is not supported")
        elif domain not in self.opsets:
            raise FormatError(f"the model does not say which opset of {domain or 'ONNX'} it uses.")
        else:
            opset = self.opsets[domain]
            op = definition(node.op_type, opset, domain)
            entry = find_converter(f"{domain}.{node.op_type}".lstrip("."), opset)
            _check_attributes(op, entry, {key: a for key, (a, _) in attributes.items()})
            defaults = op.defaults
            if any(x is REFUSED for x in inputs):
                self._check_subgraphs(attributes.values())
                return None
            check_inputs(op, inputs)
        attributes = {key: (a, self) for key, a in defaults.items()} | attributes
        if body is None and entry is not None:
            context = {"opset": opset, "outputs": count}
            convert = partial(_call_converter, entry, attributes, context)
            if self.may_select:
                wanted = selections.ATTRIBUTES & attributes.keys()
                settings = {key: _attribute_value(*attributes[key]) for key in wanted}
                results = selections.convert(node.op_type, inputs, settings, convert)
            else:
                results = convert(inputs)
        else:
            if body is None:
                given = {key: a for key, (a, _) in attributes.items()}
                body = function_body(op, opset, node, given, inputs)
            results = self._inline_function(body, name, inputs, attributes, node.output[:count])
        if len(results) < count:
            raise UnsupportedError(f"it has {count} outputs, but only {len(results)} can be given")
        return results

    def _inline_function(
        self,
        body: onnx.FunctionProto,
        name: str,
        inputs: Sequence[Any],
        attributes: Mapping[str, tuple[onnx.AttributeProto, Scope]],
        outputs: Sequence[str],
    ) -> list[Any]:
        values = dict.fromkeys(body.input) | dict(zip(body.input, inputs, strict=False))
        opsets = {**self.opsets, **opsets_of(body)}
        depth = self.depth + 1
        inner = Scope(
            self.source, opsets, ChainMap(values), attributes, name, depth, self.may_select
        )
        wanted = [own if used else "" for own, used in zip(body.output, outputs, strict=False)]
        return inner.run(body.node, wanted)

    def _check_subgraphs(self, attributes: Iterable[tuple[onnx.AttributeProto, Scope]]) -> None:
        """Look for unsupported ops in the subgraphs of a node that cannot be built."""
        for attribute, scope in attributes:
            if attribute.type == onnx.AttributeProto.GRAPH:
                try:
                    with suppress(FormatError):
                        Subgraph(attribute.g, scope)(*[REFUSED] * len(attribute.g.input))
                except Refused as error:
                    self.refusals.extend(error.refusals)


def _refuse_others(given: Iterable[str], taken: Iterable[str]) -> None:
    if others := sorted(set(given).difference(taken)):
        raise UnsupportedError(f"the attribute {' and '.join(others)} is not supported")


def _check_attributes(
    op: Definition, entry: Converter | None, given: Mapping[str, onnx.AttributeProto]
) -> None:
    if entry is None and not op.has_body:
        raise UnsupportedError("this op is not supported")
    if missing := op.required.difference(given):
        raise FormatError(f"it needs the attribute {' and '.join(sorted(missing))}.")
    taken = (
        op.attributes.intersection(entry.keywords)
        if entry and not entry.takes_all
        else op.attributes
    )
    value = onnx.helper.get_attribute_value
    usual = (
        k
        for k in given.keys() - taken
        if k in op.defaults and value(op.defaults[k]) == value(given[k])
    )
    _refuse_others(given, {*taken, *usual})
    check_values(op, given)
    for key in DTYPE_ATTRIBUTES:
        if key in given and given[key].i:
            dtype_of(given[key].i)


def _call_converter(
    entry: Converter,
    attributes: Mapping[str, tuple[onnx.AttributeProto, Scope]],
    context: Mapping[str, int],
    inputs: Sequence[Any],
) -> Sequence[Any]:
    padded = [*inputs, *[None] * (entry.inputs - len(inputs))]
    if not entry.variadic:
        if any(x is not None for x in padded[entry.inputs :]):
            raise UnsupportedError(f"only its first {entry.inputs} input(s) are supported")
        del padded[entry.inputs :]
    keywords = dict.fromkeys(attributes if entry.takes_all else ()) | entry.keywords
    for key in keywords:
        if key in CONTEXT:
            keywords[key] = context[key]
        elif key in attributes:
            keywords[key] = _attribute_value(*attributes[key])
    with collect_requirements() as needs:
        returned = entry.function(*padded, **keywords)
    results = returned if isinstance(returned, tuple) else (returned,)
    return tuple(map_tree(lambda y: attach_checks(y, needs), results)) if needs else results


def _attribute_value(attribute: onnx.AttributeProto, scope: Scope) -> Any:
    def to_python(value: Any) -> Any:
        match value:
            case bytes():
                return value.decode(errors="replace")
            case list():
                return list(map(to_python, value))
            case onnx.TensorProto():
                return read_tensor(value, scope.source.path)
            case onnx.SparseTensorProto():
                return read_sparse(value, scope.source.path)
            case onnx.GraphProto():
                return Subgraph(value, scope)
        return value

    return to_python(onnx.helper.get_attribute_value(attribute))
