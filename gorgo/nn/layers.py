"""Layers: objects that own Params, and build a graph when they are called on a node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gorgo.control.scan import scan
from gorgo.errors import ArgumentError, DTypeError, ShapeError
from gorgo.graph.dims import Shape, may_equal
from gorgo.graph.dtypes import Array
from gorgo.graph.leaves import Param
from gorgo.graph.node import Node, Type, next_serial
from gorgo.graph.tree import flatten
from gorgo.nn.convolution import conv
from gorgo.nn.initialisers import generator, glorot_uniform, weight_dtype
from gorgo.nn.normalisation import batch_norm, batch_statistics, layer_norm
from gorgo.nn.settings import as_number, as_switch
from gorgo.nn.windows import at_least, per_axis
from gorgo.ops.elementwise import Where
from gorgo.ops.exponential import Sigmoid
from gorgo.ops.moving_average import MovingAverage, RunningStatistic, within_guards
from gorgo.ops.operands import as_float, as_node, coerce
from gorgo.ops.shapes import moveaxis
from gorgo.ops.trigonometric import Tanh
from gorgo.ops.views import filled, reshaped

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from gorgo.nn.initialisers import Seed
    from gorgo.nn.windows import Padding, PerAxis
    from gorgo.ops.operands import Operand

    Initialiser = Callable[[Sequence[int], np.random.Generator, DTypeLike], Array]


class Layer:
    """The base of layers and of models made of them.

    A layer named "head" names its Params "head.weight" and so on. Those of a layer with no name
    have none either, so each function numbers them.
    """

    name: str | None = None

    def __init__(self, name: str | None = None) -> None:
        if name is not None and not isinstance(name, str):
            raise ArgumentError(f"{type(self).__name__}: the name must be a string, not {name!r}.")
        self.name = name

    @property
    def params(self) -> list[Param]:
        """The trainable Params among the attributes, in trees and layers too, oldest first."""
        layers, found = [self], set()
        for layer in layers:  # grows as it goes
            for value in flatten(vars(layer)):
                if isinstance(value, Param) and value.trainable:
                    found.add(value)
                elif isinstance(value, Layer) and value not in layers:
                    layers.append(value)
        return sorted(found, key=lambda param: param.serial)

    def _param(self, role: str, value: Array, kind: type[Param] = Param) -> Param:
        return kind(value, f"{self.name}.{role}" if self.name else None)

    def _sizes(self, **sizes: int) -> list[int]:
        return [at_least(1, type(self).__name__, what, size) for what, size in sizes.items()]

    def _check_trailing(self, x: Operand, shape: Shape) -> Node:
        x = as_node(x)
        if x.ndim < len(shape) or not all(map(may_equal, x.shape[::-1], shape[::-1])):
            raise ShapeError(
                f"{self!r} takes an input of shape (..., {', '.join(map(str, shape))}), but "
                f"{x.name} has shape {x.shape}."
            )
        return x

    def __repr__(self) -> str:
        shapes = " ".join(str(param.type) for param in self.params)
        return f"<{' '.join(filter(None, (type(self).__name__, self.name, shapes)))}>"


class Linear(Layer):
    """x @ weight + bias, along the last axis."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        bias: bool = True,
        init: Initialiser = glorot_uniform,
        seed: Seed = None,
        dtype: DTypeLike = "float32",
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        shape = tuple(self._sizes(inputs=inputs, outputs=outputs))
        self.weight = self._param("weight", init(shape, generator(seed), dtype))
        self.bias = self._param("bias", np.zeros(outputs, self.weight.dtype)) if bias else None

    def __call__(self, x: Operand) -> Node:
        """(..., inputs) to (..., outputs)."""
        y = self._check_trailing(x, self.weight.shape[:1]) @ self.weight
        return y if self.bias is None else y + self.bias


class Conv(Layer):
    """`conv`, plus a bias for each filter. `size` is a window's shape, or a square's side."""

    def __init__(
        self,
        channels: int,
        filters: int,
        size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        *,
        bias: bool = True,
        init: Initialiser = glorot_uniform,
        seed: Seed = None,
        dtype: DTypeLike = "float32",
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        channels, filters, groups = self._sizes(channels=channels, filters=filters, groups=groups)
        if channels % groups or filters % groups:
            raise ShapeError(
                f"Conv: the {channels} channels and {filters} filters must both be multiples of "
                f"groups={groups}."
            )
        window = per_axis("Conv", "size", size, len(size) if isinstance(size, Sequence) else 2)
        shape = (filters, channels // groups, *window)
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        self.weight = self._param("weight", init(shape, generator(seed), dtype))
        self.bias = self._param("bias", np.zeros(filters, self.weight.dtype)) if bias else None

    def __call__(self, x: Operand) -> Node:
        """(batch, channels, spatial...) to (batch, filters, spatial...)."""
        x = as_node(x)
        if x.ndim != self.weight.ndim:
            raise ShapeError(
                f"{self!r} takes (batch, channels) and {self.weight.ndim - 2} spatial axes, but "
                f"{x.name} has shape {x.shape}. For one spatial axis or three, give the size as "
                "a tuple, such as (3,)."
            )
        y = conv(x, self.weight, self.stride, self.padding, self.dilation, self.groups)
        if self.bias is None:
            return y
        return y + reshaped(self.bias, (y.shape[1], *[1] * (y.ndim - 2)))


class Embedding(Layer):
    """A table with a row for each integer. The rows start normal, with a length of about 1."""

    def __init__(
        self,
        count: int,
        width: int,
        *,
        seed: Seed = None,
        dtype: DTypeLike = "float32",
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        count, width = self._sizes(count=count, width=width)
        rows = generator(seed).normal(0, width**-0.5, (count, width))
        self.weight = self._param("weight", rows.astype(weight_dtype(dtype)))

    def __call__(self, indices: Operand) -> Node:
        """Integers of any shape to (..., width)."""
        indices = as_node(indices)
        if indices.dtype.kind not in "iu":
            raise DTypeError(f"{self!r} takes integers, but {indices.name} is {indices.dtype}.")
        return self.weight[indices]


class LSTM(Layer):
    """A long short-term memory. Its weights' columns are the input, forget, cell, output gates."""

    def __init__(
        self,
        inputs: int,
        hidden: int,
        *,
        init: Initialiser = glorot_uniform,
        seed: Seed = None,
        dtype: DTypeLike = "float32",
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        (inputs, hidden), rng = self._sizes(inputs=inputs, hidden=hidden), generator(seed)
        self.weight = self._param("weight", init((inputs, 4 * hidden), rng, dtype))
        self.recurrent = self._param("recurrent", init((hidden, 4 * hidden), rng, dtype))
        forget_bias = np.repeat(np.array([0, 1, 0, 0], self.weight.dtype), hidden)
        self.bias = self._param("bias", forget_bias)

    def __call__(
        self, x: Operand, state: tuple[Operand, Operand] | None = None, *, reverse: bool = False
    ) -> tuple[Node, tuple[Node, Node]]:
        """The output at each step of `x`, (..., steps, inputs), and the last (output, cell).

        `state` is the pair to start from, each (..., hidden); by default, zeros.
        """
        x, hidden = self._check_trailing(x, self.weight.shape[:1]), self.recurrent.shape[0]
        if x.ndim < 2:
            raise ShapeError(f"{self!r} takes (..., steps, inputs), but {x.name} is {x.shape}.")
        if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
            raise ArgumentError(f"{self!r}: the state must be a pair (output, cell).")
        projected = moveaxis(x, -2, 0) @ self.weight + self.bias  # one product for all the steps
        type_ = Type((*x.shape[:-2], hidden), projected.dtype)
        start = state or (filled(type_, 0),) * 2

        def step(carry: Any, gates: Node) -> tuple[tuple[Node, Node], Node]:
            output, cell = carry
            gates = gates + output @ self.recurrent
            i, f, g, o = (gates[..., at * hidden : (at + 1) * hidden] for at in range(4))
            cell = Sigmoid(f) * cell + Sigmoid(i) * Tanh(g)
            output = Sigmoid(o) * Tanh(cell)
            return (output, cell), output

        first = tuple(coerce(part, type_, "LSTM: each part of the state") for part in start)
        last, outputs = scan(step, first, projected, reverse=reverse)
        return moveaxis(outputs, 0, -2), last


class LayerNorm(Layer):
    """`layer_norm` over the last axes, which have this shape, with a gain and a bias to learn."""

    def __init__(
        self,
        shape: int | Sequence[int],
        eps: float = 1e-5,
        *,
        dtype: DTypeLike = "float32",
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        sizes = per_axis("LayerNorm", "shape", shape, np.size(shape))
        self.eps = eps
        self.gain = self._param("gain", np.ones(sizes, weight_dtype(dtype)))
        self.bias = self._param("bias", np.zeros(sizes, self.gain.dtype))

    def __call__(self, x: Operand) -> Node:
        """`x`, normalised, in its own shape."""
        x, axes = self._check_trailing(x, self.gain.shape), range(-self.gain.ndim, 0)
        return layer_norm(x, self.gain, self.bias, self.eps, axis=axes)


class BatchNorm(Layer):
    """`batch_norm` with running statistics, and a scale and an offset to learn.

    The statistics move in every compiled function that uses a call for training. `updates` holds
    their values after the latest such call; giving it to `compile` as well changes nothing.
    """

    _last_call = -1  # a copy in another process still numbers its calls after those before it

    def __init__(
        self,
        channels: int,
        eps: float = 1e-3,
        momentum: float = 0.1,
        *,
        scale: bool = True,
        offset: bool = True,
        axis: int = 1,
        dtype: DTypeLike = "float32",
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        zeros = np.zeros(self._sizes(channels=channels), weight_dtype(dtype))
        self.eps, self.momentum, self.axis = eps, momentum, axis
        self.scale = self._param("scale", zeros + 1) if scale else None
        self.offset = self._param("offset", zeros) if offset else None
        self.mean = self._param("mean", zeros, RunningStatistic)
        self.variance = self._param("variance", zeros + 1, RunningStatistic)
        self.updates: dict[Param, Node] = {}

    def __call__(self, x: Operand, training: bool | Node = True) -> Node:
        """`x` normalised by the batch's statistics in training, else by the running ones."""
        training = as_switch("BatchNorm", training)

        def normalise(x: Operand, **statistics: Any) -> Node:
            return batch_norm(
                x, self.scale, self.offset, eps=self.eps, axis=self.axis, **statistics
            )

        inferred = normalise(x, mean=self.mean, variance=self.variance)
        if training is False:
            return inferred
        trained = normalise(self._track_statistics(as_float("BatchNorm", x), as_node(training)))
        return trained if training is True else Where(training, trained, inferred)

    def _track_statistics(self, x: Node, training: Node) -> Node:
        """Return `x` through ops that update the running statistics, unless the batch is empty."""
        momentum = as_number("BatchNorm", "momentum", self.momentum, high=1)
        active = within_guards(training & (x.size != 0))
        self._last_call = number = max(next_serial(), self._last_call + 1)
        self.updates = {}
        statistics = batch_statistics("BatchNorm", x, self.mean, self.variance, self.axis)
        for param, target in statistics.items():
            x = op = MovingAverage(x, param, active, target, momentum, number, replay=False)
            self.updates[param] = op.replayed(op.update().applied_to(param))
        return x
