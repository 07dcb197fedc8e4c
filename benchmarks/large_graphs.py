"""Time and memory for graphs of many nodes, by stage. Both should grow in step with the size.

    python benchmarks/large_graphs.py --nodes 10000 100000

Each graph gets a fresh process and an empty kernel cache. Its value and its gradient are checked
against the same formula run on NumPy arrays.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time

import numpy as np

import gorgo as gg

WIDTH = 4


def chain(xp, x, nodes):
    """Each op needs the one before it, and the gradient needs them all."""
    for _ in range(nodes // 5):
        x = x + xp.sin(x) * 1e-4
    return x.sum()


def wide_sum(xp, x, nodes):
    """Many different terms, which all read one computed value."""
    y = xp.tanh(x)
    return sum(xp.cos(y * (1 + i / nodes)) for i in range(nodes // 5)).sum() / nodes


def recurrence(xp, x, nodes):
    """A small recurrent network, unrolled in Python. It reads a row of data at each step."""
    steps = nodes // 5
    data = x * np.random.default_rng(0).normal(size=(steps, WIDTH))
    weights, state, states = x[:, None] * x / 4, x, []
    for t in range(steps):
        state = xp.tanh(weights @ state + data[t])
        states.append(state)
    return (xp.stack(states) ** 2).mean()


FAMILIES = {family.__name__: family for family in (chain, wide_sum, recurrence)}


def stages(family, nodes):
    """Take a graph from nothing to checked results, yielding each stage's name as it ends."""
    x = gg.Input("x", WIDTH)
    loss = family(gg, x, nodes)
    yield "build"
    slope = gg.grad(loss, x)
    yield "grad"
    tape = gg.lower([x], [loss, slope])
    yield "lower"
    vm = gg.VM(tape, "native")
    yield "compile"
    at, along = np.linspace(0.2, 0.9, WIDTH), np.linspace(-1, 2, WIDTH)
    value, gradient = vm(at)
    yield "call"
    expected = family(np, at + 1e-30j * along, nodes)  # a complex step gives the exact slope
    np.testing.assert_allclose(value, expected.real, rtol=1e-9)
    np.testing.assert_allclose(gradient @ along, expected.imag * 1e30, rtol=1e-9)


def _cpu_seconds():
    """Of this process, and of the C compilers that it has run."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time(), children.ru_utime + children.ru_stime


def measure(name, nodes):
    cells, (last, _) = [], _cpu_seconds()
    with tempfile.TemporaryDirectory() as os.environ["GORGO_CACHE_DIR"]:
        for stage in stages(FAMILIES[name], nodes):
            now, compilers = _cpu_seconds()
            cells.append(f"{stage} {now - last:.3g} s")
            last = now
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
    print(f"{name}, {nodes} nodes: {', '.join(cells)}, cc {compilers:.3g} s, {megabytes:.0f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    options = parser.parse_args()
    for name in options.families:
        for nodes in options.nodes:
            process = multiprocessing.get_context("spawn").Process(
                target=measure, args=(name, nodes)
            )
            process.start()
            process.join()
            if process.exitcode:
                sys.exit(f"{name} failed at {nodes} nodes.")


if __name__ == "__main__":
    main()
