"""A sparse matrix whose pattern is fixed, and whose values are a node."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from gorgo.errors import ShapeError

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class SparseMatrix:
    """What `sparse.jacobian` and `sparse.hessian` give. As an output of `compile`, or of a
    `function`, it is returned as a `scipy.sparse.csr_array`."""

    def __init__(self, pattern: csr_array, data: Any) -> None:
        self._pattern, self._data = pattern, data

    @property
    def pattern(self) -> csr_array:
        """A boolean `csr_array` of the elements that can be other than 0, for any inputs."""
        return self._pattern.copy()

    @property
    def data(self) -> Any:
        """The node of those elements, row by row."""
        return self._data

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        rows, columns = self._pattern.shape
        return rows, columns

    def _with_data(self, data: Any) -> Any:
        """The same pattern with other values: for an array, SciPy's matrix, or a list of them."""
        if not isinstance(data, np.ndarray):
            return SparseMatrix(self._pattern, data)
        if data.ndim > 1:
            return [self._with_data(item) for item in data]
        if data.size != self._pattern.nnz:
            raise ShapeError(f"{self!r} cannot take {data.size} values.")
        matrix = copy.copy(self._pattern)  # SciPy's constructor would check the indices again
        matrix.data, matrix.indices, matrix.indptr = (
            data,
            matrix.indices.copy(),
            matrix.indptr.copy(),
        )
        return matrix

    def eval(self, inputs: Any = None, /, **named: Any) -> Any:
        """The `csr_array`, given the inputs as for `Node.eval`."""
        return self._with_data(self._data.eval(inputs, **named))

    def __repr__(self) -> str:
        return f"<SparseMatrix {self.shape} with {self._pattern.nnz} elements>"
