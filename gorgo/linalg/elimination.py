"""The LU factorisation, and general linear systems.

An op that is computed from an LU factorisation takes the matrix and its factors as inputs. The
factors give the value and the matrix takes the gradient, so derivatives of every order share one
factorisation, and a loop over a fixed matrix factorises it once.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gorgo.errors import ShapeError
from gorgo.graph.dtypes import Array, as_dtype
from gorgo.graph.node import MultiOutputOp, Node, Type
from gorgo.graph.regularity import Regularity
from gorgo.linalg.per_matrix import (
    C_TRANSPOSE,
    SMALL,
    PerMatrix,
    c_by_size,
    c_nan_unless,
    check_square,
    is_finite,
    matrix_kernel,
    nan_unless,
)
from gorgo.linalg.triangular import (
    C_COPY,
    System,
    c_each_column,
    c_nan_if_singular,
    c_substitute,
    check_system,
    is_regular,
    substitute,
)
from gorgo.loopir.extern_kernel import ExternKernel


def _factor_types(a: Node) -> list[Type]:
    return [a.type, Type(a.shape[:-1], as_dtype("int32")), Type(a.shape[:-1], a.dtype)]


def check_factors(op: Node, a: Node, factors: Sequence[Node]) -> None:
    """Refuse factors whose types are not those of `LU(a)`."""
    check_square(op, a)
    if [x.type for x in factors] != _factor_types(a):
        raise ShapeError(f"{op.name}: the factors must be the results of LU on {a.type}.")


def exchange_rows(x: Array, row: int, pivots: Array) -> None:
    """Swap one row of each matrix with its pivot row. A pivot outside the matrix swaps nothing."""
    other = pivots[..., row]
    at = (*np.indices(other.shape), np.where((other >= 0) & (other < x.shape[-2]), other, row))
    x[at], x[..., row, :] = x[..., row, :].copy(), x[at].copy()


def parities(pivots: Array) -> Array:
    """-1 for each row that was exchanged with another, and 1 for the rest."""
    return np.where(pivots == np.arange(pivots.shape[-1]), 1, -1).astype("int8")


def undo_elimination(x: Array, packed: Array, pivots: Array) -> None:
    """Multiply in place by the transpose of the matrix that turns `a` into its upper factor."""
    substitute(packed.mT, x, lower=False, unit=True)
    for row in reversed(range(packed.shape[-1])):
        exchange_rows(x, row, pivots)


def c_exchange_rows(pivots: str, backwards: bool) -> str:
    """C that exchanges the rows of `y0`. The pivots are an input, so they are not trusted."""
    swap = """E *p = (E *)(y0 + i * k + c), *q = (E *)(y0 + other * k + c), held = *p;
        *p = *q, *q = held;"""
    return f"""
    each (i64 i = {"n - 1; i >= 0; i--" if backwards else "0; i < n; i++"}) {{
        i64 other = {pivots}[i];
        if (other != i && (u64)other < (u64)n) {c_each_column(swap)}
    }}
    """


class LU(PerMatrix, MultiOutputOp):
    """Gaussian elimination with row exchanges. Its results carry no gradient. They are:

    - both factors in one matrix, without the lower one's unit diagonal;
    - for each row in turn, the row that it was exchanged with;
    - the upper factor's diagonal, negated at each exchange, whose product is the determinant.

    A singular matrix has a 0 on that diagonal. If anything is not finite, all of it is NaN.
    """

    regularity = Regularity.LINEAR

    def __init__(self, a: Node) -> None:
        check_square(self, a)
        MultiOutputOp.__init__(self, [a], _factor_types(a))

    @staticmethod
    def numpy(a: Array) -> tuple[Array, Array, Array]:
        good, n = is_finite(a), a.shape[-1]
        packed, pivots = np.where(good[..., None, None], a, 0), np.empty(a.shape[:-1], "int32")
        if n > SMALL:
            from scipy.linalg import get_lapack_funcs

            getrf = get_lapack_funcs("getrf", dtype=a.dtype)
            for item in np.ndindex(good.shape):
                packed[item], pivots[item], _ = getrf(packed[item])
        else:
            for j in range(n):
                pivots[..., j] = j + abs(packed[..., j:, j]).argmax(-1)
                exchange_rows(packed, j, pivots)
                pivot, column = packed[..., j, j, None], packed[..., j + 1 :, j]
                column /= np.where(pivot == 0, 1, pivot)
                packed[..., j + 1 :, j + 1 :] -= column[..., None] * packed[..., j, None, j + 1 :]
        packed = nan_unless(packed, good & is_finite(packed))
        return packed, pivots, packed.diagonal(0, -2, -1) * parities(pivots)

    def kernel(self, limit: float) -> ExternKernel:
        small = """
        each (i64 j = 0; j < n; j++) {
            i64 best = j;
            T pivot = y0[j * n + j];
            each (i64 i = j + 1; i < n; i++)
                if (abs(y0[i * n + j]) > abs(pivot)) best = i, pivot = y0[i * n + j];
            y1[j] = (Y1)best;
            if (best != j) {
                each (i64 c = 0; c < n; c++) {
                    T held = y0[j * n + c];
                    y0[j * n + c] = y0[best * n + c], y0[best * n + c] = held;
                }
            }
            if (pivot == 0) continue;
            each (i64 i = j + 1; i < n; i++) {
                T ratio = y0[i * n + j] /= pivot;
                each (i64 c = j + 1; c < n; c++) y0[i * n + c] -= ratio * y0[j * n + c];
            }
        }
        """
        large = f"""
        int size = (int)n, info = 0;
        {C_TRANSPOSE.format("y0")}
        $getrf(&size, &size, y0, &size, y1, &info);
        {C_TRANSPOSE.format("y0")}
        for (i64 i = 0; i < n; i++) y1[i]--;
        """
        code = f"""
        int good = 1;
        each (i64 i = 0; i < n * n; i++) y0[i] = x0[i], good &= x0[i] - x0[i] == 0;
        each (i64 i = 0; i < n; i++) y1[i] = (Y1)i;
        if (good) {{{c_by_size(self, limit, small, large)}}}
        each (i64 i = 0; i < n * n; i++) good &= y0[i] - y0[i] == 0;
        {c_nan_unless("good", y0="n * n", y2="n")}
        each (i64 i = 0; i < n; i++) y2[i] = y1[i] == i ? y0[i * n + i] : -y0[i * n + i];
        """
        return matrix_kernel(self, code)

    def pullback(self, grads: Sequence[Node | None], wanted: Sequence[bool]) -> tuple[None]:
        return (None,)


class Solve(System):
    """A general system, given the results of `LU(a)`."""

    def __init__(self, b: Node, a: Node, *factors: Node, transposed: bool) -> None:
        check_system(self, b, a)
        check_factors(self, a, factors)
        super().__init__([b, a, *factors], b.type, transposed=bool(transposed))

    @staticmethod
    def numpy(
        b: Array, a: Array, packed: Array, pivots: Array, _: Array, transposed: bool
    ) -> Array:
        x = np.array(b)
        if transposed:
            substitute(packed.mT, x, lower=True, unit=False)
            undo_elimination(x, packed, pivots)
        else:
            for row in range(packed.shape[-1]):
                exchange_rows(x, row, pivots)
            substitute(packed, x, lower=True, unit=True)
            substitute(packed, x, lower=False, unit=False)
        return nan_unless(x, is_regular(packed))

    def kernel(self, limit: float) -> ExternKernel:
        steps = [
            c_exchange_rows("x3", backwards=self.transposed),
            c_substitute(self, limit, "x2", lower=True, transposed=self.transposed, unit=True),
            c_substitute(self, limit, "x2", lower=False, transposed=self.transposed, unit=False),
        ]
        ordered = "".join(reversed(steps) if self.transposed else steps)
        return matrix_kernel(self, c_nan_if_singular("x2") + C_COPY + ordered, passes=2)

    def vjp(self, grad: Node) -> tuple[Node | None, ...]:
        return (*self._full_gradients(grad), None, None, None)
