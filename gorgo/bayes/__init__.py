"""Draws from a posterior whose log density is a graph, by nutpie's No-U-Turn sampler."""

from gorgo.bayes.constraints import (
    Constraint,
    cholesky_corr,
    interval,
    ordered,
    positive,
    positive_ordered,
    simplex,
    sum_to_zero,
)
from gorgo.bayes.posterior import sample

__all__ = [
    "sample",
    "Constraint",
    "positive",
    "interval",
    "ordered",
    "positive_ordered",
    "simplex",
    "sum_to_zero",
    "cholesky_corr",
]
