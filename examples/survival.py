"""Fit gamma survival times to a trial that many patients outlast, so that theirs are censored.

A censored time adds the logarithm of the survival function to the likelihood. Its gradient in the
shape is a derivative of the incomplete gamma function.
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

import gorgo as gg

NAMES = ["shape", "scale", "time ratio"]
TRUTH = np.array([1.8, 2.0, 1.7])


def simulate(patients):
    """Who was treated, how long each was followed, and whether that ended in an event."""
    rng = np.random.default_rng(0)
    treated = np.arange(patients) % 2
    lifetimes = rng.gamma(TRUTH[0], TRUTH[1] * TRUTH[2] ** treated)
    follow_up = rng.uniform(1, 10, patients)
    return treated, np.minimum(lifetimes, follow_up), lifetimes <= follow_up


def lifetime(logs, treated):
    """The distribution of the time to an event. The treatment stretches time by a fixed ratio."""
    return gg.stats.gamma(gg.exp(logs[0]), scale=gg.exp(logs[1] + logs[2] * treated))


def main(patients=600, out="out"):
    treated, times, observed = simulate(patients)
    logs = gg.Param(np.zeros(3), name="logs")
    model = lifetime(logs, treated)
    loss = -gg.sum(gg.where(observed, model.logpdf(times), model.logsf(times)))
    gg.optim.minimize(loss, [logs])

    covariance = gg.linalg.inv(gg.hessian(loss, logs))
    estimate = np.exp(logs.value)
    errors = estimate * np.sqrt(np.diag(gg.compile([], covariance)()))

    print(f"{1 - observed.mean():.0%} of {patients} times are censored")
    for name, value, error, true in zip(NAMES, estimate, errors, TRUTH, strict=True):
        print(f"{name:10} {value:.2f} +- {error:.2f}  (true value {true})")
    if out:
        figure = Figure((7, 3.5), layout="constrained")
        axes = figure.subplots()
        axes.set(xlabel="years", ylabel="fraction surviving", ylim=(0, 1.02), xlim=(0, 10))
        axes.set_title("Kaplan-Meier steps, and the fit with its 95% band")
        grid = np.linspace(0, 10, 200)
        for group, label in enumerate(["control", "treated"]):
            curve = lifetime(logs, group).sf(grid)
            slopes = gg.jacobian(curve, logs)
            spread = 1.96 * gg.sqrt(gg.vecdot(slopes @ covariance, slopes))
            fit, margin = gg.compile([], [curve, spread])()
            own, colour = treated == group, f"C{group}"
            data = stats.CensoredData.right_censored(times[own], ~observed[own])
            axes.step(grid, stats.ecdf(data).sf.evaluate(grid), colour, linewidth=0.8)
            axes.plot(grid, fit, colour, label=label)
            axes.fill_between(
                grid, fit - margin, fit + margin, color=colour, alpha=0.2, linewidth=0
            )
        axes.legend()
        Path(out).mkdir(parents=True, exist_ok=True)
        figure.savefig(path := Path(out, "survival.png"))
        print(f"Wrote {path}")
    return {"data": (treated, times, observed), "estimate": estimate, "errors": errors}


if __name__ == "__main__":
    main()
