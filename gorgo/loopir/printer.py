"""A program as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from gorgo.graph.leaves import Argument
from gorgo.loopir.ir import Call, Compound, Kernel, Launch, Program, Statement
from gorgo.loopir.loop_nest import Affine, Buffer, LoopNest, Store, Value
from gorgo.ops.views import View


def describe(statement: Statement) -> str:
    """What a statement does, in a few words."""
    if not isinstance(statement, Kernel | LoopNest):
        return statement.description
    counts = Counter(node.name for node in statement.nodes if not isinstance(node, View | Argument))
    ops = " ".join(name if n == 1 else f"{name}*{n}" for name, n in counts.items()) or "Copy"
    if isinstance(statement, Launch):
        return f"{statement.description}: {ops}"
    return f"{'kernel' if isinstance(statement, Kernel) else 'loop nest'}: {ops}"


def print_program(
    program: Program,
    names: Mapping[Buffer, str] = {},
    label: Callable[[Statement], str] = describe,
    *,
    nests: bool = False,
) -> str:
    """A line for each statement. With `nests`, each kernel's loop nests follow it in full."""
    printer = _Printer(names, label, nests)
    lines = [*printer.statements(program, ""), f"return {printer.names(program.results)}"]
    for number, callee in enumerate(printer.callees):  # grows as it goes
        lines += [f"function {number}", *printer.body(callee, "    ")]
    return "\n".join(lines)


class _Printer:
    def __init__(self, names: Mapping[Buffer, str], label: Callable[[Statement], str], nests: bool):
        self._names, self._given, self._label, self._nests = dict(names), len(names), label, nests
        self.callees: list[Program] = []

    def names(self, buffers: Iterable[Buffer]) -> str:
        return ", ".join(self._name(buffer) for buffer in buffers if buffer.constant is None)

    def _name(self, buffer: Buffer) -> str:
        return self._names.setdefault(buffer, f"%{len(self._names) - self._given}")

    def body(self, program: Program, indent: str) -> Iterator[str]:
        yield f"{indent}given {self.names(program.arguments)}"
        yield from self.statements(program, indent)
        yield f"{indent}yield {self.names(program.results)}"

    def statements(self, program: Program, indent: str) -> Iterator[str]:
        for step in program.statements:
            local, label = set(step.local if isinstance(step, Launch) else ()), self._label(step)
            reads, writes = ([b for b in bs if b not in local] for bs in (step.reads, step.writes))
            if isinstance(step, Call):
                self.callees += [body for body in step.bodies if body not in self.callees]
                label += f" of function {self.callees.index(step.bodies[0])}"
            targets = ", ".join(f"{self._name(b)}: {b.dtype}[{b.size}]" for b in writes)
            yield f"{indent}{targets} = {label} ({self.names(reads)})"
            if isinstance(step, Compound) and not isinstance(step, Call):
                yield from (line for own in step.bodies for line in self.body(own, indent + "    "))
            elif self._nests and isinstance(step, Kernel | LoopNest):
                for nest in step.all_nests if isinstance(step, Kernel) else [step]:
                    yield from (f"{indent}    {line}" for line in self._nest(nest))

    def _nest(self, nest: LoopNest) -> Iterator[str]:
        axes = enumerate(zip(nest.shape, nest.roles, strict=True))
        head = ", ".join(f"{'reduced ' if r == 'r' else ''}i{i} < {n}" for i, (n, r) in axes)
        lanes = f", with i{nest.vector[0]} in {nest.vector[1]} lanes" if nest.vector else ""
        lanes += f", in a {nest.tile}" if nest.tile else ""
        yield f"for {head}{lanes}:" if head else "once:"
        yield from (f"    v{i} = {self._value(value)}" for i, value in enumerate(nest.values))
        for store in nest.stores:
            value = f"v{store.value}"
            if store.combine:
                value = f"{store.combine.across[1:]}({value}{', old' if store.onto else ''})"
            yield f"    {self._element(store.buffer, store)} = {value}"

    def _value(self, value: Value) -> str:
        args = [f"v{i}" for i in value.args]
        match value.kind:
            case "literal":
                return str(np.frombuffer(value.what, value.dtype)[0])
            case "op":
                return str(value.what).replace("{", "{0[").replace("}", "]}").format(args)
            case "load" | "prefetch":
                prefix = "" if value.kind == "load" else "prefetch "
                return prefix + self._element(value.what, value)
        parts = [*args, *([_position(value.at)] if value.at else [])]
        return f"{value.dtype if value.kind == 'cast' else value.kind}({', '.join(parts)})"

    def _element(self, buffer: Buffer, access: Value | Store) -> str:
        assert access.at is not None
        extra = (f" + {k} * v{i}" for i, k in zip(access.args, access.scales, strict=True))
        return f"{self._name(buffer)}[{_position(access.at)}{''.join(extra)}]"


def _position(at: Affine) -> str:
    terms = [str(at.offset)] if at.offset != 0 else []
    for axis, stride in enumerate(at.strides):
        factor = "" if stride == 1 else f"({stride}) * " if " " in str(stride) else f"{stride} * "
        terms += [f"{factor}i{axis}"] if stride != 0 else []
    return " + ".join(terms) or "0"
