"""A readers-writer lock over sets of Params, for threads that use the same ones.

To acquire it, a thread appends a ticket to one list and waits until no earlier ticket conflicts
with it; to release it, the thread removes the ticket. Appending is atomic, so the order is total.
The native runtime shares the list: it skips all of this when the list is empty and it will keep the
GIL, if Python has one.

A Python op or a signal handler may acquire a lock while its thread holds one. That re-entrant
request overtakes the tickets that are still waiting, since they may be waiting for this very
thread.

A call writes nothing until its last Python op has returned. So while it is paused in a user's op,
re-entrant requests and plain reads may read the old values, and it resumes when they are done. Any
remaining cycle of waits is a deadlock, and one of its threads raises.

A GPU backend keeps copies of Params on its device. While it does, it leaves a lock in the list,
whose `before` hook brings `Param.storage` up to date for whoever acquires one.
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
_paused: dict[object, list[ParamLock]] = {}  # for each running user's op, the tickets it pauses
_waits: dict[int, Blockers | None] = {}  # by thread, what it is waiting for
_write_lock = threading.RLock()


class ParamLock:
    """A lock on the Params that a call uses, exclusive for those that it writes.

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
        self._lock: ParamLock | None = None  # the lock that a ticket was issued for

    def acquire(self) -> ParamLock:
        """Block until the lock is free. The caller later removes the ticket from ACTIVE."""
        ticket = ParamLock(self.used, self.written, writes_last=self.writes_last)
        ticket.thread, ticket._lock = threading.get_ident(), self
        ticket.started = ticket.granted = False
        try:
            ACTIVE.append(ticket)
            if not ticket._try_to_start():
                _wait(ticket._try_to_start, ticket._blockers)
            ticket.granted = True
            ticket._run_hooks()
        except BaseException:
            if ticket in ACTIVE:
                ACTIVE.remove(ticket)
            raise
        return ticket

    def before(self, other: ParamLock) -> None:
        """Called, while this lock is in the list, when another is acquired or resumes."""

    def _run_hooks(self) -> None:
        for other in ACTIVE.copy():
            other.before(self._lock or self)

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
        reentrant = any(x.thread == self.thread and x is not self for x in tickets)
        overtaken = []
        if reentrant or isinstance(self._lock, ReadLock):
            overtaken = [x for x in others if _is_paused(x) and not self.written & x.used]
        earlier = (
            [] if reentrant or overtaken else list(takewhile(lambda x: x is not self, tickets))
        )
        return [x for x in others if x not in overtaken and (x.started or x in earlier)]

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
    """A lock for only copying values out. It never waits for a user's op to return."""


def read(params: Sequence[Param]) -> list[Array]:
    """Copy the values of Params as a consistent snapshot: all from between the same two calls."""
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
        ticket._run_hooks()  # a reader may have copied the old values to a device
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
    """Write new values to Params' memory, atomically with respect to Ctrl-C and forks."""
    with _write_lock:
        list(map(np.ndarray.__setitem__, storages, repeat(...), values))  # runs no bytecode


def _after_fork_in_child() -> None:
    """Reset the locks after a fork, since the other threads do not exist in the child."""
    global _write_lock
    _write_lock = threading.RLock()
    ACTIVE.clear()
    _paused.clear()
    _waits.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _write_lock.acquire(),
        after_in_parent=lambda: _write_lock.release(),
        after_in_child=_after_fork_in_child,
    )
