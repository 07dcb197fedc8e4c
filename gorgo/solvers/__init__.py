"""Roots, minima, linear systems, integrals and differential equations, as parts of a graph.

Each takes a Python function of nodes, and differentiates by whatever that function closes over. The
unknowns may be any tree of arrays. A solve that fails gives NaN; with `full_output=True`, each also
gives its status and its counts of steps.
"""

from gorgo.ops.solver_status import Status
from gorgo.solvers.base import Info
from gorgo.solvers.krylov import cg, gmres
from gorgo.solvers.minima import argmin, least_squares
from gorgo.solvers.ode import OdeInfo, odeint
from gorgo.solvers.quadrature import quad
from gorgo.solvers.roots import fixed_point, root

__all__ = [
    "root",
    "fixed_point",
    "least_squares",
    "argmin",
    "cg",
    "gmres",
    "quad",
    "odeint",
    "Status",
    "Info",
    "OdeInfo",
]


def __dir__() -> list[str]:
    return __all__
