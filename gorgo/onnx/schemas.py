"""What ONNX's own definitions say of an op: its arguments, its defaults and its function body."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import onnx
from onnx import defs, helper

from gorgo.errors import FormatError, UnsupportedError
from gorgo.graph.dims import names_in
from gorgo.graph.node import Node
from gorgo.onnx.registry import OLDEST_OPSET
from gorgo.onnx.symbols import NotFixed

NEWEST_OPSET: int = defs.onnx_opset_version()
NEWEST = {"": NEWEST_OPSET, "ai.onnx.ml": defs.onnx_ml_opset_version()}
# Attributes that are 0 or 1. Runtimes disagree on what any other value means.
FLAGS = frozenset(
    """
    align_corners allowzero antialias ceil_mode count_include_pad detect_negative detect_positive
    exclude_outside exclusive fmod interleaved inverse is_causal keepdims largest new_axis
    noop_with_empty_axes onesided periodic reverse select_last_index sorted storage_order
    training_mode upper
    """.split()  # noqa: SIM905
)
_Option = defs.OpSchema.FormalParameterOption


class Definition(NamedTuple):
    """An op's schema in one opset, with the parts that each node needs read out once."""

    schema: Any
    attributes: frozenset[str]
    kinds: dict[str, int]  # each attribute's AttributeType
    defaults: dict[str, onnx.AttributeProto]
    required: frozenset[str]
    inputs: list[tuple[str, Any, str | None]]  # name, option, and the type it shares with others

    @property
    def has_body(self) -> bool:
        return bool(self.schema.has_function or self.schema.has_context_dependent_function)


@cache
def definition(op: str, opset: int, domain: str = "") -> Definition:
    """The definition of an op in one of the domains in `NEWEST`."""
    if opset > (newest := NEWEST[domain]):
        raise UnsupportedError(
            f"opset {opset} is newer than the installed onnx package, which ends at {newest}"
        )
    try:
        schema = defs.get_schema(op, opset, domain)
    except (defs.SchemaError, TypeError):
        raise UnsupportedError(f"opset {opset} has no such op") from None
    is_old = not domain and opset < OLDEST_OPSET
    if is_old and defs.get_schema(op, OLDEST_OPSET, "").since_version > opset:
        raise UnsupportedError(f"opset {opset} is too old: convert to {OLDEST_OPSET} or later")
    attributes: Mapping[str, Any] = schema.attributes
    return Definition(
        schema,
        frozenset(attributes),
        {name: int(a.type) for name, a in attributes.items()},
        {name: a.default_value for name, a in attributes.items() if a.default_value.type},
        frozenset(name for name, a in attributes.items() if a.required),
        [(x.name, x.option, x.type_str if x.is_homogeneous else None) for x in schema.inputs],
    )


def check_inputs(op: Definition, inputs: Sequence[Any]) -> None:
    """Raise unless a node has the inputs that it needs, and equal dtypes where ONNX asks so."""
    if not op.schema.min_input <= len(inputs) <= op.schema.max_input:
        names = ", ".join(name for name, _, _ in op.inputs)
        raise FormatError(f"it has {len(inputs)} input(s), but takes: {names}.")
    dtypes: dict[str, Any] = {}
    for position, x in enumerate(inputs):
        name, option, shared = op.inputs[min(position, len(op.inputs) - 1)]
        if x is None and option == _Option.Single and not op.schema.name.startswith("Optional"):
            raise FormatError(f"its input {name} is missing.")
        if shared and isinstance(x, Node) and dtypes.setdefault(shared, x.dtype) != x.dtype:
            raise FormatError(
                f"its inputs must have one dtype, not {dtypes[shared]} and {x.dtype}."
            )


def check_values(op: Definition, given: Mapping[str, onnx.AttributeProto]) -> None:
    """Raise unless a node's attributes are of the kinds that its schema gives."""
    for name, attribute in given.items():
        if attribute.type != (kind := op.kinds.get(name, attribute.type)):
            expected = onnx.AttributeProto.AttributeType.Name(kind).lower()
            raise FormatError(f"its attribute {name} must be of the kind {expected}.")
        if name in FLAGS and attribute.i not in (0, 1):
            raise FormatError(f"its attribute {name} must be 0 or 1, not {attribute.i}.")


def _type_proto(value: Any) -> onnx.TypeProto:
    if not isinstance(value, Node):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def _function(data: bytes) -> onnx.FunctionProto:
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    return function


def function_body(
    op: Definition,
    opset: int,
    node: onnx.NodeProto,
    attributes: Mapping[str, onnx.AttributeProto],
    inputs: Sequence[Any],
) -> onnx.FunctionProto:
    """The body that defines an op, which may depend on the node's attributes and types."""
    schema = op.schema
    dependent = schema.context_dependent_function_opset_versions
    versions = dependent or schema.function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    if not dependent:
        return _function(schema.get_function_with_opset_version(version))
    call = helper.make_node(node.op_type, [], node.output)
    call.input.extend("" if x is None else f"input{i}" for i, x in enumerate(inputs))
    for name, attribute in attributes.items():
        call.attribute.append(attribute)
        call.attribute[-1].name = name
    types = [_type_proto(x).SerializeToString() for x in inputs]
    try:
        body = schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), types
        )
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        raise FormatError(f"ONNX rejects it: {error}") from None
    if not body and any(names_in(x.shape) for x in inputs if isinstance(x, Node)):
        raise NotFixed
    if not body:
        raise UnsupportedError("ONNX gives it no function body for these attributes and types")
    return _function(body)
