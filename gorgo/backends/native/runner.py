"""Takes a tape through the compiler, and gives it to the runtime."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from gorgo.backends.fused_tape import FusedTape
from gorgo.backends.native.assembler import Assembly
from gorgo.backends.native.host import Host
from gorgo.backends.native.linker import c_file, link_kernels
from gorgo.backends.native.processor import Processor
from gorgo.backends.native.tiering import calls_before_compiling
from gorgo.backends.registry import Timing, expansion
from gorgo.backends.rules import wide_scatter
from gorgo.codegen.cpu.kernels import cycles_of, is_one_kernel
from gorgo.errors import BackendError, MiscompilationError
from gorgo.graph import param_lock
from gorgo.graph.dims import Dim, guess
from gorgo.graph.signature import Signature, axis_name
from gorgo.graph.tree import unflatten
from gorgo.loopir.dedup import tabulate_repeats
from gorgo.loopir.ir import Program
from gorgo.pipeline import build_program
from gorgo.tape import Tape
from gorgo_native import target, toolchain
from gorgo_native.machine import Port

RULES = [expansion("native"), wide_scatter]


def _container(structure: Any) -> Callable[[list[Any]], Any] | None:
    """What arranges the results; the runtime builds flat lists and tuples itself."""
    if structure == 0:
        return None
    if type(structure) in (list, tuple) and all(item == 0 for item in structure):
        return type(structure)
    return partial(unflatten, structure)


class NativeRunner:
    """A tape, compiled."""

    def __init__(self, tape: Tape, threads: int | None = None) -> None:
        self._portable = tape
        self._claim = param_lock.ParamLock(tape.params.values(), tape.updates, writes_last=True)
        try:
            toolchain.find_compiler()
            self._compile(tape, target.current(), threads or target.usable_cores())
        except toolchain.ToolchainError as error:
            rejected = isinstance(error, toolchain.CompilerRejected)
            kind = MiscompilationError if rejected else BackendError
            raise kind(f"the native backend cannot be used: {error}") from None

    def _compile(self, tape: Tape, processor: target.Target, threads: int) -> None:
        plan, results, copies = build_program(tape, RULES, Processor(processor))
        tabulate_repeats(plan)
        program = Assembly(tape.signature.bindings, processor)
        inputs = _input_ports(program, tape.signature, plan)
        for i, param in enumerate(tape.params.values(), len(tape.inputs)):
            program.fix(plan.arguments[i], param.storage)
        outputs = [
            Port(y.dtype.num, program.fix(buffer), [program.size(size) for size in y.shape])
            for y, buffer in zip(tape.outputs, plan.results, strict=False)
        ]
        program.add(plan)
        params = set(plan.arguments[len(tape.inputs) :])
        writers = [at for at, step in program.steps.items() if params.intersection(step.writes)]
        committed = min(writers, default=len(program.code.running))
        for old, new in copies:
            program.copy(old, new)
        host, arena_bytes = _linked_host(program, tape.signature), program.place()

        names = dict(zip(plan.arguments, [*inputs, *tape.params], strict=True))
        self._steps = program.steps
        text = partial(
            c_file, {source.text: source for source in program.sources.values()}.values()
        )
        sizes = program.code.value(arena_bytes), program.live_bytes()
        steps = list(program.steps.values())
        self.tape = FusedTape(plan, names, results, steps, is_one_kernel, text, *sizes)
        cycles = sum(map(cycles_of, plan.steps))
        self.call = program.code.function(
            inputs,
            outputs,
            arena_bytes=arena_bytes,
            scratch_bytes=program.scratch,
            cycles=program.size(cycles),
            threads=min(threads, 256),
            host=host,
            claims=param_lock.ACTIVE,
            claim=self._claim if tape.params else None,
            container=_container(tape.structure),
            committed=committed,
            warm_after=calls_before_compiling(program.owners, guess(cycles)),
        )

    def timings(self, /, *args: Any, **kwargs: Any) -> list[Timing]:
        arrays = self._portable.signature.arrays(args, kwargs)
        with self._claim.held():
            kept = {param: param.storage.copy() for param in self._portable.updates}
            try:
                nanoseconds = memoryview(self.call.timed(*arrays)).cast("q")
            finally:
                for param, value in kept.items():
                    param.storage[...] = value
        pairs = zip(self.tape, self._steps, strict=True)
        return [Timing(*fused, nanoseconds[at] / 1e9) for fused, at in pairs]


def _input_ports(program: Assembly, signature: Signature, plan: Program) -> dict[str, Port]:
    """Where the arguments go, and the checks of their named sizes."""
    for position, axis, _ in signature.named_axes:
        program.axes[axis_name(position, axis)] = program.code.register(-1)
    for name in signature.bindings:
        program.require(Dim(name))
    for position, axis, size in signature.named_axes:
        gap = size - Dim(axis_name(position, axis))
        program.require(gap)
        program.require(-gap)
    for requirement in signature.requirements:
        program.require(requirement.margin)
    ports = {}
    for position, (x, buffer) in enumerate(zip(signature.inputs, plan.arguments, strict=False)):
        sizes = [
            program.size(size)
            if isinstance(size, int)
            else ~program.axes[axis_name(position, axis)]
            for axis, size in enumerate(x.shape)
        ]
        ports[x.name] = Port(x.dtype.num, program.fix(buffer), sizes)
    return ports


def _linked_host(program: Assembly, signature: Signature) -> Host:
    """Compile the kernels and point the code at them. The host keeps them loaded."""
    addresses, libraries = link_kernels(list(program.sources.values()))
    for at, address in zip(program.sources, addresses, strict=True):
        program.code.registers[program.code.running[at][1]] = address
    sites = {at: source.sites for at, source in program.sources.items()}
    names = {name: program.size(Dim(name)) for name in signature.bindings}
    return Host(
        signature, names, program.callbacks, sites, [libraries, program.arrays, *program.owners]
    )
