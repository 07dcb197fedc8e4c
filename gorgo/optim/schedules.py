"""Schedules: functions from the number of steps made so far to a learning rate."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from gorgo.errors import GraphError
from gorgo.graph.node import Node
from gorgo.ops.arithmetic import Floor, Maximum, Minimum
from gorgo.ops.elementwise import Where
from gorgo.ops.operands import as_node
from gorgo.ops.trigonometric import Cos
from gorgo.optim.base import as_hyperparameter, rate_at, scalar

if TYPE_CHECKING:
    from gorgo.optim.base import Rate

    Schedule = Callable[[Node | int], Node]


def _check_steps(op: str, steps: float) -> float:
    if (found := as_hyperparameter(op, "steps", steps)) == 0:
        raise GraphError(f"{op}: steps must be more than 0.")
    return found


def exponential_schedule(
    lr: float | Node, factor: float, steps: int = 1, *, staircase: bool = False
) -> Schedule:
    """`lr`, multiplied by `factor` every `steps` steps: smoothly, or with `staircase`, at once."""
    op = "exponential_schedule"
    first, length = scalar(op, "lr", lr), _check_steps(op, steps)
    factor = as_hyperparameter(op, "factor", factor)

    def schedule(step: Node | int) -> Node:
        periods = as_node(step) / length
        return first * factor ** (Floor(periods) if staircase else periods)

    return schedule


def _interpolate(
    op: str, lr: float | Node, steps: int, end: float | Node, left: Callable[[Node], Node]
) -> Schedule:
    """Interpolate from `lr` to `end`. `left` maps elapsed fraction to remaining fraction."""
    first, last, length = scalar(op, "lr", lr), scalar(op, "end", end), _check_steps(op, steps)
    return lambda step: last + (first - last) * left(Minimum(as_node(step) / length, 1))


def linear_schedule(lr: float | Node, steps: int, end: float | Node = 0.0) -> Schedule:
    """A straight line from `lr` to `end` over `steps` steps, and `end` afterwards."""
    return _interpolate("linear_schedule", lr, steps, end, lambda t: 1 - t)


def cosine_schedule(lr: float | Node, steps: int, end: float | Node = 0.0) -> Schedule:
    """Half a cosine wave from `lr` to `end` over `steps` steps, and `end` afterwards."""
    return _interpolate("cosine_schedule", lr, steps, end, lambda t: (1 + Cos(math.pi * t)) / 2)


def warmup_schedule(lr: Rate, steps: int) -> Schedule:
    """`steps` steps that rise evenly to `lr`. If that is a schedule, it starts after them."""
    op = "warmup_schedule"
    length = _check_steps(op, steps)

    def schedule(step: Node | int) -> Node:
        count = as_node(step)
        return rate_at(op, lr, lambda: Maximum(count - steps, 0)) * Minimum((count + 1) / length, 1)

    return schedule


def piecewise_schedule(boundaries: Sequence[int], rates: Sequence[Rate]) -> Schedule:
    """The first rate, and from each boundary on, the next. A schedule among them starts there."""
    op, starts, rates = "piecewise_schedule", [0, *boundaries], list(rates)
    if len(rates) != len(starts) or any(a >= b for a, b in itertools.pairwise(starts)):
        raise GraphError(
            f"{op}: the boundaries must be positive and rising, with one more rate than "
            f"boundaries, but they are {starts[1:]}, with {len(rates)} rates."
        )

    def schedule(step: Node | int) -> Node:
        count = as_node(step)

        def piece(start: int, rate: Rate) -> Node:
            return rate_at(op, rate, lambda: Maximum(count - start, 0))

        found = piece(0, rates[0])
        for start, rate in zip(starts[1:], rates[1:], strict=True):
            found = Where(count >= start, piece(start, rate), found)
        return found

    return schedule
