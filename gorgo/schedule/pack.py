"""Packs a GEMM's right operand into panels ahead of time, where all blocks can share one copy."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gorgo.graph.dims import product
from gorgo.graph.estimates import guess
from gorgo.graph.leaves import aligned_copy
from gorgo.loopir.loop_nest import Affine, Buffer, LoopNest, c_strides, copy_nest

MIN_ROWS_TO_PACK = 48  # from this many rows, the blocks would each transpose the operand again
PANEL_VECTORS = (4, 3, 2)  # panel widths to try, in vectors


class Packer:
    """Packs constants at compile time, and makes loop nests that pack other operands."""

    def __init__(self, vector_bytes: int, registers: int) -> None:
        self._vector_bytes = vector_bytes
        self._widest = 4 if registers >= 32 else 2
        self._packed: dict[object, Buffer] = {}

    def pack(self, nest: LoopNest) -> list[LoopNest]:
        """Return a GEMM nest, preceded by a nest that packs its right operand if that pays."""
        right = nest.values[1]
        assert right.at is not None
        columns = [axis for axis, role in enumerate(nest.roles) if role == "n"]
        used = [axis for axis, role in enumerate(nest.roles) if role in "nr"]
        sizes = [right.at.offset, *right.at.strides, *(nest.shape[axis] for axis in used)]
        shared = all(right.at.strides[i] == 0 for i in range(len(nest.shape)) if i not in used)
        if not shared or not all(isinstance(size, int) for size in sizes):
            return [nest]
        rows = guess(product(size for i, size in enumerate(nest.shape) if i not in used))
        transposed = right.at.strides[columns[-1]] != 1
        if right.what.constant is None and not (transposed and rows >= MIN_ROWS_TO_PACK):
            return [nest]
        lanes, length = self._vector_bytes // right.dtype.itemsize, guess(nest.shape[columns[-1]])
        widths = [
            v * lanes for v in PANEL_VECTORS if v <= self._widest and length % (v * lanes) == 0
        ]
        if widths and length > widths[0]:
            nest = nest.split(columns[-1], length // widths[0])
        elif not transposed:
            return [nest]
        return self._pack_panels(nest)

    def _pack_panels(self, nest: LoopNest) -> list[LoopNest]:
        right = nest.values[1]
        assert right.at is not None
        *panels, column = (axis for axis, role in enumerate(nest.roles) if role == "n")
        order = [*panels, *(axis for axis, role in enumerate(nest.roles) if role == "r"), column]
        shape = tuple(nest.shape[axis] for axis in order)
        read = Affine(right.at.offset, tuple(right.at.strides[axis] for axis in order))
        key, steps = (right.what, read, shape), []
        if key not in self._packed:
            self._packed[key] = target = Buffer(right.dtype, product(shape))
            if (array := right.what.constant) is None:
                copy = copy_nest(shape, right.what, read, target, Affine(0, c_strides(shape)))
                steps.append(replace(copy, nodes=nest.nodes).collapse())
            else:
                strides = [int(stride) * array.itemsize for stride in read.strides]
                start = array.reshape(-1)[int(read.offset) :]
                view = np.lib.stride_tricks.as_strided(start, [*map(int, shape)], strides)
                target.constant = aligned_copy(view)
        dense = dict(zip(order, c_strides(shape), strict=True))
        at = Affine(0, tuple(dense.get(axis, 0) for axis in range(len(nest.shape))))
        values = [nest.values[0], right._replace(what=self._packed[key], at=at), nest.values[2]]
        return [*steps, replace(nest, values=values)]
