"""Dense factorisations of NumPy arrays: what the ops of `gorgo.ops.linear` mean.

Each takes a batch of matrices. A matrix that fails gives NaN, and leaves the others alone.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from gorgo.graph.dtypes import Array

SMALL = 16  # up to this size, neither backend needs SciPy
NEARLY_LARGEST = 0.9  # below 1, so that rounding does not decide between components of one size


def _spoiled(x: Array, good: Array) -> Array:
    """`x`, with NaN for the items that are not good."""
    return np.where(good.reshape(good.shape + (1,) * (x.ndim - good.ndim)), x, np.nan)


def _finite(a: Array) -> Array:
    return np.asarray(np.isfinite(a).all((-2, -1)))


def _attempted(function: Callable[[Array], Array], a: Array, rows: int) -> Array:
    """`function` of each finite matrix for which it does not raise."""
    out, good = np.full((*a.shape[:-2], rows, a.shape[-1]), np.nan, a.dtype), _finite(a)
    try:
        out[good] = function(a[good])
    except np.linalg.LinAlgError:
        for item in filter(good.__getitem__, np.ndindex(good.shape)):
            with suppress(np.linalg.LinAlgError):
                out[item] = function(a[item])
    return out


def cholesky(a: Array) -> Array:
    """The lower factor, from the lower triangle."""
    factor = _attempted(np.linalg.cholesky, np.tril(a), a.shape[-1])
    return _spoiled(factor, _finite(factor))


def eigh(a: Array) -> tuple[Array, Array]:
    """The eigenvalues and the eigenvectors, from the lower triangle."""

    def joined(a: Array) -> Array:
        values, vectors = np.linalg.eigh(a)
        return np.concatenate([values[..., None, :], vectors], -2)

    both = _attempted(joined, np.tril(a), a.shape[-1] + 1)
    values, vectors = both[..., 0, :], both[..., 1:, :]
    if vectors.size:
        large = abs(vectors) >= NEARLY_LARGEST * abs(vectors).max(-2, keepdims=True)
        vectors = vectors * np.sign(np.take_along_axis(vectors, large.argmax(-2)[..., None, :], -2))
    return values, vectors


def _exchange(x: Array, row: int, pivots: Array) -> None:
    """Swap one row of each matrix with its pivot row. A pivot outside the matrix swaps nothing."""
    other = pivots[..., row]
    at = (*np.indices(other.shape), np.where((other >= 0) & (other < x.shape[-2]), other, row))
    x[at], x[..., row, :] = x[..., row, :].copy(), x[at].copy()


def _parities(pivots: Array) -> Array:
    return np.where(pivots == np.arange(pivots.shape[-1]), 1, -1).astype("int8")


def lu(a: Array) -> tuple[Array, Array, Array]:
    """Gaussian elimination with row exchanges; see `LU`."""
    good, n = _finite(a), a.shape[-1]
    packed, pivots = np.where(good[..., None, None], a, 0), np.empty(a.shape[:-1], "int32")
    if n > SMALL:
        from scipy.linalg import get_lapack_funcs

        getrf = get_lapack_funcs("getrf", dtype=a.dtype)
        for item in np.ndindex(good.shape):
            packed[item], pivots[item], _ = getrf(packed[item])
    else:
        for j in range(n):
            pivots[..., j] = j + abs(packed[..., j:, j]).argmax(-1)
            _exchange(packed, j, pivots)
            pivot, column = packed[..., j, j, None], packed[..., j + 1 :, j]
            column /= np.where(pivot == 0, 1, pivot)
            packed[..., j + 1 :, j + 1 :] -= column[..., None] * packed[..., j, None, j + 1 :]
    packed = _spoiled(packed, good & _finite(packed))
    return packed, pivots, packed.diagonal(0, -2, -1) * _parities(pivots)


def _substitute(a: Array, x: Array, lower: bool, unit: bool) -> None:
    """Solve a triangular system in place, by halves, so that matrix products do the work."""
    if (n := a.shape[-1]) > 1:
        head, tail = (slice(n // 2), slice(n // 2, n))[:: 1 if lower else -1]
        _substitute(a[..., head, head], x[..., head, :], lower, unit)
        x[..., tail, :] -= a[..., tail, head] @ x[..., head, :]
        _substitute(a[..., tail, tail], x[..., tail, :], lower, unit)
    elif n and not unit:
        x /= a


def _regular(a: Array) -> Array:
    return np.asarray((abs(a.diagonal(0, -2, -1)) > 0).all(-1))


def solve_triangular(b: Array, a: Array, lower: bool, transposed: bool, unit: bool) -> Array:
    """The solution of `a @ x = b`, or of `a.mT @ x = b`, from one triangle of `a`."""
    x = np.array(b)
    _substitute(a.mT if transposed else a, x, lower != transposed, unit)
    return x if unit else _spoiled(x, _regular(a))


def _undo_elimination(x: Array, packed: Array, pivots: Array) -> None:
    """Multiply in place by the transpose of the matrix that turns `a` into its upper factor."""
    _substitute(packed.mT, x, lower=False, unit=True)
    for row in reversed(range(packed.shape[-1])):
        _exchange(x, row, pivots)


def solve(b: Array, packed: Array, pivots: Array, transposed: bool) -> Array:
    """The solution of `a @ x = b`, or of `a.mT @ x = b`, from the factors of `a`."""
    x = np.array(b)
    if transposed:
        _substitute(packed.mT, x, lower=True, unit=False)
        _undo_elimination(x, packed, pivots)
    else:
        for row in range(packed.shape[-1]):
            _exchange(x, row, pivots)
        _substitute(packed, x, lower=True, unit=True)
        _substitute(packed, x, lower=False, unit=False)
    return _spoiled(x, _regular(packed))


def cofactors(packed: Array, pivots: Array) -> Array:
    """`det(a) * inv(a).mT` from the factors of `a`, with no division; see `Cofactors`."""
    n, diagonal = packed.shape[-1], packed.diagonal(0, -2, -1)
    x = np.broadcast_to(np.eye(n, dtype=packed.dtype), packed.shape).copy()
    for m in reversed(range(n)):  # column m is finished, and joins the sums of those before it
        x[..., m:, :m] *= diagonal[..., m, None, None]
        x[..., m:, :m] -= x[..., m:, m, None] * packed[..., None, :m, m]
    for m in range(n):
        x[..., m + 1 :, m + 1 :] *= diagonal[..., m, None, None]
        x[..., :m, :m] *= diagonal[..., m, None, None]
    _undo_elimination(x, packed, pivots)
    return _spoiled(x * _parities(pivots).prod(-1, "int8")[..., None, None], _finite(packed))


def diagonalise(a: Array) -> tuple[Array, Array, Array]:
    """Gaussian elimination with complete pivoting; see `Diagonalisation`."""
    good, n = _finite(a), a.shape[-1]
    rest = np.where(good[..., None, None], a, 0)
    left, right = (np.broadcast_to(np.eye(n, dtype=a.dtype), a.shape).copy() for _ in range(2))
    rows, columns = np.empty((2, *a.shape[:-1]), "int64")
    for j in range(n):
        best = abs(rest[..., j:, j:]).reshape(*a.shape[:-2], (n - j) ** 2).argmax(-1)
        rows[..., j], columns[..., j] = j + best // (n - j), j + best % (n - j)
        for x, others in (rest, rows), (left, rows), (rest.mT, columns), (right.mT, columns):
            _exchange(x, j, others)
        pivot = np.where(rest[..., j, j, None] == 0, 1, rest[..., j, j, None])
        down, across = rest[..., j + 1 :, j] / pivot, rest[..., j, j + 1 :] / pivot
        rest[..., j + 1 :, j + 1 :] -= down[..., None] * rest[..., j, None, j + 1 :]
        left[..., j + 1 :, :] -= down[..., None] * left[..., j, None, :]
        right[..., j + 1 :] -= right[..., j, None] * across[..., None, :]
    signs, good = _parities(rows) * _parities(columns), good & _finite(rest)
    left, pivots = left * signs[..., None], rest.diagonal(0, -2, -1) * signs
    return _spoiled(left, good), _spoiled(pivots, good), _spoiled(right, good)
