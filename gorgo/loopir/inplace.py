"""In-place updates: a new value takes the memory of an old one that is not needed again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from gorgo.graph.dims import product
from gorgo.loopir.ir import Copy, Kernel, Program, Statement, WholeOp
from gorgo.loopir.loop_nest import Buffer, LoopNest, retarget

LONG_POINTS = 1 << 24  # a kernel with more may run for long enough that Ctrl-C matters
SMALL_BYTES = 1024  # copying this much costs a few nanoseconds


def update_in_place(program: Program) -> None:
    """Remove needless copies, and let results overwrite their arguments, in bodies too.

    The outermost program's arguments are Params, so they change only once nothing can fail.
    """
    for own in program.programs():
        if own.updates:
            own.statements = _writers_last(own.statements, {own.results[i] for i in own.updates})
        _rename(own, _elided_copies(own))
        if own.updates:
            _rename(own, _overwritten_arguments(own, atomic=own is program))
        for result, argument in own.updates.items() if own.writes_back else ():
            if own.results[result] is not own.arguments[argument]:
                own.statements.append(Copy(own.results[result], own.arguments[argument]))
                own.results[result] = own.arguments[argument]


def _last_reads(statements: Sequence[Statement]) -> dict[Buffer, int]:
    return {buffer: i for i, statement in enumerate(statements) for buffer in statement.reads}


def _elided_copies(program: Program) -> dict[Buffer, Buffer]:
    """Each temporary that a copy reads last, with the buffer that can hold it from the start."""
    copies = [(i, copy) for i, copy in enumerate(program.statements) if isinstance(copy, Copy)]
    last_read = _last_reads(program.statements) if copies else {}
    outer, homes = {*program.arguments, *program.results}, dict[Buffer, Buffer]()
    for i, copy in reversed(copies):
        is_temporary = copy.source not in outer and copy.source.constant is None
        if is_temporary and last_read[copy.source] == i:
            homes[copy.source] = homes.get(copy.target, copy.target)
    return homes


def _may_be_long(statement: Statement) -> bool:
    if not isinstance(statement, Kernel):
        return not isinstance(statement, Copy)
    points = sum(product(nest.shape) for nest in statement.nests)
    return not isinstance(points, int) or points > LONG_POINTS


def _overwritten_arguments(program: Program, atomic: bool) -> dict[Buffer, Buffer]:
    """Each result that can be written straight into its argument, with that argument."""
    statements, last_read = program.statements, _last_reads(program.statements)
    failures = (i for i, statement in enumerate(statements) if atomic and statement.may_fail)
    first_safe = 1 + max(failures, default=-1)
    # Ctrl-C has to wait once a Param is written, so a small one is copied after the long kernels.
    long = max((i for i, s in enumerate(statements) if atomic and _may_be_long(s)), default=-1)
    writers: dict[Buffer, list[int]] = defaultdict(list)
    for i, statement in enumerate(statements):
        for buffer in statement.writes:
            writers[buffer].append(i)
    homes = {}
    for result, argument in program.updates.items():
        new, old = program.results[result], program.arguments[argument]
        small = isinstance(old.nbytes, int) and old.nbytes <= SMALL_BYTES
        first = max(first_safe, long + 1) if small else first_safe
        if writers[new] and (start := writers[new][0]) >= first:
            read = last_read.get(old, -1)
            if read < start or (read == start and _reads_first(statements[start], old, new)):
                homes[new] = old
    return homes


def _writers_last(statements: Sequence[Statement], new: Collection[Buffer]) -> list[Statement]:
    """The statements, with those that write a new value, or must follow one that does, last."""
    written, read, early, late = set(new), set[Buffer](), list[Statement](), list[Statement]()
    for statement in statements:
        follows_a_reader = isinstance(statement, Copy) and statement.source in read
        if written.isdisjoint([*statement.reads, *statement.writes]) and not follows_a_reader:
            early.append(statement)
        else:
            late.append(statement)
            written.update(statement.writes)
            read.update(statement.reads)
    return early + late


def _reads_first(step: Statement, old: Buffer, new: Buffer) -> bool:
    """Whether a step reads each element of `old` before it writes that element of `new`."""
    if not isinstance(step, Kernel):
        return isinstance(step, Copy)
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


def _rename(program: Program, homes: Mapping[Buffer, Buffer]) -> None:
    """Put some buffers in the memory of others, and drop what then copies a buffer to itself."""

    def change(access: Any, buffer: Buffer) -> Any:
        return retarget(access, homes[buffer]) if buffer in homes else access

    def rename(buffers: Sequence[Buffer]) -> list[Buffer]:
        return [homes.get(buffer, buffer) for buffer in buffers]

    def still_needed(step: Statement) -> bool:
        if isinstance(step, WholeOp):
            step.operands, step.results = rename(step.operands), rename(step.results)
        elif isinstance(step, Copy):
            step.source, step.target = rename([step.source, step.target])
            return step.source is not step.target
        elif isinstance(step, Kernel) and not homes.keys().isdisjoint([*step.reads, *step.writes]):
            nests = (_without_self_copies(nest.map_accesses(change)) for nest in step.nests)
            step.nests = [nest for nest in nests if nest.values]
            return bool(step.nests)
        return True

    if homes:
        program.statements = list(filter(still_needed, program.statements))
        program.results = rename(program.results)


def _without_self_copies(nest: LoopNest) -> LoopNest:
    def idle(position: int) -> bool:
        store = nest.stores[position]
        value = nest.values[store.value]
        same = value.kind == "load" and value.what is store.buffer and value.at == store.at
        return same and not (value.args or store.args or store.combine)

    return nest.with_stores(store for i, store in enumerate(nest.stores) if not idle(i))
