"""Fit a logistic regression to a Dask array, by summing its chunks' gradients on the workers."""

import dask
import dask.array as da
import numpy as np
from dask.distributed import Client
from scipy import optimize

import gorgo as gg


def chunk_function(features):
    """A chunk's negative log likelihood and its gradient. Chunks may have any number of rows.

    The weights are an input, so the workers keep one compiled function for the whole fit.
    """
    w = gg.Input("w", features)
    x, y = gg.Input("x", ("rows", features)), gg.Input("y", "rows")
    score = x @ w
    loss = gg.sum(gg.nn.softplus(score) - y * score)
    return gg.compile([w, x, y], (loss, gg.grad(loss, w)), threads=1)  # Dask has the threads


def fit(client, x, y):
    """The maximum-likelihood weights. Only they and the gradients travel at each step."""
    x, y = client.persist([x.rechunk({1: -1}), y.rechunk(x.chunks[:1])])
    chunks = list(zip(x.to_delayed().ravel(), y.to_delayed(), strict=True))
    function = dask.delayed(chunk_function(x.shape[1]), pure=True)

    def objective(w):
        parts = client.gather(client.compute([function(w, *chunk) for chunk in chunks]))
        losses, gradients = zip(*parts, strict=True)
        return sum(losses) / len(y), sum(gradients) / len(y)

    return optimize.minimize(objective, np.zeros(x.shape[1]), jac=True, options={"gtol": 1e-7})


def main(rows=1_000_000, features=10, chunk=150_000, workers=2):
    truth = np.linspace(-1, 1, features)
    rng = da.random.default_rng(0)
    x = rng.normal(size=(rows, features), chunks=(chunk, features))
    y = (rng.random(rows, chunks=chunk) < 1 / (1 + da.exp(-x @ truth))).astype(float)

    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with Client(n_workers=workers, **local) as client:  # or Client("tcp://scheduler:8786")
        result = fit(client, x, y)

    error = np.abs(result.x - truth).max()
    print(f"{rows:,} rows in {x.numblocks[0]} chunks, {result.nfev} passes over them")
    print(f"Mean loss {result.fun:.4f}; the weights are within {error:.4f} of the true ones")
    return {"x": x, "y": y, "weights": result.x}


if __name__ == "__main__":
    main()
