"""Where a call's time goes, by instruction and by source line."""

from __future__ import annotations

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from gorgo.backends.registry import Timing
from gorgo.graph.collectives import collectives_in
from gorgo.graph.node import Node
from gorgo.graph.origins import Origin
from gorgo.ops.debug_print import quietly

if TYPE_CHECKING:
    from gorgo.vm import VM

BUDGET = 0.2  # seconds of repeats
FEWEST_RUNS, MOST_RUNS = 3, 200


class LineTiming(NamedTuple):
    """The time spent on the ops that one source line made, their gradients included."""

    file: str
    line: int
    code: str
    seconds: float


class Profile:
    """The time of one call of `vm`, as the median of `runs` calls. Print it, or draw it.

    `instructions` is in the tape's order, and `lines` has the slowest first. Each adds up to
    `total`, in seconds.
    """

    def __init__(self, vm: VM, instructions: Sequence[Timing], runs: int) -> None:
        self.vm, self.instructions, self.runs = vm, list(instructions), runs
        self.total = sum(timing.seconds for timing in instructions)
        shares: dict[Origin, float] = defaultdict(float)
        for timing in instructions:
            lines = source_lines(timing.nodes) or [Origin("<gorgo>", 0)]
            for line in lines:
                shares[line] += timing.seconds / len(lines)
        found = (LineTiming(at.file, at.line, at.code, seconds) for at, seconds in shares.items())
        self.lines = sorted(found, key=lambda line: -line.seconds)

    def table(self, rows: int | None = 20) -> str:
        """The slowest `rows` instructions and lines as text; with None, all of them."""
        instructions = [
            (timing.seconds, f"{timing.label}  ({_places(timing.nodes)})")
            for timing in sorted(self.instructions, key=lambda timing: -timing.seconds)
        ]
        lines = [(x.seconds, f"{os.path.basename(x.file)}:{x.line}  {x.code}") for x in self.lines]
        head = f"{duration(self.total)} a call on {self.vm.backend} (median of {self.runs} runs)"
        parts = (
            self._part("instruction", instructions, rows),
            self._part("source line", lines, rows),
        )
        return "\n\n".join([head, *parts])

    def _part(self, title: str, entries: list[tuple[float, str]], rows: int | None) -> str:
        shown = entries[:rows]
        if rest := entries[len(shown) :]:
            shown.append((sum(seconds for seconds, _ in rest), f"{len(rest)} more"))
        total = self.total or 1
        body = (f"{duration(t):>9} {t / total:6.1%}  {text}".rstrip() for t, text in shown)
        return "\n".join([f"{'time':>9} {'share':>6}  {title}", *body])

    def __repr__(self) -> str:
        return self.table()


def measure(vm: VM, run: Callable[[], list[Timing]]) -> Profile:
    """The profile from repeats of `run`. The median ignores a cold first run and interruptions."""
    first: dict[Hashable, Timing] = {}
    runs: list[dict[Hashable, float]] = []
    # Ranks must all make the same number of runs, so their clocks have no say.
    together = any(collectives_in(op) for op, _ in vm.portable_tape)
    deadline = time.perf_counter() + BUDGET * (not together)
    while len(runs) < FEWEST_RUNS or (len(runs) < MOST_RUNS and time.perf_counter() < deadline):
        runs.append(defaultdict(float))
        with quietly():
            timings = run()
        for timing in timings:
            key = (timing.label, *map(id, timing.nodes))
            first.setdefault(key, timing)
            runs[-1][key] += timing.seconds
    medians = [
        timing._replace(seconds=statistics.median(seconds[key] for seconds in runs))
        for key, timing in first.items()
    ]
    return Profile(vm, medians, len(runs))


def source_lines(nodes: Iterable[Node]) -> list[Origin]:
    """The distinct lines that made some nodes, in order."""
    return sorted({Origin(node.origin.file, node.origin.line) for node in nodes})


def _places(nodes: Sequence[Node]) -> str:
    names = [f"{os.path.basename(at.file)}:{at.line}" for at in source_lines(nodes)]
    text = ", ".join(names[:3] + ["..."] * (len(names) > 3))
    return f"gradient of {text}" if nodes and all(x.origin.gradient for x in nodes) else text


def duration(seconds: float) -> str:
    """A time to three digits, with its unit."""
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= size * 0.9995:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e9:.0f} ns"
