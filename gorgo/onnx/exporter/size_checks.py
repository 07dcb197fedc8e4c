"""The checks of a call's sizes, as ONNX nodes. A runtime does not compare `dim_param`s itself."""

from __future__ import annotations

from collections.abc import Sequence

from gorgo.graph.dims import Dim, Size, never_negative, substitute
from gorgo.graph.signature import Signature, axis_name
from gorgo.onnx.exporter.builder import Graph, Value


def _margins(signature: Signature) -> list[Size]:
    """The sizes, in terms of the arguments' axes, that only a wrong call makes negative."""
    margins: list[Size] = [Dim(name) for name in signature.bindings]
    for position, axis, size in signature.named_axes:
        gap = size - Dim(axis_name(position, axis))
        margins += [gap, -gap]
    margins += [requirement.margin for requirement in signature.requirements]
    bound = dict.fromkeys(substitute(margin, signature.bindings) for margin in margins)
    return [margin for margin in bound if not never_negative(margin)]


def check_sizes(graph: Graph, signature: Signature, outputs: Sequence[Value]) -> list[Value]:
    """The outputs, made to fail if the arguments' sizes do not fit together.

    ONNX has no assertion. So each output is gathered from a new axis of length 1, at an index
    that is 0 for good sizes and out of range for any others.
    """
    if not (margins := _margins(signature)):
        return list(outputs)
    index = -graph.chain("Min", map(graph.size, [*margins, 0]))
    checked = []
    for value in outputs:
        result = graph.fresh("the_inputs_sizes_must_fit", value.dtype)  # runtimes report this name
        graph.define(result, "Gather", [value.apply("Unsqueeze", graph.sizes([0])), index])
        checked.append(result)
    return checked
