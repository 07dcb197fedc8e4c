"""Native factorisations and solves: plain C for small matrices, and LAPACK for the rest.

In the C below, `each` is a loop that is unrolled for tiny matrices, and `$name` calls LAPACK, which
sees our rows as its columns. `v - v` is 0 only if `v` is finite.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gorgo.backends.native import lapack
from gorgo.backends.registry import kernel
from gorgo.graph.dims import Size
from gorgo.graph.node import Node
from gorgo.loopir.extern_kernel import ExternKernel
from gorgo.ops.dense import NEARLY_LARGEST, SMALL
from gorgo.ops.linear import LU, Cholesky, Cofactors, Diagonalisation, Eigh, Solve, SolveTriangular

TINY = 4
MAX_SWEEPS = 64  # Jacobi's method converges quadratically, and takes about ten

_TRANSPOSE = """
for (i64 top = 0; top < n; top += 8)
    for (i64 j = top + 1; j < n; j++)
        for (i64 i = top; i < top + 8 && i < j; i++) {{
            T held = {0}[i * n + j];
            {0}[i * n + j] = {0}[j * n + i], {0}[j * n + i] = held;
        }}
"""


def _factorisation(op: type[Node]) -> Callable[[Callable[[Any, float], ExternKernel]], None]:
    """Register a function of a node and the largest size for plain C. Exports have no LAPACK."""

    def register(function: Callable[..., ExternKernel]) -> None:
        kernel(op, "native")(partial(function, limit=SMALL))
        kernel(op, "export")(partial(function, limit=math.inf))

    return register


def _by_size(node: Node, limit: float, small: str, large: str) -> str:
    """The C for this node's size; both, if the size is named."""
    n = node.inputs[0].shape[-2]
    if limit == math.inf:
        return f"{{{small}}}\n"
    if isinstance(n, int):
        return f"{{{small if n <= limit else large}}}\n"
    return f"if (n <= {limit}) {{{small}}} else {{{large}}}\n"


def _routine(node: Node, code: str, scratch: Size = 0, passes: int = 1) -> ExternKernel:
    """A routine over the matrices of the first input, which have `n` rows and `k` columns."""
    first = node.inputs[0]
    n, k = first.shape[-2:]
    loop = "GG_UNROLL for" if isinstance(n, int) and n <= TINY else "for"
    called = sorted(set(re.findall(r"\$(\w+)", code)))
    code = re.sub(r"\$(\w+)", lambda match: lapack.call(match[1]), code)
    return ExternKernel(
        "if (!n || !k) return;\n" + re.sub(r"\beach\b", loop, code),
        batch=first.ndim - 2,
        sizes={"n": n, "k": k},
        scratch=scratch,
        work=passes * n * n * k,
        addresses={name: lapack.address(name, first.dtype) for name in called},
        parallel=not called,
    )


def _unless(good: str, **counts: str) -> str:
    """C that fills some results with NaN and returns, unless a condition holds."""
    fills = "".join(f"for (i64 i = 0; i < {n}; i++) {y}[i] = GG_NAN;\n" for y, n in counts.items())
    return f"if (GG_UNLIKELY(!({good}))) {{\n{fills}return;\n}}\n"


@_factorisation(Cholesky)
def _cholesky(node: Cholesky, limit: float) -> ExternKernel:
    small = """
    each (i64 j = 0; j < n; j++) {
        T pivot = x0[j * n + j];
        each (i64 m = 0; m < j; m++) pivot -= y0[j * n + m] * y0[j * n + m];
        good &= (pivot > 0) & (pivot < GG_INF);
        y0[j * n + j] = pivot = sqrt(pivot);
        each (i64 i = j + 1; i < n; i++) {
            T rest = x0[i * n + j];
            each (i64 m = 0; m < j; m++) rest -= y0[i * n + m] * y0[j * n + m];
            y0[i * n + j] = rest / pivot, y0[j * n + i] = 0;
        }
    }
    """
    large = """
    int size = (int)n, info = 0;
    for (i64 i = 0; i < n; i++) {
        __builtin_memcpy(y0 + i * n, x0 + i * n, (i + 1) * sizeof(T));
        __builtin_memset(y0 + i * n + i + 1, 0, (n - i - 1) * sizeof(T));
    }
    $potrf("U", &size, y0, &size, &info);
    good = !info;
    for (i64 i = 0; i < n; i++) good &= y0[i * n + i] < GG_INF;  /* a NaN reaches the diagonal */
    """
    code = "int good = 1;\n" + _by_size(node, limit, small, large) + _unless("good", y0="n * n")
    return _routine(node, code)


@_factorisation(LU)
def _lu(node: LU, limit: float) -> ExternKernel:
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
    {_TRANSPOSE.format("y0")}
    $getrf(&size, &size, y0, &size, y1, &info);
    {_TRANSPOSE.format("y0")}
    for (i64 i = 0; i < n; i++) y1[i]--;
    """
    code = f"""
    int good = 1;
    each (i64 i = 0; i < n * n; i++) y0[i] = x0[i], good &= x0[i] - x0[i] == 0;
    each (i64 i = 0; i < n; i++) y1[i] = (Y1)i;
    if (good) {{{_by_size(node, limit, small, large)}}}
    each (i64 i = 0; i < n * n; i++) good &= y0[i] - y0[i] == 0;
    {_unless("good", y0="n * n", y2="n")}
    each (i64 i = 0; i < n; i++) y2[i] = y1[i] == i ? y0[i * n + i] : -y0[i * n + i];
    """
    return _routine(node, code)


def _substitution(
    node: Node, limit: float, a: str, lower: bool, transposed: bool, unit: bool
) -> str:
    """C that solves with one triangle of the matrix `a`, in place in `y0`."""
    forward = lower != transposed
    small = f"""
    each (i64 i = {"0; i < n; i++" if forward else "n - 1; i >= 0; i--"})
        for (i64 c = 0; c < k; c++) {{
            T rest = y0[i * k + c];
            each (i64 j = {"0; j < i; j++" if forward else "n - 1; j > i; j--"})
                rest -= {a}[{"j * n + i" if transposed else "i * n + j"}] * y0[j * k + c];
            y0[i * k + c] = rest{"" if unit else f" / {a}[i * n + i]"};
        }}
    """
    triangle, diagonal = '"U"' if lower else '"L"', '"U"' if unit else '"N"'
    same, opposite = ('"T"', '"N"') if transposed else ('"N"', '"T"')
    large = f"""
    int size = (int)n, columns = (int)k, stride = 1;
    T one = 1;
    if (k == 1) $trsv({triangle}, {opposite}, {diagonal}, &size, {a}, &size, y0, &stride);
    else if (k == columns)
        $trsm("R", {triangle}, {same}, {diagonal}, &columns, &size, &one, {a}, &size, y0, &columns);
    else {{{small}}}
    """
    return _by_size(node, limit, small, large)


def _exchanges(pivots: str, backwards: bool) -> str:
    """C that exchanges the rows of `y0`. The pivots are an input, so they are not trusted."""
    return f"""
    each (i64 i = {"n - 1; i >= 0; i--" if backwards else "0; i < n; i++"}) {{
        i64 other = {pivots}[i];
        if (other != i && (u64)other < (u64)n)
            for (i64 c = 0; c < k; c++) {{
                T held = y0[i * k + c];
                y0[i * k + c] = y0[other * k + c], y0[other * k + c] = held;
            }}
    }}
    """


def _regular(a: str) -> str:
    """C that gives NaN and returns, if the diagonal of `a` holds a 0 or a NaN."""
    return f"""
    int good = 1;
    each (i64 i = 0; i < n; i++) good &= abs({a}[i * n + i]) > 0;
    {_unless("good", y0="n * k")}
    """


_COPY = "__builtin_memcpy(y0, x0, n * k * sizeof(T));\n"


@_factorisation(SolveTriangular)
def _solve_triangular(node: SolveTriangular, limit: float) -> ExternKernel:
    check = "" if node.unit else _regular("x1")
    return _routine(node, check + _COPY + _substitution(node, limit, "x1", **node.attrs))


@_factorisation(Solve)
def _solve(node: Solve, limit: float) -> ExternKernel:
    steps = [
        _exchanges("x3", backwards=node.transposed),
        _substitution(node, limit, "x2", lower=True, transposed=node.transposed, unit=True),
        _substitution(node, limit, "x2", lower=False, transposed=node.transposed, unit=False),
    ]
    ordered = "".join(reversed(steps) if node.transposed else steps)
    return _routine(node, _regular("x2") + _COPY + ordered, passes=2)


@_factorisation(Cofactors)
def _cofactors(node: Cofactors, limit: float) -> ExternKernel:
    adjugate = """
    T after = 1;
    each (i64 i = 0; i < n; i++) after = x2[i] == i ? after : -after;
    each (i64 j = n - 1; j >= 0; j--) {
        T *row = y0 + j * n, before = 1;
        each (i64 i = 0; i < n; i++) row[i] = i == j;
        each (i64 m = j; m > 0; m--)
            each (i64 i = 0; i < m; i++) row[i] = row[i] * x1[m * n + m] - row[m] * x1[i * n + m];
        each (i64 i = 0; i <= j; i++) row[i] *= before * after, before *= x1[i * n + i];
        after *= x1[j * n + j];
    }
    """
    undone = _substitution(node, limit, "x1", lower=True, transposed=True, unit=True)
    code = _unless("x1[0] == x1[0]", y0="n * n") + adjugate + undone + _exchanges("x2", True)
    return _routine(node, code, passes=2)


@_factorisation(Diagonalisation)
def _diagonalisation(node: Diagonalisation, limit: float) -> ExternKernel:
    (a,) = node.inputs
    code = f"""
    T *a = scratch;
    int good = 1;
    for (i64 i = 0; i < n; i++)
        for (i64 c = 0; c < n; c++) {{  /* y2 is transposed until the end */
            a[i * n + c] = x0[i * n + c], y0[i * n + c] = y2[i * n + c] = i == c;
            good &= a[i * n + c] - a[i * n + c] == 0;
        }}
    for (i64 j = 0; j < n && good; j++) {{
        i64 row = j, column = j;
        T held, peak = 0;
        for (i64 i = j; i < n; i++)
            for (i64 c = j; c < n; c++)
                if (GG_UNLIKELY(abs(a[i * n + c]) > peak))
                    peak = abs(a[i * n + c]), row = i, column = c;
        good = peak < GG_INF;
        for (i64 c = 0; c < n; c++) {{
            held = a[j * n + c], a[j * n + c] = a[row * n + c], a[row * n + c] = held;
            held = y0[j * n + c], y0[j * n + c] = y0[row * n + c], y0[row * n + c] = held;
            held = y2[j * n + c], y2[j * n + c] = y2[column * n + c], y2[column * n + c] = held;
        }}
        for (i64 i = j; i < n; i++)
            held = a[i * n + j], a[i * n + j] = a[i * n + column], a[i * n + column] = held;
        T pivot = a[j * n + j], sign = (row == j) == (column == j) ? 1 : -1;
        for (i64 i = j + 1; i < n && pivot != 0; i++) {{
            T down = a[i * n + j] / pivot, across = a[j * n + i] / pivot;
            for (i64 c = j + 1; c < n; c++) a[i * n + c] -= down * a[j * n + c];
            for (i64 c = 0; c < n; c++) y0[i * n + c] -= down * y0[j * n + c];
            for (i64 c = 0; c < n; c++) y2[i * n + c] -= across * y2[j * n + c];
        }}
        y1[j] = sign * pivot;
        for (i64 c = 0; c < n; c++) y0[j * n + c] *= sign;
    }}
    {_unless("good", y0="n * n", y1="n", y2="n * n")}
    {_TRANSPOSE.format("y2")}
    """
    return _routine(node, code, a.shape[-1] * a.shape[-1] * a.dtype.itemsize, passes=4)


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


@_factorisation(Eigh)
def _eigh(node: Eigh, limit: float) -> ExternKernel:
    (a,) = node.inputs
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
    {_TRANSPOSE.format("y1")}
    """
    code = f"""
    int good = 1;
    for (i64 i = 0; i < n; i++)
        for (i64 j = 0; j <= i; j++) good &= x0[i * n + j] - x0[i * n + j] == 0;
    if (good) {{{_by_size(node, limit, small, large)}}}
    {_unless("good", y0="n", y1="n * n")}
    for (i64 j = 0; j < n; j++) {{
        T peak = 0, lead = 0;
        for (i64 i = 0; i < n; i++) peak = abs(y1[i * n + j]) > peak ? abs(y1[i * n + j]) : peak;
        for (i64 i = 0; i < n && lead == 0; i++)
            if (abs(y1[i * n + j]) >= (T){NEARLY_LARGEST} * peak) lead = y1[i * n + j];
        for (i64 i = 0; i < n && lead < 0; i++) y1[i * n + j] = -y1[i * n + j];
    }}
    """
    scratch = (2 * n * n + 6 * n + 1) * a.dtype.itemsize + (5 * n + 3) * 4
    return _routine(node, code, scratch, passes=20)
