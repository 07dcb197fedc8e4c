"""The fused tape, for reading."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gorgo.graph.function import all_nodes
from gorgo.graph.node import Node
from gorgo.loopir.ir import Call, Launch, Program, Step
from gorgo.loopir.loop_nest import Buffer, distinct
from gorgo.loopir.scalar_blocks import ScalarBlock
from gorgo.ops.views import View


class Fused(NamedTuple):
    """One instruction of a fused tape, and the ops whose work it does."""

    label: str
    nodes: Sequence[Node]


def _described(step: Step, one_kernel: bool) -> Fused:
    if isinstance(step, Launch):
        counts = Counter(node.name for node in step.nodes if not isinstance(node, View))
        ops = " ".join(name if n == 1 else f"{name}*{n}" for name, n in counts.items()) or "Copy"
        return Fused(f"{step.description}: {ops}", step.nodes)
    assert isinstance(step, Call)
    if step.plans and one_kernel:
        return Fused(
            f"{step.node.name} as C code",
            [step.node, *all_nodes(y for body in step.node.attrs["bodies"] for y in body.outputs)],
        )
    if isinstance(step.node, ScalarBlock):
        return Fused(step.node.name, [step.node, *step.node.sources])
    how = (
        "as a sub-tape"
        if step.plans
        else "by a C routine"
        if step.extern_kernel
        else "by a call back into NumPy"
    )
    return Fused(f"{step.node.name} {how}", [step.node])


@dataclass(frozen=True, repr=False)
class FusedTape:
    """What a compiling backend runs. `print` shows it, and `c` is its kernels' text."""

    plan: Program
    names: Mapping[Buffer, str]
    results: list[Node]
    steps: Sequence[Step]
    is_one_kernel: Callable[[Step], bool]
    text: Callable[[], str]
    arena_bytes: int | None  # None if it depends on named sizes
    live_bytes: int | None  # the most that is in use in the arena at once
    device: str | None = None  # the name of a GPU

    @property
    def c(self) -> str:
        return self.text()

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Fused]:
        return map(self._fused, self.steps)

    def _fused(self, step: Step) -> Fused:
        label, nodes = _described(step, self.is_one_kernel(step))
        on_host = self.device and isinstance(step, Call) and not step.plans
        return Fused(f"{label} on the host" if on_host else label, nodes)

    def __repr__(self) -> str:
        names = dict(self.names)

        def listed(buffers: Sequence[Buffer]) -> str:
            shown = (b for b in buffers if b.constant is None)
            return ", ".join(names.setdefault(b, f"%{len(names) - len(self.names)}") for b in shown)

        def lines(plan: Program, indent: str) -> Iterator[str]:
            for step in plan.steps:
                local = set(step.local if isinstance(step, Launch) else ())
                reads, writes = (
                    [b for b in used if b not in local] for used in (step.reads, step.writes)
                )
                sizes = ", ".join(f"{listed([b])}: {b.dtype}[{b.size}]" for b in writes)
                yield f"{indent}{sizes} = {self._fused(step).label} ({listed(distinct(reads))})"
                for body in step.plans if isinstance(step, Call) else ():
                    yield f"{indent}    given {listed(body.arguments)}"
                    yield from lines(body, indent + "    ")
                    yield f"{indent}    yield {listed(body.results)}"

        head = [f"on {self.device}"] if self.device else []
        body = list(lines(self.plan, ""))
        return "\n".join([*head, *body, f"return {listed(self.plan.results)}"])
