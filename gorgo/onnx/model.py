"""`load`: an ONNX model as an ordinary graph."""

from __future__ import annotations

import keyword
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from gorgo.errors import ArgumentError, FormatError, ShapeError, UnsupportedError
from gorgo.graph.dims import Dim, Shape, ShapeLike, Size, as_shape
from gorgo.graph.dtypes import Array, cast_safely
from gorgo.graph.leaves import Constant, Input, Param
from gorgo.graph.node import Node
from gorgo.graph.origins import current_origin
from gorgo.graph.traversal import toposort
from gorgo.onnx import limits
from gorgo.onnx.importer import REFUSED, Placeholder, Scope, Source, opsets_of
from gorgo.onnx.protobuf import read_model
from gorgo.onnx.refusals import Refusal, Refused
from gorgo.onnx.selections import REASON, Selection
from gorgo.onnx.values import dtype_of

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

TENSORS_ONLY = "only tensors are supported"
# Each op's inputs that are statistics or settings, though a file keeps them as it does weights.
NOT_WEIGHTS = {
    "BatchNormalization": (3, 4),
    "Clip": (1, 2),
    "DequantizeLinear": (1,),
    "OneHot": (1, 2),
    "Pad": (2,),
    "Pow": (1,),
    "QuantizeLinear": (1,),
    "Resize": (1, 2),
    "RotaryEmbedding": (1, 2),
}


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """An imported model. Compile it with `gorgo.compile(model.inputs, model.outputs)`."""

    inputs: list[Input]  # in the file's order, without initializers and `constants`
    outputs: list[Node]
    output_names: list[str]
    params: list[Param]  # named as in the file; empty unless the model is trainable

    def __repr__(self) -> str:
        inputs = ", ".join(f"{x.name}: {x.type}" for x in self.inputs)
        pairs = zip(self.output_names, self.outputs, strict=True)
        outputs = ", ".join(f"{name}: {y.type}" for name, y in pairs)
        return f"<Model ({inputs}) -> ({outputs}), {len(self.params)} params>"


def load(
    path_or_model: Any,
    *,
    constants: Mapping[str, ArrayLike] | None = None,
    shapes: Mapping[str, ShapeLike] | None = None,
    trainable: bool | Collection[str] = False,
) -> Model:
    """Import an ONNX model from a path, a ModelProto, bytes or a binary file.

    `constants` fixes inputs' values by name, as is needed where a shape or an axis is an input.
    `shapes` gives inputs more exact shapes than the file does. Weights are Constants; with
    `trainable=True` they are Params, and a collection of initializers' names chooses which.

    What is not supported raises one `UnsupportedError`, a NotImplementedError, that lists it all.
    """
    model, path = read_model(path_or_model)
    graph = model.graph
    stored = {t.name for t in graph.initializer} | {t.values.name for t in graph.sparse_initializer}
    declared = {x.name: x for x in graph.input}
    constants, shapes = (
        _by_name("constants", constants, declared),
        _by_name("shapes", shapes, declared),
    )
    opsets = {"": 1} if model.ir_version < 3 else {}  # files as old as that name none
    scope = Scope(_make_source(model, path), opsets | opsets_of(model))
    limits.check_calls(graph, scope.source.functions)
    names = _DimNames()
    inputs: list[Input] = []
    for name, value in declared.items():
        if name in stored and name not in constants:
            continue
        scope.values[name] = REFUSED
        with scope.record_refusal("input", name):
            if name in constants:
                scope.values[name] = _make_static_input(value, constants[name], names)
            else:
                inputs.append(_make_input(value, shapes.get(name), names))
                scope.values[name] = inputs[-1]
    chosen = _select_trainable(graph, trainable, stored)
    params: list[Param] = []

    def leaf(name: str, array: Array) -> Node:
        if name not in chosen:
            return Constant(array)
        params.append(Param(array, name))
        return params[-1]

    scope.add_initializers(graph, leaf)
    for value in graph.output:
        if value.type.sequence_type.elem_type.HasField("map_type"):
            continue  # only a ZipMap gives this type, and it keeps its array
        with scope.record_refusal("output", value.name):
            if value.type.WhichOneof("value") and _tensor_type(value).elem_type:
                dtype_of(_tensor_type(value).elem_type)
    output_names = [y.name for y in graph.output]
    with limits.node_budget():
        outputs = scope.run(graph.node, output_names)
    pairs = zip(output_names, outputs, strict=True)
    if others := {name: y for name, y in pairs if not isinstance(y, Node)}:
        raise Refused(
            Refusal("output", name, REASON if isinstance(y, Selection) else TENSORS_ONLY)
            for name, y in others.items()
        )
    used = set(toposort(outputs)) if params else set()
    return Model(inputs, outputs, output_names, [param for param in params if param in used])


def unsupported(path_or_model: Any, **options: Any) -> list[Refusal]:
    """What stops `load` from importing a model with these options; empty if nothing does.

    Each item has `op`, `name` and `reason`, and prints as one line.
    """
    try:
        load(path_or_model, **options)
    except Refused as error:
        return error.refusals
    return []


def _by_name(option: str, given: Any, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        raise ArgumentError(f"onnx.load: {option} must be a dict with inputs' names as its keys.")
    if unknown := [name for name in given or {} if name not in inputs]:
        raise ArgumentError(
            f"onnx.load: {option} names {unknown}, but the model's inputs are {list(inputs)[:20]}."
        )
    return given or {}


class _DimNames:
    """Gives each of a file's dimensions a name of its own that can stand in an expression."""

    def __init__(self) -> None:
        self._given: dict[object, Dim] = {}

    def shape(self, value: onnx.ValueInfoProto) -> Shape | None:
        """A value's declared shape, if its rank is known."""
        tensor = _tensor_type(value)
        if not tensor.HasField("shape"):
            return None
        return tuple(self._size(dim, value.name, i) for i, dim in enumerate(tensor.shape.dim))

    def _size(self, dim: Any, owner: str, axis: int) -> Size:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        unknown = dim.dim_param in ("", "?", "None", "-1")
        key = (owner, axis) if unknown else dim.dim_param
        if key not in self._given:
            name = re.sub(r"\W+", "_", f"{owner}_{axis}" if unknown else dim.dim_param, flags=re.A)
            name = name if name.isidentifier() and not keyword.iskeyword(name) else f"_{name}"
            while name in self._given.values():
                name += "_"
            self._given[key] = Dim(name)
        return self._given[key]


def _tensor_type(value: onnx.ValueInfoProto) -> Any:
    kind = value.type.WhichOneof("value")
    if kind is None:
        raise FormatError(f"{value.name!r} has no type.")
    if kind != "tensor_type":
        raise UnsupportedError(f"{TENSORS_ONLY}, not a {kind.replace('_', ' ')}")
    return value.type.tensor_type


def _check_fits(name: str, shape: Shape, declared: Shape | None) -> None:
    if declared is not None and (
        len(shape) != len(declared)
        or any(isinstance(n, int) and n != m for n, m in zip(declared, shape, strict=True))
    ):
        raise ShapeError(f"the input {name!r} must have shape {declared}, but is given {shape}.")


def _make_input(value: onnx.ValueInfoProto, given: ShapeLike | None, names: _DimNames) -> Input:
    dtype, shape = dtype_of(_tensor_type(value).elem_type), names.shape(value)
    if given is not None:
        _check_fits(value.name, as_shape(given), shape)
        return Input(value.name, given, dtype)
    if shape is None:
        reason = "its rank is not declared: give its shape in `shapes`"
        raise Refused([Refusal("input", value.name, reason, shapes=True)])
    return Input(value.name, shape, dtype)


def _make_static_input(value: onnx.ValueInfoProto, given: ArrayLike, names: _DimNames) -> Constant:
    dtype = dtype_of(_tensor_type(value).elem_type)
    array = cast_safely(given, dtype, f"the constant {value.name!r}")
    _check_fits(value.name, array.shape, names.shape(value))
    return Constant(array)


def _select_trainable(graph: onnx.GraphProto, trainable: Any, stored: set[str]) -> set[str]:
    """The names of the initializers that become Params."""
    if isinstance(trainable, Iterable):
        chosen = {trainable} if isinstance(trainable, str) else set(trainable)
        if unknown := chosen - stored:
            raise ArgumentError(
                f"onnx.load: the model has no initializers named {sorted(unknown)}."
            )
        return chosen
    if not trainable:
        return set()
    floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
    chosen = {t.name for t in graph.initializer if t.data_type in floats and t.dims}
    copies = {
        y: x for n in graph.node if n.op_type == "Identity" for y in n.output for x in n.input
    }
    for node in graph.node:
        settings = (x for i, x in enumerate(node.input) if i in NOT_WEIGHTS.get(node.op_type, ()))
        chosen.difference_update(copies.get(x, x) for x in settings)
    return chosen


def _make_source(model: onnx.ModelProto, path: Path | None) -> Source:
    @cache
    def infer_types() -> dict[str, onnx.ValueInfoProto]:
        try:
            # Inference follows calls, so a function that calls itself would overflow its stack.
            graph = (model if model.functions else onnx.shape_inference.infer_shapes(model)).graph
        except Exception:  # of any kind: the types serve only to make a list of refusals longer
            graph = model.graph
        return {value.name: value for value in [*graph.value_info, *graph.output]}

    def placeholder(name: str) -> Any:
        try:
            found = _make_input(infer_types()[name], None, _DimNames())
        except (KeyError, ValueError, UnsupportedError):
            return REFUSED
        return Placeholder(name, found.shape, found.dtype)

    origin = current_origin()._replace(file=path.name if path else "ONNX")
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    return Source(origin, path, functions, placeholder)
