"""Dropout."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gorgo.errors import ArgumentError
from gorgo.graph.dtypes import as_dtype
from gorgo.graph.node import Node
from gorgo.nn.settings import as_number, as_switch
from gorgo.ops.arithmetic import DivNoNan
from gorgo.ops.elementwise import Where
from gorgo.ops.operands import as_float, with_dtype
from gorgo.random import Generator

if TYPE_CHECKING:
    from gorgo.ops.operands import Operand


def dropout(x: Operand, rate: float | Node, rng: Generator, training: bool | Node = True) -> Node:
    """`x` with each element zeroed with probability `rate`, and the rest scaled to keep the mean.

    Each call draws afresh from `rng`. Where `training` is false, the result is `x`.
    """
    x, training = as_float("dropout", x), as_switch("dropout", training)
    rate = rate if isinstance(rate, Node) else as_number("dropout", "rate", rate, high=1)
    if training is False or (isinstance(rate, float) and rate == 0):
        return x
    if not isinstance(rng, Generator):
        raise ArgumentError(f"dropout: rng must be a gorgo.random.Generator, not {rng!r:.60}.")
    scale = with_dtype(DivNoNan(1.0, 1 - rate), x.dtype)
    kept = rng.random(x.shape, "float32") >= with_dtype(rate, as_dtype("float32"))
    dropped = Where(kept, x * scale, 0)
    return dropped if training is True else Where(training, dropped, x)
