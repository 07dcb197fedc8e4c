"""Fit how a drug is absorbed and cleared, from blood samples over a course of doses.

The whole fit is one compiled function: a least-squares solve around a differential equation.
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import gorgo as gg

NAMES = ["absorption, 1/h", "volume, L", "most clearance, mg/h", "half-saturation, mg/L"]
TRUTH = np.array([1.1, 30.0, 25.0, 8.0])
DOSE_TIMES, DOSES = np.arange(0.0, 60, 12), np.array([300.0, 150, 150, 150, 150])  # h, mg
NOISE = 0.08  # of the logarithm of a concentration


def concentrations(logs, times):
    """In the blood, at some hours after the first dose. The liver's clearance saturates."""
    absorption, volume, most, half = gg.exp(logs)

    def slope(t, amounts):
        absorbed, level = absorption * amounts["gut"], amounts["blood"] / volume
        return {"gut": -absorbed, "blood": absorbed - most * level / (half + level)}

    amounts = gg.solvers.odeint(
        slope,
        {"gut": 0.0, "blood": 0.0},
        gg.append(0.0, times),
        discontinuities=DOSE_TIMES,
        jump=lambda i, amounts: amounts | {"gut": amounts["gut"] + gg.asarray(DOSES)[i]},
    )
    return amounts["blood"][1:] / volume


def main(samples=40, out="out"):
    logs, times = gg.Input("logs", (4,)), gg.Input("times", ("samples",))
    simulate = gg.compile([logs, times], concentrations(logs, times))
    hours = np.concatenate([[0.25, 0.5, 1], np.linspace(2, 84, samples - 3)])
    levels = simulate(np.log(TRUTH), hours) * np.random.default_rng(0).lognormal(0, NOISE, samples)

    measured = gg.Input("measured", ("samples",))

    def residuals(logs):
        return gg.log(concentrations(logs, times) / measured) / NOISE

    best = gg.solvers.least_squares(residuals, np.log([0.5, 50, 40, 20]))
    slopes = gg.jacobian(residuals(best), best)
    spread = gg.sqrt(gg.diag(gg.linalg.inv(slopes.T @ slopes)))
    estimate, errors = gg.compile([times, measured], [gg.exp(best), gg.exp(best) * spread])(
        hours, levels
    )

    for name, value, error, true in zip(NAMES, estimate, errors, TRUTH, strict=True):
        print(f"{name:22} {value:6.2f} +- {error:4.2f}  (true value {true})")
    if out:
        figure, grid = Figure((7, 3.5), layout="constrained"), np.linspace(0, 84, 1000)
        axes = figure.subplots()
        axes.set(xlabel="hours", ylabel="mg/L", title="A drug's level over five doses")
        axes.vlines(DOSE_TIMES, 0, 0.5, "C1", label="doses")
        axes.plot(grid, simulate(np.log(estimate), grid), label="fit")
        axes.plot(hours, levels, "k.", label="samples")
        axes.legend()
        Path(out).mkdir(parents=True, exist_ok=True)
        figure.savefig(path := Path(out, "pharmacokinetics.png"))
        print(f"Wrote {path}")
    fitted = simulate(np.log(estimate), hours)
    return {"hours": hours, "fitted": fitted, "estimate": estimate, "errors": errors}


if __name__ == "__main__":
    main()
