"""A physics-informed network solves the heat equation, u_t = 0.1 u_xx, with no data.

The loss holds the network's derivatives by its inputs, so training takes third derivatives.
"""

import warnings
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import gorgo as gg
from gorgo import nn

DIFFUSION = 0.1


def exact(x, t):
    """The closed form, for a rod on [0, 1] whose ends are held at 0."""
    modes = {np.pi: 1.0, 2 * np.pi: 0.5}
    return sum(size * np.exp(-DIFFUSION * k**2 * t) * np.sin(k * x) for k, size in modes.items())


def main(iterations=500, points=400, width=12, out="out"):
    rng = np.random.default_rng(0)
    first, second, last = (
        nn.Linear(*sizes, seed=rng, dtype="float64")
        for sizes in [(2, width), (width, width), (width, 1)]
    )
    x, t = gg.Input("x", ("points",)), gg.Input("t", ("points",))
    network = last(gg.tanh(second(gg.tanh(first(4 * gg.stack([x, t], axis=1) - 2)))))[:, 0]
    u = exact(x, 0) + t * x * (1 - x) * network  # right at the start and at both ends, by design

    def derivative(y, by):
        return gg.grad(gg.sum(y), by)  # each point's value depends on that point alone

    loss = gg.mean((derivative(u, t) - DIFFUSION * derivative(derivative(u, x), x)) ** 2)
    xs, ts = rng.random((2, points))
    with warnings.catch_warnings():  # training is meant to end when its iterations are spent
        warnings.filterwarnings("ignore", "minimize did not converge")
        result = gg.optim.minimize(loss, x=xs, t=ts, options={"maxiter": iterations})

    solution = gg.compile([x, t], u)
    grid_x, grid_t = np.meshgrid(np.linspace(0, 1, 101), np.linspace(0, 1, 101))
    found = solution(grid_x.ravel(), grid_t.ravel()).reshape(grid_x.shape)
    error = abs(found - exact(grid_x, grid_t))

    print(f"Mean squared residual {result.fun:.1e} after {result.nit} iterations")
    print(f"Largest error against the closed form: {error.max():.1e}")
    if out:
        figure = Figure((9, 3.5), layout="constrained")
        left, right = figure.subplots(1, 2)
        for row in (0, 20, 50, 100):
            left.plot(grid_x[row], found[row], label=f"t = {grid_t[row, 0]:g}")
        left.plot(grid_x[0, ::5], exact(grid_x, grid_t)[[0, 20, 50, 100], ::5].T, "k.")
        left.set(xlabel="x", ylabel="u", title="Network (lines) and closed form (dots)")
        left.legend()
        figure.colorbar(right.pcolormesh(grid_x, grid_t, error))
        right.set(xlabel="x", ylabel="t", title="Absolute error")
        Path(out).mkdir(parents=True, exist_ok=True)
        figure.savefig(path := Path(out, "pinn.png"))
        print(f"Wrote {path}")
    return {"residual": result.fun, "error": error.max()}


if __name__ == "__main__":
    main()
