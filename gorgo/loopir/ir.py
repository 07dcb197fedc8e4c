"""A plan: the steps that compute a function, over buffers that have no address yet."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from gorgo.graph.dims import Dim, Shape, Size, product
from gorgo.graph.node import Node
from gorgo.loopir.extern_kernel import ExternKernel
from gorgo.loopir.loop_nest import Buffer, LoopNest, distinct


@dataclass(eq=False)
class Kernel:
    """Nests whose leading axes are all `rows`, and that can run a few rows at a time."""

    rows: Shape
    nests: list[LoopNest]

    @property
    def all_nests(self) -> list[LoopNest]:
        return self.nests

    @property
    def reads(self) -> list[Buffer]:
        return distinct(buffer for nest in self.all_nests for buffer in nest.reads)

    @property
    def writes(self) -> list[Buffer]:
        return distinct(buffer for nest in self.all_nests for buffer in nest.writes)

    @property
    def nodes(self) -> list[Node]:
        return distinct(node for nest in self.nests for node in nest.nodes)

    @property
    def may_fail(self) -> bool:
        return any(nest.may_fail for nest in self.nests)


@dataclass(eq=False)
class Launch(Kernel):
    """A kernel cut into tasks, each of `chunk` blocks of rows.

    A block takes one index of each of `rows` but the last, and `step` of the last. Its nests are
    written in terms of the names below, and `local` buffers hold one block's or one task's data.
    """

    block: int = 1  # the most that `step` can be
    step: Size = 1
    chunk: Size = 1
    before: list[LoopNest] = field(default_factory=list)  # once for each task
    after: list[LoopNest] = field(default_factory=list)
    local: list[Buffer] = field(default_factory=list)
    cycles: Size = 0  # a rough cost of the whole
    bases: dict[Buffer, int] = field(default_factory=dict)  # offsets that its text leaves out

    @property
    def all_nests(self) -> list[LoopNest]:
        return [*self.before, *self.nests, *self.after]

    @property
    def blocks(self) -> Size:
        *outer, last = self.rows or (1,)
        return product(outer) * ((last + self.step - 1) // self.step)

    @property
    def tasks(self) -> Size:
        return (self.blocks + self.chunk - 1) // self.chunk

    @property
    def description(self) -> str:
        """How it goes through its work, in a few words."""
        over = "loops" if any(nest.shape for nest in self.nests) else "scalars"
        over = f"rows [{', '.join(map(str, self.rows))}]" if self.rows else over
        return f"kernel over {over}" + (f" in blocks of {self.block}" if self.blocks != 1 else "")


TASK, START, COUNT = Dim("@task"), Dim("@start"), Dim("@count")


def row_index(axis: int) -> Dim:
    """A block's index along one of the outer rows."""
    return Dim(f"@row{axis}")


@dataclass(eq=False)
class Call:
    """One op on whole C-ordered arrays. With no routine and no plans for bodies, NumPy runs it."""

    node: Node
    operands: list[Buffer]
    results: list[Buffer]
    extern_kernel: ExternKernel | None = None
    plans: list[Program] = field(default_factory=list)

    @property
    def reads(self) -> list[Buffer]:
        return distinct(self.operands)

    @property
    def writes(self) -> list[Buffer]:
        return self.results

    @property
    def nodes(self) -> list[Node]:
        return [self.node]

    @property
    def may_fail(self) -> bool:
        return self.extern_kernel is None  # Python may raise, and a loop may be interrupted


Step: TypeAlias = "LoopNest | Kernel | Call"


@dataclass(eq=False)
class Program:
    """Steps that read `arguments` and fill `results`. A result that is an argument is in place."""

    arguments: list[Buffer]
    steps: list[Step]
    results: list[Buffer]

    def all_steps(self) -> Iterator[Step]:
        """The steps, each followed by those of its bodies."""
        for step in self.steps:
            yield step
            for plan in step.plans if isinstance(step, Call) else ():
                yield from plan.all_steps()
