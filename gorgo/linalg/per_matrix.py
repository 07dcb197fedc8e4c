"""The base of the ops on batches of matrices, and what their graphs, NumPy and C have in common.

A matrix that fails gives NaN, and leaves the others alone. In the ops' C, `each` is a loop that is
unrolled for tiny matrices, and `$name` calls LAPACK, which sees our rows as its columns. `v - v` is
0 only if `v` is finite.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from gorgo.backends import registry
from gorgo.errors import DTypeError, ShapeError
from gorgo.extend.lapack import lapack_kernel
from gorgo.graph.dims import Size, size_step
from gorgo.graph.dtypes import Array
from gorgo.graph.leaves import Iota
from gorgo.graph.node import Node
from gorgo.loopir.extern_kernel import ExternKernel
from gorgo.ops.elementwise import Where
from gorgo.ops.views import reshaped, stretched

SMALL = 16  # up to this size, neither backend needs SciPy
THREADED = 100  # from this size LAPACK's threads share each matrix; below it ours share the batch
TINY = 4  # up to this size, the loops are unrolled

C_TRANSPOSE = """
for (i64 top = 0; top < n; top += 8)
    for (i64 j = top + 1; j < n; j++)
        for (i64 i = top; i < top + 8 && i < j; i++) {{
            T held = {0}[i * n + j];
            {0}[i * n + j] = {0}[j * n + i], {0}[j * n + i] = held;
        }}
"""


class PerMatrix(Node):
    """An op on each matrix of a batch. All its inputs have the same batch axes."""

    checks_itself = True

    def kernel(self, limit: float) -> ExternKernel | None:
        """The op's C, which calls LAPACK for matrices of more than `limit` rows."""
        return None

    def batched(self, *inputs: Node) -> Node:
        op: Callable[..., Node] = type(self)
        return op(*inputs, **self.attrs)


registry.kernel(PerMatrix, "native")(lambda node: node.kernel(SMALL))
registry.kernel(PerMatrix, "export")(lambda node: node.kernel(math.inf))  # it has no LAPACK


def check_square(op: Node, a: Node) -> None:
    """Refuse anything but square matrices of real floats."""
    if a.dtype.kind != "f":
        raise DTypeError(f"{op.name} takes float32 or float64 matrices, not {a.dtype}.")
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ShapeError(f"{op.name} takes square matrices, not {a.name} {a.shape}.")


def offsets(n: Size) -> Node:
    """Row minus column: 0 on the diagonal of an n x n matrix, and positive below it."""
    count = Iota(n, "int32")
    return reshaped(count, (n, 1)) - count


def identity_like(a: Node) -> Node:
    """An identity matrix for each matrix of `a`."""
    return stretched((offsets(a.shape[-1]) == 0).astype(a.dtype), a.shape)


def fold_lower(grad: Node) -> Node:
    """The gradient of a lower triangle, given that of the symmetric matrix which it stands for."""
    below = offsets(grad.shape[-1])
    return Where(below >= 0, (grad + grad.mT) * Where(below == 0, 0.5, 1).astype(grad.dtype), 0)


def nan_unless(x: Array, good: Array) -> Array:
    """`x`, with NaN for the items that are not good."""
    return np.where(good.reshape(good.shape + (1,) * (x.ndim - good.ndim)), x, np.nan)


def is_finite(a: Array) -> Array:
    """For each matrix, whether all its elements are finite."""
    return np.asarray(np.isfinite(a).all((-2, -1)))


def try_each(function: Callable[[Array], Array], a: Array, rows: int) -> Array:
    """`function` of each finite matrix for which it does not raise."""
    out, good = np.full((*a.shape[:-2], rows, a.shape[-1]), np.nan, a.dtype), is_finite(a)
    try:
        out[good] = function(a[good])
    except np.linalg.LinAlgError:
        for item in filter(good.__getitem__, np.ndindex(good.shape)):
            with suppress(np.linalg.LinAlgError):
                out[item] = function(a[item])
    return out


def c_by_size(node: Node, limit: float, small: str, large: str) -> str:
    """The C for this node's size; both, if the size is named."""
    n = node.inputs[0].shape[-2]
    if limit == math.inf:
        return f"{{{small}}}\n"
    if isinstance(n, int):
        return f"{{{small if n <= limit else large}}}\n"
    return f"if (n <= {limit}) {{{small}}} else {{{large}}}\n"


def c_nan_unless(good: str, **counts: str) -> str:
    """C that fills some results with NaN and returns, unless a condition holds."""
    fills = "".join(f"for (i64 i = 0; i < {n}; i++) {y}[i] = GG_NAN;\n" for y, n in counts.items())
    return f"if (GG_UNLIKELY(!({good}))) {{\n{fills}return;\n}}\n"


def matrix_kernel(node: Node, code: str, scratch: Size = 0, passes: int = 1) -> ExternKernel:
    """A kernel over the matrices of the first input, which have `n` rows and `k` columns."""
    first = node.inputs[0]
    n, k = first.shape[-2:]
    loop = "GG_UNROLL for" if isinstance(n, int) and n <= TINY else "for"
    return lapack_kernel(
        "if (!n || !k) return;\n" + re.sub(r"\beach\b", loop, code),
        first.dtype,
        batch=first.ndim - 2,
        sizes={"n": n, "k": k},
        scratch=scratch,
        work=passes * n * n * k,
        parallel=size_step(THREADED - n) if "$" in code else True,
    )
