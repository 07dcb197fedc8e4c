"""Jacobians and Hessians whose time and memory grow with their nonzeros."""

from gorgo.graph.sparse_matrix import SparseMatrix
from gorgo.sparse.derivatives import hessian, jacobian

__all__ = ["jacobian", "hessian", "SparseMatrix"]


def __dir__() -> list[str]:
    return __all__
