"""Converters for products and linear algebra. Each sees one item of a batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gorgo as gg
from gorgo import linalg
from gorgo.graph.node import Node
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


@converts("Eigh", "Eigvalsh")
def eigh(site: Site, a: Node, b: Node | None = None) -> Any:
    """With `b`, the generalised problem is reduced by its Cholesky factor."""
    triangle, count = "L" if site.op.lower else "U", len(site.node.outputs)
    if b is None:
        return list(linalg.eigh(a, triangle))[:count]
    a, b = (a, b) if site.op.lower else (a.conj().T, b.conj().T)
    factor, whole = linalg.cholesky(b), gg.tril(a) + gg.tril(a, -1).conj().T
    half = linalg.solve_triangular(factor, whole, lower=True)
    values, vectors = linalg.eigh(linalg.solve_triangular(factor, half.conj().T, lower=True))
    return [values, linalg.solve_triangular(factor, vectors, "C", lower=True)][:count]


@converts("SVD")
def svd(site: Site, a: Node) -> Any:
    return list(linalg.svd(a, site.op.full_matrices)) if site.op.compute_uv else linalg.svdvals(a)


@converts("Convolve1d")
def convolve(site: Site, a: Node, b: Node, is_full: Node) -> Node:
    return gg.convolve(a, b, "full" if site.array(is_full) else "valid")
