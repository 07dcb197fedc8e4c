"""Optimisers: update rules for training, gradient clipping, schedules, and SciPy's methods."""

from gorgo.optim.clipping import clip_by_global_norm, clip_by_value, global_norm
from gorgo.optim.minimising import minimize
from gorgo.optim.optimisers import adagrad, adam, adamw, rmsprop, sgd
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
]


def __dir__() -> list[str]:
    return __all__
