"""Probability distributions, with the names and parameters of `scipy.stats`.

Each has `logpdf` and `pdf`, or `logpmf` and `pmf`. Those of one variable also have `cdf`, `sf`,
`logcdf` and `logsf`, which keep their relative accuracy far into both tails. The shape parameters
come first, and then `loc` and `scale`. A call fixes them: `gamma(2, scale=s).sf(t)`.

Outside the support, the log density is -inf and its gradient is 0. Invalid parameters give NaN.
"""

from gorgo.stats.bounded import beta, truncnorm, uniform, vonmises, wrapcauchy
from gorgo.stats.discrete import bernoulli, betabinom, binom, geom, nbinom, poisson
from gorgo.stats.multivariate import dirichlet, multinomial, multivariate_normal
from gorgo.stats.positive import (
    chi2,
    expon,
    gamma,
    halfcauchy,
    halfnorm,
    invgamma,
    lognorm,
    pareto,
    weibull_min,
)
from gorgo.stats.unbounded import (
    cauchy,
    gennorm,
    gumbel_l,
    gumbel_r,
    laplace,
    logistic,
    norm,
    skewnorm,
    t,
)

__all__ = [
    "bernoulli",
    "beta",
    "betabinom",
    "binom",
    "cauchy",
    "chi2",
    "dirichlet",
    "expon",
    "gamma",
    "gennorm",
    "geom",
    "gumbel_l",
    "gumbel_r",
    "halfcauchy",
    "halfnorm",
    "invgamma",
    "laplace",
    "logistic",
    "lognorm",
    "multinomial",
    "multivariate_normal",
    "nbinom",
    "norm",
    "pareto",
    "poisson",
    "skewnorm",
    "t",
    "truncnorm",
    "uniform",
    "vonmises",
    "weibull_min",
    "wrapcauchy",
]


def __dir__() -> list[str]:
    return __all__
