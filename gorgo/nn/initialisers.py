"""Random starting weights, as NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from gorgo.errors import ArgumentError, DTypeError, ShapeError
from gorgo.graph.dims import as_shape
from gorgo.graph.dtypes import Array, DType, as_dtype

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Seed: TypeAlias = "int | np.random.Generator | None"


def generator(seed: Seed) -> np.random.Generator:
    """A NumPy generator as it is, or a new one from an integer, or from entropy for None."""
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise ArgumentError(
            "the seed of starting weights must be a non-negative integer, a "
            f"numpy.random.Generator or None, not {seed!r:.60}."
        ) from None


def weight_dtype(dtype: DTypeLike) -> DType:
    """A dtype that weights can have."""
    if (found := as_dtype(dtype)).kind != "f":
        raise DTypeError(f"weights must be float32 or float64, not {found}.")
    return found


def _draw(
    shape: Sequence[int], seed: Seed, dtype: DTypeLike, *, glorot: bool, uniform: bool
) -> Array:
    sizes = [int(size) for size in as_shape(shape)]
    if len(sizes) < 2:
        raise ShapeError(
            f"weights of shape {tuple(sizes)} have no inputs and outputs to count. Give (inputs, "
            "outputs) or (filters, channels, window...); a bias usually starts at zero."
        )
    first, second = (size * math.prod(sizes[2:]) for size in sizes[:2])
    fan_in = first if len(sizes) == 2 else second
    deviation = math.sqrt(2 / max(first + second if glorot else fan_in, 1))
    rng, limit = generator(seed), math.sqrt(3) * deviation
    values = rng.uniform(-limit, limit, sizes) if uniform else rng.normal(0, deviation, sizes)
    return values.astype(weight_dtype(dtype))


def glorot_uniform(shape: Sequence[int], seed: Seed = None, dtype: DTypeLike = "float32") -> Array:
    """Uniform weights of variance 2 / (fan in + fan out)."""
    return _draw(shape, seed, dtype, glorot=True, uniform=True)


def glorot_normal(shape: Sequence[int], seed: Seed = None, dtype: DTypeLike = "float32") -> Array:
    """Normal weights of variance 2 / (fan in + fan out)."""
    return _draw(shape, seed, dtype, glorot=True, uniform=False)


def he_uniform(shape: Sequence[int], seed: Seed = None, dtype: DTypeLike = "float32") -> Array:
    """Uniform weights of variance 2 / fan in, which suits relu."""
    return _draw(shape, seed, dtype, glorot=False, uniform=True)


def he_normal(shape: Sequence[int], seed: Seed = None, dtype: DTypeLike = "float32") -> Array:
    """Normal weights of variance 2 / fan in, which suits relu."""
    return _draw(shape, seed, dtype, glorot=False, uniform=False)
