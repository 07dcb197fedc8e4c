"""Each installed compiler passes its test, and its elementwise kernels agree with NumPy."""

import importlib.util
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from op_table import ELEMENTWISE

import gorgo as gg
from gorgo_native import cache, extension, selftest, target, toolchain

NUMBERED = [*(f"gcc-{n}" for n in range(11, 17)), *(f"clang-{n}" for n in range(14, 24))]
# One name for each installed program, and the usual ones even if they are missing.
INSTALLED = {Path(path).resolve(): name for name in NUMBERED if (path := shutil.which(name))}
USUAL = ["gcc", "clang", "clang-19"]
for usual in filter(None, map(shutil.which, USUAL)):
    INSTALLED.pop(Path(usual).resolve(), None)
LENGTH = 75  # whole vectors and a tail, at every width
EDGES = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan]


@pytest.fixture(params=[*USUAL, *INSTALLED.values(), "zig"])
def compiler(request, monkeypatch):
    name = request.param
    if not (importlib.util.find_spec("ziglang") if name == "zig" else shutil.which(name)):
        pytest.skip(f"needs {name}")
    extension.runtime()  # before the compiler changes
    zig = shlex.join([sys.executable, "-m", "ziglang", "cc"])
    monkeypatch.setenv("CC", zig if name == "zig" else name)
    return toolchain.find_compiler()


@pytest.mark.parametrize("isa", [known.name for known in target.supported()])
def test_the_compiler_is_trusted(compiler, isa, monkeypatch):
    monkeypatch.setenv("GORGO_ISA", isa)
    assert cache.load(["int answer(void) { return 7; }"])[0].address("answer")


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_elementwise_ops_agree_with_numpy(compiler, dtype, rng):
    kind = np.dtype(dtype).kind
    inputs = [gg.Input(name, "n", dtype) for name in "abc"]
    rows = {name: row for name, row in ELEMENTWISE.items() if kind in row.kinds}
    outputs = {name: row.build(*inputs[: len(row.intervals)]) for name, row in rows.items()}
    if kind == "f":
        arrays = [rng.permutation([*rng.uniform(-3, 3, LENGTH - 7), *EDGES]) for _ in inputs]
    else:
        arrays = [rng.integers(-9, 9, LENGTH) for _ in inputs]
        outputs = {name: y for name, y in outputs.items() if y.dtype.kind in "bi"}
    found, expected = (gg.compile(inputs, outputs, backend=b)(*arrays) for b in ("native", "numpy"))
    for name, value in expected.items():
        if value.dtype.kind in "fc":
            # A miscompiled op is far off. The absolute part is for the roots of digamma and so on.
            tolerance = 64 * np.finfo(value.dtype).eps
            assert_allclose(found[name], value, tolerance, tolerance, err_msg=name)
        else:
            assert_array_equal(found[name], value, name)


@pytest.mark.skipif(target.BASELINE not in target.supported(), reason="reads x86 assembly")
def test_clang_merges_no_select_into_vpternlog(compiler):
    """Clang's fault needs a mask and a memory operand. This needs no processor with AVX-512."""
    flags = [*compiler.flags(target.AVX512), "-S", "-w"]
    assembly = compiler.build([selftest.source(target.AVX512)], flags).decode()
    assert "zmm" in assembly
    assert "clang" not in assembly or not re.search(r"vpternlog.*\(%.*\{%k", assembly)


def test_no_workaround_depends_on_a_compilers_version():
    templates = Path(gg.__file__).with_name("exporters") / "templates"
    version = re.compile(r"__clang_(major|minor)__|__GNUC_MINOR__|__GNUC__\s*[<>=!]")
    files = [*toolchain.INCLUDE.parent.glob("*/*.[ch]"), *templates.glob("*.[ch]")]
    assert files and not [file.name for file in files if version.search(file.read_text())]
