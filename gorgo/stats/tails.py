"""Forms of a tail's probability that several distributions share."""

from __future__ import annotations

import math

from gorgo.graph.node import Node
from gorgo.ops.elementwise import Where
from gorgo.ops.exponential import Exp, Expm1, Log, Log1mexp, Log1p
from gorgo.special_functions import incomplete
from gorgo.special_functions.elementary import Exprel


def gamma_tail(a: Node, x: Node, lower: bool, log: bool) -> Node:
    """A tail of the gamma distribution, or its logarithm."""
    if log:
        return (incomplete.LogGammainc if lower else incomplete.LogGammaincc)(a, x)
    return (incomplete.Gammainc if lower else incomplete.Gammaincc)(a, x)


def beta_tail(a: Node, b: Node, x: Node, lower: bool, log: bool) -> Node:
    """A tail of the beta distribution, or its logarithm."""
    if log:
        return (incomplete.LogBetainc if lower else incomplete.LogBetaincc)(a, b, x)
    return (incomplete.Betainc if lower else incomplete.Betaincc)(a, b, x)


def hazard_tail(hazard: Node, lower: bool, log: bool, log_hazard: Node | None = None) -> Node:
    """A tail whose upper one is exp(-hazard). Give the hazard's logarithm if it may underflow."""
    if not lower:
        return -hazard if log else Exp(-hazard)
    if not log:
        return -Expm1(-hazard)
    value = Where(hazard < math.inf, Log1mexp(-hazard), Where(hazard == hazard, 0, hazard))
    if log_hazard is None:
        return value
    return Where(hazard < 1e-3, log_hazard + Log(Exprel(-hazard)), value)


def log_of_tail(wanted: Node, other: Node) -> Node:
    """log(wanted), given both tails' probabilities."""
    return Where(other < 0.5, Log1p(-other), Log(wanted))


def mirrored(z: Node, lower: bool) -> Node:
    """The point whose lower tail is a symmetric distribution's given tail at z."""
    return z if lower else -z
