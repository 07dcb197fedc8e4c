"""A plan as code for the tape loop: sizes and addresses become registers, steps instructions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import reduce
from itertools import accumulate
from typing import SupportsIndex

from gorgo.backends.native.host import Callback
from gorgo.backends.numpy import prepare_op
from gorgo.codegen.cpu.kernels import cycles_of, is_one_kernel, source_of, tasks_of
from gorgo.codegen.writer import ALIGNMENT, Address, Source, padded
from gorgo.control.cond import Cond
from gorgo.control.scan import Scan
from gorgo.control.while_loop import While
from gorgo.graph.dims import Factor, Positive, Size, guess
from gorgo.graph.dtypes import Array
from gorgo.loopir.ir import Call, Launch, Program, Step
from gorgo.loopir.loop_nest import Buffer
from gorgo.loopir.memory import assign_offsets
from gorgo_native.machine import Assembler, Op
from gorgo_native.target import Target


class Assembly:
    """The instructions for a plan. Buffers that are not `fixed` beforehand go in the arena."""

    def __init__(self, bindings: Mapping[str, Size], target: Target) -> None:
        self.code = Assembler()
        self.steps: dict[int, Step] = {}  # by the place of their instruction
        self.sources: dict[int, Source] = {}
        self.callbacks: dict[int, Callback] = {}
        self.axes: dict[str, int] = {}  # the registers that hold arguments' named sizes
        self.arrays: dict[int, Array] = {}  # by the register that holds the address
        self.owners: list[SupportsIndex] = []  # of the memory at symbols' addresses
        self._bindings, self._target = bindings, target
        self._sizes: dict[Size, int] = {}
        self._addresses: dict[Buffer, int] = {}
        self._homes: dict[Buffer, Buffer] = {}  # for a body's buffer that is an outer one
        self.lives: dict[Buffer, tuple[int, int]] = {}
        self.scratch = self.code.constant(ALIGNMENT)

    def size(self, size: Size) -> int:
        """The register that holds a size."""
        code = self.code
        if isinstance(size, int):
            return code.constant(min(size, 2**63 - 1))
        if size not in self._sizes:
            terms = [
                self._folded(
                    Op.MULTIPLY,
                    [
                        *map(self._factor, factors),
                        *[self.size(weight)] * (weight != 1 or not factors),
                    ],
                )
                for factors, weight in size.terms.items()
            ]
            self._sizes[size] = self._folded(Op.ADD, terms)
        return self._sizes[size]

    def _folded(self, op: Op, registers: Iterable[int]) -> int:
        return reduce(lambda a, b: self.code.sized(op, a, b), registers)

    def _factor(self, factor: Factor) -> int:
        if isinstance(factor, str):
            return self.axes[factor] if factor in self.axes else self.size(self._bindings[factor])
        if isinstance(factor, Positive):
            return self.code.sized(Op.MAXIMUM, self.size(factor.of), self.size(0))
        return self.code.sized(Op.DIVIDE, self.size(factor.top), self.size(factor.bottom))

    def require(self, margin: Size) -> None:
        """Refuse calls in which a size is negative."""
        self.code.sizing.append([Op.REQUIRE, self.size(margin), 0, 0, 0])

    def fix(self, buffer: Buffer, array: Array | None = None) -> int:
        """The register of a buffer outside the arena: an array's, or one that is set as it runs."""
        address = 0 if array is None else array.__array_interface__["data"][0]
        self._addresses[buffer] = register = self.code.register(address)
        if array is not None:
            self.arrays[register] = array
        return register

    def address(self, buffer: Buffer) -> int:
        """The register that holds a buffer's address. The buffer is alive at this instruction."""
        buffer, now = self._homes.get(buffer, buffer), len(self.code.running)
        if buffer not in self._addresses:
            self.fix(buffer, buffer.constant)
            if buffer.constant is None:
                self.lives[buffer] = (now, now)
        if buffer in self.lives:
            self.lives[buffer] = (self.lives[buffer][0], now)
        return self._addresses[buffer]

    def copy(self, target: Buffer, source: Buffer) -> None:
        if target is not source:
            self.code.emit(
                Op.COPY, self.address(target), self.address(source), self.size(source.nbytes)
            )

    def add(self, plan: Program) -> None:
        """Add a plan's steps to the running code."""
        for step in plan.steps:
            if is_one_kernel(step):
                self._kernel(step)
                continue
            assert isinstance(step, Call)
            if isinstance(step.node, Cond):
                self._branches(step)
            elif isinstance(step.node, Scan | While):
                self._loop(step, step.node)
            else:
                at, node = len(self.code.running), step.node
                registers = ([*map(self.address, part)] for part in (step.operands, step.results))
                self.callbacks[at] = Callback(node, prepare_op(node), *registers)
                self.steps[self.code.emit(Op.HOST, target=at)] = step

    def _touch(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            self.address(buffer)

    def _kernel(self, step: Step) -> None:
        code, source = self.code, source_of(step, self._target.vector_bytes, self._target.registers)
        first = len(code.operands)
        for operand in source.operands:
            if isinstance(operand, Buffer):
                code.operands.append(self.address(operand))
            elif not isinstance(operand, Address):
                code.operands.append(self.size(operand))
            elif isinstance(symbol := operand.value, int):
                code.operands.append(self.size(symbol))
            else:
                self.owners.append(symbol.resolve(*symbol.args))
                code.operands.append(self.size(self.owners[-1].__index__()))
        self.scratch = self._folded(Op.MAXIMUM, [self.scratch, *map(self.size, source.scratch)])
        tasks, cycles = self._tasks(step), self.size(cycles_of(step))
        at = code.emit(Op.KERNEL, code.register(), tasks, cycles, first)
        self.steps[at], self.sources[at] = step, source

    def _tasks(self, step: Step) -> int:
        """A kernel has no tasks if it writes nothing, however many empty rows there are."""
        tasks = self.size(tasks_of(step))
        local = step.local if isinstance(step, Launch) else ()
        sizes = [buffer.size for buffer in step.writes if buffer not in local]
        if step.may_fail or any(isinstance(size, int) and size for size in sizes):
            return tasks
        most = self._folded(Op.MAXIMUM, map(self.size, [0, *sizes]))
        return self.code.sized(Op.MULTIPLY, tasks, self.code.sized(Op.DIVIDE, most, most))  # 0/0=0

    def _share(self, inner: Iterable[Buffer], outer: Iterable[Buffer]) -> None:
        for own, other in zip(inner, outer, strict=True):
            self._homes[own] = self._homes.get(other, other)

    def _branches(self, call: Call) -> None:
        code, (condition, *captured) = self.code, call.operands
        self._touch(call.results)
        code.emit(Op.LOAD, flag := code.register(), self.address(condition))
        jump = code.emit(Op.SKIP, flag)
        for plan in call.plans:
            self._share([*plan.arguments, *plan.results], [*captured, *call.results])
            self.add(plan)
            jump, earlier = code.emit(Op.SKIP, self.size(0)), jump
            code.land(earlier)
        code.land(jump)
        self._touch([*captured, *call.results])

    def _loop(self, call: Call, node: Scan | While) -> None:
        code, (plan,) = self.code, call.plans
        count, end = node.carries, len(call.operands) - node.captures
        carries = list(zip(plan.arguments[:count], plan.results, strict=False))
        lasting = [
            *call.operands[count:],
            *call.results[count:],
            *(b for pair in carries for b in pair),
        ]
        self._touch(lasting)
        self._share(plan.arguments[end:], call.operands[end:])
        for (now, _), first in zip(carries, call.operands, strict=False):
            self.copy(now, first)
        # Carries swap addresses, so they use registers of their own, which each run sets afresh.
        moving: dict[Buffer, Buffer] = {}
        for now, then in carries:
            moving |= {} if now is then else {now: now, then: then}
        slices = dict(
            zip(
                [*plan.arguments[count:end], *plan.results[count:]],
                [*call.operands[count:end], *call.results[count:]],
                strict=True,
            )
        )
        left, backwards = code.register(), isinstance(node, Scan) and node.reverse
        for inner, outer in (moving | slices).items():
            start = self.address(outer)
            skipped = outer.nbytes - inner.nbytes if backwards else 0
            self._homes[inner] = cursor = Buffer(inner.dtype, inner.size)
            code.emit(Op.ADD, self.fix(cursor), start, self.size(skipped))
        if isinstance(node, Scan):
            code.emit(Op.ADD, left, self.size(node.length), self.size(0))
        top = len(code.running)
        if isinstance(node, While):
            code.emit(Op.LOAD, left, self.address(plan.arguments[0]))
        leave = code.emit(Op.SKIP, left)
        self.add(plan)
        for now, then in carries:
            if now is not then:
                code.emit(Op.SWAP, self.address(now), self.address(then))
        for inner in slices:
            cursor_register = self.address(inner)
            code.emit(
                Op.ADD,
                cursor_register,
                cursor_register,
                self.size(inner.nbytes * (-1 if backwards else 1)),
            )
        code.emit(Op.ADD, left, left, self.size(-1))
        code.emit(Op.REPEAT, self.size(10 + sum(map(cycles_of, plan.steps))), target=top)
        code.land(leave)
        for (now, _), last in zip(carries, call.results, strict=False):
            self.copy(last, now)
        for inner in moving:
            del self._homes[inner]
        self._touch(lasting)

    def live_bytes(self) -> int | None:
        """The most that the arena's buffers hold at once, unless that depends on named sizes."""
        changes: list[Size] = [0] * (len(self.code.running) + 2)
        for buffer, (first, last) in self.lives.items():
            changes[first] += buffer.nbytes
            changes[last + 1] -= buffer.nbytes
        totals = list(accumulate(changes))
        return max(map(int, totals)) if all(isinstance(n, int) for n in totals) else None

    def place(self) -> int:
        """Lay out the arena, once all the code is there. Returns the register of its size."""
        code, ends = self.code, dict[Buffer, int]()
        sizes = {buffer: guess(padded(buffer.nbytes)) for buffer in self.lives}
        for buffer, below in assign_offsets(self.lives, sizes).items():
            start = self._folded(Op.MAXIMUM, [ends[other] for other in below] or [self.size(0)])
            ends[buffer] = code.sized(Op.ADD, start, self.size(padded(buffer.nbytes)))
            code.placing.append([Op.ADD, self._addresses[buffer], code.arena, start, 0])
        return self._folded(Op.MAXIMUM, [self.size(0), *ends.values()])
