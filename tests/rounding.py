"""Compares a compiled graph with its unoptimised NumPy value, allowing for rounding and no more.

A value is *exact* if IEEE arithmetic fixes its bits, and must then be equal on every backend. The
rest are *loose*: sums, transcendental functions, and what is computed from them. Each element of a
loose value gets its own tolerance, measured by running the graph again with a few roundings' worth
of noise in every loose op. So cancellation widens the tolerance only where it happens.
"""

import zlib
from functools import partial

import numpy as np

import gorgo as gg
from gorgo.backends.reference import Program, prepared, run_scan
from gorgo.control.branching import Cond
from gorgo.control.scanning import Scan
from gorgo.graph.bodies import arguments_like
from gorgo.graph.dims import substitute
from gorgo.graph.node import Composite, Multiple, Result
from gorgo.graph.traversal import toposort
from gorgo.ops.contraction import Contract
from gorgo.ops.cumulative import Running
from gorgo.ops.elementwise import Flat
from gorgo.ops.gathering import Gather, ScatterAdd, ScatterSet
from gorgo.ops.placing import Overwrite, Place
from gorgo.ops.reductions import Extreme
from gorgo.ops.views import View

SELECTING = (
    *(View, Gather, ScatterSet, Overwrite, Extreme, Flat, Result, gg.Concatenate, gg.Where),
    *(gg.Neg, gg.Maximum, gg.Minimum, gg.Real, gg.Imag, gg.Conj, gg.Complex),
)
CORRECTLY_ROUNDED = (
    *(gg.Add, gg.Sub, gg.Mul, gg.Div, gg.Sqrt, gg.Abs, gg.Sign, gg.Cast),
    *(gg.DivNoNan, gg.SquaredDifference, gg.Remainder),
)
SUMMING = (gg.Sum, Contract, ScatterAdd, Place, Running)
NOISE = 4  # roundings, in each loose op
MARGIN = 8  # times the largest deviation that the noise causes
LARGEST = 1e6  # keeps overflow far away, in whatever order a backend works


class OutOfRange(Exception):
    """A graph whose value is not defined well enough to compare."""


def sample(name, shape, dtype):
    """Data for a leaf. A name that starts with `tie` repeats values, and `nan` holds a NaN."""
    rng, dtype = np.random.default_rng(zlib.crc32(name.encode())), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(0 if dtype.kind == "u" else -9, 10, shape), dtype)
    x = rng.integers(-4, 5, shape) / 2 if name.startswith("tie") else rng.normal(size=shape)
    x = np.array(x + 1j * rng.normal(size=shape) if dtype.kind == "c" else x, dtype)
    if name.startswith("nan") and x.size > 1:
        x.flat[rng.integers(x.size)] = np.nan
    return x


def concrete(shape, sizes):
    return tuple(substitute(size, sizes) for size in shape)


def leaf_value(leaf, sizes):
    return sample(leaf.name, concrete(leaf.shape, sizes), leaf.dtype)


def mark_loose(outputs, loose):
    """Extend `loose`, which says of each node whether its last bits may vary."""
    for node in toposort(outputs, loose.__contains__):
        if node in loose:
            continue
        if isinstance(node, Multiple):
            loose[node] = True
        elif node.dtype.kind not in "fc" or not node.inputs:
            loose[node] = False
        else:
            real = all(x.dtype.kind != "c" for x in node.inputs)
            fixed = isinstance(node, SELECTING) or (real and isinstance(node, CORRECTLY_ROUNDED))
            loose[node] = not fixed or any(loose[x] for x in node.inputs)
    return loose


def observed(arguments, outputs, flags, observe):
    """A program that passes each op's value through `observe`, such as `in_range` or `noisy`."""
    loose = mark_loose(outputs, dict(zip(arguments, flags, strict=True)))
    return Program(arguments, outputs, partial(observed_op, loose=loose, observe=observe))


def observed_op(node, loose, observe):
    flags = [loose[x] for x in node.inputs]
    if isinstance(node, Scan):
        flags[: node.carries] = [x.dtype.kind in "fc" for x in node.inputs[: node.carries]]
        body = observed(node.body.arguments, node.body.outputs, flags, observe)
        return partial(run_scan, node, body)
    if isinstance(node, Cond):
        then, other = (observed(b.arguments, b.outputs, flags[1:], observe) for b in node.bodies)
        return lambda arrays, sizes: (then if arrays[0] else other)(arrays[1:], sizes)
    if isinstance(node, Composite):
        arguments = arguments_like(node.inputs)
        program = observed(arguments, [node.with_inputs(arguments).expand()], flags, observe)
        return lambda arrays, sizes: program(arrays, sizes)[0]
    run = prepared(node)
    return lambda arrays, sizes: observe(node, loose[node], arrays, run(arrays, sizes), sizes)


def in_range(node, _, arrays, value, sizes):
    """An observer that refuses huge values, and the conversions that C leaves undefined."""
    computed = not isinstance(node, gg.Constant | View | Extreme)  # a softmax holds infinities
    if computed and node.dtype.kind in "fc" and np.any(abs(value) > LARGEST):
        raise OutOfRange
    converts = isinstance(node, gg.Cast) and node.dtype.kind in "iu" and arrays[0].dtype.kind == "f"
    if converts and not np.array_equal(np.trunc(arrays[0]), value):
        raise OutOfRange
    return value


def noisy(rng, sign, node, loose, arrays, value, sizes):
    """An observer that disturbs each rounded value."""
    if not loose or isinstance(node, SELECTING):
        return value
    scale = abs(value)
    if isinstance(node, SUMMING):  # a sum's error grows with its terms, not with its value
        terms = [abs(x).astype(x.dtype) if x.dtype.kind in "fc" else x for x in arrays]
        scale = abs(node.evaluate(terms, sizes))
    elif isinstance(node, gg.Log):  # log(1 + x) may become log1p(x)
        scale = scale + 1
    limits, noise = np.finfo(value.dtype), rng.standard_normal(value.shape)
    if value.dtype.kind == "c":
        noise = noise + 1j * rng.standard_normal(value.shape)
    return np.asarray(
        value + sign * NOISE * noise * (limits.eps * scale + limits.tiny), value.dtype
    )


def tolerances(inputs, results, arrays, sizes, expected):
    """For each result, how far each element may be from its expected value."""
    worst = [np.zeros(np.shape(y)) for y in expected]
    exact = [False] * len(inputs)
    with np.errstate(all="ignore"):
        observed(inputs, results, exact, in_range)(arrays, sizes)
        for seed in range(3):
            for sign in (1, -1):  # from a kink, one of the two must move
                observe = partial(noisy, np.random.default_rng(seed), sign)
                found = observed(inputs, results, exact, observe)(arrays, sizes)
                for i, (y, own) in enumerate(zip(found, expected, strict=True)):
                    if y.dtype.kind in "fc":
                        worst[i] = np.maximum(worst[i], abs(y - own))
    # Among many elements, a few escape the noise by chance: the typical deviation is their floor.
    known = [gap[np.isfinite(gap)] for gap in map(np.asarray, worst)]
    floors = [np.mean(gaps) if gaps.size else 0 for gaps in known]
    return [
        MARGIN * (np.where(np.isnan(gap), np.inf, gap) + floor)
        for gap, floor in zip(worst, floors, strict=True)
    ]


def _run(vm, updates, arrays):
    for param in vm.params.values():
        param.value = leaf_value(param, {})
    copies = [array.copy() for array in arrays]
    results = [*vm(*copies), *(param.value for param in updates)]
    assert all(a.tobytes() == b.tobytes() for a, b in zip(arrays, copies, strict=True)), "written"
    for param in vm.params.values():
        param.value = leaf_value(param, {})
    return [np.asarray(y) for y in results]


def assert_within(found, expected, tolerance, what):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), f"{what}: wrong type"
    right = found == expected
    if found.dtype.kind in "fc":
        with np.errstate(all="ignore"):
            near = abs(found - expected) <= tolerance
        right = np.where(np.isnan(expected), np.isnan(found), right | near | np.isinf(tolerance))
    if not np.all(right):
        wrong = np.argwhere(~np.asarray(right))
        at, last = (tuple(map(int, wrong[i])) for i in (0, -1))
        raise AssertionError(
            f"{what}, {found.dtype}{list(found.shape)}: {len(wrong)} wrong, from {at} to {last}; "
            f"the first is {found[at]}, not {expected[at]} "
            f"+- {np.broadcast_to(tolerance, found.shape)[at]:.1g}"
        )


def compare(inputs, outputs, updates, bindings, configurations):
    """Check each (backend, optimize) at each binding of the names; give values and tolerances."""
    reference = gg.compile(inputs, outputs, updates, backend="numpy", optimize=False)
    results, cases = [*outputs, *updates.values()], []
    for sizes in bindings:
        arrays = [leaf_value(x, sizes) for x in inputs]
        expected = _run(reference, updates, arrays)
        cases.append(
            (sizes, arrays, expected, tolerances(inputs, results, arrays, sizes, expected))
        )
    for backend, optimize in configurations:
        vm = gg.compile(inputs, outputs, updates, backend=backend, optimize=optimize)
        alone = None
        for sizes, arrays, expected, allowed in cases:
            found = _run(vm, updates, arrays)
            where = f"{backend}, optimize={optimize}, {sizes}"
            for i, triple in enumerate(zip(found, expected, allowed, strict=True)):
                assert_within(*triple, f"{where}, result {i}")
            if backend == "native" and any(array.size > 2000 for array in arrays):
                alone = alone or gg.VM(vm.portable_tape, backend, threads=1)
                for i, pair in enumerate(zip(_run(alone, updates, arrays), found, strict=True)):
                    assert_within(*pair, 0, f"{where}, result {i} on one thread against several")
    return [pair for *_, expected, allowed in cases for pair in zip(expected, allowed, strict=True)]
