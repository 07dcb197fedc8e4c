"""The NumPy backend, which defines what a tape means."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from gorgo.backends.registry import Timing, kernel, kernel_for
from gorgo.control.cond import Cond
from gorgo.control.scan import Scan
from gorgo.control.while_loop import While
from gorgo.errors import GraphError, IndexingError, ShapeError
from gorgo.graph.dims import names_in, substitute
from gorgo.graph.dtypes import BOOL, Array
from gorgo.graph.function import Function, all_nodes, arguments_like
from gorgo.graph.leaves import SizeValue
from gorgo.graph.node import Composite, MultiOutputOp, Node, Type
from gorgo.graph.origins import OriginScope
from gorgo.graph.param_lock import ParamLock, overwrite, run_paused
from gorgo.graph.tree import unflatten
from gorgo.tape import Tape, instructions_for

Sizes = Mapping[str, int]
Run = Callable[[Sequence[Any], Sizes], Any]


def prepare_op(node: Node) -> Run:
    """The function that computes a node from its inputs' values and the named sizes."""
    run: Run | None = kernel_for(node, "numpy")
    assert run is not None
    return run if type(node).__module__.startswith("gorgo.") else partial(run_paused, run)


class Interpreter:
    """Instructions that run one by one. Each value is freed after its last use."""

    def __init__(
        self,
        arguments: Sequence[Node],
        outputs: Iterable[Node],
        prepare: Callable[[Node], Run] = prepare_op,
    ) -> None:
        outputs = list(outputs)
        instructions = instructions_for(arguments, outputs)
        slot = {op: i for i, (op, _) in enumerate(instructions)}
        self._outputs = [slot[y] for y in outputs]
        self._steps: list[tuple[Node, Run, tuple[int, ...], set[int]]] = []
        needed = set(self._outputs)
        for op, slots in reversed(instructions[len(arguments) :]):
            self._steps.append((op, prepare(op), slots, set(slots) - needed))
            needed.update(slots)
        self._steps.reverse()

    def __call__(self, arrays: Sequence[Any], sizes: Sizes) -> list[Any]:
        values = list(arrays)
        for _, run, slots, finished in self._steps:
            values.append(run([values[slot] for slot in slots], sizes))
            for slot in finished:
                values[slot] = None
        return [values[slot] for slot in self._outputs]


def _program(body: Function) -> Interpreter:
    return Interpreter(body.arguments, body.outputs)


def _concrete(shape: Iterable[Any], sizes: Sizes) -> tuple[int, ...]:
    return tuple(int(substitute(size, sizes)) for size in shape)


@kernel(Node, "numpy")
def _by_definition(node: Node) -> Run:
    types = node.types if isinstance(node, MultiOutputOp) else (node.type,)
    trusted = type(node).__module__.startswith("gorgo.")

    def run(arrays: Sequence[Any], sizes: Sizes) -> Any:
        try:
            result = node.evaluate(arrays, sizes)
        except IndexingError as error:
            raise IndexingError(f"indexing at {node.origin}: {error}") from None
        results = result if isinstance(node, MultiOutputOp) else (result,)
        values = [np.asarray(y, type_.dtype) for y, type_ in zip(results, types, strict=True)]
        for value, type_ in () if trusted else zip(values, types, strict=True):
            if value.shape != _concrete(type_.shape, sizes):
                raise GraphError(f"{node.name}.numpy gave shape {value.shape}, not {type_.shape}.")
        return values if isinstance(node, MultiOutputOp) else values[0]

    return run


@kernel(Composite, "numpy")
def _by_expansion(node: Composite) -> Run:
    arguments = arguments_like(node.inputs)
    with OriginScope(node.origin):
        program = Interpreter(arguments, [node.with_inputs(arguments).expand()])
    return lambda arrays, sizes: program(arrays, sizes)[0]


def run_scan(node: Scan, body: Run, arrays: Sequence[Any], sizes: Sizes) -> list[Array]:
    count, end = node.carries, node.carries + node.sequences
    carry, steps = list(arrays[:count]), range(int(substitute(node.length, sizes)))
    stacks = [np.empty(_concrete(shape, sizes), dtype) for shape, dtype in node.types[count:]]
    for t in reversed(steps) if node.reverse else steps:
        outputs = body([*carry, *(x[t, ...] for x in arrays[count:end]), *arrays[end:]], sizes)
        carry = outputs[:count]
        for stack, y in zip(stacks, outputs[count:], strict=True):
            stack[t] = y
    return [*carry, *stacks]


def run_while(node: While, body: Run, arrays: Sequence[Any], sizes: Sizes) -> list[Array]:
    carry = list(arrays[: node.carries])
    while carry[0]:
        carry = body([*carry, *arrays[node.carries :]], sizes)
    return carry


@kernel(Scan, "numpy")
def _scan(node: Scan) -> Run:
    return partial(run_scan, node, _program(node.body))


@kernel(While, "numpy")
def _while(node: While) -> Run:
    return partial(run_while, node, _program(node.body))


@kernel(Cond, "numpy")
def _cond(node: Cond) -> Run:
    then, otherwise = map(_program, node.bodies)
    return lambda arrays, sizes: (then if arrays[0] else otherwise)(arrays[1:], sizes)


class NumpyRunner:
    """Runs the portable tape as it is."""

    def __init__(self, tape: Tape, threads: int | None = None) -> None:
        self.tape = tape
        self._program = Interpreter(tape.inputs, tape.results)
        self._claim = ParamLock(tape.params.values(), tape.updates, writes_last=True)
        self._accepted: Sizes = {}

    @cached_property
    def _named_types(self) -> set[Type]:
        """The types that depend on named sizes. A size used as a number counts as a length."""
        nodes = all_nodes(self.tape.results)
        types = {Type((x.of,), BOOL) if isinstance(x, SizeValue) else x.type for x in nodes}
        return {type_ for type_ in types if names_in(type_.shape)}

    def _refuse_overflow(self, sizes: Sizes) -> None:
        for shape, dtype in self._named_types if sizes != self._accepted else ():
            if abs(math.prod(filter(None, _concrete(shape, sizes)))) * dtype.itemsize >= 2**63:
                raise ShapeError(
                    f"this function's arrays are too large for any memory where {sizes}."
                )
        self._accepted = sizes

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        tape = self.tape
        arrays = tape.signature.arrays(args, kwargs)
        sizes = tape.signature.sizes(arrays)
        self._refuse_overflow(sizes)
        with self._claim.held(), np.errstate(all="ignore"):
            # Copied, since a result may be a view of an argument, a Param or a constant.
            results = [np.array(y, order="C") for y in self._program(arrays, sizes)]
            overwrite([param.storage for param in tape.updates], results[len(tape.outputs) :])
        return unflatten(tape.structure, (y if y.ndim else y[()] for y in results))

    def timings(self, /, *args: Any, **kwargs: Any) -> list[Timing]:
        found: list[Timing] = []

        def timed(node: Node) -> Run:
            run = prepare_op(node)

            def measured(arrays: Sequence[Any], sizes: Sizes) -> Any:
                start = time.perf_counter()
                value = run(arrays, sizes)
                found.append(Timing(repr(node)[1:-1], [node], time.perf_counter() - start))
                return value

            return measured if node.inputs else run

        arrays = self.tape.signature.arrays(args, kwargs)
        with self._claim.held(), np.errstate(all="ignore"):
            program = Interpreter(self.tape.inputs, self.tape.results, timed)
            program(arrays, self.tape.signature.sizes(arrays))
        return found
