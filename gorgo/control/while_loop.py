"""A loop that runs for as long as a condition holds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence, Set
from typing import TYPE_CHECKING, Any

from gorgo.autodiff.activity import Context
from gorgo.autodiff.derivatives import NoReverseMode
from gorgo.autodiff.forward import push_forward
from gorgo.autodiff.masks import Masked
from gorgo.autodiff.vmap import with_batch
from gorgo.control.carries import (
    live_positions,
    or_zeros,
    pick,
    reachable_arguments,
    restrict,
    spread,
    trace_carry,
    without_effects,
)
from gorgo.control.cond import as_condition, batch_function, select_items
from gorgo.control.mask_layouts import CarriedMasks, pack, unpack
from gorgo.graph.dtypes import BOOL, INDEX
from gorgo.graph.function import Function, HigherOrderOp, Trace, arguments_like
from gorgo.graph.leaves import Argument, Constant
from gorgo.graph.node import Node, Requirement, Type
from gorgo.graph.trace_context import iteration_scope
from gorgo.graph.traversal import bind_arguments
from gorgo.graph.tree import unflatten
from gorgo.ops.moving_average import guard_scope, moves_statistics

if TYPE_CHECKING:
    from gorgo.ops.operands import Operand


class While(HigherOrderOp):
    """Runs a body for as long as the first carry is true.

    The inputs are the first carries and the captured values; the body gives the next carries.
    """

    def __init__(self, *inputs: Node, bodies: tuple[Function, ...]) -> None:
        super().__init__(inputs, [y.type for y in bodies[0].outputs], bodies=bodies)

    def verify(self) -> Iterable[Requirement]:
        (body,), arguments = self.bodies, [x.type for x in self.inputs]
        self.insist(self.types[:1] == (Type((), BOOL),), "its condition is not one bool")
        body.verify(self, arguments, arguments[: self.carries])
        return ()

    @property
    def body(self) -> Function:
        return self.bodies[0]

    @property
    def carries(self) -> int:
        return len(self.types)

    @property
    def captures(self) -> int:
        return len(self.inputs) - self.carries

    def prune(self, used: Set[int]) -> tuple[HigherOrderOp, dict[int, int]]:
        arguments, outputs = live_positions(self.body, self.carries, {0, *used})
        new = self.replace(pick(self.inputs, arguments), [restrict(self.body, arguments, outputs)])
        return new, {old: i for i, old in enumerate(outputs)}

    def _derived(self, step: Callable[[list[Node]], list[Node]], first: list[Node]) -> list[Node]:
        """A derivative's loop, which runs this one's body again.

        An idle carry keeps this loop in the graph if it moves statistics, so that its steps count,
        and not those of each column of a Jacobian.
        """
        idle, end = self.results[:1] if moves_statistics([self]) else (), len(first)
        return _loop(lambda carry: [*step(carry[:end]), *carry[end:]], [*first, *idle])[:end]

    def cotangents(
        self, given: Sequence[Masked | None], wanted: Sequence[bool], context: Context
    ) -> list[Masked | None]:
        active = (i for i, flag in enumerate(wanted) if flag)
        if all(
            given[i] is None
            for i in reachable_arguments(self.body, self.carries, active, slopes=True)
            if i < self.carries
        ):
            return [None] * len(self.inputs)
        raise NoReverseMode(
            f"while_loop (at {self.origin}) has no reverse-mode gradient, as its length is not "
            "known beforehand. Use scan with a fixed length, or jvp or jacobian."
        )

    def tangents(self, given: Sequence[Masked | None], context: Context) -> list[Masked | None]:
        count = self.carries
        seeded = (i for i, tangent in enumerate(given) if tangent is not None)
        moving = sorted(reachable_arguments(self.body, count, seeded, slopes=True))
        carried = [i for i in moving if i < count]
        known = [or_zeros(given[i], self.inputs[i].type).applied() for i in moving]
        first, outer = known[: len(carried)], known[len(carried) :]
        masks = CarriedMasks(first)

        def step(carry: list[Node]) -> list[Node]:
            arguments = [*carry[:count], *arguments_like(self.inputs[count:])]
            outputs = without_effects(self.body)(*arguments)
            tangents = unpack(iter(carry[count:]), masks.layouts) + outer
            seeds = dict(zip(pick(arguments, moving), tangents, strict=True))
            found = push_forward(
                pick(outputs, carried),
                seeds,
                context.given(arguments[count:], self.inputs[count:]),
            )
            new = list(map(or_zeros, found, pick(self.types, carried)))
            outputs += masks.next_carry(new, carry[count:])
            return bind_arguments(outputs, arguments[count:], self.inputs[count:])

        results = masks.settled(
            lambda: self._derived(step, [*self.inputs[:count], *pack(first, masks.layouts)])
        )
        return spread(count, carried, unpack(iter(results[count:]), masks.layouts))

    def batch_results(
        self, inputs: Sequence[Node], mapped: Sequence[bool]
    ) -> tuple[list[Node], list[bool]]:
        count, size = self.carries, inputs[list(mapped).index(True)].shape[0]

        def step(carry: list[Node]) -> list[Node]:
            old, flags = carry[1:], [True] * count + list(mapped[count:])
            outputs = batch_function(self.body, [*old, *inputs[count:]], flags, size)
            new = [select_items(old[0], a, b) for a, b in zip(outputs, old, strict=True)]
            return [new[0].any(), *new]  # those that have finished wait for the rest

        first = [with_batch(inputs[i], mapped[i], size) for i in range(count)]
        return _loop(step, [first[0].any(), *first])[1:], [True] * count


def _built(
    recording: Trace, first: Sequence[Node], carry: Sequence[Node], new: Sequence[Node]
) -> list[Node]:
    bodies, captured = recording.close(carry, new)
    return list(While(*first, *captured, bodies=tuple(bodies)).results)


def _loop(step: Callable[[list[Node]], list[Node]], first: Sequence[Node]) -> list[Node]:
    recording = Trace()
    carry = arguments_like(first)
    return _built(recording, first, carry, step(carry))


def while_loop(keep_going: Callable[[Any], Operand], body: Callable[[Any], Any], init: Any) -> Any:
    """Run `carry = body(carry)` for as long as `keep_going(carry)` is true; return the last carry.

    It differentiates in forward mode only (`jvp`, `jacobian`); for `grad`, use `scan`.
    """

    def run(carry: Any) -> tuple[Any, tuple[Node, Node]]:
        running, step = Argument(Type((), BOOL)), Argument(Type((), INDEX))
        with iteration_scope(step), guard_scope(running):
            return body(carry), (running, step)

    first, recording, carry, new, (running, step) = trace_carry("while_loop", init, run)
    with iteration_scope(step):
        again = as_condition("while_loop", keep_going(unflatten(init, new)))
    arguments, outputs = [running, step, *carry], [again, step + 1, *new]
    start = as_condition("while_loop", keep_going(unflatten(init, first)))
    results = _built(recording, [start, Constant(0), *first], arguments, outputs)
    return unflatten(init, results[2:])
