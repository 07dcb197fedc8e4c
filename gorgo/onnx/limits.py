"""How far a model may expand. Functions, unrolled loops and sequences let a tiny file mean much."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import onnx

from gorgo.errors import FormatError

MAX_NODES = 250_000  # with each function inlined, and each step or item that is unrolled
BYTES_PER_NODE = 4096  # of a constant in a function, which each call copies
MAX_OPERANDS = 64  # of an Einsum, whose best order takes ever longer to find
MAX_DEPTH = 32  # levels of nested functions and subgraphs

FunctionKey = tuple[str, str, str]  # a domain, a name and an overload
_SPENT: ContextVar[list[int]] = ContextVar("spent")


@contextmanager
def node_budget() -> Iterator[None]:
    """Count the nodes of one model."""
    token = _SPENT.set([0])
    try:
        yield
    finally:
        _SPENT.reset(token)


def check_count(nodes: int) -> None:
    """Refuse a model that would have so many nodes."""
    if nodes > MAX_NODES:
        raise FormatError(
            f"with its functions, unrolled loops and sequences written out, the model has over "
            f"{MAX_NODES:,} nodes, which is the limit."
        )


def check_depth(depth: int) -> None:
    """Refuse a body that is nested so deep."""
    if depth > MAX_DEPTH:
        raise FormatError(f"functions and subgraphs recurse, or nest over {MAX_DEPTH} deep.")


def spend(nodes: int) -> None:
    """Count nodes that are about to be made."""
    spent = _SPENT.get()
    spent[0] += nodes
    check_count(spent[0])


def repeat(count: int) -> Iterator[int]:
    """Like `range`, but it refuses after one step if so many such steps would pass the limit."""
    spent = _SPENT.get()
    before = spent[0]
    for step in range(count):
        if step == 1:
            check_count(before + count * (spent[0] - before))
        yield step


def check_calls(
    graph: onnx.GraphProto, functions: Mapping[FunctionKey, onnx.FunctionProto]
) -> None:
    """Refuse, without inlining any, functions and subgraphs that would pass a limit."""
    sizes: dict[FunctionKey, int] = {}

    def count(nodes: Iterable[onnx.NodeProto], depth: int, is_copied: bool = False) -> int:
        check_depth(depth)
        total = 0
        for node in nodes:
            key = node.domain, node.op_type, node.overload
            if key in functions and key not in sizes:
                sizes[key] = count(functions[key].node, depth + 1, is_copied=True)
            total += sum(a.ByteSize() for a in node.attribute if is_copied) // BYTES_PER_NODE
            bodies = sum(count(a.g.node, depth + 1) for a in node.attribute if a.HasField("g"))
            # A loop's body is read once to find what kind of loop it is, and once to build it.
            total += 1 + sizes.get(key, 0) + bodies * (2 if node.op_type == "Loop" else 1)
        check_count(total)
        return total

    count(graph.node, 0)
