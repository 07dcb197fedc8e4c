"""SciPy's optimisers, given a graph's value and exact derivatives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.optimize

from gorgo.graph.dtypes import Array
from gorgo.optim.formulation import Formulation

# What each of SciPy's methods needs besides the value. Any other gets the gradient.
DERIVATIVE_FREE = ("nelder-mead", "powell", "cobyla", "cobyqa")
WITH_HESSIAN = ("dogleg", "trust-exact")
WITH_HESSIAN_PRODUCTS = ("newton-cg", "trust-ncg", "trust-krylov", "trust-constr")
WITH_GRADIENT = ("cg", "bfgs", "l-bfgs-b", "tnc", "slsqp")
METHODS = (*WITH_GRADIENT, *WITH_HESSIAN_PRODUCTS, *WITH_HESSIAN, *DERIVATIVE_FREE)
WITH_CONSTRAINTS = ("slsqp", "trust-constr", "cobyla", "cobyqa")
WITH_BOUNDS = (*WITH_CONSTRAINTS, "l-bfgs-b", "tnc", "nelder-mead", "powell")


def _constraints(problem: Formulation, name: str | None, low: Array, high: Array) -> list[Any]:
    """The rows as SciPy's constraints. Its dense methods want the equations apart."""
    values, constraint = problem.row_values, scipy.optimize.NonlinearConstraint
    if name == "trust-constr":
        slopes, curvature = problem.row_jacobian[1], problem.row_hessian[1]
        return [constraint(values, low, high, slopes, lambda x, weights: curvature(x, weights, 0))]

    def part(chosen: Array) -> Any:
        def slopes(x: Array) -> Any:
            return problem.row_jacobian[1](x).toarray()[chosen]

        return constraint(lambda x: values(x)[chosen], low[chosen], high[chosen], slopes)

    groups = (low == high, (low != high) & (np.isfinite(low) | np.isfinite(high)))
    return [part(chosen) for chosen in groups if chosen.any()]


def run_scipy(
    problem: Formulation,
    start: Array,
    method: Any,
    rows: tuple[Array, Array],
    constraints: Sequence[Any],
    **options: Any,
) -> Any:
    """`scipy.optimize.minimize`, with the rows' limits, and more constraints in its own forms."""
    name = None if callable(method) else method
    if name not in DERIVATIVE_FREE:
        options["jac"] = True
    if name in WITH_HESSIAN:
        options["hess"] = problem.dense_hessian
    elif name in WITH_HESSIAN_PRODUCTS:
        options["hessp"] = problem.hessian_product
    if name == "trust-constr" and rows[0].size:  # all the Jacobians must be of one kind
        options["options"] = {"sparse_jacobian": True, **options["options"]}
    return scipy.optimize.minimize(
        problem.value if name in DERIVATIVE_FREE else problem.value_and_gradient,
        start,
        method=method,
        constraints=[*(_constraints(problem, name, *rows) if rows[0].size else ()), *constraints],
        **options,
    )
