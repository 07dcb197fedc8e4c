"""Factorisations and solves over batches of matrices. `gorgo.linalg` is their public face.

An op that is computed from an LU factorisation takes the matrix and its factors as inputs. The
factors give the value and the matrix takes the gradient, so derivatives of every order share one
factorisation, and a loop over a fixed matrix factorises it once.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gorgo.errors import DTypeError, ShapeError
from gorgo.graph.dims import Shape, Size, product
from gorgo.graph.dtypes import Array, DType, as_dtype, real_dtype
from gorgo.graph.leaves import Constant, Iota, SizeValue
from gorgo.graph.node import Composite, MultiOutputOp, Node, Type
from gorgo.graph.regularity import Regularity
from gorgo.ops import dense
from gorgo.ops.arithmetic import DivNoNan, Sign, Sqrt
from gorgo.ops.elementwise import StopGradient, Where
from gorgo.ops.exponential import Exp, Log
from gorgo.ops.operands import as_inexact
from gorgo.ops.reductions import OverAxes, Prod, Sum
from gorgo.ops.softmax_family import Peak
from gorgo.ops.views import Broadcast, inverse_order, reshaped, stretched, transposed

TIE_ROUNDINGS = 4  # how often an element may have been rounded, in a matrix whose eigenvalues tie


def offsets(n: Size) -> Node:
    """Row minus column: 0 on the diagonal of an n x n matrix, and positive below it."""
    count = Iota(n, "int32")
    return reshaped(count, (n, 1)) - count


def identity_like(a: Node) -> Node:
    """An identity matrix for each matrix of `a`."""
    return stretched((offsets(a.shape[-1]) == 0).astype(a.dtype), a.shape)


def _per_matrix(x: Node) -> Node:
    return reshaped(x, (*x.shape, 1, 1))


def _folded(grad: Node) -> Node:
    """The gradient of a lower triangle, given that of the symmetric matrix which it stands for."""
    below = offsets(grad.shape[-1])
    return Where(below >= 0, (grad + grad.mT) * Where(below == 0, 0.5, 1).astype(grad.dtype), 0)


def _product(x: Node) -> Node:
    """The product along the last axis, even where a partial product leaves the range of floats."""
    direct = Prod(x, -1)
    if x.shape[-1] in (0, 1, 2):
        return direct
    in_range = (direct != 0) & (abs(direct) < math.inf)
    return Where(in_range, direct, Prod(Sign(x), -1) * Exp(Sum(Log(abs(x)), -1)))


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

    checks_itself = True

    def batched(self, *inputs: Node) -> Node:
        op: Callable[..., Node] = type(self)
        return op(*inputs, **self.attrs)


class Cholesky(PerMatrix):
    """The lower triangular `L` with `L @ L.mT == a`. It reads the lower triangle of `a`."""

    regularity = Regularity.SMOOTH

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
        return (_folded(share * 0.5),)


class Eigh(PerMatrix, MultiOutputOp):
    """The ascending eigenvalues of a symmetric matrix, and its eigenvectors as columns.

    It reads the lower triangle. In each vector, the first component that is nearly the largest is
    positive.
    """

    def __init__(self, a: Node) -> None:
        _check_square(self, a)
        MultiOutputOp.__init__(self, [a], [Type(a.shape[:-1], a.dtype), a.type])

    numpy = staticmethod(dense.eigh)

    def _tied(self) -> Node:
        """Which pairs of eigenvalues differ by no more than rounding could have moved them.

        The bound is each eigenvalue's own, so small ones that are known accurately stay distinct.
        """
        given, values, vectors = map(StopGradient, (*self.inputs, *self.results))
        a = Where(offsets(values.shape[-1]) >= 0, given, given.mT)
        of_solver = abs(Sum(vectors * (a @ vectors), -2) - values)
        sizes, epsilon = abs(vectors), float(np.finfo(a.dtype).eps)
        of_elements = Sum(sizes * ((abs(a) * (TIE_ROUNDINGS * epsilon / 2)) @ sizes), -2)
        error = 2 * of_solver + of_elements
        return (
            abs(values[..., None, :] - values[..., None]) <= error[..., None, :] + error[..., None]
        )

    def pullback(self, grads: Sequence[Node | None], wanted: Sequence[bool]) -> tuple[Node]:
        (values, vectors), (of_values, of_vectors) = self.results, grads
        terms = [] if of_values is None else [vectors * of_values[..., None, :]]
        if of_vectors is not None:  # only this part divides by the gaps between eigenvalues
            diagonal = offsets(values.shape[-1]) == 0
            gaps = Where(diagonal, 1, values[..., None, :] - values[..., None])
            # A gap that is only rounding would give a finite quotient that means nothing. Two more
            # divisions make such a quotient infinite, unless it is exactly 0.
            tiny = Where(self._tied() & ~diagonal, np.finfo(gaps.dtype).tiny, 1)
            turns = vectors.mT @ of_vectors / gaps / tiny / tiny
            terms.append(vectors @ Where(diagonal, 0, turns))
        return (_folded(sum(terms[1:], terms[0]) @ vectors.mT),)


class LU(PerMatrix, MultiOutputOp):
    """Gaussian elimination with row exchanges. Its results carry no gradient. They are:

    - both factors in one matrix, without the lower one's unit diagonal;
    - for each row in turn, the row that it was exchanged with;
    - the upper factor's diagonal, negated at each exchange, whose product is the determinant.

    A singular matrix has a 0 on that diagonal. If anything is not finite, all of it is NaN.
    """

    regularity = Regularity.LINEAR

    def __init__(self, a: Node) -> None:
        _check_square(self, a)
        MultiOutputOp.__init__(self, [a], _factor_types(a))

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

    def regularity_in(self, position: int) -> Regularity:
        return Regularity.SINGULAR if position else Regularity.SMOOTH  # as for a quotient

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

    regularity = Regularity.POLYNOMIAL

    def __init__(self, a: Node, *factors: Node) -> None:
        _check_factors(self, a, factors)
        super().__init__([a, *factors], a.type)

    @staticmethod
    def numpy(a: Array, *factors: Array) -> Array:
        return dense.cofactors(factors[0], factors[1])

    def vjp(self, grad: Node) -> tuple[Node | None, ...]:
        a = self.inputs[0]
        return CofactorDerivative(a, *Diagonalisation(a).results, grad), None, None, None


class Diagonalisation(PerMatrix, MultiOutputOp):
    """Gaussian elimination with complete pivoting. Its results carry no gradient.

    They are `left`, `pivots` and `right`. `left @ a @ right` is diagonal and holds the pivots, and
    the determinants of `left` and `right` multiply to 1. Each pivot was the largest element left,
    so small ones come last. If anything is not finite, all three are NaN.
    """

    regularity = Regularity.LINEAR

    def __init__(self, a: Node) -> None:
        _check_square(self, a)
        MultiOutputOp.__init__(self, [a], [a.type, Type(a.shape[:-1], a.dtype), a.type])

    numpy = staticmethod(dense.diagonalise)

    def pullback(self, grads: Sequence[Node | None], wanted: Sequence[bool]) -> tuple[None]:
        return (None,)


class CofactorDerivative(PerMatrix, Composite):
    """The derivative of the cofactors along each of some directions in turn, at any matrix.

    The inputs are `a`, the results of `Diagonalisation(a)`, and the directions. `det(a + e)` is
    `det(diag(pivots) + left @ e @ right)`, so only derivatives at a diagonal matrix are needed.
    """

    regularity = Regularity.POLYNOMIAL

    def __init__(self, a: Node, left: Node, pivots: Node, right: Node, *directions: Node) -> None:
        _check_square(self, a)
        matrices = {x.type for x in (left, right, *directions)}
        if not directions or matrices != {a.type} or pivots.type != Type(a.shape[:-1], a.dtype):
            raise ShapeError(f"{self.name}: the factors and directions must match {a.type}.")
        super().__init__([a, left, pivots, right, *directions], a.type)

    def on_masked(self, inputs: Sequence[Node], position: int, mask: Node) -> tuple[Node, Node]:
        items = mask.any((-2, -1), keepdims=True)
        return Where(items, self.with_inputs(inputs), 0), items

    def expand(self) -> Node:
        _, left, pivots, right, *directions = self.inputs
        turned = [left @ direction @ right for direction in directions]
        found = _second_order(pivots, *turned) if len(turned) == 1 else _any_order(pivots, turned)
        return left.mT @ found @ right.mT

    def vjp(self, grad: Node) -> tuple[Node | None, ...]:
        fixed, directions = self.inputs[:4], self.inputs[4:]
        of_directions = (  # a derivative is symmetric in its directions, and linear in each
            CofactorDerivative(*fixed, *directions[:i], grad, *directions[i + 1 :])
            for i in range(len(directions))
        )
        return CofactorDerivative(*self.inputs, grad), None, None, None, *of_directions


def _from_end(pivots: Node) -> Node:
    """How many pivots follow each."""
    return pivots.shape[-1] - 1 - Iota(pivots.shape[-1])


def _second_order(pivots: Node, direction: Node) -> Node:
    """The Hessian of the determinant at `diag(pivots)`, times a direction.

    Each term has the product of all the pivots but two. That is the product of all but the last
    two, times ratios of those two to larger ones, so it never divides by a pivot that it leaves in.
    """
    place, below = _from_end(pivots), offsets(pivots.shape[-1])
    last, second = (
        Where(place == k, 1, DivNoNan(Sum(Where(place == k, pivots, 0), -1, True), pivots))
        for k in (0, 1)
    )
    pairs = _product(Where(place < 2, 1, pivots))[..., None, None] * last[..., None]
    pairs = Where(below > 0, pairs * second[..., None, :], 0)
    pairs += pairs.mT
    own = Sum(Where(below == 0, direction, 0), -2, keepdims=True)
    return Where(below == 0, Sum(pairs * own, -1, keepdims=True), -pairs * direction.mT)


def _any_order(pivots: Node, directions: Sequence[Node]) -> Node:
    """The derivative of the cofactors at `diag(pivots)`, along each direction in turn.

    Differentiating `a.mT @ cofactors == det * identity` gives each order from the one below, but
    divides by the pivots. The result is linear in each pivot, so it is the mean of the results with
    the smallest ones moved far enough from 0, up and down. If more than `order` are 0, it is 0.
    """
    order, n, place = len(directions) + 1, pivots.shape[-1], _from_end(pivots)
    step = 2 * Peak(Where(place <= order, abs(pivots), 0), -1, keepdims=True)
    step = Where(step > 0, step, 1)
    signs = Constant([(*row, 0) for row in itertools.product((-1, 1), repeat=order)], pivots.dtype)
    moves = Sum(Where(place[:, None] == Iota(order + 1), signs[:, None], 0), -1)
    moved = (pivots / step)[..., None, :] + moves  # in units of the step, with an axis of cases
    diagonal, reciprocals = offsets(n) == 0, DivNoNan(1, moved)[..., None]
    along = [direction[..., None, :, :] for direction in directions]
    found: dict[tuple[int, ...], Node] = {(): Where(diagonal, reciprocals, 0)}
    for count in range(1, order):
        for chosen in itertools.combinations(range(order - 1), count):
            of_det = Sum(along[chosen[0]] * found[chosen[1:]], (-2, -1), keepdims=True)
            total: Node = Where(diagonal, of_det, 0)
            for k, i in enumerate(chosen):
                total -= along[i].mT @ found[chosen[:k] + chosen[k + 1 :]]
            found[chosen] = total * reciprocals
    weights = _product(Where(place < order, moved, pivots[..., None, :])) / 2**order
    weights *= SizeValue(n) >= order  # beyond the determinant's degree, only rounding is left
    return Sum(_per_matrix(weights) * found[tuple(range(order - 1))], -3)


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

    regularity = Regularity.POLYNOMIAL

    def expand(self) -> Node:
        return _product(self.inputs[-1])

    def vjp(self, grad: Node) -> tuple[Node | None, ...]:
        return _per_matrix(grad) * Cofactors(*self.inputs), None, None, None


class Norm(OverAxes, Composite):
    """sqrt(sum(abs(x) ** 2)) along some axes, without overflow or underflow on the way."""

    regularity = Regularity.SMOOTH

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
