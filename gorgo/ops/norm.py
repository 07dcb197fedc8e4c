"""The Euclidean norm, which `gorgo.linalg.norm` and `std` are built on."""

from __future__ import annotations

import numpy as np

from gorgo.graph.dtypes import DType, real_dtype
from gorgo.graph.node import Composite, Node
from gorgo.graph.regularity import Regularity
from gorgo.ops.arithmetic import DivNoNan, Sqrt
from gorgo.ops.elementwise import Where
from gorgo.ops.operands import as_inexact
from gorgo.ops.reductions import OverAxes, Sum
from gorgo.ops.softmax_family import Peak
from gorgo.ops.views import reshaped


class Norm(OverAxes, Composite):
    """sqrt(sum(abs(x) ** 2)) along some axes, without overflow or underflow on the way."""

    regularity = Regularity.SMOOTH

    def operand(self, x: Node) -> Node:
        return as_inexact(x)

    def result_dtype(self, x: Node) -> DType:
        return real_dtype(x.dtype)

    def expand(self) -> Node:
        sizes, exponent = abs(self.inputs[0]), int(np.finfo(self.dtype).maxexp)
        # Powers of two scale exactly. These keep the largest square well inside the range.
        limit, factor = 2.0 ** (exponent * 5 // 16), self.dtype.type(2.0 ** (exponent * 7 // 10))
        peak = Peak(sizes, self.axis, keepdims=True)
        scale = Where(peak > limit, 1 / factor, Where(peak < 1 / limit, factor, 1))
        scaled = sizes * scale
        return reshaped(Sqrt(Sum(scaled * scaled, self.axis, keepdims=True)) / scale, self.shape)

    def vjp(self, grad: Node) -> tuple[Node]:
        return (self.spread(grad) * DivNoNan(self.inputs[0], self.spread(self)),)
