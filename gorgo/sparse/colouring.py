"""Groups of columns or rows that one derivative can give together. All take linear time.

A set of colours is the bits of an integer. The methods are the greedy ones of Gebremedhin, Manne
and Pothen, "What color is your Jacobian?" (2005).
"""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array

from gorgo.graph.dtypes import Array

REVERSE_COST = 2  # of a row by reverse mode, in columns by forward mode


def _least_free(taken: int) -> int:
    return (~taken & (taken + 1)).bit_length() - 1


def colour_rows(pattern: csr_array) -> Array:
    """A colour for each row, such that no two of a colour share a column; -1 for an empty one."""
    starts, columns = memoryview(pattern.indptr), memoryview(pattern.indices)
    colours, around = np.full(pattern.shape[0], -1), [0] * pattern.shape[1]
    for row in np.flatnonzero(np.diff(pattern.indptr)).data:
        own, taken = columns[starts[row] : starts[row + 1]], 0
        for column in own:
            taken |= around[column]
        colours[row] = colour = _least_free(taken)
        bit = 1 << colour
        for column in own:
            around[column] |= bit
    return colours


def colour_symmetric(pattern: csr_array) -> Array:
    """A star colouring, in which a vertex's neighbours of lower colours all differ in colour.

    So each element can be read in the row of whichever of its two ends has the higher colour.
    """
    starts, columns = memoryview(pattern.indptr), memoryview(pattern.indices)
    degrees, count = np.diff(pattern.indptr), pattern.shape[0]
    colours, around, below = np.full(count, -1), [0] * count, [-1] * count
    scales = (np.frexp(degrees)[1] + 1) // 2  # dense rows go first, and like ones keep their order
    for row in np.argsort(-scales, kind="stable")[: np.count_nonzero(degrees)].data:
        own, taken = columns[starts[row] : starts[row + 1]], around[row]
        for other in own:
            taken |= around[other] & below[other]
        colours[row] = colour = _least_free(taken)
        bit = 1 << colour
        below[row] = bit - 1
        for other in own:
            around[other] |= bit
    return colours


def rows_to_reverse(pattern: csr_array) -> Array:
    """Which rows are cheaper by reverse mode: none, all, or those that are densest.

    It goes by lower bounds: a row needs a colour for each of its elements, and so does a column.
    """
    lengths = np.diff(pattern.indptr)
    best, least = np.zeros(lengths.size, bool), int(lengths.max(initial=0))
    for scale in np.unique(np.frexp(lengths[lengths > 0])[1])[::-1]:
        chosen = lengths >= 2 ** (int(scale) - 1)
        rows = np.bincount(pattern.indices[np.repeat(chosen, lengths)]).max()
        cost = REVERSE_COST * rows + lengths[~chosen].max(initial=0)
        if 2 * cost <= least:  # a second mode is more to compile, so it must gain much
            best, least = chosen, 2 * cost - 1
    return best
