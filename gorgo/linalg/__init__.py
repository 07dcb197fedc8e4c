"""Linear algebra over batches of real matrices, under NumPy's and SciPy's names.

The last two axes hold the matrices, and the others broadcast. A matrix that cannot be factorised
(it is singular, not positive definite or not finite) gives NaN, for that matrix alone.

`cholesky`, `eigh` and `eigvalsh` read one triangle of a matrix that they take to be symmetric. The
other triangle has gradient 0; for a symmetric gradient, pass `(a + a.mT) / 2`.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gorgo.errors import ArgumentError, AxisError, DTypeError, GraphError, ShapeError
from gorgo.graph.dims import size_max
from gorgo.graph.estimates import growth
from gorgo.graph.node import Node
from gorgo.linalg.determinant import Det, LogAbsDet
from gorgo.linalg.eigen import Eigh
from gorgo.linalg.elimination import LU, Solve
from gorgo.linalg.per_matrix import identity_like
from gorgo.linalg.positive_definite import Cholesky
from gorgo.linalg.triangular import SolveTriangular, by_columns
from gorgo.ops.arithmetic import Sqrt
from gorgo.ops.assembly import Place
from gorgo.ops.contraction import common_batch
from gorgo.ops.elementwise import StopGradient, Where
from gorgo.ops.norm import Norm
from gorgo.ops.operands import as_inexact, as_integer, as_node, common_size, many_axes, promote_all
from gorgo.ops.reductions import Min, Sum
from gorgo.ops.shapes import expand_dims, moveaxis, squeeze
from gorgo.ops.softmax_family import Peak
from gorgo.ops.views import Region, reshaped, stretched

if TYPE_CHECKING:
    from gorgo.ops.operands import Axes, Operand

__all__ = [
    "cholesky",
    "cho_factor",
    "cho_solve",
    "solve",
    "solve_triangular",
    "inv",
    "matrix_power",
    "det",
    "slogdet",
    "eigh",
    "eigvalsh",
    "norm",
    "vector_norm",
    "matrix_norm",
]


class SlogdetResult(NamedTuple):
    """The sign of a determinant, and the logarithm of its size."""

    sign: Node
    logabsdet: Node


class EighResult(NamedTuple):
    """Ascending eigenvalues, and the eigenvectors as columns."""

    eigenvalues: Node
    eigenvectors: Node


def _real(op: str, value: Operand) -> Node:
    x = as_inexact(value)
    if x.dtype.kind == "c":
        raise DTypeError(
            f"{op}: complex matrices are not supported, and {x.name} is {x.dtype}. Write a + ib "
            "as the real block matrix [[a, -b], [b, a]]."
        )
    return x


def _square(op: str, value: Operand) -> Node:
    a = _real(op, value)
    if a.ndim < 2 or (n := common_size(*a.shape[-2:])) is None:
        raise ShapeError(
            f"{op}: {a.name} has shape {a.shape}, but its last two axes must make square matrices."
        )
    return reshaped(a, (*a.shape[:-2], n, n))


def _solution(op: str, a: Operand, b: Operand, solve: Callable[[Node, Node], Node]) -> Node:
    """`solve(a, b)` under NumPy 2's rules, by which `b` is a vector only if it has one axis."""
    a, b = promote_all([_square(op, a), _real(op, b)])
    columns = b[:, None] if b.ndim == 1 else b
    if not b.ndim or common_size(a.shape[-1], columns.shape[-2]) is None:
        raise ShapeError(
            f"{op}: {a.name} {a.shape} needs a right-hand side with {a.shape[-1]} rows, but "
            f"{b.name} has shape {b.shape}. For a batch of vectors, pass b[..., None]."
        )
    batch = common_batch(op, a, b)
    ends = zip(a.shape[:-2], batch[len(batch) + 2 - a.ndim :], strict=True)
    matrices = reshaped(a, (*(1 if own == 1 else size for own, size in ends), *a.shape[-2:]))
    columns = stretched(columns, (*batch, a.shape[-1], columns.shape[-1]))
    x = by_columns(columns, matrices.shape[:-2], lambda b: solve(matrices, b))
    return reshaped(x, x.shape[:-1]) if b.ndim == 1 else x


def cholesky(a: Operand, *, upper: bool = False, lower: bool | None = None) -> Node:
    """The triangular `L` with `L @ L.mT == a`, from the lower triangle of `a`.

    With `upper=True`, or SciPy's `lower=False`, it is `L.mT`, from the upper triangle.
    """
    if upper and lower:
        raise ArgumentError("cholesky: the factor cannot be both upper and lower.")
    a = _square("cholesky", a)
    return Cholesky(a.mT).mT if upper or not (lower is None or lower) else Cholesky(a)


def cho_factor(
    a: Operand, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Node, bool]:
    """The pair that `cho_solve` takes. The last two options are SciPy's, and have no effect."""
    return cholesky(a, upper=not lower), bool(lower)


def cho_solve(
    c_and_lower: tuple[Operand, bool],
    b: Operand,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Node:
    """`solve(a, b)`, given `(cholesky(a), True)`. The last two options have no effect."""
    match c_and_lower:
        case (factor, lower) if isinstance(lower, int | np.integer | np.bool_):
            pass
        case _:
            raise ArgumentError("cho_solve takes a pair first, such as (cholesky(a), True).")

    def both(a: Node, b: Node) -> Node:
        half = SolveTriangular(b, a, lower, transposed=not lower, unit=False)
        return SolveTriangular(half, a, lower, transposed=lower, unit=False)

    return _solution("cho_solve", factor, b, both)


def solve(a: Operand, b: Operand) -> Node:
    """The `x` with `a @ x == b`. `b` is a vector if it has one axis, and matrices otherwise."""
    return _solution("solve", a, b, lambda a, b: Solve(b, a, *LU(a).results, transposed=False))


def solve_triangular(
    a: Operand,
    b: Operand,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Node:
    """`solve(a, b)` from one triangle of `a`; with `trans=1` or `"T"`, `solve(a.mT, b)`.

    What is not read has gradient 0. The last two options are SciPy's, and have no effect.
    """
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise GraphError(f"solve_triangular: trans must be 0, 1, 2, N, T or C, not {trans!r:.60}.")
    flags = lower, trans not in (0, "N"), unit_diagonal
    return _solution("solve_triangular", a, b, lambda a, b: SolveTriangular(b, a, *flags))


def inv(a: Operand) -> Node:
    """The inverse. To multiply by it, `solve` is quicker and more accurate."""
    a = _square("inv", a)
    return Solve(identity_like(a), a, *LU(a).results, transposed=False)


def matrix_power(a: Operand, n: int) -> Node:
    """`a` multiplied by itself `n` times; a negative `n` takes powers of the inverse."""
    a, count = as_node(a), as_integer("matrix_power", "n", n)
    a = reshaped(a, _square("matrix_power", a.real).shape)  # products take any dtype
    a = inv(a) if count < 0 else a
    power = a if count else identity_like(a)
    for bit in f"{abs(count):b}"[1:]:
        power = power @ power @ a if bit == "1" else power @ power
    return power


def det(a: Operand) -> Node:
    """The determinant. Its derivatives of every order are right at singular matrices too."""
    a = _square("det", a)
    return Det(a, *LU(a).results)


def slogdet(a: Operand) -> SlogdetResult:
    """The determinant's sign and the logarithm of its size; 0 and -inf if `a` is singular."""
    a = _square("slogdet", a)
    logarithm = LogAbsDet(a, *LU(a).results)
    return SlogdetResult(logarithm.sign, logarithm)


def _eigh(op: str, a: Operand, triangle: str) -> EighResult:
    if triangle not in ("L", "U", "l", "u"):
        raise GraphError(f"{op}: UPLO must be 'L' or 'U', not {triangle!r:.60}.")
    a = _square(op, a)
    return EighResult(*Eigh(a if triangle in "Ll" else a.mT).results)


def eigh(a: Operand, UPLO: str = "L") -> EighResult:
    """The ascending eigenvalues of a symmetric matrix, and its eigenvectors as columns.

    In each vector, the first component within 10% of the largest in size is positive. Where
    eigenvalues repeat, if only to rounding, their own vectors have no finite derivative, and nor
    have those eigenvalues a finite Hessian.
    """
    return _eigh("eigh", a, UPLO)


def eigvalsh(a: Operand, UPLO: str = "L") -> Node:
    """The ascending eigenvalues of a symmetric matrix. Their gradient is finite if they repeat."""
    return _eigh("eigvalsh", a, UPLO).eigenvalues


def _largest(sizes: Node, axes: Axes) -> Node:
    """The maximum of values that are not negative, and 0 if there are none."""
    peak = Peak(sizes, axes, keepdims=True)
    return Where(peak < 0, 0, peak)


def _with_scaling(x: Node, peak: Node, homogeneous: Callable[[Node], Node]) -> Node:
    """`homogeneous(x)`, computed on `x / peak`; or `peak` where that is 0 or not finite."""
    peak = StopGradient(peak)
    usable = (peak > 0) & (peak < math.inf)
    scale = Where(usable, peak, 1)
    return Where(usable, homogeneous(Where(usable, x / scale, 1)) * scale, peak)


def _vector_norm(x: Node, order: object, axes: tuple[int, ...]) -> Node:
    if not isinstance(order, numbers.Real) or math.isnan(order):
        raise GraphError(f"norm: the order of a vector norm must be a number, not {order!r:.60}.")
    p, sizes = float(order), abs(x)
    if p == 2:
        return Norm(x, axes, keepdims=True)
    if p in (0, 1):
        return Sum(sizes if p else (x != 0).astype(sizes.dtype), axes, keepdims=True)
    peak = _largest(sizes, axes) if p > 0 else Min(sizes, axes, keepdims=True)
    if math.isinf(p):
        return peak
    return _with_scaling(sizes, peak, lambda y: Sum(Where(y == 0, 0, y**p), axes, True) ** (1 / p))


def _spectral_norm(a: Node) -> Node:
    def root(a: Node) -> Node:
        gram = a.mT @ a if growth(a.shape[-1]) <= growth(a.shape[-2]) else a @ a.mT
        return Sqrt(_largest(eigvalsh(gram), -1))[..., None]

    return _with_scaling(a, _largest(abs(a), (-2, -1)), root)


def _singular_values(a: Node) -> Node:
    """The top eigenvalues of [[0, a.mT], [a, 0]]. Those of a.mT @ a would lose the small ones."""
    *batch, rows, columns = a.shape
    corner = Region.box([*[0] * len(batch), columns, 0])
    lower = Place(a, shape=(*batch, rows + columns, rows + columns), regions=[corner])
    return abs(eigvalsh(lower)[..., None, size_max(rows, columns) :])


def _matrix_norm(x: Node, order: object, axes: tuple[int, ...]) -> Node:
    if order in ("fro", "f"):
        return Norm(x, axes, keepdims=True)
    if order in (1, -1, math.inf, -math.inf):
        summed, compared = axes if order in (1, -1) else axes[::-1]
        sums = Sum(abs(x), summed, keepdims=True)
        return _largest(sums, compared) if order in (1, math.inf) else Min(sums, compared, True)
    if order not in (2, -2, "nuc"):
        raise GraphError(
            f"norm: a matrix norm has the order 'fro', 'nuc', 1, 2 or inf, or -1, -2 or -inf, "
            f"not {order!r:.60}."
        )
    a = moveaxis(_real(f"norm of order {order}", x), axes, (-2, -1))
    found = (
        _spectral_norm(a) if order == 2 else (Min if order == -2 else Sum)(_singular_values(a), -1)
    )
    return expand_dims(reshaped(found, a.shape[:-2]), axes)


def norm(
    x: Operand, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Node:
    """A vector norm along one axis, or a matrix norm along two. Its gradient at 0 is 0.

    The orders are NumPy's. By default it is the Euclidean norm of all the elements. For an m x n
    matrix, the orders -2 and "nuc" take about (m + n)**3 operations.
    """
    x = as_inexact(x)
    axes = many_axes("norm", axis, x.ndim)
    if len(axes) not in (1, 2) and (ord is not None or axis is not None):
        raise AxisError(
            f"norm: a norm runs along one axis or two, not {len(axes)} of {x.name} {x.shape}. "
            "Give `axis`, or use vector_norm."
        )
    if ord is None:
        return Norm(x, axes, keepdims)
    found = (_vector_norm if len(axes) == 1 else _matrix_norm)(x, ord, axes)
    return found if keepdims else squeeze(found, axes)


def vector_norm(x: Operand, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Node:
    """The norm of the elements along any axes, taken as one vector; by default, all."""
    x = as_inexact(x)
    axes = many_axes("vector_norm", axis, x.ndim)
    found = _vector_norm(x, ord, axes)
    return found if keepdims else squeeze(found, axes)


def matrix_norm(x: Operand, *, keepdims: bool = False, ord: float | str = "fro") -> Node:
    """The norm of each matrix in the last two axes."""
    return norm(x, ord, (-2, -1), keepdims)


def __dir__() -> list[str]:
    return __all__
