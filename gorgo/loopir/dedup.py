"""Deduplication of kernels, before any text is written.

A loop that Python has unrolled gives thousands of kernels that differ only in offsets and literals.
They read those from tables, and so have one `structure`, for which C is written once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gorgo.graph.dims import constant_term
from gorgo.graph.dtypes import INDEX, DType
from gorgo.loopir.device import Device
from gorgo.loopir.ir import Extern, Launch, Program, Statement
from gorgo.loopir.loop_nest import Affine, Buffer, Value, distinct

MANY = 16  # fewer kernels than this keep their numbers, which the C compiler can then fold


def tabulate_repeats(program: Program, device: Device) -> None:
    """Change the launches of each large family so that their code is the same."""
    if not device.reads_tables:
        return
    launches = [step for step in program.all_statements() if isinstance(step, Launch)]
    families: dict[Hashable, list[Launch]] = defaultdict(list)
    for launch in launches if len(launches) >= MANY else ():
        families[_outline(launch)].append(launch)
    for family in families.values():
        if len(family) >= MANY:
            _tabulate_literals(family)
            _tabulate_offsets(family)


def structure(statement: Statement) -> tuple[Hashable, list[Buffer]]:
    """All that a statement's text depends on, and its buffers in a canonical order."""
    if isinstance(statement, Launch):
        return _structure_of_launch(statement)
    if not isinstance(statement, Extern) or statement.kernel is None:
        return statement, []
    node, own = statement.node, vars(statement.kernel).values()
    fields = [
        (*x.items(),) if isinstance(x, Mapping) else (*x,) if type(x) is list else x for x in own
    ]
    types = [x.type for x in (*node.inputs, *getattr(node, "results", [node]))]
    buffers = distinct(every := [*statement.operands, *statement.results])
    numbers = {buffer: i for i, buffer in enumerate(buffers)}
    return (*fields, len(node.inputs), *types, *map(numbers.get, every)), buffers


def _structure_of_launch(launch: Launch) -> tuple[Hashable, list[Buffer]]:
    numbers: dict[Buffer, int] = {}

    def place(buffer: Buffer, at: Affine | None) -> Hashable:
        number = numbers.setdefault(buffer, len(numbers))
        return number, at and (at.offset - launch.bases.get(buffer, 0), at.strides)

    parts: list[Hashable] = [launch.grid, launch.steps]
    for nests in (launch.setup, launch.before, launch.nests, launch.after):
        for nest in nests:
            parts += [nest.shape, nest.roles, nest.vector, nest.tile, len(nest.values)]
            for value in nest.values:
                is_access = isinstance(value.what, Buffer)
                parts.append(place(value.what, value.at) if is_access else (value.what, value.at))
                parts += [value.kind, value.dtype, value.args, value.scales, value.cost]
            parts += [(place(s.buffer, s.at), s.buffer.dtype, *s[2:]) for s in nest.stores]
        parts.append(None)
    parts += [(place(buffer, None), buffer.dtype, buffer.size) for buffer in launch.local]
    parts += [place(buffer, None) for buffer in (*launch.bases, launch.table) if buffer]
    return tuple(parts), list(numbers)


def _outline(launch: Launch) -> Hashable:
    """What a launch computes, without its literals and without which elements it touches."""
    buffers: dict[Buffer | None, int] = {}
    parts: list[Hashable] = [launch.rows, len(launch.setup), len(launch.before), len(launch.nests)]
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
        if launch.bases:
            offsets = np.array([*launch.bases.values()], INDEX)
            launch.table = Buffer(INDEX, len(offsets), offsets)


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
