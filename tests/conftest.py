import os

import numpy as np
import pytest

BACKENDS = os.environ.get("GORGO_TEST_BACKENDS", "numpy,native").split(",")


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
