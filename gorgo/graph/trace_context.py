"""The loops and maps whose bodies are being built. A random draw differs along each of them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gorgo.graph.node import Node

_INDICES: ContextVar[tuple[Node, ...]] = ContextVar("indices", default=())


def iteration_indices() -> tuple[Node, ...]:
    """The step of each enclosing loop and the item of each enclosing `vmap`, outermost first."""
    return _INDICES.get()


@contextmanager
def iteration_scope(index: Node) -> Iterator[None]:
    """Build the body of a loop or a map, within which `iteration_indices` ends with `index`."""
    token = _INDICES.set((*_INDICES.get(), index))
    try:
        yield
    finally:
        _INDICES.reset(token)
