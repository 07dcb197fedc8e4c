"""Turn-taking between threads that read and write the same Params.

Whoever uses Params appends a claim to one list, waits until no earlier claim conflicts with it, and
removes it when done. Appending is atomic, so the order is total and nobody deadlocks. The native
runtime shares the list: it skips all of this when the list is empty and it will keep the GIL.

A GPU backend keeps copies of Params on its device. While it does, it leaves a claim in the list,
and that claim's `before` brings `Param.storage` up to date for whoever has a turn.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

ACTIVE: list[Claim] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=ACTIVE.clear)  # their threads do not exist in the child


class Claim:
    """The Params that a call uses, and those of them that it writes."""

    def __init__(self, used: Iterable[object], written: Iterable[object] = ()) -> None:
        self.used, self.written = frozenset(used), frozenset(written)

    def acquire(self) -> Claim:
        """Wait for a turn. The caller removes the returned ticket from ACTIVE afterwards."""
        ticket = Claim(self.used, self.written)
        ACTIVE.append(ticket)
        try:
            while ticket._blocked():
                time.sleep(2e-5)
            for other in ACTIVE.copy():
                other.before(self)
        except BaseException:
            ACTIVE.remove(ticket)
            raise
        return ticket

    def before(self, other: Claim) -> None:
        """Called while this claim is in the list, when another's turn begins."""

    def _blocked(self) -> bool:
        for other in ACTIVE.copy():
            if other is self:
                break
            if self.written & other.used or self.used & other.written:
                return True
        return False

    @contextmanager
    def held(self) -> Iterator[None]:
        ticket = self.acquire()
        try:
            yield
        finally:
            with suppress(ValueError):  # a fork has emptied the list
                ACTIVE.remove(ticket)
