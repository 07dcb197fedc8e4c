"""gorgo against itself and OpenBLAS: matrix products, named sizes, threads, memory, import time.

    properties.py [products] [named] [unknown] [threads] [ceiling] [crowd] [memory] [import]

Every figure is a ratio of two measurements that are taken in turn, in one run.
"""

import os
import subprocess
import sys
import time
from functools import partial

for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # these would pin an old, slow kernel
    os.environ.pop(name, None)

import numpy as np  # noqa: E402
import systems  # noqa: E402
import workloads  # noqa: E402

import gorgo as gg  # noqa: E402

REST = 0.15  # seconds, for one library's idle threads to stop spinning before the other is timed


def seconds_a_call(call, seconds):
    times, end = [], time.perf_counter() + seconds
    count = 1
    while time.perf_counter() < end or len(times) < 3:
        start = time.perf_counter()
        for _ in range(count):
            call()
        taken = time.perf_counter() - start
        times.append(taken / count)
        count *= 2 if taken < 0.002 else 1
    return float(np.median(times))


def ratio(first, second, rounds=41, seconds=0.01, rest=0):
    """The first call's time over the second's: the median of many turns, as machines drift."""
    turns = [
        [time.sleep(rest) or seconds_a_call(call, seconds) for call in (first, second)]
        for _ in range(rounds)
    ]
    return float(np.median([a / b for a, b in turns]))


def products():
    """OpenBLAS's time over gorgo's, both through NumPy arrays. T marks a transposed operand."""
    cases = [((n, n), (n, n), "") for n in (64, 128, 256, 500, 1024, 2048)]
    cases += [((n, n), (n, n), turned) for n in (128, 1024) for turned in ("TN", "NT", "TT")]
    cases += [((64, 64, 64), (64, 64, 64), ""), ((16, 128, 256), (16, 256, 128), "")]
    cases += [((20_000, 64), (64, 64), ""), ((20_000, 300), (300, 8), "")]
    cases += [((20_000, 64), (20_000, 64), "TN"), ((8, 1024), (1024, 1024), "")]
    cases += [((1024, 16), (16, 1024), ""), ((1024, 1024), (1024,), "")]
    rng = np.random.default_rng(0)
    for left, right, turned in cases:
        ratios = []
        for dtype in ("float32", "float64"):

            def product(a, b, turned=turned):
                return (a.mT if turned[:1] == "T" else a) @ (b.mT if turned[1:] == "T" else b)

            arrays = [rng.normal(size=shape).astype(dtype) for shape in (left, right)]
            inputs = [gg.Input("a", left, dtype), gg.Input("b", right, dtype)]
            ours = gg.compile(inputs, product(*inputs), backend="native")
            np.testing.assert_allclose(ours(*arrays), product(*arrays), atol=0.01)
            calls = (partial(f, *arrays) for f in (product, ours))
            ratios.append(f"{dtype} {ratio(*calls, rounds=7, seconds=0.05, rest=REST):5.2f}")
        print(f"{f'{left} @ {right} {turned}':42}", *ratios, sep="  ", flush=True)


def built(name, named=False, **options):
    """A workload as a call with no arguments. Its data are inputs, perhaps of named length."""
    w = workloads.ALL[name](np.random.default_rng(0))
    train = w.mode == "train"
    arrays = w.data if train else w.params | w.data
    batched = w.data or w.params
    inputs = {
        key: gg.Input(
            key, ("batch", *a.shape[1:]) if named and key in batched else a.shape, a.dtype
        )
        for key, a in arrays.items()
    }
    params = {key: gg.Param(a, name=key) if train else inputs[key] for key, a in w.params.items()}
    xp = systems.Namespace(
        gg, spelled_softmax=gg.softmax, **{k: getattr(gg.nn, k) for k in gg.nn.__all__}
    )
    loss = w.model(xp, params, inputs)
    grads = gg.grad(loss, params) if w.mode == "grad" else None
    updates = gg.optim.adam(loss, params) if train else None
    f = gg.compile(inputs.values(), [loss, grads], updates, backend="native", **options)
    return partial(f, *arrays.values())


def named():
    """The time with a named batch dimension, over the time with a fixed one."""
    for name in ("softmax", "logistic", "mixture", "ode", "mlp"):
        print(f"{name:10}{ratio(built(name, named=True), built(name)):5.2f}", flush=True)


def unknown():
    """The time of multinomial regression's gradient with every size named, over that with none."""
    sizes, rng = {"n": 20_000, "d": 20, "k": 3}, np.random.default_rng(0)
    arrays = {axes: rng.normal(size=[sizes[name] for name in axes]) for axes in ("nd", "dk", "nk")}

    def gradient(shape_of):
        x, w, y = inputs = [gg.Input(axes, shape_of(axes)) for axes in arrays]
        loss = gg.sum(gg.logsumexp(x @ w, axis=1)) - gg.sum(x @ w * y)
        return partial(gg.compile(inputs, [loss, gg.grad(loss, inputs)]), *arrays.values())

    fixed = gradient(lambda axes: arrays[axes].shape)
    estimated = gradient(lambda axes: [gg.Dim(name, estimate=sizes[name]) for name in axes])
    print(
        f"plain names {ratio(gradient(tuple), fixed):.2f}, estimates {ratio(estimated, fixed):.2f}"
    )


def threads():
    """The time on one thread, over the time on two."""
    for name in workloads.ALL:
        print(f"{name:10}{ratio(built(name, threads=1), built(name, threads=2)):5.2f}", flush=True)


def ceiling(cores=16):
    """The most that 16 cores could gain over one, if memory and barriers cost nothing."""
    for name in workloads.ALL:
        call = built(name, threads=1)
        rows = call.func.profile(*call.args).instructions
        turns = sum(row.seconds / row.tasks * -(-row.tasks // cores) for row in rows)
        print(f"{name:10}{sum(row.seconds for row in rows) / turns:5.1f}", flush=True)


def crowd():
    """Calls a second by twice as many processes as cores, over those by one process."""
    code = "import properties as p, sys; f = p.built(sys.argv[1]); print(flush=True); input(); "
    code += "print(p.calls_in(f, 2))"

    def calls(name, count):
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", code, name]
        here = os.path.dirname(os.path.abspath(__file__))
        workers = [subprocess.Popen(command, cwd=here, **options) for _ in range(count)]
        for worker in workers:
            worker.stdout.readline()
        for worker in workers:
            print(file=worker.stdin, flush=True)
        return sum(int(worker.communicate()[0]) for worker in workers)

    for name in ("logistic", "mlp"):
        print(f"{name:10}{calls(name, 2 * os.cpu_count()) / calls(name, 1):5.2f}", flush=True)


def calls_in(call, seconds):
    count, end = 0, time.perf_counter() + seconds
    while time.perf_counter() < end:
        call()
        count += 1
    return count


def memory():
    """A training step's arena, over the most that is alive in it at once."""
    for name in ("mlp", "cnn", "gpt"):
        tape = built(name).func.tape
        print(f"{name:10}{tape.arena_bytes / tape.live_bytes:5.2f} ({tape.arena_bytes:,} bytes)")


def import_time():
    """The milliseconds that `import gorgo` takes after `import numpy`."""
    code = (
        "import numpy, time; t = time.perf_counter(); import gorgo; print(time.perf_counter() - t)"
    )
    times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(9)]
    print(f"{np.median(times) * 1e3:.0f} ms")


ALL = {f.__name__: f for f in (products, named, unknown, threads, ceiling, crowd, memory)}
ALL["import"] = import_time

if __name__ == "__main__":
    for name in sys.argv[1:] or ALL:
        print(f"\n{name}: {ALL[name].__doc__}")
        ALL[name]()
