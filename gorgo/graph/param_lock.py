"""Turn-taking between threads that read and write the same Params.

Whoever uses Params appends a ticket to one list, waits until no earlier ticket conflicts with it,
and removes it when done. Appending is atomic, so the order is total. The native runtime shares the
list: it skips all of this when the list is empty and it will keep the GIL.

A Python op or a signal handler may ask for a turn while its thread has one. That request passes
the tickets that are still waiting, since they may be waiting for this very thread.

A call writes nothing until its last Python op has returned. So while it is paused in a user's op,
such requests and plain readings may read the old values, and it resumes when they are done. Any
cycle of waits that is left is a deadlock, and one of its threads raises.

A GPU backend keeps copies of Params on its device. While it does, it leaves a claim in the list,
and that claim's `before` brings `Param.storage` up to date for whoever has a turn.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat, takewhile
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from gorgo.errors import GraphError

if TYPE_CHECKING:
    from gorgo.graph.dtypes import Array
    from gorgo.graph.leaves import Param

T = TypeVar("T")
Blockers = Callable[[], list["ParamLock"]]

ACTIVE: list[ParamLock] = []
_paused: dict[
    object, list[ParamLock]
] = {}  # for each user's op that is running, the turns it pauses
_waits: dict[int, Blockers | None] = {}  # by thread, what it is waiting for
_writing = threading.RLock()


class ParamLock:
    """The Params that a call uses, and those of them that it writes.

    `writes_last` promises that no Python runs between the first write and the last, so that the
    call's own ops and signal handlers may read those Params.
    """

    thread: int | None = None  # set while this is a ticket
    started = True  # a ticket that is trying to start may set this and take it back
    granted = True

    def __init__(
        self, used: Iterable[object], written: Iterable[object] = (), *, writes_last: bool = False
    ) -> None:
        self.used, self.written = frozenset(used), frozenset(written)
        self.writes_last = writes_last
        self._claim: ParamLock | None = None  # the one that a ticket was issued for

    def acquire(self) -> ParamLock:
        """Wait for a turn. The caller removes the returned ticket from ACTIVE afterwards."""
        ticket = ParamLock(self.used, self.written, writes_last=self.writes_last)
        ticket.thread, ticket._claim = threading.get_ident(), self
        ticket.started = ticket.granted = False
        try:
            ACTIVE.append(ticket)
            if not ticket._try_to_start():
                _wait(ticket._try_to_start, ticket._blockers)
            ticket.granted = True
            ticket._announce()
        except BaseException:
            if ticket in ACTIVE:
                ACTIVE.remove(ticket)
            raise
        return ticket

    def before(self, other: ParamLock) -> None:
        """Called while this claim is in the list, when another's turn begins or resumes."""

    def _announce(self) -> None:
        for other in ACTIVE.copy():
            other.before(self._claim or self)

    def _try_to_start(self) -> bool:
        if self._may_start():
            self.started = True  # and look again: of two that race, at least one sees the other
            self.started = self._may_start()
        return self.started

    def _conflicts(self) -> list[ParamLock]:
        """The other tickets that use what this writes, or write what it uses."""
        return [
            other
            for other in ACTIVE.copy()
            if other is not self and (self.written & other.used or self.used & other.written)
        ]

    def _may_start(self) -> bool:
        for other in self._conflicts():
            if other.thread == self.thread and other.started:  # noqa: SIM102
                if self.written & other.used or not (other.writes_last or _is_paused(other)):
                    raise GraphError(
                        "a Param cannot be changed by an op or a signal handler while a call that "
                        "uses it is under way in the same thread, nor read by a signal handler "
                        "while a GPU updates it. Do this after that call has returned."
                    )
        return not self._blockers()

    def _blockers(self) -> list[ParamLock]:
        """The other threads' tickets that this one must wait for."""
        if not (others := [x for x in self._conflicts() if x.thread != self.thread]):
            return []
        tickets = ACTIVE.copy()
        nested = any(x.thread == self.thread and x is not self for x in tickets)
        passed = []
        if nested or isinstance(self._claim, ReadLock):
            passed = [x for x in others if _is_paused(x) and not self.written & x.used]
        earlier = [] if nested or passed else list(takewhile(lambda x: x is not self, tickets))
        return [x for x in others if x not in passed and (x.started or x in earlier)]

    @contextmanager
    def held(self) -> Iterator[None]:
        ticket = self.acquire()
        try:
            yield
        finally:
            try:  # noqa: SIM105, since Ctrl-C could land in `suppress` and leave the ticket there
                ACTIVE.remove(ticket)
            except ValueError:  # a fork has emptied the list
                pass


class ReadLock(ParamLock):
    """A claim that only copies values out. It never waits for a user's op to return."""


def read(params: Sequence[Param]) -> list[Array]:
    """Copies of some Params' values, all from between the same two calls."""
    with ReadLock(params).held():
        return [param.storage.copy() for param in params]


def _is_paused(ticket: ParamLock) -> bool:
    return any(ticket in tickets for tickets in _paused.copy().values())


def run_paused(function: Callable[..., T], *args: Any) -> T:
    """Run a user's op, during which others may read the Params that this thread will write."""
    thread = threading.get_ident()
    own = [x for x in ACTIVE.copy() if x.thread == thread and x.granted and x.written]
    if not (own := [ticket for ticket in own if not _is_paused(ticket)]):
        return function(*args)

    def readers() -> list[ParamLock]:
        return [
            x for ticket in own for x in ticket._conflicts() if x.started and x.thread != thread
        ]

    key = object()
    try:
        _paused[key] = own
        result = function(*args)
    finally:
        _paused.pop(key, None)
    if readers():
        _wait(lambda: not readers(), readers)
    for ticket in own:
        ticket._announce()  # a reader may have copied the old values to a device
    return result


def _wait(done: Callable[[], bool], blockers: Blockers) -> None:
    """Sleep until `done()`, or raise if the wait is part of a deadlock."""
    thread, pause, suspected = threading.get_ident(), 2e-5, None
    outer = _waits.get(thread)  # a signal handler may wait within a wait
    try:
        _waits[thread] = blockers
        while not done():
            # The threads move on as they are inspected, so a cycle counts if it is seen twice.
            if (cycle := _find_cycle(thread)) and cycle == suspected:
                raise GraphError(
                    "deadlock: an op or a signal handler needs a Param that a call in another "
                    "thread is using, and that call is waiting for this one. Within an op, only "
                    "read Params; assign them, or call a function that updates them, after the "
                    "call has returned."
                )
            suspected = cycle
            time.sleep(pause)
            pause = min(1.01 * pause, 0.01)
    finally:
        _waits[thread] = outer
        if outer is None:
            _waits.pop(thread, None)


def _find_cycle(thread: int) -> list[object] | None:
    """The waits and tickets that lead from a thread back to itself.

    The search visits only threads with lower numbers, so just one thread of a cycle finds it.
    """
    paths: list[tuple[int, list[object]]] = [(thread, [])]
    seen = {thread}
    for waiter, path in paths:  # grows as it goes
        blockers = _waits.get(waiter)
        for ticket in blockers() if blockers else ():
            if ticket.granted and (holder := ticket.thread) is not None:
                if holder == thread:
                    return [*path, blockers, ticket]
                if holder < thread and holder not in seen:
                    seen.add(holder)
                    paths.append((holder, [*path, blockers, ticket]))
    return None


def overwrite(storages: Sequence[Array], values: Sequence[Array]) -> None:
    """Give Params' memory new values, so that neither Ctrl-C nor a fork can come between them."""
    with _writing:
        list(map(np.ndarray.__setitem__, storages, repeat(...), values))  # runs no bytecode


def _in_child() -> None:
    """The other threads do not exist here."""
    global _writing
    _writing = threading.RLock()
    ACTIVE.clear()
    _paused.clear()
    _waits.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _writing.acquire(),
        after_in_parent=lambda: _writing.release(),
        after_in_child=_in_child,
    )
