"""Distributions of counts."""

from __future__ import annotations

import math

from gorgo.control.while_loop import while_loop
from gorgo.graph.node import Node
from gorgo.ops.creation import full_like, zeros_like
from gorgo.ops.elementwise import StopGradient, Where
from gorgo.ops.exponential import Log, Log1mexp, Log1p, LogAddExp
from gorgo.ops.shapes import broadcast_arrays
from gorgo.ops.softmax_family import Peak
from gorgo.ops.special import Gammaln, Xlogy, betaln
from gorgo.stats.base import Discrete, is_whole
from gorgo.stats.tails import beta_tail, gamma_tail, hazard_tail


def _log_choose(n: Node, k: Node) -> Node:
    """log(comb(n, k)), which is exactly 0 at both ends."""
    value = -Log1p(n) - betaln(n - k + 1, k + 1)
    return value - StopGradient(Where((k == 0) | (k == n), value, 0))


def _is_probability(p: Node) -> list[Node]:
    return [p >= 0, p <= 1]


class Bernoulli(Discrete):
    """1 with probability `p`, and otherwise 0."""

    shapes = ("p",)

    def _conditions(self, p: Node) -> list[Node]:
        return _is_probability(p)

    def _support(self, p: Node) -> tuple[float, float]:
        return 0, 1

    def _log_density(self, k: Node, p: Node) -> Node:
        return Where(k == 1, Log(p), Where(k == 0, Log1p(-p), math.nan))

    def _log_tail(self, k: Node, lower: bool, p: Node) -> Node:
        return (Log1p(-p) if lower else Log(p)) + k

    def _tail(self, k: Node, lower: bool, p: Node) -> Node:
        return (1 - p if lower else p) + k


class Binomial(Discrete):
    """The number of successes in `n` trials, each with probability `p`."""

    shapes = ("n", "p")

    def _conditions(self, n: Node, p: Node) -> list[Node]:
        return [n >= 0, is_whole(n), *_is_probability(p)]

    def _support(self, n: Node, p: Node) -> tuple[float, Node]:
        return 0, n

    def _log_density(self, k: Node, n: Node, p: Node) -> Node:
        return _log_choose(n, k) + Xlogy(k, p) + Xlogy(n - k, 1 - p)

    def _log_tail(self, k: Node, lower: bool, n: Node, p: Node) -> Node:
        return beta_tail(k + 1, n - k, p, not lower, log=True)

    def _tail(self, k: Node, lower: bool, n: Node, p: Node) -> Node:
        return beta_tail(k + 1, n - k, p, not lower, log=False)


class NegativeBinomial(Discrete):
    """The number of failures before `n` successes, each with probability `p`. `n` may be real."""

    shapes = ("n", "p")

    def _conditions(self, n: Node, p: Node) -> list[Node]:
        return [n > 0, p > 0, p <= 1]

    def _support(self, n: Node, p: Node) -> tuple[float, float]:
        return 0, math.inf

    def _log_density(self, k: Node, n: Node, p: Node) -> Node:
        ways = Where(k == 0, 0, -Log(n + k) - betaln(n, k + 1))
        return ways + n * Log(p) + Xlogy(k, 1 - p)

    def _log_tail(self, k: Node, lower: bool, n: Node, p: Node) -> Node:
        return beta_tail(n, k + 1, p, lower, log=True)

    def _tail(self, k: Node, lower: bool, n: Node, p: Node) -> Node:
        return beta_tail(n, k + 1, p, lower, log=False)


class Geometric(Discrete):
    """The number of trials up to the first success, each with probability `p`."""

    shapes = ("p",)

    def _conditions(self, p: Node) -> list[Node]:
        return [p > 0, p <= 1]

    def _support(self, p: Node) -> tuple[float, float]:
        return 1, math.inf

    def _log_density(self, k: Node, p: Node) -> Node:
        return Xlogy(k - 1, 1 - p) + Log(p)

    def _log_tail(self, k: Node, lower: bool, p: Node) -> Node:
        return hazard_tail(-k * Log1p(-p), lower, log=True)


class Poisson(Discrete):
    """Poisson's distribution, with mean `mu`."""

    shapes = ("mu",)

    def _conditions(self, mu: Node) -> list[Node]:
        return [mu >= 0]

    def _support(self, mu: Node) -> tuple[float, float]:
        return 0, math.inf

    def _log_density(self, k: Node, mu: Node) -> Node:
        return Xlogy(k, mu) - mu - Gammaln(k + 1)

    def _log_tail(self, k: Node, lower: bool, mu: Node) -> Node:
        return Where(
            k == 0, hazard_tail(mu, not lower, log=True), gamma_tail(k + 1, mu, not lower, log=True)
        )

    def _tail(self, k: Node, lower: bool, mu: Node) -> Node:
        return gamma_tail(k + 1, mu, not lower, log=False)


class BetaBinomial(Discrete):
    """A binomial whose probability has the beta distribution. A tail takes a loop of `n` steps."""

    shapes = ("n", "a", "b")

    def _conditions(self, n: Node, a: Node, b: Node) -> list[Node]:
        return [n >= 0, n < math.inf, is_whole(n), a > 0, b > 0]

    def _support(self, n: Node, a: Node, b: Node) -> tuple[float, Node]:
        return 0, n

    def _log_density(self, k: Node, n: Node, a: Node, b: Node) -> Node:
        return _log_choose(n, k) + betaln(k + a, n - k + b) - betaln(a, b)

    def _log_tail(self, k: Node, lower: bool, n: Node, a: Node, b: Node) -> Node:
        n = StopGradient(n)
        nothing = full_like(broadcast_arrays(k, n, a, b)[0], -math.inf)
        last = Peak(Where(n < math.inf, n, 0)).astype("float64")

        def add_term(state: tuple[Node, Node, Node]) -> tuple[Node, Node, Node]:
            count, below, above = state
            j = count.astype(k.dtype)
            term = Where(j <= n, self._log_density(j, n, a, b), -math.inf)
            sums = LogAddExp(Where(j <= k, below, above), term)
            return count + 1, Where(j <= k, sums, below), Where(j <= k, above, sums)

        start = zeros_like(last), nothing, nothing
        _, below, above = while_loop(lambda state: state[0] <= last, add_term, start)
        wanted, other = (below, above) if lower else (above, below)
        return Where(k == k, Where(other < wanted, Log1mexp(other), wanted), k)


bernoulli = Bernoulli("bernoulli")
binom = Binomial("binom")
nbinom = NegativeBinomial("nbinom")
geom = Geometric("geom")
poisson = Poisson("poisson")
betabinom = BetaBinomial("betabinom")
