"""Where a node comes from: the user's source line, its scope, and which pass made it."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from gorgo.errors import ArgumentError

if TYPE_CHECKING:
    from types import FrameType


class Origin(NamedTuple):
    """A source line, the names of the enclosing scopes, and whether differentiation made it.

    `skipped` has the marks of the nodes that a stable form left out on the way here.
    """

    file: str
    line: int
    scope: tuple[str, ...] = ()
    gradient: bool = False
    skipped: tuple[object, ...] = ()

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def code(self) -> str:
        """The text of the line, or nothing if its file cannot be read."""
        import linecache

        return linecache.getline(self.file, self.line).strip()


_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SCOPE: ContextVar[tuple[str, ...]] = ContextVar("scope", default=())
_INHERITED: ContextVar[Origin | None] = ContextVar("inherited", default=None)
_shared_origin = functools.lru_cache(maxsize=1024)(Origin)  # the nodes of a line share one


def is_internal(frame: FrameType) -> bool:
    """Whether a frame runs gorgo's own code."""
    return frame.f_code.co_filename.startswith(_PACKAGE)


def user_frame(depth: int = 1) -> FrameType:
    """The nearest caller outside gorgo. The first `depth` callers are known to be inside."""
    frame: FrameType = sys._getframe(depth + 1)
    while frame.f_code.co_filename.startswith(_PACKAGE) and frame.f_back:
        frame = frame.f_back
    return frame


def current_origin() -> Origin:
    """The origin of a node made now: an inherited one, or the nearest line outside gorgo."""
    if inherited := _INHERITED.get():
        return inherited
    frame = user_frame(2)
    return _shared_origin(frame.f_code.co_filename, frame.f_lineno, _SCOPE.get())


@functools.lru_cache(maxsize=1024)
def gradient_origin(origin: Origin) -> Origin:
    """The origin of the nodes that differentiate a node of this origin."""
    return origin._replace(gradient=True)


def warn_user(message: str) -> None:
    """Give a RuntimeWarning that points at the user's line, however deep in gorgo this is."""
    origin = current_origin()
    warnings.warn_explicit(message, RuntimeWarning, origin.file, origin.line)


class OriginScope:
    """Within this block, new nodes take the given origin, as a pass's replacements should.

    A pass over many nodes enters one block, and calls `switch` with the origin of each.
    """

    switch = _INHERITED.set

    def __init__(self, origin: Origin | None = None) -> None:
        self._origin = origin

    def __enter__(self) -> OriginScope:
        self._token = _INHERITED.set(self._origin or _INHERITED.get())
        return self

    def __exit__(self, *_: object) -> None:
        _INHERITED.reset(self._token)


@contextmanager
def scope(name: str) -> Iterator[None]:
    """Group the nodes made within, so that `draw` puts them in a box. Scopes nest."""
    if not isinstance(name, str):
        raise ArgumentError(f"scope: the name must be a string, not {type(name).__name__}.")
    token = _SCOPE.set((*_SCOPE.get(), name))
    try:
        yield
    finally:
        _SCOPE.reset(token)
