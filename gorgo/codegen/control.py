"""C for a loop, a branch or a call, with its bodies, within one kernel."""

from __future__ import annotations

from collections.abc import Callable

from gorgo.codegen.writer import Writer
from gorgo.loopir.ir import Compound, If, Launch, Loop, Program, Statement


def write_compound(
    w: Writer,
    statement: Compound,
    write_statement: Callable[[Statement], None],
    poll: str | None = None,
    span: tuple[str, str] | None = None,
) -> None:
    """Write a compound statement. A loop runs the steps in `span`, and ends each with `poll`."""

    def bind(body: Program) -> None:
        for inner, outer in statement.bindings(body):
            w.point(inner, outer)

    def write_body(body: Program) -> None:
        placed = {*body.arguments, *body.results}
        for step in body.statements:
            placed.update(step.local if isinstance(step, Launch) else ())
            for buffer in step.writes:
                if buffer not in placed:
                    placed.add(buffer)
                    w.declare(buffer)
            write_statement(step)

    if not isinstance(statement, Loop):
        is_if = isinstance(statement, If)
        heads = [f"if ({w.operand(statement.operands[0])}[0])", "else"] if is_if else [""]
        for head, body in zip(heads, statement.bodies, strict=True):
            with w.block(head):
                bind(body)
                write_body(body)
        return
    for carry in statement.carries:
        for buffer in dict.fromkeys((carry.now, carry.next)):
            w.declare(buffer)
        w.copy(carry.now, carry.first)
    bind(statement.body)
    t = w.fresh("t")
    if statement.length is None:
        head = f"while ({w.operand(statement.body.arguments[0])}[0])"
    else:
        begin, end = span or ("0", w.size(statement.length))
        forwards = f"for (i64 {t} = {begin}; {t} < {end}; {t}++)"
        head = f"for (i64 {t} = {end}; {t}-- > {begin};)" if statement.reverse else forwards
    with w.block(head):
        for inner, outer in statement.slices:
            w.point(inner, outer, f"{t} * {w.size(inner.size)}")
        write_body(statement.body)
        for carry in statement.carries:
            if carry.now is not carry.next:
                w.copy(carry.now, carry.next)
        if poll:
            w.line(poll)
    for carry in statement.carries:
        w.copy(carry.last, carry.now)
