"""Build the C runtime. The metadata is in setup.cfg."""

from glob import glob

import numpy as np
from setuptools import Extension, setup

runtime = Extension(
    "gorgo_native._runtime",
    sources=sorted(glob("gorgo_native/runtime/*.c")),
    depends=sorted(glob("gorgo_native/*/*.h")),
    include_dirs=["gorgo_native/include", np.get_include()],
    # gorgo_native/extension.py builds the same sources, and its flags must mean the same.
    extra_compile_args=[
        "-O2",
        "-ffp-contract=off",
        "-fwrapv",
        "-fno-strict-aliasing",
        "-fvisibility=hidden",
        "-pthread",
    ],
    extra_link_args=["-pthread"],
    libraries=["m"],
    # With no C compiler the install still succeeds, and the NumPy backend works.
    optional=True,
)

setup(ext_modules=[runtime])
