"""The eigendecomposition of symmetric matrices: Jacobi's method, or LAPACK for large ones."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gorgo.graph.dtypes import Array
from gorgo.graph.node import MultiOutputOp, Node, Type
from gorgo.linalg.per_matrix import (
    C_TRANSPOSE,
    PerMatrix,
    c_by_size,
    c_nan_unless,
    check_square,
    fold_lower,
    matrix_kernel,
    offsets,
    try_each,
)
from gorgo.loopir.extern_kernel import ExternKernel
from gorgo.ops.elementwise import StopGradient, Where
from gorgo.ops.reductions import Sum

TIE_ROUNDINGS = 4  # how often an element may have been rounded, in a matrix whose eigenvalues tie
NEARLY_LARGEST = 0.9  # below 1, so that rounding does not decide between components of one size
MAX_SWEEPS = 64  # Jacobi's method converges quadratically, and takes about ten

_JACOBI = """
T *a = scratch;
for (i64 i = 0; i < n; i++)
    for (i64 j = 0; j < n; j++)
        a[i * n + j] = x0[j < i ? i * n + j : j * n + i], y1[i * n + j] = i == j;
good = 0;
for (int sweep = 0; sweep < MAX_SWEEPS && !good; sweep++) {
    good = 1;
    for (i64 p = 0; p < n; p++)
        for (i64 q = p + 1; q < n; q++) {
            T off = a[p * n + q], top = a[p * n + p], bottom = a[q * n + q];
            T smaller = abs(top) < abs(bottom) ? abs(top) : abs(bottom);
            if (abs(off) <= (T)EPSILON * smaller) continue;
            good = 0;
            T ratio = (bottom / 2 - top / 2) / off;
            T tangent = 1 / (abs(ratio) + sqrt(ratio * ratio + 1));
            if (ratio < 0) tangent = -tangent;
            T cosine = 1 / sqrt(tangent * tangent + 1), sine = tangent * cosine;
            each (i64 i = 0; i < n; i++) {
                T u = y1[i * n + p], v = y1[i * n + q];
                y1[i * n + p] = cosine * u - sine * v, y1[i * n + q] = sine * u + cosine * v;
                if (i == p || i == q) continue;
                u = a[p * n + i], v = a[q * n + i];
                a[p * n + i] = cosine * u - sine * v, a[i * n + p] = a[p * n + i];
                a[q * n + i] = sine * u + cosine * v, a[i * n + q] = a[q * n + i];
            }
            a[p * n + p] = top - tangent * off, a[q * n + q] = bottom + tangent * off;
            a[p * n + q] = 0, a[q * n + p] = 0;
        }
}
for (i64 j = 0; j < n; j++) y0[j] = a[j * n + j];
for (i64 j = 0; j < n; j++) {
    i64 least = j;
    for (i64 m = j + 1; m < n; m++) least = y0[m] < y0[least] ? m : least;
    T held = y0[j];
    y0[j] = y0[least], y0[least] = held;
    for (i64 i = 0; i < n; i++)
        held = y1[i * n + j], y1[i * n + j] = y1[i * n + least], y1[i * n + least] = held;
}
"""


class Eigh(PerMatrix, MultiOutputOp):
    """The ascending eigenvalues of a symmetric matrix, and its eigenvectors as columns.

    It reads the lower triangle. In each vector, the first component that is nearly the largest is
    positive.
    """

    def __init__(self, a: Node) -> None:
        check_square(self, a)
        MultiOutputOp.__init__(self, [a], [Type(a.shape[:-1], a.dtype), a.type])

    @staticmethod
    def numpy(a: Array) -> tuple[Array, Array]:

        def decompose(a: Array) -> Array:
            values, vectors = np.linalg.eigh(a)
            return np.concatenate([values[..., None, :], vectors], -2)

        both = try_each(decompose, np.tril(a), a.shape[-1] + 1)
        values, vectors = both[..., 0, :], both[..., 1:, :]
        if vectors.size:
            large = abs(vectors) >= NEARLY_LARGEST * abs(vectors).max(-2, keepdims=True)
            vectors = vectors * np.sign(
                np.take_along_axis(vectors, large.argmax(-2)[..., None, :], -2)
            )
        return values, vectors

    def kernel(self, limit: float) -> ExternKernel:
        (a,) = self.inputs
        n, epsilon = a.shape[-1], float(np.finfo(a.dtype).eps) / 2
        small = _JACOBI.replace("MAX_SWEEPS", str(MAX_SWEEPS)).replace("EPSILON", repr(epsilon))
        large = f"""
        i64 needed = 2 * n * n + 6 * n + 1;
        int size = (int)n, reals = (int)needed, integers = 5 * size + 3, info = 1;
        __builtin_memcpy(y1, x0, n * n * sizeof(T));
        if (reals == needed)
            $syevd("V", "U", &size, y1, &size, y0, scratch, &reals,
                   (T *)scratch + reals, &integers, &info);
        good = !info;
        {C_TRANSPOSE.format("y1")}
        """
        code = f"""
        int good = 1;
        for (i64 i = 0; i < n; i++)
            for (i64 j = 0; j <= i; j++) good &= x0[i * n + j] - x0[i * n + j] == 0;
        if (good) {{{c_by_size(self, limit, small, large)}}}
        {c_nan_unless("good", y0="n", y1="n * n")}
        for (i64 j = 0; j < n; j++) {{
            T peak = 0, lead = 0;
            for (i64 i = 0; i < n; i++)
                peak = abs(y1[i * n + j]) > peak ? abs(y1[i * n + j]) : peak;
            for (i64 i = 0; i < n && lead == 0; i++)
                if (abs(y1[i * n + j]) >= (T){NEARLY_LARGEST} * peak) lead = y1[i * n + j];
            for (i64 i = 0; i < n && lead < 0; i++) y1[i * n + j] = -y1[i * n + j];
        }}
        """
        scratch = (2 * n * n + 6 * n + 1) * a.dtype.itemsize + (5 * n + 3) * 4
        return matrix_kernel(self, code, scratch, passes=20)

    def _find_ties(self) -> Node:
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
            tiny = Where(self._find_ties() & ~diagonal, np.finfo(gaps.dtype).tiny, 1)
            turns = vectors.mT @ of_vectors / gaps / tiny / tiny
            terms.append(vectors @ Where(diagonal, 0, turns))
        return (fold_lower(sum(terms[1:], terms[0]) @ vectors.mT),)
