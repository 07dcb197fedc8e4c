"""The test that a compiler must pass before any code that it has built is loaded.

The kernels are in include/selftest.h. Their inputs and results are here, where the compiler can
neither fold nor change them. The results hold at every vector width, with and without FMA.
"""

from __future__ import annotations

import ctypes
import shlex
from array import array
from collections.abc import Callable, Sequence
from math import inf, nan
from typing import NamedTuple

from gorgo_native import compilers, library
from gorgo_native.target import Target
from gorgo_native.toolchain import Compiler, extra_flags

_BUFFER_ELEMENTS = 128  # so that a stray vector lands where it is seen, and does no harm


class Case(NamedTuple):
    """A call of a kernel. Its output starts as zeros, and must stay so after the results."""

    kernel: str
    inputs: Sequence[float]
    results: Sequence[float]
    precision: str = "d"  # "f" compares in float32, where FMA moves the last bit of a float64


CASES = (
    Case(
        "sinh",
        [-3, -0.5, -0.0, 2**-70, 0.25, 1, 20, -inf],
        [-10.017875, -0.5210953, -0.0, 2**-70, 0.25261232, 1.1752012, 242582592, -inf],
        precision="f",
    ),
    Case("floor_divide", [7, -7, 1, -5, 2, 2, 0.1, 0], [3, -4, 9, -inf]),
    Case(
        "masked_tails",
        range(8),
        [i if i <= count else 0 for count in range(1, 9) for i in range(1, 9)],
    ),
    Case("overlapping_stores", [1, 2, 4, 8, 16, 32, 64, 128], [1, 4, 9, 20, 40, 48, 32, 32]),
    # 0.1 * 10 rounds to 1, so only a fused product leaves anything after 1 is taken from it.
    Case("complex_product", [0.1, 1, 10, 1], [0, 10.1]),
    Case("complex_product", [1, 0.1, 1, 10], [0, 10.1]),
    Case("rounding", [0.1, 10, 3], [0, 0, 0.3, 0.30000000000000004]),
    Case("special_values", [nan, inf, -0.0], [1, 0, 0.0]),
    Case("subnormals", [2**-1000], [2**-1000]),
    Case("integer_overflow", [2**31 - 1], [1]),
)


def source(target: Target) -> str:
    """The C text of the kernels."""
    lanes = target.vector_bytes // 8
    preamble = library.preamble([("f64", lanes), ("f32", 2)], f"gg_sinh_f64x{lanes}")
    kernels = f'#define WIDE f64x{lanes}\n#include "selftest.h"\n'
    return f'{compilers.REQUIREMENTS}#include "kernel.h"\n{preamble}{kernels}'


def run(address: Callable[[str], int]) -> str:
    """The names of the kernels that give wrong bits, in a library that this thread just loaded."""
    kernel_type = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    outputs = [_buffer([]) for _ in CASES]
    try:
        for case, y in zip(CASES, outputs, strict=True):
            kernel, x = kernel_type(address(f"selftest_{case.kernel}")), _buffer(case.inputs)
            kernel(x.buffer_info()[0], y.buffer_info()[0], len(case.inputs))
    finally:
        ctypes.CFUNCTYPE(None)(address("restore_environment"))()
    wrong = [
        case.kernel
        for case, y in zip(CASES, outputs, strict=True)
        if array(case.precision, y).tobytes() != _buffer(case.results, case.precision).tobytes()
    ]
    return ", ".join(dict.fromkeys(wrong))


def explain(compiler: Compiler, target: Target, wrong: str) -> str:
    """What to tell the user of a compiler that got these kernels wrong."""
    flags = f" with GORGO_CFLAGS={shlex.join(extra_flags())!r}" if extra_flags() else ""
    narrower = ", or try GORGO_ISA=baseline" if target.vector_bytes > 16 else ""
    return (
        f"The C compiler `{compiler}`{flags} gives wrong results for "
        f"{target.name} in these test kernels: {wrong}. Remove any option that changes arithmetic, "
        f"such as -ffast-math, from CC and GORGO_CFLAGS, or name another compiler in CC{narrower}."
    )


def _buffer(values: Sequence[float], precision: str = "d") -> array[float]:
    return array(precision, [*values, *[0.0] * (_BUFFER_ELEMENTS - len(values))])
