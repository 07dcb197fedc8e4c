"""Matching data to a graph's Inputs, for the tools that take no list of them."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

from gorgo.errors import ArgumentError
from gorgo.graph.dims import names_in
from gorgo.graph.function import all_nodes
from gorgo.graph.leaves import Input, living_inputs
from gorgo.graph.node import Node


def inputs_for(outputs: Sequence[Node], given: Container[str]) -> list[Input]:
    """The Inputs that a graph uses, and those with `given` names from which it takes a size.

    A graph may use no more of an Input than its size, as the gradient of its sum does.
    """
    nodes = all_nodes(outputs)
    needed = [node for node in nodes if isinstance(node, Input)]
    unbound = {name for node in nodes for name in names_in((node.shape, *node.attrs.values()))}
    unbound -= {name for x in needed for name in names_in(x.shape)}
    newest = max(y.serial for y in outputs)
    for x in living_inputs() if unbound else ():
        fresh = x.name in given and all(x.name != other.name for other in needed)
        if fresh and x.serial < newest and unbound & set(names_in(x.shape)):
            needed.append(x)
    return needed


def by_name(
    op: str, inputs: Mapping[Any, Any] | None, keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Merge a dict whose keys are Inputs or their names with keyword arguments, by name."""
    if inputs is not None and not isinstance(inputs, Mapping):
        raise ArgumentError(f"{op}: give the inputs by name, or as a dict {{Input: array}}.")
    given = {x.name if isinstance(x, Input) else x: value for x, value in (inputs or {}).items()}
    if twice := [name for name in keywords if name in given]:
        raise ArgumentError(f"{op}: the data for {twice} is given twice.")
    return {**given, **keywords}


def match_inputs(
    op: str,
    outputs: Sequence[Node],
    inputs: Mapping[Any, Any] | None,
    keywords: Mapping[str, Any],
    advice: str = "",
) -> dict[Input, Any]:
    """The data for each Input that a graph needs, from a dict and from keyword arguments.

    Data for other Inputs is ignored. A keyword that names no Input at all is a misspelling.
    """
    given = by_name(op, inputs, keywords)
    needed = inputs_for(outputs, given)
    names, known = [x.name for x in needed], {x.name for x in (*needed, *living_inputs())}
    if unknown := [name for name in keywords if name not in known]:
        raise ArgumentError(
            f"{op}: {unknown[0]!r} is neither an option nor one of the inputs {names}.{advice}"
        )
    if missing := [name for name in names if name not in given]:
        raise ArgumentError(
            f"{op}: the input {missing[0]!r} needs a value. Pass it by name, or in a dict."
        )
    return {x: given[x.name] for x in needed}
