"""Merging the vertices of an acyclic graph, without ever making a cycle."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from gorgo.loopir.ir import Copy, Statement
from gorgo.loopir.loop_nest import Buffer, distinct

State = TypeVar("State")
MAX_SEARCHED = 400  # a merge whose check would visit more is given up, so the whole stays linear

Link = tuple[
    Statement, Statement, Buffer
]  # the second step reads or rewrites what the first one wrote


def links_between(steps: Iterable[Statement]) -> list[Link]:
    """What orders the statements. A buffer's writers all come before its readers, and form a chain.

    A copy stays after the earlier readers of its source, so that it may yet be removed.
    """
    links: list[Link] = []
    writer: dict[Buffer, Statement] = {}
    readers: dict[Buffer, list[Statement]] = defaultdict(list)
    for step in steps:
        if isinstance(step, Copy):
            links += [(reader, step, step.source) for reader in readers.pop(step.source, ())]
        for buffer in step.reads:
            readers[buffer].append(step)
        used = distinct([*step.reads, *step.writes])
        links += [(writer[buffer], step, buffer) for buffer in used if buffer in writer]
        writer.update(dict.fromkeys(step.writes, step))
    return links


@dataclass(eq=False)
class Group(Generic[State]):
    """Steps that have been merged, and what the caller notes about them."""

    state: State
    position: int  # in a topological order of the groups
    members: list[Statement]
    after: dict[Group[State], list[Link]] = field(default_factory=dict)
    before: dict[Group[State], list[Link]] = field(default_factory=dict)


class Clusters(Generic[State]):
    """Groups of steps. The order is repaired after each merge, as in Pearce and Kelly's method."""

    def __init__(self, steps: Sequence[Statement], state: Callable[[Statement], State]) -> None:
        self._first = {step: i for i, step in enumerate(steps)}
        self._group = {step: Group(state(step), i, [step]) for i, step in enumerate(steps)}
        self.links = links_between(steps)
        for link in self.links:
            a, b = self._group[link[0]], self._group[link[1]]
            b.before[a] = a.after.setdefault(b, [])
            b.before[a].append(link)

    def groups(self) -> list[tuple[State, list[Statement]]]:
        """The groups, in an order in which they can run, each with its members in order."""
        ordered = sorted(dict.fromkeys(self._group.values()), key=lambda group: group.position)
        return [(g.state, sorted(g.members, key=self._first.__getitem__)) for g in ordered]

    def merge(
        self, x: Statement, y: Statement, join: Callable[[State, State, list[Link]], State | None]
    ) -> bool:
        """Merge two steps' groups, if `join` gives them a state and nothing lies between."""
        a, b = sorted((self._group[x], self._group[y]), key=lambda group: group.position)
        if a is b or (state := join(a.state, b.state, a.after.get(b, []))) is None:
            return False
        later = _between(a, b, forward=True)
        earlier = None if later is None else _between(b, a, forward=False)
        if later is None or earlier is None:
            return False
        places = sorted(group.position for group in (a, b, *earlier, *later))
        kept, gone = (a, b) if len(a.members) >= len(b.members) else (b, a)
        for group, place in zip([*earlier, kept], places, strict=False):
            group.position = place
        for group, place in zip(reversed(later), reversed(places), strict=False):
            group.position = place
        self._absorb(kept, gone)
        kept.state = state
        return True

    def _absorb(self, kept: Group[State], gone: Group[State]) -> None:
        kept.members += gone.members
        self._group.update(dict.fromkeys(gone.members, kept))
        for other, links in gone.after.items():
            del other.before[gone]
            if other is not kept:
                other.before[kept] = kept.after[other] = kept.after.get(other, []) + links
        for other, links in gone.before.items():
            del other.after[gone]
            if other is not kept:
                other.after[kept] = kept.before[other] = kept.before.get(other, []) + links


def _between(start: Group[State], end: Group[State], forward: bool) -> list[Group[State]] | None:
    """The groups placed between two that are reached from `start`; None if one leads to `end`."""
    low, high = sorted((start.position, end.position))
    found, seen, budget = [start], {start}, MAX_SEARCHED
    for group in found:  # grows as it goes
        neighbours = group.after if forward else group.before
        budget -= 1 + len(neighbours) // 16
        if budget < 0 or (group is not start and end in neighbours):
            return None
        new = [other for other in neighbours if low < other.position < high and other not in seen]
        seen.update(new)
        found += new
    return sorted(found[1:], key=lambda group: group.position)
