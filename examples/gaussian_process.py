"""Gaussian process regression, with its settings fitted through a Cholesky factorisation."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import gorgo as gg
from gorgo import linalg


def truth(x):
    return np.sin(2 * x) + 0.5 * np.cos(x)


def main(points=80, out="out"):
    rng = np.random.default_rng(0)
    xs = rng.uniform(-3, 3, points)
    ys = truth(xs) + rng.normal(0, 0.2, points)

    x, y, new = gg.Input("x", ("n",)), gg.Input("y", ("n",)), gg.Input("new", ("m",))
    logs = gg.Param(np.zeros(3), name="logs")  # logarithms keep the three settings positive
    amplitude, length, noise = gg.exp(logs)

    def kernel(a, b):
        return amplitude**2 * gg.exp(-0.5 * ((a[:, None] - b) / length) ** 2)

    n = x.shape[0]
    factor = linalg.cholesky(kernel(x, x) + noise**2 * gg.eye(n))
    white = linalg.solve_triangular(factor, y, lower=True)
    loss = 0.5 * (white @ white + n * np.log(2 * np.pi)) + gg.sum(gg.log(gg.diag(factor)))
    result = gg.optim.minimize(loss, logs, x=xs, y=ys)

    cross = linalg.solve_triangular(factor, kernel(x, new), lower=True)
    variance = amplitude**2 - gg.sum(cross**2, axis=0)
    predict = gg.compile([x, y, new], [white @ cross, gg.sqrt(variance)])
    grid = np.linspace(-4, 4, 200)
    mean, deviation = predict(xs, ys, grid)

    settings = np.exp(logs.value)
    print("Amplitude {:.3f}, length {:.3f}, noise {:.3f} (true noise 0.2)".format(*settings))
    print(f"Log marginal likelihood {-result.fun:.3f} after {result.nit} iterations")
    if out:
        figure = Figure((7, 3.5), layout="constrained")
        axes = figure.subplots(subplot_kw={"xlabel": "x", "title": "A Gaussian process"})
        axes.plot(xs, ys, ".", color="gray", label="data")
        axes.plot(grid, truth(grid), "k--", label="truth")
        axes.plot(grid, mean, label="posterior mean")
        axes.fill_between(grid, mean - 2 * deviation, mean + 2 * deviation, alpha=0.2, label="2 sd")
        figure.legend(loc="outside lower center", ncols=4)
        Path(out).mkdir(parents=True, exist_ok=True)
        figure.savefig(path := Path(out, "gaussian_process.png"))
        print(f"Wrote {path}")
    found = {"settings": settings, "likelihood": -result.fun, "mean": mean, "deviation": deviation}
    return {"x": xs, "y": ys, "grid": grid, **found}


if __name__ == "__main__":
    main()
