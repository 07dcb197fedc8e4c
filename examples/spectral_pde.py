"""Fit the viscosity and dispersion of a wave to noisy snapshots, through a spectral PDE solver.

The wave follows the Korteweg-de Vries-Burgers equation on a ring:
u_t + u u_x = viscosity u_xx - dispersion u_xxx.
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import least_squares

import gorgo as gg

NAMES = ["viscosity", "dispersion"]
TRUTH = np.array([0.02, 0.01])
NOISE = 0.05


def snapshots(start, viscosity, dispersion, times, substeps=40):
    """The wave at each time. The linear terms are solved exactly, and the other by Runge-Kutta."""
    (points,) = start.shape
    k = gg.fft.rfftfreq(points, 1 / points)
    slope = gg.where(k < points / 3, -0.5j * k, 0)  # without the modes that a square would alias

    def advection(v):
        return slope * gg.fft.rfft(gg.fft.irfft(v, points) ** 2)

    def advance(v, gap):
        h = gap / substeps
        half = gg.exp(h / 2 * (1j * dispersion * k**3 - viscosity * k**2))

        def runge_kutta(v, _):
            k1 = advection(v)
            k2 = advection(half * (v + h / 2 * k1))
            k3 = advection(half * v + h / 2 * k2)
            k4 = advection(half * (half * v + h * k3))
            return half * (half * (v + h / 6 * k1) + h / 3 * (k2 + k3)) + h / 6 * k4, None

        v, _ = gg.scan(runge_kutta, v, length=substeps)
        return v, gg.fft.irfft(v, points)

    return gg.scan(advance, gg.fft.rfft(start), gg.diff(times, prepend=0.0))[1]


def main(points=128, times=(0.5, 1.0, 1.5, 2.0), out="out"):
    x = np.linspace(0, 2 * np.pi, points, endpoint=False)
    logs = gg.Input("logs", (2,))
    waves = snapshots(np.sin(x), *gg.exp(logs), times)
    simulate = gg.compile([logs], waves)
    jacobian = gg.compile([logs], gg.jacobian(waves.ravel(), logs))

    truth = simulate(np.log(TRUTH))
    readings = np.random.default_rng(0).normal(truth, NOISE)
    result = least_squares(lambda logs: (simulate(logs) - readings).ravel(), [-2, -6], jacobian)
    estimate = np.exp(result.x)
    errors = estimate * NOISE * np.sqrt(np.diag(np.linalg.inv(result.jac.T @ result.jac)))

    for name, value, error, true in zip(NAMES, estimate, errors, TRUTH, strict=True):
        print(f"{name:10} {value:.4f} +- {error:.4f}  (true value {true})")
    if out:
        figure = Figure((7, 3.5), layout="constrained")
        axes = figure.subplots()
        axes.set(xlabel="x", ylabel="u", title="A steepening wave: readings and the fit")
        axes.plot(x, simulate(result.x).T, label=[f"t = {t}" for t in times])
        axes.set_prop_cycle(None)
        axes.plot(x, readings.T, ".", markersize=3, alpha=0.6)
        figure.legend(loc="outside right upper")
        Path(out).mkdir(parents=True, exist_ok=True)
        figure.savefig(path := Path(out, "spectral_pde.png"))
        print(f"Wrote {path}")
    return {"x": x, "times": times, "truth": truth, "estimate": estimate, "errors": errors}


if __name__ == "__main__":
    main()
