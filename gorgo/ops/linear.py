"""Factorisations and solves over batches of matrices. `gorgo.linalg` is their public face.

An op that is computed from an LU factorisation takes the matrix and its factors as inputs. The
factors give the value and the matrix takes the gradient, so derivatives of every order share one
factorisation, and a loop over a fixed matrix factorises it once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gorgo.errors import DTypeError, ShapeError
from gorgo.graph.dims import Shape, Size, product
from gorgo.graph.dtypes import Array, DType, as_dtype, real_dtype
from gorgo.graph.leaves import Iota
from gorgo.graph.node import Composite, Multiple, Node, Type
from gorgo.ops import dense
from gorgo.ops.arithmetic import DivNoNan, Sign, Sqrt
from gorgo.ops.elementwise import Where
from gorgo.ops.exponential import Exp, Log
from gorgo.ops.normalising import Peak
from gorgo.ops.operands import as_inexact
from gorgo.ops.reductions import OverAxes, Prod, Sum
from gorgo.ops.views import Broadcast, inverse_order, reshaped, stretched, transposed

EXACT_MINORS = 8  # up to this size, det's second derivative spends n**4 operations to avoid inv


def offsets(n: Size) -> Node:
    """Row minus column: 0 on the diagonal of an n x n matrix, and positive below it."""
    count = Iota(n, "int32")
    return reshaped(count, (n, 1)) - count


def identity_like(a: Node) -> Node:
    """An identity matrix for each matrix of `a`."""
    return stretched((offsets(a.shape[-1]) == 0).astype(a.dtype), a.shape)


def _per_matrix(x: Node) -> Node:
    return reshaped(x, (*x.shape, 1, 1))


def _symmetrised(x: Node) -> Node:
    return (x + x.mT) * 0.5


def _check_square(op: Node, a: Node) -> None:
    if a.dtype.kind != "f":
        raise DTypeError(f"{op.name} takes float32 or float64 matrices, not {a.dtype}.")
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ShapeError(f"{op.name} takes square matrices, not {a.name} {a.shape}.")


def _check_system(op: Node, b: Node, a: Node) -> None:
    _check_square(op, a)
    if b.dtype != a.dtype or b.shape[:-1] != a.shape[:-1]:
        raise ShapeError(f"{op.name}: a matrix {a.type} cannot have the right-hand side {b.type}.")


def _factor_types(a: Node) -> list[Type]:
    return [a.type, Type(a.shape[:-1], as_dtype("int32")), Type(a.shape[:-1], a.dtype)]


def _check_factors(op: Node, a: Node, factors: Sequence[Node]) -> None:
    _check_square(op, a)
    if [x.type for x in factors] != _factor_types(a):
        raise ShapeError(f"{op.name}: the factors must be the results of LU on {a.type}.")


class PerMatrix(Node):
    """An op on each matrix of a batch. All its inputs have the same batch axes."""

    def batched(self, *inputs: Node) -> Node:
        op: Callable[..., Node] = type(self)
        return op(*inputs, **self.attrs)


class Cholesky(PerMatrix):
    """The lower triangular `L` with `L @ L.mT == a`. It reads the lower triangle of `a`."""

    def __init__(self, a: Node) -> None:
        _check_square(self, a)
        super().__init__([a], a.type)

    numpy = staticmethod(dense.cholesky)

    def vjp(self, grad: Node) -> tuple[Node]:
        below = offsets(self.shape[-1])
        inner = self.mT @ Where(below >= 0, grad, 0)
        share: Node = Where(below >= 0, inner, inner.mT)
        for _ in range(2):
            share = SolveTriangular(share.mT, self, lower=True, transposed=True, unit=False)
        return (_symmetrised(share) * 0.5,)


class Eigh(PerMatrix, Multiple):
    """The ascending eigenvalues of a symmetric matrix, and its eigenvectors as columns.

    It reads the lower triangle. In each vector, the first component that is nearly the largest is
    positive.
    """

    def __init__(self, a: Node) -> None:
        _check_square(self, a)
        Multiple.__init__(self, [a], [Type(a.shape[:-1], a.dtype), a.type])

    numpy = staticmethod(dense.eigh)

    def pullback(self, grads: Sequence[Node | None], wanted: Sequence[bool]) -> tuple[Node]:
        (values, vectors), (of_values, of_vectors) = self.results, grads
        terms = [] if of_values is None else [vectors * of_values[..., None, :]]
        if of_vectors is not None:  # only this part divides by the gaps between eigenvalues
            diagonal = offsets(values.shape[-1]) == 0
            gaps = Where(diagonal, 1, values[..., None, :] - values[..., None])
            terms.append(vectors @ Where(diagonal, 0, vectors.mT @ of_vectors / gaps))
        return (_symmetrised(sum(terms[1:], terms[0]) @ vectors.mT),)


class LU(PerMatrix, Multiple):
    """Gaussian elimination with row exchanges. Its results carry no gradient. They are:

    - both factors in one matrix, without the lower one's unit diagonal;
    - for each row in turn, the row that it was exchanged with;
    - the upper factor's diagonal, negated at each exchange, whose product is the determinant.

    A singular matrix has a 0 on that diagonal. If anything is not finite, all of it is NaN.
    """

    def __init__(self, a: Node) -> None:
        _check_square(self, a)
        Multiple.__init__(self, [a], _factor_types(a))

    numpy = staticmethod(dense.lu)

    def pullback(self, grads: Sequence[Node | None], wanted: Sequence[bool]) -> tuple[None]:
        return (None,)


def by_columns(b: Node, batch: Shape, solve: Callable[[Node], Node]) -> Node:
    """`solve(b)` for matrices with the batch axes `batch`, which broadcast to those of `b`.

    The right-hand sides that share a matrix become the columns of one system.
    """
    rows = b.ndim - 2
    own = (1,) * (rows - len(batch)) + batch
    shared = [axis for axis in range(rows) if own[axis] != b.shape[axis]]
    order = [*(axis for axis in range(rows + 1) if axis not in shared), *shared, rows + 1]
    moved = transposed(b, order)
    columns = product(b.shape[axis] for axis in (*shared, -1))
    solved = solve(reshaped(moved, (*batch, b.shape[rows], columns)))
    return transposed(reshaped(solved, moved.shape), inverse_order(order))


class System(PerMatrix):
    """The solution of `a @ x = b`, or with `transposed` of `a.mT @ x = b`. `b` comes first."""

    transposed: bool

    def _solved(self, b: Node, **changes: Any) -> Node:
        op: Callable[..., Node] = type(self)
        return op(b, *self.inputs[1:], **{**self.attrs, **changes})

    def on_masked(
        self, inputs: Sequence[Node], position: int, mask: Node
    ) -> tuple[Node, Node] | None:
        if position != 0:
            return None
        columns = mask.any(-2, keepdims=True)
        return Where(columns, self.with_inputs(inputs), 0), columns

    def _shares(self, grad: Node) -> tuple[Node, Node]:
        """The gradients of `b` and of a full matrix `a`."""
        share = self._solved(grad, transposed=not self.transposed)
        return share, (self @ -share.mT if self.transposed else -share @ self.mT)

    def batched(self, *inputs: Node) -> Node:
        pairs = zip(inputs[1:], self.inputs[1:], strict=True)
        if all(isinstance(new, Broadcast) and new.inputs[0] is old for new, old in pairs):
            return by_columns(inputs[0], self.shape[:-2], self._solved)
        return super().batched(*inputs)


class SolveTriangular(System):
    """A system that reads one triangle of `a`; with `unit`, not even its diagonal."""

    lower: bool
    unit: bool

    def __init__(self, b: Node, a: Node, lower: bool, transposed: bool, unit: bool) -> None:
        _check_system(self, b, a)
        flags = {"lower": bool(lower), "transposed": bool(transposed), "unit": bool(unit)}
        super().__init__([b, a], b.type, **flags)

    numpy = staticmethod(dense.solve_triangular)

    def vjp(self, grad: Node) -> tuple[Node, Node]:
        of_b, of_a = self._shares(grad)
        depth = offsets(self.shape[-2]) * (1 if self.lower else -1)
        return of_b, Where(depth >= int(self.unit), of_a, 0)


class Solve(System):
    """A general system, given the results of `LU(a)`."""

    def __init__(self, b: Node, a: Node, *factors: Node, transposed: bool) -> None:
        _check_system(self, b, a)
        _check_factors(self, a, factors)
        super().__init__([b, a, *factors], b.type, transposed=bool(transposed))

    @staticmethod
    def numpy(b: Array, a: Array, *factors: Array, transposed: bool) -> Array:
        return dense.solve(b, factors[0], factors[1], transposed)

    def vjp(self, grad: Node) -> tuple[Node | None, ...]:
        return (*self._shares(grad), None, None, None)


def _transposed_inverse(a: Node, *factors: Node) -> Node:
    return Solve(identity_like(a), a, *factors, transposed=True)


class Cofactors(PerMatrix):
    """The gradient of the determinant, given the results of `LU(a)`. Singular matrices have one.

    Element (i, j) of the upper factor's inverse, times the pivots i to j, is a polynomial that
    Horner's rule gives. Times the other pivots, it is an element of that factor's adjugate.
    """

    def __init__(self, a: Node, *factors: Node) -> None:
        _check_factors(self, a, factors)
        super().__init__([a, *factors], a.type)

    @staticmethod
    def numpy(a: Array, *factors: Array) -> Array:
        return dense.cofactors(factors[0], factors[1])

    def vjp(self, grad: Node) -> tuple[Node | None, ...]:
        a, n = self.inputs[0], self.shape[-1]
        if isinstance(n, int) and n <= EXACT_MINORS:
            # sum(grad * self) adds up, over i, the determinant of `a` with row i of `grad` in it.
            chosen = reshaped(offsets(n) == 0, (n, n, 1))
            mixed = Where(chosen, grad[..., None, :, :], a[..., None, :, :])
            share: Node = Sum(Where(chosen, 0, Cofactors(mixed, *LU(mixed).results)), -3)
        else:
            inverse = _transposed_inverse(*self.inputs)
            share = Sum(grad * self, (-2, -1), True) * inverse - self @ grad.mT @ inverse
        return share, None, None, None


class Determinant(PerMatrix, Composite):
    """One number for each matrix, given the results of `LU(a)`."""

    def __init__(self, a: Node, *factors: Node) -> None:
        _check_factors(self, a, factors)
        super().__init__([a, *factors], Type(a.shape[:-2], a.dtype))

    @property
    def sign(self) -> Node:
        """The sign of the determinant."""
        return Prod(Sign(self.inputs[-1]), -1)


class LogAbsDet(Determinant):
    """log(abs(det(a)))."""

    def expand(self) -> Node:
        return Sum(Log(abs(self.inputs[-1])), -1)

    def vjp(self, grad: Node) -> tuple[Node | None, ...]:
        return _per_matrix(grad) * _transposed_inverse(*self.inputs), None, None, None


class Det(Determinant):
    """The determinant."""

    def expand(self) -> Node:
        direct = Prod(self.inputs[-1], -1)
        if self.inputs[-1].shape[-1] in (0, 1, 2):  # there is no partial product to leave the range
            return direct
        in_range = (direct != 0) & (abs(direct) < math.inf)
        return Where(in_range, direct, self.sign * Exp(LogAbsDet(*self.inputs).expand()))

    def vjp(self, grad: Node) -> tuple[Node | None, ...]:
        return _per_matrix(grad) * Cofactors(*self.inputs), None, None, None


class Norm(OverAxes, Composite):
    """sqrt(sum(abs(x) ** 2)) along some axes, without overflow or underflow on the way."""

    def operand(self, x: Node) -> Node:
        return as_inexact(x)

    def result_dtype(self, x: Node) -> DType:
        return real_dtype(x.dtype)

    def expand(self) -> Node:
        sizes, exponent = abs(self.inputs[0]), int(np.finfo(self.dtype).maxexp)
        # Powers of two scale exactly. These keep the largest square well inside the range.
        limit, factor = 2.0 ** (exponent * 5 // 16), self.dtype.type(2.0 ** (exponent * 7 // 10))
        peak = Peak(sizes, self.axis, keepdims=True)
        scale = Where(peak > limit, 1 / factor, Where(peak < 1 / limit, factor, 1))
        scaled = sizes * scale
        return reshaped(Sqrt(Sum(scaled * scaled, self.axis, keepdims=True)) / scale, self.shape)

    def vjp(self, grad: Node) -> tuple[Node]:
        return (self.spread(grad) * DivNoNan(self.inputs[0], self.spread(self)),)
