"""Fit a predator-prey model to noisy counts, by differentiating through its ODE solver."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import gorgo as gg

NAMES = ["prey at 0", "predators at 0", "prey growth", "predation", "predator death", "conversion"]
TRUTH = np.array([10.0, 5.0, 1.1, 0.4, 0.4, 0.1])


def slope(state, rates):
    prey, predators = state
    growth, predation, death, conversion = rates
    changes = [prey * (growth - predation * predators), predators * (conversion * prey - death)]
    return np.stack(changes)  # for nodes and arrays alike


def integrate(state, rates, gaps, substeps=10):
    """The state after each gap in time, by the classical Runge-Kutta method."""

    def advance(state, gap):
        h = gap / substeps

        def runge_kutta(state, _):
            k1 = slope(state, rates)
            k2 = slope(state + h / 2 * k1, rates)
            k3 = slope(state + h / 2 * k2, rates)
            k4 = slope(state + h * k3, rates)
            return state + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4), None

        state, _ = gg.scan(runge_kutta, state, length=substeps)
        return state, state

    return gg.scan(advance, state, gaps)[1]


def main(points=60, end=25.0, out="out"):
    times = np.linspace(0, end, points)
    exact = solve_ivp(
        lambda _, state: slope(state, TRUTH[2:]), (0, end), TRUTH[:2], t_eval=times, rtol=1e-9
    )
    counts = exact.y.T * np.random.default_rng(0).lognormal(0, 0.1, (points, 2))

    logs, t = gg.Input("logs", (6,)), gg.Input("t", ("points",))
    unknowns = gg.exp(logs)
    states = integrate(unknowns[:2], unknowns[2:], gg.diff(t, prepend=0.0))
    simulate = gg.compile([logs, t], states)
    jacobian = gg.compile([logs, t], gg.jacobian(gg.log(states), logs))

    result = least_squares(
        lambda logs: np.log(simulate(logs, times) / counts).ravel(),
        np.log([*counts[0], 1.0, 0.5, 0.5, 0.15]),
        lambda logs: jacobian(logs, times).reshape(-1, 6),
    )
    estimate = np.exp(result.x)

    for name, value, true in zip(NAMES, estimate, TRUTH, strict=True):
        print(f"{name:15} {value:6.3f}  (true value {true})")
    if out:
        grid = np.linspace(0, end, 400)
        figure = Figure((7, 3.5), layout="constrained")
        axes = figure.subplots()
        axes.set(xlabel="t", ylabel="population", title="Lotka-Volterra: counts and the fit")
        axes.plot(grid, simulate(result.x, grid), label=["prey", "predators"])
        axes.set_prop_cycle(None)
        axes.plot(times, counts, ".")
        figure.legend(loc="outside right upper")
        Path(out).mkdir(parents=True, exist_ok=True)
        figure.savefig(path := Path(out, "lotka_volterra.png"))
        print(f"Wrote {path}")
    fitted = simulate(result.x, times)
    return {"times": times, "counts": counts, "estimate": estimate, "fitted": fitted}


if __name__ == "__main__":
    main()
