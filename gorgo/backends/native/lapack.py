"""Calling SciPy's BLAS and LAPACK from generated C, through the pointers that it exports."""

from __future__ import annotations

import ctypes
import importlib
from functools import cache

from gorgo.errors import BackendError
from gorgo.graph.dtypes import DType

# Fortran takes every argument by address, so a count is all that a prototype needs.
_FUNCTIONS = {
    "potrf": ("lapack", 5),
    "getrf": ("lapack", 6),
    "syevd": ("lapack", 11),
    "trsm": ("blas", 11),
    "trsv": ("blas", 8),
}


def call(name: str) -> str:
    """C for the function whose address is in the variable `name`, ready for its arguments."""
    return f"((void (*)({', '.join(['const void *'] * _FUNCTIONS[name][1])})){name})"


@cache
def address(name: str, dtype: DType) -> int:
    """Where the float32 or float64 form of a function is. Its integers have 32 bits."""
    try:
        module = importlib.import_module(f"scipy.linalg.cython_{_FUNCTIONS[name][0]}")
    except ImportError as error:
        raise BackendError(
            f"large matrices, and those of named size, need SciPy ({error}): pip install scipy."
        ) from None
    capsule = module.__pyx_capi__[("s" if dtype.itemsize == 4 else "d") + name]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    prototype = name_of(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    if b"int *" not in prototype:
        raise BackendError(f"this build of SciPy's {name} does not take 32-bit integers.")
    return int(pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, prototype))
