"""Writing a Param's or a carry's new value over its old one, where nothing can tell."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from gorgo.graph.dims import product
from gorgo.loopir.ir import Call, Kernel, Program, Step
from gorgo.loopir.loop_nest import Buffer, LoopNest, retarget


def in_place(plan: Program, successors: Mapping[int, int], atomic: bool) -> Program:
    """The plan with some results in their arguments' buffers. `successors` pairs their positions.

    With `atomic`, nothing is overwritten while a later step may still fail.
    """
    old_of = {plan.results[new]: plan.arguments[old] for new, old in successors.items()}
    steps = _writers_last(plan.steps, old_of)
    first_safe = 1 + max((i for i, s in enumerate(steps) if atomic and s.may_fail), default=-1)
    last_read: dict[Buffer, int] = {}
    writers: dict[Buffer, list[int]] = defaultdict(list)
    for i, step in enumerate(steps):
        last_read.update(dict.fromkeys(step.reads, i))
        for buffer in step.writes:
            writers[buffer].append(i)
    shared = {}
    for new, old in old_of.items():
        if writers[new] and (start := writers[new][0]) >= first_safe:
            read = last_read.get(old, -1)
            if read < start or (read == start and _reads_first(steps[start], old, new)):
                shared[new] = old
    results = [shared.get(buffer, buffer) for buffer in plan.results]
    steps = [_renamed(step, shared) for step in steps]
    return Program(
        plan.arguments, [s for s in steps if not isinstance(s, Kernel) or s.nests], results
    )


def _writers_last(steps: list[Step], new: Mapping[Buffer, Buffer]) -> list[Step]:
    """The steps, with those that write a new value, or depend on one that does, at the end."""
    late_buffers, early, late = set(new), list[Step](), list[Step]()
    for step in steps:
        if late_buffers.isdisjoint([*step.reads, *step.writes]):
            early.append(step)
        else:
            late.append(step)
            late_buffers.update(step.writes)
    return early + late


def _reads_first(step: Step, old: Buffer, new: Buffer) -> bool:
    """Whether a step reads each element of `old` before it writes that element of `new`."""
    if not isinstance(step, Kernel):
        return False
    first = next(i for i, nest in enumerate(step.nests) if new in nest.writes)
    for i, nest in enumerate(step.nests):
        if old in nest.reads and (i > first or (i < first and step.rows)):
            return False
    return old not in step.nests[first].reads or _pointwise(step.nests[first], old, new)


def _pointwise(nest: LoopNest, old: Buffer, new: Buffer) -> bool:
    if not nest.shape:
        return True  # straight-line code does all its loads before its stores
    store, *others = (store for store in nest.stores if store.buffer is new)
    if others or store.combine or store.args or product(nest.shape) != new.size:
        return False
    return all(load.at == store.at and not load.args for load in nest.loads if load.what is old)


def _renamed(step: Step, shared: Mapping[Buffer, Buffer]) -> Step:
    def change(access: Any, buffer: Buffer) -> Any:
        return retarget(access, shared[buffer]) if buffer in shared else access

    if isinstance(step, Call):
        step.operands = [shared.get(buffer, buffer) for buffer in step.operands]
        step.results = [shared.get(buffer, buffer) for buffer in step.results]
    elif isinstance(step, Kernel) and not shared.keys().isdisjoint([*step.reads, *step.writes]):
        nests = (_without_self_copies(nest.map_accesses(change)) for nest in step.nests)
        step.nests = [nest for nest in nests if nest.values]
    return step


def _without_self_copies(nest: LoopNest) -> LoopNest:
    def idle(position: int) -> bool:
        store = nest.stores[position]
        value = nest.values[store.value]
        same = value.kind == "load" and value.what is store.buffer and value.at == store.at
        return same and not (value.args or store.args or store.combine)

    return nest.with_stores(store for i, store in enumerate(nest.stores) if not idle(i))
