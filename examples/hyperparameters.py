"""Tune the penalty of a logistic regression by the gradient of its loss on held-out data.

The inner fit is an `argmin`. Its derivative by the penalty is implicit: one linear solve.
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import gorgo as gg


def simulate(rows, features):
    """A training set and a validation set."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, rows, features))
    scores = x @ rng.normal(0, 0.4, features) + rng.logistic(size=(2, rows))
    return list(zip(x, np.sign(scores), strict=True))


def log_loss(weights, x, signs):
    return -gg.mean(gg.log_sigmoid(signs * (x @ weights)))


def main(rows=150, features=40, out="out"):
    training, validation = simulate(rows, features)

    def held_out_loss(log_penalty):
        def objective(weights):
            return log_loss(weights, *training) + gg.exp(log_penalty) * (weights @ weights) / 2

        return log_loss(gg.solvers.argmin(objective, np.zeros(features)), *validation)

    log_penalty, path = gg.Param(-7.0), [-7.0]
    result = gg.optim.minimize(held_out_loss(log_penalty), callback=lambda x: path.append(x[0]))
    penalty = float(np.exp(log_penalty.value))

    print(
        f"The best penalty is {penalty:.4f}, found in {result.nfev} fits. "
        f"Its loss is {result.fun:.4f}."
    )
    if out:
        logs = gg.Input("logs", ("points",))
        losses = gg.vmap(held_out_loss)(logs)
        curve, grid = gg.compile([logs], losses), np.linspace(-8, 2, 100)
        figure = Figure((7, 3.5), layout="constrained")
        axes = figure.subplots()
        axes.set(xlabel="penalty", ylabel="held-out loss", title="Tuning through an inner fit")
        axes.semilogx(np.exp(grid), curve(grid), label="every penalty")
        axes.plot(np.exp(path), curve(path), "o:", label="steps of the search")
        axes.legend()
        Path(out).mkdir(parents=True, exist_ok=True)
        figure.savefig(picture := Path(out, "hyperparameters.png"))
        print(f"Wrote {picture}")
    return {"training": training, "validation": validation, "penalty": penalty, "loss": result.fun}


if __name__ == "__main__":
    main()
