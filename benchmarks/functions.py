"""What a function saves in compile time, and what a checkpoint saves in memory and costs in time.

    python benchmarks/functions.py

Each figure comes from a fresh process with an empty cache.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import gorgo as gg


def relax(x, w):
    """About 150 ops, in several kernels."""
    for k in range(12):
        h = gg.tanh(x @ w + k)
        x = x + 0.1 * (h - h.mean()) / gg.sqrt(1 + (h * h).sum())
    return x


def compile_seconds(places, gradient):
    """From the first node to the first result."""
    start, body = time.perf_counter(), gg.function(relax)
    y = x = gg.Input("x", 32)
    w = gg.Input("w", (32, 32))
    for _ in range(places):
        y = body(y, w)
    outputs = gg.grad(y.sum(), [x, w]) if gradient else y
    gg.compile([x, w], outputs, backend="native")(np.ones(32), np.eye(32))
    return time.perf_counter() - start


def scan_gradient(steps, width, checkpoint):
    """The seconds of the quickest of three calls, and the process's peak memory in megabytes."""
    x = gg.Input("x", width)
    last = gg.scan(
        lambda c, _: (c + 1e-3 * gg.sin(c), None), x, length=steps, checkpoint=checkpoint
    )[0]
    f, seconds = gg.compile([x], gg.grad(last.sum(), x), backend="native"), []
    for _ in range(3):
        start = time.perf_counter()
        f(np.linspace(0, 1, width))
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return min(seconds), peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def afresh(function, *args):
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as os.environ["GORGO_CACHE_DIR"],
        ProcessPoolExecutor(1, context) as pool,
    ):
        return pool.submit(function, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--width", type=int, default=100_000, help="the plain scan takes 16 GB")
    options = parser.parse_args()
    for name, gradient in (("value", False), ("gradient", True)):
        one, many = (afresh(compile_seconds, places, gradient) for places in (1, 100))
        print(f"{name}: {one:.2f} s at one place, {many:.2f} s at 100, {many / one:.2f} times")
    (plain, much), (slower, little) = (
        afresh(scan_gradient, options.steps, options.width, flag) for flag in (False, True)
    )
    print(f"scan: {plain:.2f} s and {much:.0f} MB")
    print(
        f"with checkpoint: {slower:.2f} s and {little:.0f} MB, {slower / plain:.2f} times the time"
    )


if __name__ == "__main__":
    main()
