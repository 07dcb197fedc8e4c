"""A model that nutpie calls through C pointers. All that uses nutpie's private names is here."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from gorgo.extend.c_entry import CFunction
from gorgo.graph.dtypes import Array
from gorgo_native.extension import runtime

POSITION = "position"  # the one variable that nutpie records


class _Density(ctypes.Structure):
    """The struct of gorgo_native/runtime/sampler.h."""

    _fields_ = (("context", ctypes.c_void_p), ("status", ctypes.c_int))


class PointerModel:
    """What `nutpie.sample` asks of a compiled model."""

    reparameterized_names = None

    def __init__(self, entry: CFunction, start: Callable[[int], Array]) -> None:
        self._entry, self._start, self._density = entry, start, _Density(entry.context, 0)
        (self.n_dim,) = entry.inputs[0].shape
        self.coords: dict[str, Any] = {}

    def check(self) -> None:
        """Raise the error of the call that ended the run, if one did."""
        self._entry.check(self._density.status)

    def _make_sampler(self, settings: Any, init_mean: Array, cores: int, *rest: Any) -> Any:
        from nutpie import _lib

        (density, record), n = runtime().Entry.sampler_addresses(), self.n_dim
        user, sizes = ctypes.addressof(self._density), dict[str, int]()
        model = _lib.PyMcModel(
            _lib.LogpFunc(density, user, self),
            _lib.ExpandFunc(n, n, record, user, self),
            _lib.PyVariable.new_variables([POSITION], ["float64"], [(n,)], sizes, {}),
            *(n, sizes, {}, self._start, None),
        )
        return _lib.PySampler.from_pymc(settings, cores, model, *rest)
