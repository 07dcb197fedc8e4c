"""Train one network on several processes, each with its own share of the data.

    mpiexec -n 2 python examples/data_parallel.py

Any number of ranks gives the weights that one process gives on the whole batch, but for rounding.
"""

import numpy as np

import gorgo as gg
from gorgo import distributed


def spirals(rows):
    """Points on three spiral arms, and the number of each one's arm."""
    rng = np.random.default_rng(0)
    arm, radius = rng.integers(3, size=rows), rng.uniform(0.1, 1, rows)
    angle = 2 * np.pi * arm / 3 + 5 * radius + rng.normal(0, 0.2, rows)
    return radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1), arm


def main(rows=3001, width=32, steps=300):
    rank, size = distributed.rank(), distributed.size()
    shard = [part[rank::size] for part in spirals(rows)]  # they need not be of one length

    rng = np.random.default_rng(rank)
    x, y = gg.Input("x", ("rows", 2)), gg.Input("y", "rows", "int64")
    w1, b1 = gg.Param(rng.normal(size=(2, width)), "w1"), gg.Param(rng.normal(size=width), "b1")
    w2 = gg.Param(rng.normal(size=(width, 3)) / width**0.5, "w2")
    logits = gg.tanh(x @ w1 + b1) @ w2

    count = x.shape[0]
    own = gg.nn.cross_entropy(logits, y) * count, gg.sum(gg.argmax(logits, 1) == y), count
    total, right, count = distributed.all_reduce(own)
    loss = total / count  # of the whole batch, so its gradient is the same on every rank
    step = gg.compile([x, y], (loss, right / count), gg.optim.adam(loss, lr=0.03), threads=1)

    distributed.broadcast(step)  # all start from rank 0's weights
    history = np.array([step(*shard) for _ in range(steps)])
    if rank == 0:
        print(f"{size} rank(s): the loss falls from {history[0, 0]:.4f} to {history[-1, 0]:.4f}")
        print(f"{history[-1, 1]:.1%} of the {rows} points are classified rightly")
    return {"losses": history[:, 0], **{p.name: p.value for p in (w1, b1, w2)}}


if __name__ == "__main__":
    main()
