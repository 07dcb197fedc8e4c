"""The table of converters: short functions that each build one ONNX op from gorgo's.

    @converter("ReduceSum", since=13)
    def reduce_sum(x: Node, axes: Node | None = None, *, keepdims: int) -> Node:
        return gg.sum(x, None if axes is None else integers(axes), keepdims=bool(keepdims))

- **Inputs** are the positional parameters, and are nodes. An absent optional input is None,
  whether or not its parameter has a default. A sequence is a Python list of nodes.
- **Attributes** are the keyword-only parameters, under their ONNX names. One that the node lacks
  takes the schema's default in the model's opset, then the parameter's default, then None.
  They are ints, floats, strs, lists of those, NumPy arrays and `Subgraph`s. An attribute that the
  converter does not take is refused, never ignored, unless it equals the schema's default.
  A `**` parameter takes all the others that the schema has and the node gives.
- Two more keyword-only parameters may be taken: `opset`, the model's, and `outputs`, how many
  results the node has up to the last one that it names.
- **The result** is a node, or a tuple with at least `outputs` nodes. The importer does not cast
  them, so each must have the dtype that ONNX gives it.
- **Static inputs.** Where an input is a shape, an axis or another setting, ask `gorgo.onnx.values`
  for it: `sizes(node)` is a flat list of ints and Dims, `integers(node)` one of ints alone, and
  `static_value(node)` a NumPy array. If the value depends on the model's inputs, these refuse the
  node and name the inputs to pass as `constants`; `Backend` passes them by itself.
  `try_static_value(node)` is the array, or None, for a converter that can do without.
- **Sizes.** `values.require(margin, message)` has `margin >= 0` checked at each call, and
  `values.unify_sizes(a, b)` does the same for two sizes that must be equal, and returns one.
  `values.conform(x, shape)` and `values.broadcast(*nodes)` make operands agree whose axes have
  different names. `values.dtype_of(code)` reads an attribute that names a dtype.
- **Refusing.** Raise `UnsupportedError("mode='cubic' is not supported")`. The importer adds the
  op and the node's name, and lists it with the model's other refusals. Raise `FormatError` for a
  node that is not valid ONNX.

An op with no converter for the model's opset is expanded from ONNX's own function body, if any.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
OLDEST_OPSET = 7
CONTEXT = frozenset({"opset", "outputs"})


class Converter(NamedTuple):
    """A function, the opsets that it serves, and what its signature asks for."""

    function: Callable[..., Any]
    since: int
    until: int | None
    inputs: int  # named positional parameters
    variadic: bool
    keywords: dict[str, Any]  # with their defaults
    takes_all: bool  # attributes


CONVERTERS: dict[str, list[Converter]] = {}


def converter(
    *ops: str, since: int = 1, until: int | None = None
) -> Callable[[Function], Function]:
    """Register a function for these ops, in the opsets from `since` up to, but without, `until`."""

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        entry = Converter(
            function,
            since,
            until,
            sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters),
            any(p.kind is p.VAR_POSITIONAL for p in parameters),
            {
                p.name: None if p.default is p.empty else p.default
                for p in parameters
                if p.kind is p.KEYWORD_ONLY
            },
            any(p.kind is p.VAR_KEYWORD for p in parameters),
        )
        for op in ops:
            CONVERTERS.setdefault(op, []).append(entry)
        return function

    return register


def find_converter(op: str, opset: int) -> Converter | None:
    """The converter of an op, whose name starts with its domain unless that is the default."""
    for entry in CONVERTERS.get(op, ()):
        if entry.since <= opset and (entry.until is None or opset < entry.until):
            return entry
    return None
