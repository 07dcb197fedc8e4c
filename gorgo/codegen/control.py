"""C for a small loop or branch, with its body, within one kernel."""

from __future__ import annotations

from collections.abc import Callable

from gorgo.codegen.writer import Writer
from gorgo.control.cond import Cond
from gorgo.control.scan import Scan
from gorgo.control.while_loop import While
from gorgo.loopir.ir import Call, Launch, Program, Step


def write_control(
    w: Writer, call: Call, write_step: Callable[[Step], None], poll: str | None = None
) -> None:
    """Write a loop or a branch. The statement `poll` ends each turn of a loop."""

    def write_plan(plan: Program) -> None:
        placed = {*plan.arguments, *plan.results}
        for step in plan.steps:
            placed.update(step.local if isinstance(step, Launch) else ())
            for buffer in step.writes:
                if buffer not in placed:
                    placed.add(buffer)
                    w.declare(buffer)
            write_step(step)

    if isinstance(call.node, Cond):
        _write_branches(w, call, write_plan)
    else:
        _write_loop(w, call, write_plan, poll)


def _write_branches(w: Writer, call: Call, write_plan: Callable[[Program], None]) -> None:
    condition, *captured = call.operands
    for head, plan in zip((f"if ({w.operand(condition)}[0])", "else"), call.plans, strict=True):
        with w.block(head):
            for inner, outer in zip(
                [*plan.arguments, *plan.results], [*captured, *call.results], strict=True
            ):
                w.point(inner, outer)
            write_plan(plan)


def _write_loop(
    w: Writer, call: Call, write_plan: Callable[[Program], None], poll: str | None
) -> None:
    node, (plan,) = call.node, call.plans
    assert isinstance(node, Scan | While)
    count, end = node.carries, len(call.operands) - node.captures
    carries = list(zip(plan.arguments[:count], plan.results, strict=False))
    for (now, then), first in zip(carries, call.operands, strict=False):
        for buffer in dict.fromkeys((now, then)):
            w.declare(buffer)
        w.copy(now, first)
    for inner, outer in zip(plan.arguments[end:], call.operands[end:], strict=True):
        w.point(inner, outer)
    t = w.fresh("t")
    if isinstance(node, While):
        head = f"while ({w.operand(plan.arguments[0])}[0])"
    elif node.reverse:
        head = f"for (i64 {t} = {w.size(node.length)}; {t}-- > 0;)"
    else:
        head = f"for (i64 {t} = 0; {t} < {w.size(node.length)}; {t}++)"
    with w.block(head):
        sliced = [*plan.arguments[count:end], *plan.results[count:]]
        for inner, outer in zip(
            sliced, [*call.operands[count:end], *call.results[count:]], strict=True
        ):
            w.point(inner, outer, f"{t} * {w.size(inner.size)}")
        write_plan(plan)
        for now, then in carries:
            if now is not then:
                w.copy(now, then)
        if poll:
            w.line(poll)
    for (now, _), last in zip(carries, call.results, strict=False):
        w.copy(last, now)
