"""Kernels that differ only in numbers read them from tables, and so have one text.

A loop that Python has unrolled gives thousands of such kernels: each step reads its own row of the
data and has its own constants. The C compiler would otherwise take most of the time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from gorgo.graph.dims import constant_term
from gorgo.graph.dtypes import DType
from gorgo.loopir.ir import Launch, Program
from gorgo.loopir.loop_nest import Affine, Buffer, Value

MANY = 16  # fewer kernels than this keep their numbers, which the C compiler can then fold


def tabulate_repeats(plan: Program) -> None:
    """Change the launches of each large family so that their code is the same."""
    launches = [step for step in plan.all_steps() if isinstance(step, Launch)]
    families: dict[Hashable, list[Launch]] = defaultdict(list)
    for launch in launches if len(launches) >= MANY else ():
        families[_outline(launch)].append(launch)
    for family in families.values():
        if len(family) >= MANY:
            _tabulate_literals(family)
            _tabulate_offsets(family)


def _outline(launch: Launch) -> Hashable:
    """What a launch computes, without its literals and without which elements it touches."""
    buffers: dict[Buffer | None, int] = {}
    parts: list[Hashable] = [launch.rows, len(launch.before), len(launch.nests)]
    for nest in launch.all_nests:
        values = [(v.kind, v.dtype, v.args, v.kind == "op" and v.what) for v in nest.values]
        used = [buffers.setdefault(buffer, len(buffers)) for buffer, _ in nest.accesses()]
        parts.append((nest.shape, tuple(values), tuple(used)))
    return tuple(parts)


def _tabulate_literals(family: Sequence[Launch]) -> None:
    varying: dict[DType, list[tuple[int, int]]] = defaultdict(list)
    for i, nests in enumerate(zip(*(launch.nests for launch in family), strict=True)):
        for position, value in enumerate(nests[0].values):
            if value.kind == "literal" and any(n.values[position] != value for n in nests):
                varying[value.dtype].append((i, position))
    for launch in family if varying else ():
        nests_now = launch.nests = [replace(n, values=list(n.values)) for n in launch.nests]
        for dtype, places in varying.items():
            bits = b"".join(nests_now[i].values[position].what for i, position in places)
            table = Buffer(dtype, len(places), np.frombuffer(bits, dtype).copy())
            for entry, (i, position) in enumerate(places):
                at = Affine(entry, (0,) * len(nests_now[i].shape))
                nests_now[i].values[position] = Value("load", dtype, table, at=at)


def _tabulate_offsets(family: Sequence[Launch]) -> None:
    starts = [_starts(launch) for launch in family]
    columns = zip(*(own.values() for own in starts), strict=False)
    varying = [len(set(column)) > 1 for column in columns]
    for launch, own in zip(family, starts, strict=True):
        pairs = zip(own.items(), varying, strict=False)
        launch.bases = dict(pair for pair, varies in pairs if varies)


def _starts(launch: Launch) -> dict[Buffer, int]:
    """The least fixed offset at which a launch uses each buffer that is not its own."""
    found: dict[Buffer, int] = {}
    local = set(launch.local)
    for nest in launch.all_nests:
        for buffer, at in nest.accesses():
            if buffer is not None and buffer not in local:
                offset = max(constant_term(at.offset), 0)
                found[buffer] = min(offset, found.get(buffer, offset))
    return found
