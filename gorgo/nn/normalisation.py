"""Layer and batch normalisation."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gorgo.errors import ArgumentError, ShapeError
from gorgo.graph.dims import may_equal, never_negative, size_max
from gorgo.graph.leaves import Param
from gorgo.graph.node import Composite, Node
from gorgo.graph.regularity import Regularity
from gorgo.nn.settings import as_number
from gorgo.ops.arithmetic import Sqrt
from gorgo.ops.elementwise import Where
from gorgo.ops.operands import (
    as_float,
    as_node,
    has_shape,
    is_number,
    many_axes,
    one_axis,
    with_dtype,
)
from gorgo.ops.reductions import Sum
from gorgo.ops.statistics import mean as average
from gorgo.ops.views import reshaped

if TYPE_CHECKING:
    from gorgo.ops.operands import Axes, Operand


def _moments(x: Node, axis: tuple[int, ...]) -> tuple[Node, Node, Node]:
    """The mean, x less the mean, and the variance. Two passes, so a large mean does not cancel."""
    centre = average(x, axis, keepdims=True)
    centred = x - centre
    return centre, centred, average(centred * centred, axis, keepdims=True)


class Standardise(Composite):
    """(x - mean) / sqrt(variance + eps) along some axes."""

    axis: tuple[int, ...]
    eps: float

    def __init__(self, x: Node, axis: tuple[int, ...], eps: float) -> None:
        super().__init__([x], x.type, axis=tuple(sorted(axis)), eps=eps)

    def regularity_in(self, position: int) -> Regularity:
        return Regularity.SMOOTH if self.eps else Regularity.SINGULAR

    def _factors(self) -> tuple[Node, Node]:
        _, centred, variance = _moments(self.inputs[0], self.axis)
        return centred, 1 / Sqrt(variance + self.eps)

    def expand(self) -> Node:
        centred, reciprocal = self._factors()
        return centred * reciprocal

    def vjp(self, grad: Node) -> tuple[Node]:
        shift, slope = (average(y, self.axis, keepdims=True) for y in (grad, grad * self))
        return ((grad - shift - self * slope) * self._factors()[1],)

    def batched(self, *inputs: Node) -> Node:
        return Standardise(inputs[0], tuple(axis + 1 for axis in self.axis), self.eps)


def _affine(x: Node, scale: Operand | None, offset: Operand | None) -> Node:
    x = x if scale is None else x * scale
    return x if offset is None else x + offset


def layer_norm(
    x: Operand,
    gain: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
    *,
    axis: Axes = -1,
) -> Node:
    """`x` with mean 0 and variance 1 along the last axis, times `gain`, plus `bias`."""
    x = as_float("layer_norm", x)
    axes, eps = many_axes("layer_norm", axis, x.ndim), as_number("layer_norm", "eps", eps)
    y = _affine(Standardise(x, axes, eps), gain, bias)
    if not has_shape(y, x.shape):
        raise ShapeError(
            f"layer_norm: the gain and the bias would stretch {x.name} {x.shape} to {y.shape}. "
            "Give them the shape of the normalised axes."
        )
    return y


def _other_axes(op: str, x: Node, axis: int) -> tuple[int, ...]:
    channels = one_axis(op, axis, x.ndim)
    return tuple(other for other in range(x.ndim) if other != channels)


def _per_channel(op: str, what: str, value: Operand, x: Node, axis: int) -> Node:
    """Reshape a scalar, or a value for each channel, to broadcast against `x`."""
    node = with_dtype(value, x.dtype) if is_number(value) else as_node(value)
    if node.ndim == 0:
        return node
    if node.ndim > 1 or not may_equal(node.shape[0], x.shape[axis]):
        raise ShapeError(
            f"{op}: the {what} must have shape ({x.shape[axis]},), a value for each channel along "
            f"axis {axis} of {x.name} {x.shape}, but has {node.shape}."
        )
    return reshaped(node, (x.shape[axis], *[1] * (x.ndim - 1 - axis % x.ndim)))


def batch_norm(
    x: Operand,
    scale: Operand | None = None,
    offset: Operand | None = None,
    *,
    mean: Operand | None = None,
    variance: Operand | None = None,
    eps: float = 1e-3,
    axis: int = 1,
) -> Node:
    """(x - mean) / sqrt(variance + eps) * scale + offset, for each channel along `axis`.

    For inference, give `mean` and `variance`. Without them it uses the batch's own, as in training.
    """
    op = "batch_norm"
    x, eps = as_float(op, x), as_number(op, "eps", eps)
    others = _other_axes(op, x, axis)
    if (mean is None) != (variance is None):
        raise ArgumentError(f"{op}: give both mean and variance, or neither to use the batch's.")
    scale = None if scale is None else _per_channel(op, "scale", scale, x, axis)
    offset = None if offset is None else _per_channel(op, "offset", offset, x, axis)
    if mean is None or variance is None:
        return _affine(Standardise(x, others, eps), scale, offset)
    deviation = Sqrt(_per_channel(op, "variance", variance, x, axis) + eps)
    centred = x - _per_channel(op, "mean", mean, x, axis)
    return _affine(centred, (1 if scale is None else scale) / deviation, offset)


def batch_statistics(
    op: str, x: Node, mean: Param, variance: Param, axis: int
) -> dict[Param, Node]:
    """The batch's mean and unbiased variance by channel, with the types of the two Params."""
    others = _other_axes(op, x, axis)
    for what, param in (("mean", mean), ("variance", variance)):
        if not isinstance(param, Param):
            raise ArgumentError(f"{op}: the {what} must be a Param, not {param!r:.60}.")
        _per_channel(op, what, param, x, axis)
    centre, centred, _ = _moments(x, others)
    squares = Sum(centred * centred, others, keepdims=True)
    batch = {mean: centre, variance: squares / size_max(squares.count - 1, 1)}
    batch = {p: reshaped(value, p.shape).astype(p.dtype) for p, value in batch.items()}
    if not never_negative(squares.count - 2):  # one value says nothing about a spread
        batch[variance] = Where(as_node(squares.count) > 1, batch[variance], variance)
    return batch


def running_statistics(
    x: Operand, mean: Param, variance: Param, momentum: float = 0.1, *, axis: int = 1
) -> dict[Param, Node]:
    """Updates that move two Params towards the batch's mean and unbiased variance by channel.

    `momentum` is the fraction of the way that they move at each call.
    """
    op = "running_statistics"
    x, momentum = as_float(op, x), as_number(op, "momentum", momentum, high=1)
    batch = batch_statistics(op, x, mean, variance, axis)
    return {param: (1 - momentum) * param + momentum * value for param, value in batch.items()}
