"""The invariants of a program. A failure is gorgo's own mistake, so it is an AssertionError."""

from __future__ import annotations

from gorgo.graph.dims import never_negative
from gorgo.loopir.ir import Compound, Copy, Kernel, Launch, Loop, Program
from gorgo.loopir.loop_nest import Buffer, LoopNest
from gorgo.loopir.printer import describe


def verify_program(program: Program) -> None:
    """Check a program and its bodies."""
    for own in program.programs():
        writable = {own.arguments[i] for i in own.updates.values()}
        read_only, defined = set(own.arguments) - writable, set(own.arguments)
        for statement in own.statements:
            where = describe(statement)
            parts = statement.all_nests if isinstance(statement, Kernel) else [statement]
            for part in parts:
                for buffer in part.reads:
                    known = buffer in defined or buffer.constant is not None or buffer.size == 0
                    assert known, f"{where} reads a buffer that nothing has written"
                for buffer in part.writes:
                    assert buffer not in read_only, f"{where} writes a read-only argument"
                    assert buffer.constant is None, f"{where} writes a constant"
                defined.update(part.writes)
                if isinstance(part, LoopNest):
                    _verify_nest(part, where, bounded=not isinstance(statement, Launch))
            if isinstance(statement, Copy):
                _verify_alike(statement.source, statement.target, where)
            elif isinstance(statement, Compound):
                _verify_compound(statement, where)
        assert all(y in defined or y.size == 0 for y in own.results), "a result is never written"
        assert len(set(own.results)) == len(own.results), "two results share a buffer"


def _verify_alike(a: Buffer, b: Buffer, where: str) -> None:
    gap = a.size - b.size  # named sizes may agree only at a call
    assert a.dtype == b.dtype and (not isinstance(gap, int) or not gap), f"{where} mixes types"


def _verify_compound(statement: Compound, where: str) -> None:
    for body in statement.bodies:
        bindings = statement.bindings(body)
        assert len(dict(bindings)) == len(bindings), f"{where} binds a buffer twice"
        for inner, outer in bindings:
            _verify_alike(inner, outer, where)
    if isinstance(statement, Loop):
        for first, *others in statement.carries:
            for other in others:
                _verify_alike(first, other, where)
        for inner, outer in statement.slices:
            assert statement.length is not None, f"{where} has a sequence but no length"
            _verify_alike(Buffer(inner.dtype, inner.size * statement.length), outer, where)


def _verify_nest(nest: LoopNest, where: str, bounded: bool) -> None:
    assert len(nest.roles) == len(nest.shape), f"{where} has an axis with no role"
    for position, value in enumerate(nest.values):
        assert all(i < position for i in value.args), f"{where} uses a value before it is computed"
    for store in nest.stores:
        assert nest.values[store.value].dtype == store.buffer.dtype, f"{where} stores another dtype"
    for buffer, at in nest.accesses():
        assert len(at.strides) == len(nest.shape), f"{where} has an index with the wrong axes"
        if buffer and bounded and all(isinstance(n, int) and n for n in nest.shape):
            steps = [stride * (n - 1) for stride, n in zip(at.strides, nest.shape, strict=True)]
            highest = at.offset + sum(step for step in steps if never_negative(step))
            outside = isinstance(highest - buffer.size, int) and int(highest - buffer.size) >= 0
            assert not outside or buffer.size == 0, f"{where} goes past the end of a buffer"
