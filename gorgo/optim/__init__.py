"""Optimisers: update rules for training, gradient clipping, schedules, and minimisation.

A rule returns the `updates` for `compile`, with PyTorch's formulas and defaults. A schedule is a
function from the number of steps made so far to a rate.

`params` is a Param or any tree of them; by default, all that the loss uses. `lr` is a number, a
scalar node or a schedule. `grads`, arranged as `params` is, replaces the loss's gradients; a list,
tuple or dict of them may also stand in the place of the loss.
"""

from gorgo.optim.clipping import clip_by_global_norm, clip_by_value, global_norm
from gorgo.optim.optimisers import adagrad, adam, adamw, rmsprop, sgd
from gorgo.optim.problem import Problem, minimize
from gorgo.optim.schedules import (
    cosine_schedule,
    exponential_schedule,
    linear_schedule,
    piecewise_schedule,
    warmup_schedule,
)

__all__ = [
    "sgd",
    "adam",
    "adamw",
    "rmsprop",
    "adagrad",
    "global_norm",
    "clip_by_global_norm",
    "clip_by_value",
    "exponential_schedule",
    "linear_schedule",
    "cosine_schedule",
    "warmup_schedule",
    "piecewise_schedule",
    "minimize",
    "Problem",
]


def __dir__() -> list[str]:
    return __all__
