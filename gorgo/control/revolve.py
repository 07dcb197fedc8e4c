"""Reversing a loop of unknown length in fixed memory, by binomial checkpointing.

This is the schedule of Griewank and Walther's Revolve, written as a graph, so it runs on every
backend and can be differentiated again. With s slots, a loop of fewer than C(s + t - 1, t) steps
runs each step at most t more times: for 64 slots, once up to 64 steps, twice up to 2,080, and three
times up to 45,760.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gorgo.graph.dims import never_negative
from gorgo.graph.leaves import Constant
from gorgo.graph.node import Node, Type
from gorgo.ops.arithmetic import Maximum, Minimum
from gorgo.ops.gather_scatter import Gather, ScatterSet
from gorgo.ops.views import filled

SLOTS, SLOTS_IF_LARGE = 64, 32  # each is a copy of the carry, which is cleared at each call
LARGE_CARRY = 1024  # elements

State = list[Node]
# Runs a step for as long as the first carry is true, and gives the last carries.
Loop = Callable[[Callable[[State], State], Sequence[Node]], State]


def reverse_sweep(
    loop: Loop,
    advance: Callable[[State], State],
    retreat: Callable[[State, State], State],
    first: State,
    adjoint: State,
    steps: Node,
) -> State:
    """Apply `adjoint = retreat(state, adjoint)` at the state before each step, last to first.

    The states are `first`, `advance(first)`, and so on, for `steps` steps.
    """
    small = never_negative(LARGE_CARRY - sum(x.size for x in first))
    slots, zero = SLOTS if small else SLOTS_IF_LARGE, Constant(0)
    count = 1 + len(first)  # a checkpoint is the number of a step, and the state before it

    def push(stacks: State, top: Node, checkpoint: State) -> State:
        return [ScatterSet(stack, x, top) for stack, x in zip(stacks, checkpoint, strict=True)]

    def reverse_one_step(carry: State) -> State:
        (_, end, top), stacks, old = carry[:3], carry[3 : 3 + count], carry[3 + count :]
        last = end - 1

        def add_checkpoint(carry: State) -> State:
            _, top, *stacks = carry
            place, *state = (Gather(stack, top) for stack in stacks)
            goal = place + _stride(loop, last - place, slots - 1 - top)

            def step(carry: State) -> State:
                return [carry[1] + 1 < goal, carry[1] + 1, *advance(carry[2:])]

            reached = loop(step, [Constant(True), place, *state])[1:]
            return [goal < last, top + 1, *push(stacks, top + 1, reached)]

        _, top, *stacks = loop(add_checkpoint, [Gather(stacks[0], top) < last, top, *stacks])
        state: State = [Gather(stack, top) for stack in stacks[1:]]
        return [last > 0, last, top - 1, *stacks, *retreat(state, old)]

    empty = [filled(Type((slots, *x.shape), x.dtype), 0) for x in (zero, *first)]
    start = [steps > 0, steps, zero, *push(empty, zero, [zero, *first]), *adjoint]
    return loop(reverse_one_step, start)[3 + count :]


def _stride(loop: Loop, distance: Node, free: Node) -> Node:
    """How many steps to take before the next checkpoint, with `free` slots left for a distance."""

    def allow_another_run(carry: State) -> State:
        """The last three of C(free + t, t), which is the most states that t runs can reverse."""
        _, runs, _, previous, reach = carry
        further = reach * (free + runs + 1) // (runs + 1)
        return [further <= distance, runs + 1, previous, reach, further]

    one = Constant(1)
    _, _, earlier, previous, reach = loop(
        allow_another_run, [free < distance, one, one, one, free + 1]
    )
    return Minimum(Maximum(distance + 1 - (reach - previous), earlier), distance)
