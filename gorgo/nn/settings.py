"""Checks of the settings that several network functions share."""

from __future__ import annotations

import math
import numbers

from gorgo.errors import ArgumentError, GraphError, ShapeError
from gorgo.graph.dtypes import BOOL
from gorgo.graph.node import Node
from gorgo.graph.size_conditions import SizeCondition
from gorgo.ops.operands import with_dtype


def as_number(op: str, what: str, value: object, high: float = math.inf) -> float:
    """A setting as a Python float, which is weak, so that float32 stays float32."""
    if not isinstance(value, numbers.Real):
        raise ArgumentError(f"{op}: {what} must be a number, not {value!r:.60}.")
    if not 0 <= float(value) <= high:
        raise GraphError(f"{op}: {what} must be from 0 to {high}, but is {value}.")
    return float(value)


def as_switch(op: str, training: bool | Node) -> bool | Node:
    """`training` as a Python bool, or as a boolean scalar node if it is known only at the call."""
    if isinstance(training, SizeCondition):
        return with_dtype(training, BOOL)
    if not isinstance(training, Node):
        return bool(training)
    if training.shape != ():
        raise ShapeError(f"{op}: training must be a scalar, but has shape {training.shape}.")
    return with_dtype(training, BOOL)
