"""Printing a value as the tape runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from gorgo.errors import ArgumentError
from gorgo.graph.dtypes import Array
from gorgo.graph.node import Node
from gorgo.graph.origins import current_origin
from gorgo.graph.regularity import Regularity
from gorgo.ops.elementwise import Elementwise
from gorgo.ops.operands import as_node

if TYPE_CHECKING:
    from gorgo.ops.operands import Operand

__all__ = ["watch"]

_QUIET: ContextVar[bool] = ContextVar("quiet", default=False)


@contextmanager
def quietly() -> Iterator[None]:
    """Within this block `watch` prints nothing, so that a tool can run a tape many times."""
    token = _QUIET.set(True)
    try:
        yield
    finally:
        _QUIET.reset(token)


def is_quiet() -> bool:
    """Whether a tool, and not the user's call, is running the tape."""
    return _QUIET.get()


class Watch(Elementwise):
    """`x`, printed. It is elementwise so that a `where` further on still masks its gradient."""

    pure = False
    regularity = Regularity.LINEAR

    def __init__(self, x: Node, label: str) -> None:
        Node.__init__(self, [x], x.type, label=label)
        self.__dict__["weak"] = x.weak

    @staticmethod
    def numpy(x: Array, label: str) -> Array:
        if not is_quiet():
            gap = "\n" if x.ndim > 1 else " "
            print(f"{label}:{gap}{x!s}\n", end="", flush=True)  # one write, for threads' sake
        return x

    def vjp(self, grad: Node) -> tuple[Node]:
        return (grad,)


def watch(x: Operand, label: str | None = None) -> Node:
    """`x`, printed after `label` each time it is computed. The label defaults to the source line.

    Use the result in place of `x`: like any node, it runs only if an output needs it.
    """
    if label is not None and not isinstance(label, str):
        raise ArgumentError(f"watch: the label must be a string, not {label!r:.60}.")
    return Watch(as_node(x), str(current_origin()) if label is None else label)
