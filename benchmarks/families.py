"""More models of the same families, at awkward sizes: `race.py --module families`."""

import numpy as np
from workloads import Workload, weights, zeros


def hierarchical(rng):
    """Gathers and scatter-adds: 20,000 ratings by 300 people of 1,500 items, float64."""

    def model(xp, p, d):
        z = p["slope"][d["item"]] * (p["skill"][d["person"]] - p["level"][d["item"]])
        prior = sum(xp.sum(p[name] ** 2) for name in p)
        return xp.sum(xp.softplus(z) - d["y"] * z) + 0.5 * prior

    n = 20_000
    params = {
        name: rng.normal(size=k) for name, k in [("skill", 300), ("level", 1500), ("slope", 1500)]
    }
    data = {"person": rng.integers(0, 300, n), "item": rng.integers(0, 1500, n)}
    return Workload("grad", model, params, data | {"y": rng.integers(0, 2, n).astype(float)})


def factorisation(rng):
    """Gathers of rows: 30,000 entries of a matrix of rank 12, float32."""

    def model(xp, p, d):
        guess = xp.sum(p["u"][d["row"]] * p["v"][d["column"]], axis=1)
        return xp.sum((guess - d["y"]) ** 2)

    n = 30_000
    data = {"row": rng.integers(0, 900, n), "column": rng.integers(0, 1700, n)}
    data["y"] = rng.normal(size=n).astype("float32")
    return Workload("grad", model, {"u": weights(rng, 900, 12), "v": weights(rng, 1700, 12)}, data)


def particles(rng):
    """Pairwise broadcasts with a short last axis: the energy of 500 charges, float64."""

    def model(xp, p, d):
        apart = p["x"][:, None, :] - p["x"][None, :, :]
        distance = xp.sqrt(xp.sum(apart * apart, axis=2) + 0.01)
        return xp.sum(d["q"][:, None] * d["q"][None, :] / distance)

    return Workload("grad", model, {"x": rng.normal(size=(500, 3))}, {"q": rng.normal(size=500)})


def rosenbrock(rng):
    """Shifted slices of a vector of 100,000, float64."""

    def model(xp, p, _):
        x = p["x"]
        return xp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    return Workload("grad", model, {"x": rng.normal(size=100_000)})


def poisson(rng):
    """A five-point stencil's residual on a 300 x 301 grid, float32."""

    def model(xp, p, d):
        u = p["u"]
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        return xp.sum((around - 4 * u[1:-1, 1:-1] - d["f"]) ** 2)

    return Workload("grad", model, {"u": weights(rng, 300, 301)}, {"f": weights(rng, 298, 299)})


def garch(rng):
    """A scalar recurrence: a GARCH(1, 1) likelihood over 3,000 days, float64."""

    def model(xp, p, d):
        omega, alpha, beta = (p["theta"][i] for i in range(3))

        def step(variance, r):
            surprise = xp.sum(xp.log(variance) + r * r / variance)
            return omega + alpha * r * r + beta * variance, surprise

        return xp.sum(xp.scan(step, p["start"], d["r"])[1])

    params = {"theta": np.array([0.1, 0.15, 0.8]), "start": np.array([1.0])}
    return Workload("grad", model, params, {"r": rng.normal(size=(3000, 1))})


def hmm(rng):
    """The forward algorithm: 6 states over 500 steps, float64."""

    def model(xp, p, d):
        def step(alpha, x):
            new = xp.logsumexp(alpha[:, None] + p["move"], axis=0) - 0.5 * (x - p["mean"]) ** 2
            return new, new[0]

        return xp.logsumexp(xp.scan(step, p["start"], d["x"])[0], axis=0)

    params = {"move": rng.normal(size=(6, 6)), "mean": rng.normal(size=6), "start": np.zeros(6)}
    return Workload("grad", model, params, {"x": rng.normal(size=500)})


def lstm(rng):
    """A recurrent network: 40 steps of 32 sequences, width 72, float32."""
    width = 72

    def model(xp, p, d):
        def step(state, x):
            h, c = state
            z = x @ p["wx"] + h @ p["wh"] + p["b"]
            i, f, g, o = (z[:, k * width : (k + 1) * width] for k in range(4))
            c = c / (1 + xp.exp(-f)) + xp.tanh(g) / (1 + xp.exp(-i))
            h = xp.tanh(c) / (1 + xp.exp(-o))
            return (h, c), h[0, 0]

        (h, _), _ = xp.scan(step, (d["zero"], d["zero"]), d["x"])
        return xp.cross_entropy(h @ p["out"], d["y"])

    params = {"wx": weights(rng, 20, 4 * width), "wh": weights(rng, width, 4 * width)}
    params |= {"b": zeros(4 * width), "out": weights(rng, width, 5)}
    data = {"x": weights(rng, 40, 32, 20, fan_in=1), "zero": zeros((32, width))}
    return Workload("train", model, params, data | {"y": rng.integers(0, 5, 32)})


def perceptron(widths, batch):
    def make(rng):
        def model(xp, p, d):
            h = d["x"]
            for i in range(len(widths) - 1):
                h = (xp.tanh(h) if i else h) @ p[f"w{i}"] + p[f"b{i}"]
            return xp.cross_entropy(h, d["y"])

        params = {}
        for i in range(len(widths) - 1):
            params |= {f"w{i}": weights(rng, *widths[i : i + 2]), f"b{i}": zeros(widths[i + 1])}
        data = {
            "x": weights(rng, batch, widths[0], fan_in=1),
            "y": rng.integers(0, widths[-1], batch),
        }
        return Workload("train", model, params, data)

    return make


def colour(rng):
    """Convolutions of odd widths on 3 x 30 x 30 images, batch 25, float32."""

    def model(xp, p, d):
        h = xp.max_pool(xp.relu(xp.conv(d["x"], p["k1"], padding=2)), 2)
        h = xp.max_pool(xp.relu(xp.conv(h, p["k2"], padding=0)), 2)
        return xp.cross_entropy(h.reshape((25, -1)) @ p["w"], d["y"])

    params = {"k1": weights(rng, 6, 3, 5, 5, fan_in=75), "k2": weights(rng, 20, 6, 3, 3, fan_in=54)}
    params["w"] = weights(rng, 20 * 6 * 6, 7)
    data = {"x": weights(rng, 25, 3, 30, 30, fan_in=1), "y": rng.integers(0, 7, 25)}
    return Workload("train", model, params, data)


def multinomial(rng):
    """Softmax regression with few classes: 5,000 x 37 and 3, float64."""

    def model(xp, p, d):
        z = d["x"] @ p["w"]
        return xp.sum(xp.logsumexp(z, axis=1)) - xp.sum(z * d["y"])

    data = {"x": rng.normal(size=(5000, 37)), "y": np.eye(3)[rng.integers(0, 3, 5000)]}
    return Workload("grad", model, {"w": 0.1 * rng.normal(size=(37, 3))}, data)


def softmax_of(*shape):
    def make(rng):
        x = 5 * rng.normal(size=shape).astype("float32")
        return Workload("forward", lambda xp, p, _: xp.spelled_softmax(p["x"]), {"x": x})

    return make


ALL = {f.__name__: f for f in (hierarchical, factorisation, particles, rosenbrock, poisson)}
ALL |= {f.__name__: f for f in (garch, hmm, lstm, colour, multinomial)}
ALL |= {
    "odd_mlp": perceptron([123, 301, 77, 13], 100),
    "wide_mlp": perceptron([1000, 1000, 10], 16),
}
ALL |= {"short_rows": softmax_of(100_000, 5), "long_rows": softmax_of(6, 150_000)}
