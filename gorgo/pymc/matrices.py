"""Converters for products and linear algebra. Each sees one item of a batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import gorgo as gg
from gorgo import linalg
from gorgo.graph.node import Node
from gorgo.linalg.elimination import RowOrder
from gorgo.pymc.translator import Site, class_names, converts

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "MatrixInverse": linalg.inv,
    "MatrixPinv": linalg.pinv,
    "Det": linalg.det,
    "SLogDet": lambda a: list(linalg.slogdet(a)),
    "Expm": linalg.expm,
    "BlockDiagonal": linalg.block_diag,
    "KroneckerProduct": gg.kron,
    "SolveSylvester": linalg.solve_sylvester,
    "SolveBilinearDiscreteLyapunov": linalg.solve_discrete_lyapunov,
}


@converts(*_FUNCTIONS)
def function(site: Site, *operands: Node) -> Any:
    name = next(name for name in class_names(site.op) if name in _FUNCTIONS)
    return _FUNCTIONS[name](*(x.astype(site.dtype) for x in operands))


@converts("Dot", "StructuredDot", "TrueDot")
def dot(site: Site, a: Any, b: Any) -> Any:
    """Either side may be a constant sparse matrix."""
    if not any(isinstance(x, Node) for x in (a, b)):
        return NotImplemented
    return gg.matmul(*(x.astype(site.dtype) for x in (a, b)))


@converts("Cholesky")
def cholesky(site: Site, a: Node) -> Node:
    return linalg.cholesky(a, upper=not site.op.lower)


@converts("SolveTriangular")
def solve_triangular(site: Site, a: Node, b: Node) -> Node:
    return linalg.solve_triangular(a, b, lower=site.op.lower, unit_diagonal=site.op.unit_diagonal)


@converts("CholeskySolve")
def cho_solve(site: Site, factor: Node, b: Node) -> Node:
    return linalg.cho_solve((factor, site.op.lower), b)


@converts("Solve")
def solve(site: Site, a: Node, b: Node) -> Any:
    kind, lower = site.op.assume_a, site.op.lower
    if kind == "pos":
        return linalg.cho_solve(linalg.cho_factor(a, lower), b)
    if kind in ("sym", "her"):
        half = gg.tril(a, -1) if lower else gg.triu(a, 1)
        a = gg.diag(gg.diag(a)) + half + (half.conj() if kind == "her" else half).T
    elif kind == "tridiagonal":
        a = gg.tril(gg.triu(a, -1), 1)
    return linalg.solve(a, b)


def _eigh_rule(primals: tuple[Node], tangents: tuple[Node]) -> Any:
    """Vectors within the null space do not turn into one another.

    A smooth kernel's matrix has many eigenvalues that are 0 but for rounding. It stays positive
    semidefinite, so its tangent has nothing there, and 0 / 0 is 0.
    """
    values, vectors = _kernel_eigh(*primals)
    inner, count = vectors.conj().T @ tangents[0] @ vectors, len(values)
    is_null = abs(values) <= count * np.finfo(values.dtype).eps * abs(values).max()
    is_still = np.eye(count, dtype=bool) | (is_null & is_null[:, None])
    turns = inner * gg.where(is_still, 0, 1 / (values - values[:, None]))
    return (values, vectors), (gg.diagonal(inner).real, vectors @ turns)


_kernel_eigh = gg.custom_jvp(lambda a: tuple(linalg.eigh(a)), _eigh_rule)


@converts("Eigh", "Eigvalsh")
def eigh(site: Site, a: Node, b: Node | None = None) -> Any:
    """With `b`, the generalised problem is reduced by its Cholesky factor."""
    a = gg.tril(a) if site.op.lower else gg.triu(a).conj().T
    a, has_vectors = a + gg.tril(a, -1).conj().T, len(site.node.outputs) > 1
    if b is None:
        return list(_kernel_eigh(a)) if has_vectors else linalg.eigvalsh(a)
    factor = linalg.cholesky(b if site.op.lower else b.conj().T)
    half = linalg.solve_triangular(factor, a, lower=True)
    values, vectors = linalg.eigh(linalg.solve_triangular(factor, half.conj().T, lower=True))
    if not has_vectors:
        return values
    return [values, linalg.solve_triangular(factor, vectors, "C", lower=True)]


@converts("QR")
def qr(site: Site, a: Node) -> Any:
    modes = {"full": "complete", "economic": "reduced"}
    if site.op.pivoting or site.op.mode not in modes:
        return NotImplemented
    return list(linalg.qr(a, modes[site.op.mode]))


@converts("LUFactor")
def lu_factor(site: Site, a: Node) -> list[Node]:
    return list(linalg.lu_factor(a))


@converts("PivotToPermutations")
def permutation(site: Site, pivots: Node) -> Node:
    order = RowOrder(pivots.astype("int32")[:, None], len(pivots))[:, 0]
    return order if site.op.inverse else gg.argsort(order)


@converts("SVD")
def svd(site: Site, a: Node) -> Any:
    return list(linalg.svd(a, site.op.full_matrices)) if site.op.compute_uv else linalg.svdvals(a)


@converts("Convolve1d")
def convolve(site: Site, a: Node, b: Node, is_full: Node) -> Node:
    return gg.convolve(a, b, "full" if site.array(is_full) else "valid")
