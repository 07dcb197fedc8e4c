"""Data-parallel training of a perceptron on two ranks, against one rank on the whole batch.

    scaling.py [--ranks 2] [--rounds 5] [--seconds 0.5] [--launcher mpiexec.gforker]

Each rank has one thread. The jobs take turns, and the figures are medians over the rounds.
"""

import argparse
import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import gorgo as gg
from gorgo import distributed

WIDTHS = (784, 256, 256, 10)
BATCHES = (128, 1024, 8192)


def training_step(batch):
    rng = np.random.default_rng(0)
    own = slice(distributed.rank(), None, distributed.size())
    images = rng.normal(size=(batch, WIDTHS[0])).astype("float32")[own].copy()
    labels = rng.integers(WIDTHS[-1], size=batch)[own].copy()
    x, y = gg.Input("x", images.shape, "float32"), gg.Input("y", labels.shape, "int64")
    h = x
    for i, shape in enumerate(itertools.pairwise(WIDTHS)):
        w = gg.Param((rng.normal(size=shape) / shape[0] ** 0.5).astype("float32"))
        h = (gg.nn.relu(h) if i else h) @ w + gg.Param(np.zeros(shape[1], "float32"))
    loss = gg.nn.cross_entropy(h, y)
    params = gg.params(loss)
    grads = gg.grad(loss, params)
    if distributed.size() > 1:  # one rank is the plain program, which pays nothing for MPI
        loss, grads = distributed.all_reduce((loss, grads), "mean")
    step = gg.compile([x, y], loss, gg.optim.sgd(grads, params), backend="native", threads=1)
    return lambda: step(images, labels)


def measure(seconds):
    """On every rank: the seconds a call, and the loss after a few steps, for each case."""
    x = gg.Input("x")
    smallest = gg.compile([x], distributed.all_reduce(x, "mean"), backend="native")
    calls = {f"batch {batch}": training_step(batch) for batch in BATCHES}
    found = {}
    for name, call in (calls | {"one scalar": lambda: smallest(1.0)}).items():
        loss, times = float([call() for _ in range(3)][-1]), []
        while smallest(sum(times)) < seconds:  # all ranks stop together
            start = time.perf_counter()
            for _ in range(5):
                call()
            times.append(time.perf_counter() - start)
        found[name] = np.median(times) / 5, loss
    if distributed.rank() == 0:
        print(json.dumps(found))


def compare(options):
    def job(ranks):
        command = [options.launcher, "-n", str(ranks), sys.executable, __file__, "--measure"]
        return json.loads(subprocess.check_output([*command, "--seconds", str(options.seconds)]))

    rounds = [(job(1), job(options.ranks)) for _ in range(options.rounds)]
    print(f"{'':12}{'1 rank':>12}{f'{options.ranks} ranks':>12}{'speed-up':>10}")
    for name in rounds[0][0]:
        times, losses = np.array([[found[name] for found in pair] for pair in rounds]).T
        np.testing.assert_allclose(*losses, rtol=1e-4)
        one, many = np.median(times, 1) * 1e3
        print(f"{name:12}{one:9.3f} ms{many:9.3f} ms{np.median(times[0] / times[1]):10.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5)
    # MPICH's plain mpiexec listens on every interface, and this one does not.
    parser.add_argument("--launcher", default=Path(sys.executable).with_name("mpiexec.gforker"))
    parser.add_argument("--measure", action="store_true", help="be one rank of a job")
    options = parser.parse_args()
    measure(options.seconds) if options.measure else compare(options)
