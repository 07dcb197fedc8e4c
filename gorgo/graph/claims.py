"""Turn-taking between threads that read and write the same Params.

Whoever uses Params appends a ticket to one list, waits until no earlier ticket conflicts with it,
and removes it when done. Appending is atomic, so the order is total. The native runtime shares the
list: it skips all of this when the list is empty and it will keep the GIL.

A Python op or a signal handler may ask for a turn while its thread has one. That request passes
the tickets that are still waiting, since they may be waiting for this very thread.

A GPU backend keeps copies of Params on its device. While it does, it leaves a claim in the list,
and that claim's `before` brings `Param.storage` up to date for whoever has a turn.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from typing import TYPE_CHECKING

import numpy as np

from gorgo.errors import GraphError

if TYPE_CHECKING:
    from gorgo.graph.dtypes import Array

ACTIVE: list[Claim] = []
_writing = threading.RLock()


class Claim:
    """The Params that a call uses, and those of them that it writes.

    `writes_last` promises that no Python runs between the first write and the last, so that the
    call's own ops and signal handlers may read those Params.
    """

    thread: int | None = None  # set while this is a ticket
    started = True

    def __init__(
        self, used: Iterable[object], written: Iterable[object] = (), *, writes_last: bool = False
    ) -> None:
        self.used, self.written = frozenset(used), frozenset(written)
        self.writes_last = writes_last

    def acquire(self) -> Claim:
        """Wait for a turn. The caller removes the returned ticket from ACTIVE afterwards."""
        ticket = Claim(self.used, self.written, writes_last=self.writes_last)
        ticket.thread, ticket.started, pause = threading.get_ident(), False, 2e-5
        try:
            ACTIVE.append(ticket)
            while not ticket._try_to_start():
                time.sleep(pause)
                pause = min(1.01 * pause, 0.01)
            for other in ACTIVE.copy():
                other.before(self)
        except BaseException:
            if ticket in ACTIVE:
                ACTIVE.remove(ticket)
            raise
        return ticket

    def before(self, other: Claim) -> None:
        """Called while this claim is in the list, when another's turn begins."""

    def _try_to_start(self) -> bool:
        if not self._blocked():
            self.started = True  # and look again: of two that race, at least one sees the other
            self.started = not self._blocked()
        return self.started

    def _blocked(self) -> bool:
        tickets = ACTIVE.copy()
        in_order = not any(other.thread == self.thread for other in tickets if other is not self)
        for other in tickets:
            if other is self:
                in_order = False
            elif not (self.written & other.used or self.used & other.written):
                continue
            elif other.thread != self.thread:
                if in_order or other.started:
                    return True
            elif other.started and (self.written & other.used or not other.writes_last):
                raise GraphError(
                    "a Param cannot be changed by an op or a signal handler while a call that uses "
                    "it is under way in the same thread, nor read while a GPU updates it. Do this "
                    "after that call has returned."
                )
        return False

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


def overwrite(storages: Sequence[Array], values: Sequence[Array]) -> None:
    """Give Params' memory new values, so that neither Ctrl-C nor a fork can come between them."""
    with _writing:
        list(map(np.ndarray.__setitem__, storages, repeat(...), values))  # runs no bytecode


def _in_child() -> None:
    """The other threads do not exist here."""
    global _writing
    _writing = threading.RLock()
    ACTIVE.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _writing.acquire(),
        after_in_parent=lambda: _writing.release(),
        after_in_child=_in_child,
    )
