"""How nodes pass through `pickle` and `copy.deepcopy`.

Both are recursive, so a deep graph would overflow the stack. A node therefore first pickles its
ancestors in topological order, and leaves out those that the pickler has already met. A pickler
does not expose its memo, so a `Journal` tracks it. The memo alone keeps the journal alive.

Serials mean nothing in another process, and are not written. A restored op takes a new one, after
its inputs. The Inputs and Params of one pickle form a `Cohort`, in which they keep their order.
"""

from __future__ import annotations

import bisect
import threading
import weakref
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

from gorgo.graph.dtypes import Array
from gorgo.graph.node import Node, next_serial
from gorgo.graph.traversal import toposort


class Cohort:
    """The leaves restored from one pickle, which may arrive in any order.

    Their serials are fractions between one new serial and the next, so there is always room.
    """

    def __init__(self) -> None:
        start = next_serial()
        self._serials = [Fraction(start), Fraction(start + 1)]

    def insert(self, place: int) -> Fraction:
        """A serial above those of the first `place` leaves, and below the others'."""
        low, high = self._serials[place : place + 2]
        # Unlike the midpoint, the mediant stays short when many leaves arrive side by side.
        serial = Fraction(low.numerator + high.numerator, low.denominator + high.denominator)
        self._serials.insert(place + 1, serial)
        return serial


class Journal:
    """The nodes that one pickler has met. It is unpickled as the pickle's `Cohort`."""

    def __init__(self) -> None:
        self.values: dict[Node, Array] = {}  # of Params that were read together, and are to come
        self._nodes: set[Node] = set()
        self._serials: list[int | Fraction] = []  # of the leaves, in order
        self._written = False

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    def __reduce__(self) -> tuple[Any, ...]:
        if self._written:  # a pickler asks once, so this is another, which needs its own
            _open_journal()
        self._written = True
        return Cohort, ()

    def visit(self, node: Node) -> tuple[Journal, int | None, list[Node]]:
        """The cohort, a node's place in it if it has one, and the ancestors to write first."""
        self._nodes.add(node)
        if node.keeps_order:
            place = bisect.bisect(self._serials, node.serial)
            self._serials.insert(place, node.serial)
            return self, place, []
        return self, None, [x for x in toposort(node.inputs, self.__contains__) if x not in self]


class _Journals(threading.local):
    """A thread's journals, newest last. There are several if one pickler runs within another."""

    def __init__(self) -> None:
        self.stack: list[weakref.ref[Journal]] = []
        self.opened: Journal | None = None  # held here until the pickler's memo has it


_journals = _Journals()


def _open_journal() -> Journal:
    journal = _journals.opened = Journal()
    _journals.stack.append(weakref.ref(journal))
    return journal


def _newest_journal() -> Journal:
    stack = _journals.stack
    while stack and stack[-1]() is None:
        stack.pop()
    journal = stack[-1]() if stack else None
    journal = _open_journal() if journal is None else journal
    _journals.opened = None
    return journal


class _Deferred:
    """A value that is computed when the pickler reaches it."""

    def __init__(self, compute: Callable[[Journal], Any]) -> None:
        self._compute = compute

    def __reduce__(self) -> tuple[Any, ...]:
        journal = _newest_journal()
        return _last, (journal, self._compute(journal))


class Journaled(_Deferred):
    """Is pickled as `compute(journal)`, with the journal of the pickler at work."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Writing the newest journal first shows whether it belongs to this pickler.
        return _last, (_newest_journal(), _Deferred(self._compute))


def reduce_node(node: Node) -> tuple[Any, ...]:
    """What `Node.__reduce__` returns."""
    visit = Journaled(partial(Journal.visit, node=node))
    return _new_node, (type(node), visit), node.__getstate__()


# Pickles name `Cohort` and these two functions, so their names and arguments must stay.


def _last(_: Cohort, value: Any) -> Any:
    return value


def _new_node(op: type[Node], visit: tuple[Cohort, int | None, list[Node]]) -> Node:
    cohort, place, _ = visit
    node = object.__new__(op)
    node.__dict__["serial"] = next_serial() if place is None else cohort.insert(place)
    return node
