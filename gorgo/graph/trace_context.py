"""What surrounds the nodes that are being built: loops, maps, branches and traced functions."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from gorgo.graph.node import Node


class TraceContext(NamedTuple):
    """The bodies that are being built, outermost first."""

    indices: tuple[Node, ...] = ()  # the step of each loop, and the item of each `vmap`
    guards: tuple[tuple[Node, bool], ...] = ()  # each condition, and the value that it must have
    readers: tuple[list[object], ...] = ()  # for each function, a note of each read of the above


_CONTEXT: ContextVar[TraceContext] = ContextVar("trace_context", default=TraceContext())  # noqa: B039


def is_tracing() -> bool:
    """Whether the body of a loop, a map, a branch or a function is being built."""
    return any(_CONTEXT.get())


def read_context() -> TraceContext:
    """The context, for an op that depends on where it is used, as a random draw does."""
    context = _CONTEXT.get()
    for notes in context.readers:
        notes.append(None)
    return context


def iteration_indices() -> tuple[Node, ...]:
    """The step of each enclosing loop and the item of each enclosing `vmap`, outermost first."""
    return read_context().indices


@contextmanager
def _within(field: str, entry: object) -> Iterator[None]:
    context = _CONTEXT.get()
    token = _CONTEXT.set(context._replace(**{field: (*getattr(context, field), entry)}))
    try:
        yield
    finally:
        _CONTEXT.reset(token)


def iteration_scope(index: Node) -> AbstractContextManager[None]:
    """Build the body of a loop or a map, within which `iteration_indices` ends with `index`."""
    return _within("indices", index)


def guard_scope(condition: Node, holds: bool = True) -> AbstractContextManager[None]:
    """Build a body that counts only where `condition == holds`, though `vmap` may run it anyway."""
    return _within("guards", (condition, holds))


def function_scope(reads: list[object]) -> AbstractContextManager[None]:
    """Trace a function. `reads` stays empty if the trace would be the same in any context."""
    return _within("readers", reads)
