"""Row fusion: nests that share leading axes become one kernel, which takes a few rows at a time.

Two nests may share a kernel if each row of one needs only the same row of the other. What passes
between them then never leaves the cache.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from gorgo.graph.dims import Shape, Size, exact_quotient, never_negative, product
from gorgo.graph.estimates import growth, guess
from gorgo.loopir.clusters import Clusters, Link
from gorgo.loopir.device import Device
from gorgo.loopir.ir import Kernel, Program, Statement
from gorgo.loopir.loop_nest import Affine, Buffer, LoopNest

SMALL = 1024  # points; nests this small share a kernel whatever their shapes
MAX_VALUES = 640  # in one kernel, which bounds the C compiler's time
MAX_NESTS = 48
MAX_ROW_BYTES = 256 * 1024  # of one buffer that passes between a kernel's nests
MANY_ROWS = 4096  # so many longer rows would take gigabytes, which is worse than leaving the cache
ENOUGH_ROWS = 16  # fusing may cost parallelism only down to this


def aligned_rows(shape: Shape, at: Affine, buffer: Buffer) -> Shape:
    """The leading axes along which an access steps through equal, separate parts of its buffer."""
    left = buffer.size
    for axis, (size, stride) in enumerate(zip(shape, at.strides, strict=True)):
        if size * stride != left:
            return shape[:axis]
        left = stride
    return shape


def common_rows(a: Shape, b: Shape) -> Shape:
    """The longest leading axes that both shapes can be given, by splitting their own."""
    found: list[Size] = []
    ours, theirs = list(a[::-1]), list(b[::-1])
    while ours and theirs:
        if ours[-1] == theirs[-1]:
            found.append(ours.pop())
            theirs.pop()
            continue
        if exact_quotient(ours[-1], theirs[-1]) is not None:
            ours, theirs = theirs, ours
        if (rest := exact_quotient(theirs[-1], ours[-1])) is None or rest == 0:
            break
        found.append(ours.pop())
        theirs[-1] = rest
    return tuple(found)


def rows_of(nest: LoopNest, columns: bool = False) -> Shape:
    """The leading axes along which a nest's work can be cut: parallel ones, then reduced ones.

    With `columns`, those of a matrix product count as parallel too.
    """
    if 0 in nest.shape:
        return ()
    roles = nest.roles.replace("m", "p").replace("n", "p" if columns else "n")
    rows = nest.shape[: len(roles) - len(roles.lstrip("p").lstrip("r"))]
    for store in nest.stores:
        if store.shared:
            continue
        if store.args or (store.onto and not distinct_places(nest.shape, store.at.strides)):
            rows = common_rows(rows, aligned_rows(nest.shape, store.at, store.buffer))
    return rows


def rows_in_common(nests: Sequence[LoopNest], columns: bool = False) -> Shape:
    """The leading axes along which some nests can run a block at a time, one after another."""
    rows = reduce(common_rows, (rows_of(nest, columns) for nest in nests))
    users = Counter(buffer for nest in nests for buffer in {*nest.reads, *nest.writes})
    passed = {buffer for nest in nests for buffer in nest.writes if users[buffer] > 1}
    for nest in nests:
        for buffer in passed.intersection([*nest.reads, *nest.writes]):
            rows = common_rows(rows, _rows_for(nest, buffer))
    return rows


def distinct_places(shape: Sequence[Size], strides: Sequence[Size]) -> bool:
    """Whether it can be shown that each point has an element of its own."""
    steps = [stride if never_negative(stride) else -stride for stride in strides]
    reach: Size = 0  # how far the axes so far can move
    unit: Size = 1
    units: Size = 1  # so many of `unit` exceed `reach`
    for step, size in sorted(zip(steps, shape, strict=True), key=lambda pair: guess(pair[0])):
        count = exact_quotient(step, unit)
        # A named stride is 0 only in an empty array.
        first = reach == 0 and step != 0 and never_negative(step)
        nested = count is not None and never_negative(count - units)
        if not (first or nested or never_negative(step - reach - 1)):
            return False
        reach, unit, units = reach + step * (size - 1), step, size
    return True


def _rows_for(nest: Statement, buffer: Buffer) -> Shape:
    """The rows along which all of a nest's uses of a buffer are aligned."""
    assert isinstance(nest, LoopNest)
    if any(store.shared and store.buffer is buffer for store in nest.stores):
        return ()  # its tasks' copies are merged only after the kernel
    rows = [aligned_rows(nest.shape, at, buffer) for used, at in nest.accesses() if used is buffer]
    return min(rows, key=len)


class _State(NamedTuple):
    rows: Shape
    values: int
    loops: int
    buffers: int  # at most
    room: float  # for buffers; none if nothing may join it
    small: bool
    passed: Size = 0  # the bytes of the largest buffer that passes between its nests


def _state(device: Device, step: Statement) -> _State:
    if not isinstance(step, LoopNest):
        return _State((), 0, 0, 0, room=-1, small=False)
    values, buffers = len(step.values) + len(step.stores), len(step.reads) + len(step.writes)
    if device.stands_alone(step):
        return _State((), values, 1, buffers, room=-1, small=False)
    fixed = all(isinstance(size, int) for size in step.shape)
    small = fixed and step.points <= SMALL * (16 if step.is_product else 1)
    return _State(rows_of(step), values, bool(step.shape), buffers, device.most_buffers, small)


def _together(a: _State, b: _State, rows: Shape, links: list[Link]) -> _State | None:
    values, loops, room = a.values + b.values, a.loops + b.loops, min(a.room, b.room)
    buffers = a.buffers + b.buffers - len({buffer for _, _, buffer in links})
    if values > MAX_VALUES or loops > MAX_NESTS or buffers > room:
        return None
    return _State(rows, values, loops, buffers, room, a.small and b.small)


def _join_rows(a: _State, b: _State, links: list[Link]) -> _State | None:
    rows = common_rows(a.rows, b.rows)
    for first, second, buffer in links if rows else ():
        rows = common_rows(common_rows(rows, _rows_for(first, buffer)), _rows_for(second, buffer))
    count = guess(product(rows))
    before = [guess(product(state.rows)) for state in (a, b) if not state.small]
    if not rows or count < min([ENOUGH_ROWS, *before]):
        return None
    passed = max([a.passed, b.passed, *(buffer.nbytes for _, _, buffer in links)], key=growth)
    is_long = guess(passed) > MAX_ROW_BYTES * count and count < MANY_ROWS
    if is_long or growth(passed)[0] > growth(product(rows))[0] + 1:
        return None
    state = _together(a, b, rows, links)
    return state and state._replace(passed=passed)


def _join_small(a: _State, b: _State, links: list[Link]) -> _State | None:
    return _together(a, b, (), links) if a.small and b.small else None


def fuse_kernels(program: Program, device: Device) -> None:
    """Gather a program's nests into kernels."""
    steps = program.statements
    clusters = Clusters(steps, partial(_state, device))
    loops = [step for step in steps if isinstance(step, LoopNest) and step.shape]
    pairs = [(buffer, first, second) for first, second, buffer in clusters.links]
    pairs.sort(key=lambda pair: -guess(pair[0].nbytes))
    for _ in range(2):  # one merge may clear the way for another
        for _, first, second in pairs:
            clusters.merge(first, second, _join_rows)
        for first, second in _siblings(loops):
            clusters.merge(first, second, _join_rows)
    previous = None
    for state, members in clusters.groups():
        if state.small:
            if previous:
                clusters.merge(previous, members[0], _join_small)
            previous = members[0]
    program.statements = []
    for state, members in clusters.groups():
        if nests := [nest for nest in members if isinstance(nest, LoopNest)]:
            rows = () if state.small else state.rows
            members = [Kernel(rows, [split_into(nest, rows) for nest in nests])]
        program.statements += members


def _siblings(nests: Iterable[LoopNest]) -> list[tuple[LoopNest, LoopNest]]:
    """Pairs of nests that each go through the same large buffer by rows."""
    pairs, last = [], dict[Buffer, LoopNest]()
    for nest in nests:
        for buffer in () if nest.is_product else nest.reads:
            if guess(buffer.size) > SMALL and _rows_for(nest, buffer):
                if buffer in last:
                    pairs.append((last[buffer], nest))
                last[buffer] = nest
    return pairs


def split_into(nest: LoopNest, rows: Shape) -> LoopNest:
    """The nest with its leading axes split so that they are `rows`."""
    for axis, size in enumerate(rows):
        if nest.shape[axis] != size:
            nest = nest.split(axis, size)
    return nest
