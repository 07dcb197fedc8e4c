"""What the eigendecompositions and the SVD share: the signs of vectors, and ties between values."""

from __future__ import annotations

import numpy as np

from gorgo.graph.dtypes import Array
from gorgo.graph.node import Node
from gorgo.linalg.per_matrix import offsets
from gorgo.ops.cumulative import Cumsum
from gorgo.ops.elementwise import StopGradient, Where
from gorgo.ops.reductions import Sum
from gorgo.ops.softmax_family import Peak

NEARLY_LARGEST = 0.9  # below 1, so that rounding does not decide between components of one size
TIE_ROUNDINGS = 4  # how often an element may have been rounded, in a matrix whose values tie


def lead_signs(vectors: Array) -> Array:
    """The sign of each column's lead: its first component that is nearly the largest."""
    if not vectors.size:
        return np.ones((*vectors.shape[:-2], 1, vectors.shape[-1]), vectors.dtype)
    large = abs(vectors) >= NEARLY_LARGEST * abs(vectors).max(-2, keepdims=True)
    return np.asarray(np.sign(np.take_along_axis(vectors, large.argmax(-2)[..., None, :], -2)))


def c_make_leads_positive(vectors: str, columns: str, also: str = "") -> str:
    """C that divides each column `j`, of `n` rows, by its lead's sign: `turn` in `also`."""
    element = f"{vectors}[i * {columns} + j]"
    return f"""
    for (i64 j = 0; j < {columns}; j++) {{
        R peak = 0;
        i64 lead = 0;
        for (i64 i = 0; i < n; i++) peak = squared({element}) > peak ? squared({element}) : peak;
        for (i64 i = n - 1; i >= 0; i--)
            lead = squared({element}) >= (R){NEARLY_LARGEST**2!r} * peak ? i : lead;
        T turn = sign({vectors}[lead * {columns} + j]);
        if (turn == 1) continue;
        for (i64 i = 0; i < n; i++) {element} = i == lead ? abs({element}) : {element} * conj(turn);
        {also}
    }}
    """


def first_in_column(marks: Node) -> Node:
    """Only the first of each column's marks."""
    return marks & (Cumsum(marks, -2) == 1)


def lead_weights(vectors: Node) -> Node:
    """The reciprocal of each column's lead, in its place, and zeros elsewhere."""
    sizes = abs(StopGradient(vectors))
    leads = first_in_column(sizes >= NEARLY_LARGEST * Peak(sizes, -2, keepdims=True))
    return Where(leads, 1 / vectors.real, 0)


def rounding_errors(a: Node, left: Node, values: Node, right: Node) -> Node:
    """How far rounding could have moved each value, given its left and right vectors.

    The bound is each value's own, so small ones that are known accurately stay distinct.
    """
    a, left, values, right = map(StopGradient, (a, left, values, right))
    of_solver = abs(Sum(left.conj() * (a @ right), -2) - values)
    rounded = abs(a) * (TIE_ROUNDINGS * float(np.finfo(a.dtype).eps) / 2)
    return 2 * of_solver + Sum(abs(left) * (rounded @ abs(right)), -2)


def over_distance(x: Node, distance: Node, error: Node) -> Node:
    """x / distance. If rounding explains the distance, no finite quotient would mean anything."""
    return x / Where(abs(distance) <= error, 0, distance)


def over_gaps(x: Node, values: Node, errors: Node) -> Node:
    """Each x[i, j] / (values[j] - values[i]), and 0 on the diagonal."""
    gaps = values[..., None, :] - values[..., None]
    quotients = over_distance(x, gaps, errors[..., None, :] + errors[..., None])
    return Where(offsets(values.shape[-1]) == 0, 0, quotients)
