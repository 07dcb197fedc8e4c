"""Distributions on a half line."""

from __future__ import annotations

import math
from typing import Any

from gorgo.graph.node import Node
from gorgo.ops.elementwise import Where
from gorgo.ops.exponential import Exp, Log, Log1p
from gorgo.ops.special import Erf, Erfc, Gammaln, LogNdtr, Xlogy
from gorgo.ops.trigonometric import Arctan2, Tan
from gorgo.special_functions.gaussian import ROOT_HALF, Erfinv, erfcinv
from gorgo.stats.base import Continuous
from gorgo.stats.tails import gamma_tail, hazard_tail, log_of_tail
from gorgo.stats.unbounded import LOG_2, cauchy, log_normal_density, norm


class Positive(Continuous):
    """A distribution whose standard form starts from 0."""

    def _support(self, *shapes: Any) -> tuple[float, float]:
        return 0, math.inf


class ByHazard(Positive):
    """A distribution whose sf is exp(-hazard)."""

    def _hazard(self, z: Node, /, *shapes: Any) -> tuple[Node, Node | None]:
        """The cumulative hazard, and its logarithm if the hazard may underflow."""
        raise NotImplementedError

    def _at_hazard(self, hazard: Node, /, *shapes: Any) -> Node:
        raise NotImplementedError

    def _log_tail(self, z: Node, lower: bool, *shapes: Node) -> Node:
        hazard, logarithm = self._hazard(z, *shapes)
        return hazard_tail(hazard, lower, log=True, log_hazard=logarithm)

    def _tail(self, z: Node, lower: bool, *shapes: Node) -> Node:
        return hazard_tail(self._hazard(z, *shapes)[0], lower, log=False)

    def _quantile(self, p: Node, lower: bool, *shapes: Node) -> Node:
        return self._at_hazard(-Log1p(-p) if lower else -Log(p), *shapes)


class Exponential(ByHazard):
    """The exponential distribution, with mean `scale`."""

    def _log_density(self, z: Node) -> Node:
        return -z

    def _hazard(self, z: Node) -> tuple[Node, None]:
        return z, None

    def _at_hazard(self, hazard: Node) -> Node:
        return hazard


class Weibull(ByHazard):
    """Weibull's distribution, whose sf is exp(-x**c)."""

    shapes = ("c",)

    def _log_density(self, z: Node, c: Node) -> Node:
        return Log(c) + Xlogy(c - 1, z) - z**c

    def _hazard(self, z: Node, c: Node) -> tuple[Node, Node]:
        return z**c, c * Log(z)

    def _at_hazard(self, hazard: Node, c: Node) -> Node:
        return hazard ** (1 / c)


class Pareto(ByHazard):
    """Pareto's distribution, whose sf is x**-b from 1 up."""

    shapes = ("b",)

    def _support(self, *shapes: Any) -> tuple[float, float]:
        return 1, math.inf

    def _log_density(self, z: Node, b: Node) -> Node:
        return Log(b) - (b + 1) * Log(z)

    def _hazard(self, z: Node, b: Node) -> tuple[Node, None]:
        return b * Log(z), None

    def _at_hazard(self, hazard: Node, b: Node) -> Node:
        return Exp(hazard / b)


class GammaFamily(Positive):
    """The gamma distribution, with shape `a`. Its `scale` is the reciprocal of the rate."""

    shapes = ("a",)

    def _log_density(self, z: Node, a: Node) -> Node:
        return Xlogy(a - 1, z) - z - Gammaln(a)

    def _log_tail(self, z: Node, lower: bool, a: Node) -> Node:
        return gamma_tail(a, z, lower, log=True)

    def _tail(self, z: Node, lower: bool, a: Node) -> Node:
        return gamma_tail(a, z, lower, log=False)


class ChiSquare(Positive):
    """The chi-square distribution, with `df` degrees of freedom."""

    shapes = ("df",)

    def _log_density(self, z: Node, df: Node) -> Node:
        return Xlogy(0.5 * df - 1, 0.5 * z) - 0.5 * z - (Gammaln(0.5 * df) + LOG_2)

    def _log_tail(self, z: Node, lower: bool, df: Node) -> Node:
        return gamma_tail(0.5 * df, 0.5 * z, lower, log=True)

    def _tail(self, z: Node, lower: bool, df: Node) -> Node:
        return gamma_tail(0.5 * df, 0.5 * z, lower, log=False)


class InverseGamma(Positive):
    """The distribution of 1 / x, where x has the gamma distribution with shape `a`."""

    shapes = ("a",)

    def _outside(self, z: Node, *shapes: Any) -> Node:
        return z <= 0

    def _log_density(self, z: Node, a: Node) -> Node:
        return -(a + 1) * Log(z) - 1 / z - Gammaln(a)

    def _log_tail(self, z: Node, lower: bool, a: Node) -> Node:
        return gamma_tail(a, 1 / z, not lower, log=True)

    def _tail(self, z: Node, lower: bool, a: Node) -> Node:
        return gamma_tail(a, 1 / z, not lower, log=False)


class LogNormal(Positive):
    """The distribution of exp(y), where y is normal with mean log(scale) and deviation `s`."""

    shapes = ("s",)

    def _outside(self, z: Node, *shapes: Any) -> Node:
        return z <= 0

    def _log_density(self, z: Node, s: Node) -> Node:
        return log_normal_density(Log(z) / s) - Log(z) - Log(s)

    def _log_tail(self, z: Node, lower: bool, s: Node) -> Node:
        return norm._log_tail(Log(z) / s, lower)

    def _tail(self, z: Node, lower: bool, s: Node) -> Node:
        return norm._tail(Log(z) / s, lower)

    def _quantile(self, p: Node, lower: bool, s: Node) -> Node:
        return Exp(s * norm._quantile(p, lower))


class HalfNormal(Positive):
    """The distribution of |x|, where x is normal."""

    def _log_density(self, z: Node) -> Node:
        return LOG_2 + log_normal_density(z)

    def _log_tail(self, z: Node, lower: bool) -> Node:
        near = log_of_tail(self._tail(z, lower), self._tail(z, not lower))
        return near if lower else Where(z > 1, LOG_2 + LogNdtr(-z), near)

    def _tail(self, z: Node, lower: bool) -> Node:
        return (Erf if lower else Erfc)(z * ROOT_HALF)

    def _quantile(self, p: Node, lower: bool) -> Node:
        return (Erfinv(p) if lower else erfcinv(p)) / ROOT_HALF


class HalfCauchy(Positive):
    """The distribution of |x|, where x has the Cauchy distribution."""

    def _log_density(self, z: Node) -> Node:
        return LOG_2 + cauchy._log_density(z)

    def _log_tail(self, z: Node, lower: bool) -> Node:
        return log_of_tail(self._tail(z, lower), self._tail(z, not lower))

    def _tail(self, z: Node, lower: bool) -> Node:
        return (Arctan2(z, 1) if lower else Arctan2(1, z)) * (2 / math.pi)

    def _quantile(self, p: Node, lower: bool) -> Node:
        tangent = Tan(0.5 * math.pi * Where(p < 0.5, p, 1 - p))
        return Where((p < 0.5) == lower, tangent, 1 / tangent)


expon = Exponential("expon")
weibull_min = Weibull("weibull_min")
pareto = Pareto("pareto")
gamma = GammaFamily("gamma")
chi2 = ChiSquare("chi2")
invgamma = InverseGamma("invgamma")
lognorm = LogNormal("lognorm")
halfnorm = HalfNormal("halfnorm")
halfcauchy = HalfCauchy("halfcauchy")
