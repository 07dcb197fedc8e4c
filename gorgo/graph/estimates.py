"""Typical values of named sizes, for the choices that affect only speed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache

from gorgo.graph.dims import Dim, Heaviside, Size, _polynomial, names_in, product, substitute

DEFAULT_ESTIMATE = 256
_ESTIMATES: ContextVar[tuple[tuple[str, int], ...]] = ContextVar("estimates", default=())


@contextmanager
def estimate_scope(estimates: Mapping[str, int]) -> Iterator[None]:
    """Within this block, `guess` takes some names to have these values."""
    token = _ESTIMATES.set(tuple(estimates.items()))
    try:
        yield
    finally:
        _ESTIMATES.reset(token)


def guess(size: Size) -> int:
    """A typical value, for choices that change the speed by no more than a constant factor."""
    return size if isinstance(size, int) else size.estimate or _guess(size, _ESTIMATES.get())


def is_estimated(size: Size) -> bool:
    """Whether the guess at a size rests on the user's word, or is exact."""
    told = dict(_ESTIMATES.get())
    return isinstance(size, int) or bool(size.estimate) or told.keys() >= {*names_in(size)}


@lru_cache(maxsize=4096)
def _guess(size: Dim, estimates: tuple[tuple[str, int], ...]) -> int:
    # Work that a step may switch off is planned for when it is on.
    steps_on = sum(
        weight * product(_polynomial({(f,): 1}) for f in factors if not isinstance(f, Heaviside))
        for factors, weight in size.terms.items()
    )
    values = dict.fromkeys(names_in(size), DEFAULT_ESTIMATE) | dict(estimates)
    return max(int(substitute(steps_on, values)), 2)


def growth(size: Size) -> tuple[int, int]:
    """A key by which the least of some sizes is the one that grows slowest with the names."""
    return max(map(len, size.terms if isinstance(size, Dim) else [()])), guess(size)
