"""Linear algebra over batches of real or complex matrices, under NumPy's and SciPy's names.

The last two axes hold the matrices, and the others broadcast. A matrix that cannot be factorised
(it is singular, not positive definite or not finite) gives NaN, for that matrix alone.

`cholesky`, `eigh` and `eigvalsh` read one triangle of a matrix that they take to be Hermitian. The
other triangle has gradient 0; for a symmetric gradient, pass `(a + a.mT) / 2`.
"""

from gorgo.linalg import spectral_patterns as spectral_patterns  # it registers its rule
from gorgo.linalg.decompositions import (
    EighResult as EighResult,
    SlogdetResult as SlogdetResult,
    cho_factor,
    cholesky,
    det,
    eig,
    eigh,
    eigh_tridiagonal,
    eigvals,
    eigvalsh,
    lu,
    lu_factor,
    polar,
    qr,
    qr_multiply,
    slogdet,
    svd,
    svdvals,
)
from gorgo.linalg.matrix_functions import expm, expm_frechet, logm, sqrtm
from gorgo.linalg.norms import cond, matrix_norm, norm, vector_norm
from gorgo.linalg.products import cross, diagonal, matrix_power, multi_dot, outer, trace
from gorgo.linalg.rank import lstsq, matrix_rank, pinv
from gorgo.linalg.structured import (
    block_diag,
    circulant,
    companion,
    convolution_matrix,
    fiedler,
    fiedler_companion,
    hankel,
    leslie,
    toeplitz,
)
from gorgo.linalg.systems import (
    cho_solve,
    inv,
    lu_solve,
    solve,
    solve_banded,
    solve_continuous_lyapunov,
    solve_discrete_lyapunov,
    solve_sylvester,
    solve_triangular,
    solveh_banded,
    tensorinv,
    tensorsolve,
)
from gorgo.ops.contraction import matmul
from gorgo.ops.products import tensordot, vecdot
from gorgo.ops.shapes import matrix_transpose

__all__ = [
    "cholesky",
    "cho_factor",
    "lu",
    "lu_factor",
    "qr",
    "qr_multiply",
    "eigh",
    "eigvalsh",
    "eigh_tridiagonal",
    "eig",
    "eigvals",
    "svd",
    "svdvals",
    "polar",
    "det",
    "slogdet",
    "solve",
    "cho_solve",
    "lu_solve",
    "solve_triangular",
    "solve_banded",
    "solveh_banded",
    "solve_sylvester",
    "solve_continuous_lyapunov",
    "solve_discrete_lyapunov",
    "inv",
    "tensorsolve",
    "tensorinv",
    "lstsq",
    "pinv",
    "matrix_rank",
    "expm",
    "expm_frechet",
    "logm",
    "sqrtm",
    "norm",
    "vector_norm",
    "matrix_norm",
    "cond",
    "matrix_power",
    "multi_dot",
    "cross",
    "outer",
    "diagonal",
    "trace",
    "block_diag",
    "circulant",
    "companion",
    "convolution_matrix",
    "fiedler",
    "fiedler_companion",
    "hankel",
    "leslie",
    "toeplitz",
    "matmul",
    "matrix_transpose",
    "tensordot",
    "vecdot",
]


def __dir__() -> list[str]:
    return __all__
