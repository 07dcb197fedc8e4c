"""A Poisson regression with a random intercept for each group, by Laplace's approximation.

Newton's method finds the intercepts inside the graph, and the fit differentiates through it.
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import gorgo as gg

NAMES = ["intercept", "slope", "group spread"]
TRUTH = np.array([1.0, 0.5, 0.6])


def main(groups=100, rows=2000, out="out"):
    rng = np.random.default_rng(0)
    true_effects = rng.normal(0, TRUTH[2], groups)
    data = {"x": rng.normal(size=rows), "group": rng.integers(groups, size=rows)}
    data["count"] = rng.poisson(
        np.exp(TRUTH[0] + TRUTH[1] * data["x"] + true_effects[data["group"]])
    )

    x = gg.Input("x", ("rows",))
    group = gg.Input("group", ("rows",), "int64")
    count = gg.Input("count", ("rows",), "int64")
    theta = gg.Param(np.array([np.log(data["count"].mean()), 0, 0]), name="theta")
    intercept, slope, spread = theta[0], theta[1], gg.exp(theta[2])

    def surprise(effects):
        """Minus the log density of the counts and the effects, but for a constant."""
        log_rate = intercept + slope * x + effects[group]
        misfit = gg.exp(log_rate) - count * log_rate + gg.gammaln(count + 1)
        return gg.sum(misfit) + gg.sum(0.5 * (effects / spread) ** 2 + gg.log(spread))

    def derivatives(effects):
        first = gg.grad(surprise(effects), effects)
        return first, gg.grad(gg.sum(first), effects)  # groups are independent: a diagonal Hessian

    def newton(effects, _):
        first, second = derivatives(effects)
        return effects - gg.clip(first / second, -1, 1), None

    effects, _ = gg.scan(newton, gg.zeros(groups), length=12)
    loss = surprise(effects) + 0.5 * gg.sum(gg.log(derivatives(effects)[1]))
    result = gg.optim.minimize(loss, theta, **data)

    covariance = gg.linalg.inv(gg.hessian(loss, theta))
    report = gg.compile([x, group, count], [effects, gg.sqrt(gg.diag(covariance))])
    fitted_effects, errors = report(**data)
    estimate = np.append(theta.value[:2], np.exp(theta.value[2]))
    errors[2] *= estimate[2]  # from the error of the spread's logarithm

    for name, value, error, true in zip(NAMES, estimate, errors, TRUTH, strict=True):
        print(f"{name:12} {value:.3f} +- {error:.3f}  (true value {true})")
    if out:
        figure = Figure((4.5, 4), layout="constrained")
        axes = figure.subplots()
        axes.set(xlabel="true", ylabel="estimated", title="Each group's effect")
        axes.axline((0, 0), slope=1, color="gray", linestyle="--")
        axes.plot(true_effects, fitted_effects, ".")
        Path(out).mkdir(parents=True, exist_ok=True)
        figure.savefig(path := Path(out, "mixed_effects.png"))
        print(f"Wrote {path}")
    return {**data, "estimate": estimate, "errors": errors, "likelihood": -result.fun}


if __name__ == "__main__":
    main()
