"""The benchmark models on a device, and their kernels under NVRTC."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

from gorgo.backends.gpu.driver import Limits
from gorgo.backends.gpu.program import Program

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
import systems
import workloads

every_model = pytest.mark.parametrize("name", workloads.ALL)


def built(name, backend):
    w = workloads.ALL[name](np.random.default_rng(0))
    return systems.gorgo(w, backend), list((w.data if w.mode == "train" else w.params).values())


@every_model
def test_model_agrees_with_numpy_and_stays_on_the_device(name, gpu):
    (ours, args), (reference, _) = built(name, gpu), built(name, "numpy")
    assert "host" not in str(ours.tape)
    for _ in range(3):  # later losses show that the gradients and the updates are right
        for found, expected in zip(ours(*args), reference(*args), strict=True):
            assert found.dtype == expected.dtype and found.shape == expected.shape
            limit = 100 * np.finfo(expected.dtype).eps  # sums of thousands, in different orders
            assert np.linalg.norm(found - expected) <= limit * np.linalg.norm(expected)


@every_model
def test_kernels_compile_under_nvrtc(name, gpu):
    if os.environ.get("GORGO_TEST_SIMULATED_CUDA"):
        pytest.skip("the simulation stands in for NVRTC too")
    pytest.importorskip("cupy")
    from gorgo.backends.gpu.cuda import machine_code

    hopper = Limits("H100", threads=1024, shared_bytes=49152, doubles=True, multiplies=True)
    program = Program(built(name, "numpy")[0].portable_tape, hopper)
    code = machine_code(program.text(), "sm_90")
    assert code.startswith(b"\x7fELF")
    assert all(b"kernel%d\0" % i in code for i in range(len(program.sources)))
