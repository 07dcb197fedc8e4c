"""Runs a tape on NumPy, and tracks which elements owe their value to a NaN or an infinity.

Each bad element that an op makes gets a number, lower for earlier ones. A value's blame is an array
of its own shape that holds, for each element, the lowest number it derives from, or CLEAN. So the
least number in the results names both the first fault that matters and its element.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from gorgo.backends.faults import Fault
from gorgo.backends.numpy import BodyRunner, Interpreter, Run, Sizes, interpreters, prepare_op
from gorgo.control.custom_ops import CustomDerivative
from gorgo.errors import NonFiniteError
from gorgo.graph.dtypes import Array
from gorgo.graph.function import HigherOrderOp
from gorgo.graph.leaves import Constant
from gorgo.graph.node import MultiOutputOp, Node, Result, Type
from gorgo.ops.contraction import StrongContract
from gorgo.ops.debug_print import quietly
from gorgo.ops.elementwise import Elementwise, StopGradient, Where
from gorgo.ops.gather_scatter import Gather
from gorgo.ops.logic import IsFinite, IsInf, IsNan
from gorgo.ops.views import View
from gorgo.tape import Tape

CLEAN = np.iinfo(np.int64).max
GRADIENT = 2**62  # where the gradient pass's numbers start, wherever its ops are on the tape


class BlamedArray(NamedTuple):
    """A value and its blame, which is None if no element has any."""

    value: Array
    blame: Array | None = None

    @property
    def first(self) -> int:
        return CLEAN if self.blame is None else int(self.blame.min(initial=CLEAN))

    @property
    def numbers(self) -> Array | int:
        return CLEAN if self.blame is None else self.blame

    def with_blame(self, numbers: Array | int) -> BlamedArray:
        """The same value, with more blame."""
        if isinstance(numbers, int) and numbers == CLEAN:
            return self
        blame = np.broadcast_to(np.minimum(self.numbers, numbers), self.value.shape)
        return BlamedArray(self.value, blame if (blame != CLEAN).any() else None)


class _Ledger:
    """The faults of one call, by the number of their first element."""

    def __init__(self) -> None:
        self.faults: dict[int, Fault] = {}
        self._count = 0
        self._within: list[str] = []

    @contextmanager
    def inside(self, place: str) -> Iterator[None]:
        self._within.append(place)
        yield
        self._within.pop()

    def charge(
        self,
        y: BlamedArray,
        made: Array,
        node: Node,
        operands: Sequence[Array] = (),
        name: str = "",
    ) -> BlamedArray:
        """`y`, with the elements that `node` made bad blamed on it, unless they are blamed yet."""
        made = made & (y.numbers == CLEAN)
        if not made.any():
            return y
        start = self._count + GRADIENT * node.origin.gradient
        self._count += made.size
        self.faults[start] = Fault(node, name or node.name, operands, y.value, (*self._within,))
        return y.with_blame(np.where(made, start + np.arange(made.size).reshape(made.shape), CLEAN))

    def explain(self, number: int, reached: str) -> str:
        start = max(start for start in self.faults if start <= number)
        return self.faults[start].explain(number - start, reached)


_LEDGER: ContextVar[_Ledger] = ContextVar("ledger")


class Inspection:
    """A tape, prepared to be run for its faults alone. It changes no Param and prints nothing."""

    def __init__(self, tape: Tape) -> None:
        self._params = list(tape.params.values())
        self._leaves: dict[str, Node] = {**{x.name: x for x in tape.inputs}, **tape.params}
        self._program = Interpreter(list(self._leaves.values()), tape.results, _prepare_traced)
        self.result_names = _result_names(tape)

    def __call__(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        """The tape's results, or NonFiniteError if any is blamed."""
        values = [*arrays, *(param.storage for param in self._params)]
        token = _LEDGER.set(ledger := _Ledger())
        try:
            with quietly(), np.errstate(all="ignore"):
                leaves = [
                    ledger.charge(BlamedArray(value), np.isnan(value), node, name=name)
                    for (name, node), value in zip(self._leaves.items(), values, strict=True)
                ]
                results: list[BlamedArray] = self._program(leaves, sizes)
        finally:
            _LEDGER.reset(token)
        firsts = [y.first for y in results]
        if (number := min(firsts, default=CLEAN)) != CLEAN:
            raise NonFiniteError(ledger.explain(number, self.result_names[firsts.index(number)]))
        return [y.value for y in results]


def _result_names(tape: Tape) -> list[str]:
    """What messages call each of a tape's results."""
    names = {param: name for name, param in tape.params.items()}
    outputs = [f"output {i}" for i in range(len(tape.outputs))]
    return outputs + [f"the update of {names[param]!r}" for param in tape.updates]


def _prepare_traced(node: Node) -> Run:
    """The function that computes a node from BlamedArray values."""
    match node:
        case HigherOrderOp(opaque=True):
            return functools.partial(_opaque, prepare_op(node))
        case HigherOrderOp():
            return functools.partial(_execute, node, interpreters(node, _prepare_traced))
        case Result():
            return lambda xs, sizes: xs[0][node.index]
        case CustomDerivative():  # its other inputs are there for its derivative
            return lambda xs, sizes: xs[: node.count]
        case StopGradient():
            return lambda xs, sizes: xs[0]
    rule = _elementwise if isinstance(node, Elementwise) else _whole
    return functools.partial(rule, node, prepare_op(node))


def _values(xs: Iterable[BlamedArray]) -> list[Array]:
    return [x.value for x in xs]


def _opaque(run: Run, xs: Sequence[BlamedArray], sizes: Sizes) -> list[BlamedArray]:
    """A solver. It may try points that give NaN, and its status says whether it recovered."""
    first = min(x.first for x in xs)
    return [BlamedArray(np.asarray(y)).with_blame(first) for y in run(_values(xs), sizes)]


def _elementwise(node: Node, run: Run, xs: Sequence[BlamedArray], sizes: Sizes) -> BlamedArray:
    operands = _values(xs)
    y = BlamedArray(run(operands, sizes))
    if isinstance(node, IsNan | IsInf | IsFinite):  # these exist to be given such values
        return y
    if isinstance(node, Where) and any(x.blame is not None for x in xs):
        return y.with_blame(np.where(operands[0], xs[1].numbers, xs[2].numbers)).with_blame(
            xs[0].numbers
        )
    for x in xs:
        y = y.with_blame(x.numbers)
    if np.isfinite(y.value).all():
        return y
    inherited = np.any([np.isinf(x) for x in operands], axis=0)
    made = np.isnan(y.value) | (np.isinf(y.value) & ~inherited)
    return _LEDGER.get().charge(y, made, node, operands)


def _whole(
    node: Node, run: Run, xs: Sequence[BlamedArray], sizes: Sizes
) -> BlamedArray | list[BlamedArray]:
    """Any other op. Which of its elements read which operand's is known only if it picks them."""

    def results(arrays: Sequence[Array]) -> list[Array]:
        return run(arrays, sizes) if isinstance(node, MultiOutputOp) else [run(arrays, sizes)]

    operands = _values(xs)
    first = min((x.first for x in xs), default=CLEAN)
    found = []
    for i, value in enumerate(results(operands)):
        y, bad = BlamedArray(value), ~np.isfinite(value)
        if first != CLEAN:
            if isinstance(node, View | Gather):
                numbers = np.broadcast_to(xs[0].numbers, operands[0].shape)
                y = y.with_blame(node.evaluate([numbers, *operands[1:]], sizes))
                y = y.with_blame(min((x.first for x in xs[1:]), default=CLEAN))
            elif bad.any() or isinstance(node, StrongContract):  # whose zeros discard
                y = y.with_blame(np.where(bad, first, CLEAN))
            else:
                y = y.with_blame(first)
        elif bad.any():
            if isinstance(node, Constant):
                bad = np.isnan(value)
            elif any(np.isinf(x).any() for x in operands):
                # An infinity is this op's own if it is still there without the operands' ones.
                tamed = [np.where(np.isinf(x), x.dtype.type(1), x) for x in operands]
                bad = np.isnan(value) | (bad & np.isinf(results(tamed)[i]))
            y = _LEDGER.get().charge(y, bad, node, operands)
        found.append(y)
    return found if isinstance(node, MultiOutputOp) else found[0]


class _Stack:
    """A scan's stacked values, and their blame."""

    def __init__(self, value: Array) -> None:
        self.traced = BlamedArray(value)

    def __setitem__(self, step: int, row: BlamedArray) -> None:
        if row.blame is not None and self.traced.blame is None:
            self.traced = BlamedArray(self.traced.value, np.full(self.traced.value.shape, CLEAN))
        self.traced.value[step] = row.value
        if self.traced.blame is not None:
            self.traced.blame[step] = row.numbers


class _BlameRunner(BodyRunner):
    """Runs the bodies of one op on BlamedArray values. `decided` is the blame of its conditions."""

    def __init__(self, op: HigherOrderOp, bodies: Sequence[Run], sizes: Sizes) -> None:
        super().__init__(bodies, sizes)
        self._op, self.decided = op, CLEAN

    def run(self, body: int, values: Sequence[Any], step: int = 0) -> list[Any]:
        with _LEDGER.get().inside(self._op.locate(body, step)):
            return super().run(body, values)

    def test(self, value: BlamedArray) -> bool:
        self.decided = min(self.decided, value.first)
        return bool(value.value)

    def row(self, sequence: BlamedArray, step: int) -> BlamedArray:
        numbers = CLEAN if sequence.blame is None else sequence.blame[step, ...]
        return BlamedArray(sequence.value[step, ...]).with_blame(numbers)

    def empty(self, type_: Type) -> _Stack:
        return _Stack(super().empty(type_))


def _execute(
    op: HigherOrderOp, bodies: Sequence[Run], xs: Sequence[BlamedArray], sizes: Sizes
) -> list[BlamedArray]:
    results = op.execute(xs, runner := _BlameRunner(op, bodies, sizes))
    return [(y.traced if isinstance(y, _Stack) else y).with_blame(runner.decided) for y in results]
