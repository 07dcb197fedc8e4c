"""The fused tape, for reading."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gorgo.backends.native.linking import c_file
from gorgo.codegen.kernels import is_one_kernel
from gorgo.codegen.writer import Source
from gorgo.compiler.nests import Buffer, distinct
from gorgo.compiler.steps import Call, Launch, Plan, Step
from gorgo.graph.bodies import all_nodes
from gorgo.graph.node import Node
from gorgo.ops.views import View


class Fused(NamedTuple):
    """One instruction of a fused tape, and the ops whose work it does."""

    label: str
    nodes: Sequence[Node]


def described(step: Step) -> Fused:
    """A step in a few words."""
    if isinstance(step, Launch):
        counts = Counter(node.name for node in step.nodes if not isinstance(node, View))
        ops = " ".join(name if n == 1 else f"{name}*{n}" for name, n in counts.items()) or "Copy"
        shape = max((nest for nest in step.nests), key=lambda nest: nest.points).shape
        over = (
            f"rows [{', '.join(map(str, step.rows))}]"
            if step.rows
            else "loops"
            if shape
            else "scalars"
        )
        tasks = f" in blocks of {step.block}" * (step.blocks != 1)
        return Fused(f"kernel over {over}{tasks}: {ops}", step.nodes)
    assert isinstance(step, Call)
    if step.plans and is_one_kernel(step):
        return Fused(
            f"{step.node.name} as C code",
            [step.node, *all_nodes(y for body in step.node.attrs["bodies"] for y in body.outputs)],
        )
    how = (
        "as a sub-tape"
        if step.plans
        else "by a C routine"
        if step.routine
        else "by a call back into NumPy"
    )
    return Fused(f"{step.node.name} {how}", [step.node])


@dataclass(frozen=True, repr=False)
class FusedTape:
    """What the native backend runs. `print` shows it, and `c` is its kernels' text."""

    plan: Plan
    names: Mapping[Buffer, str]
    results: list[Node]
    sources: Sequence[Source]
    steps: Sequence[Step]
    arena_bytes: int | None  # None if it depends on named sizes
    live_bytes: int | None  # the most that is in use in the arena at once

    @property
    def c(self) -> str:
        return c_file({source.text: source for source in self.sources}.values())

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Fused]:
        return map(described, self.steps)

    def __repr__(self) -> str:
        names = dict(self.names)

        def listed(buffers: Sequence[Buffer]) -> str:
            shown = (b for b in buffers if b.constant is None)
            return ", ".join(names.setdefault(b, f"%{len(names) - len(self.names)}") for b in shown)

        def lines(plan: Plan, indent: str) -> Iterator[str]:
            for step in plan.steps:
                local = set(step.local if isinstance(step, Launch) else ())
                reads, writes = (
                    [b for b in used if b not in local] for used in (step.reads, step.writes)
                )
                sizes = ", ".join(f"{listed([b])}: {b.dtype}[{b.size}]" for b in writes)
                yield f"{indent}{sizes} = {described(step).label} ({listed(distinct(reads))})"
                for body in step.plans if isinstance(step, Call) else ():
                    yield f"{indent}    given {listed(body.arguments)}"
                    yield from lines(body, indent + "    ")
                    yield f"{indent}    yield {listed(body.results)}"

        body = list(lines(self.plan, ""))
        return "\n".join([*body, f"return {listed(self.plan.results)}"])
