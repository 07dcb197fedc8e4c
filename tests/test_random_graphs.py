"""Random graphs, optimised and native, against unoptimised NumPy.

To search on: `GORGO_FUZZ=1000 GORGO_FUZZ_SEED=0 pytest tests/test_random_graphs.py -k seeds`.
If the process dies, `-v` shows the seed, and `tests/random_graphs.py` prints its script.
"""

import os

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings, strategies as st
from random_graphs import generate, shrunk
from rounding import OutOfRange

import gorgo as gg
from gorgo.rewrite import EXACT, rewrite

BACKENDS = os.environ.get("GORGO_TEST_BACKENDS", "numpy,native").split(",")
CONFIGURATIONS = [
    (backend, optimize)
    for backend in BACKENDS
    for optimize in (True, False)
    if optimize or backend != "numpy"
]
FIRST, COUNT = (int(os.environ.get(name, 0)) for name in ("GORGO_FUZZ_SEED", "GORGO_FUZZ"))
# Made of bits, as hypothesis draws integers from the source's literals too, which edits change.
SEEDS = st.tuples(*[st.booleans()] * 24).map(lambda bits: sum(b << i for i, b in enumerate(bits)))


def assert_agrees(seed):
    script = generate(seed, CONFIGURATIONS)
    if error := script.failure():
        script, error = shrunk(script, error)
        report = f"seed {seed}: {type(error).__name__}: {error}"
        pytest.fail(f"{report}\n\n# Run with PYTHONPATH=.:tests\n{script}", pytrace=False)


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],  # a seed does not shrink; its script does
    suppress_health_check=list(HealthCheck),
)
@given(seed=SEEDS)
def test_backends_agree(seed):
    assert_agrees(seed)


if COUNT:

    @pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
    def test_seeds(seed):
        assert_agrees(seed)


def test_tolerances_are_tight():
    tight = []
    for seed in range(40):
        try:
            checked = generate(seed, []).run()
        except OutOfRange:
            continue
        for value, tolerance in checked:
            if value.dtype.kind in "fc" and value.size and np.isfinite(value).all() and value.any():
                tight.append(np.median(tolerance) <= 1e-3 * abs(value).max())
    assert len(tight) > 80
    assert np.mean(tight) > 0.95


def test_a_slightly_wrong_rewrite_is_caught_and_shrunk():
    rule = rewrite(gg.Tanh)(lambda node: 2.0002 * gg.sigmoid(2 * node.inputs[0]) - 1.0001)
    EXACT.append(rule)
    try:
        scripts = (generate(seed, [("numpy", True)]) for seed in range(100))
        script, error = shrunk(*next((s, error) for s in scripts if (error := s.failure())))
    finally:
        EXACT.remove(rule)
    assert isinstance(error, AssertionError)
    assert "tanh" in str(script)
    assert len(script.outputs) == 1
    assert script.failure() is None
