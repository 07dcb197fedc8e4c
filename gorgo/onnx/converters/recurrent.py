"""RNN, GRU and LSTM: one `scan` for each direction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import gorgo as gg
from gorgo import nn
from gorgo.errors import FormatError, UnsupportedError
from gorgo.graph.node import Node
from gorgo.onnx.registry import converter
from gorgo.onnx.values import conform
from gorgo.ops.gather_scatter import CheckIndex

Activation: TypeAlias = Callable[[Node], Node]
Floats: TypeAlias = "list[float] | None"
State: TypeAlias = "tuple[Node, ...]"
DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}  # reversed?

# Each function, with the defaults of the alpha and the beta that it consumes.
ACTIVATIONS: dict[str, tuple[Callable[..., Node], tuple[float, ...]]] = {
    "relu": (nn.relu, ()),
    "tanh": (gg.tanh, ()),
    "sigmoid": (gg.sigmoid, ()),
    "softplus": (nn.softplus, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "leakyrelu": (nn.leaky_relu, (0.01,)),
    "elu": (nn.elu, (1.0,)),
    "thresholdedrelu": (lambda x, alpha: gg.where(x <= alpha, 0, x), (1.0,)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * gg.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: gg.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
}


class Weights(NamedTuple):
    """What one direction's step uses."""

    direction: int
    recurrence: Node  # (hidden, gates * hidden)
    bias: Node | None  # the recurrence's, where it cannot be added beforehand
    activations: list[Activation]


def _activations(
    names: list[str] | None, usual: list[str], direction: str, alphas: Floats, betas: Floats
) -> list[list[Activation]]:
    """Each direction's functions."""
    if direction not in DIRECTIONS:
        raise FormatError(f"there is no direction={direction!r}")
    each, count = len(usual), len(usual) * len(DIRECTIONS[direction])
    names, settings = (names or usual * 2)[:count], (iter(alphas or ()), iter(betas or ()))
    if len(names) < count:
        raise FormatError(f"activations={names} must name {count} functions")

    def bind(name: str) -> Activation:
        if name.lower() not in ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is not supported")
        function, defaults = ACTIVATIONS[name.lower()]
        values = [next(given, default) for given, default in zip(settings, defaults, strict=False)]
        return lambda x: function(x, *values)

    return [list(map(bind, names[start : start + each])) for start in range(0, count, each)]


def _clip(x: Node, clip: float | None) -> Node:
    return x if clip is None else gg.clip(x, -clip, clip)


def _scan_direction(
    cell: Callable[[Weights, State, Node], State],
    weights: Weights,
    first: State,
    projected: Node,
    active: Node | None,
    reverse: bool,
) -> tuple[Node, ...]:
    """Scan one direction, for its outputs and last state. Past a sequence's end, state is held."""

    def step(state: State, xs: list[Node]) -> tuple[State, Node]:
        new = cell(weights, state, xs[0])
        if active is None:
            return new, new[0]
        kept = tuple(gg.where(xs[1], a, b) for a, b in zip(new, state, strict=True))
        return kept, gg.where(xs[1], new[0], 0)

    if active is None:
        last, ys = gg.scan(step, first, [projected], reverse=reverse)
        return ys, *last
    last, ys = gg.scan(step, first, [projected, active], reverse=reverse)
    return ys, *(gg.where(gg.any(active, 0), state, 0) for state in last)


def _layer(
    cell: Callable[[Weights, State, Node], State],
    gates: int,
    inputs: tuple[Node, Node, Node, Node | None, Node | None],
    initial: Sequence[Node | None],
    activations: list[list[Activation]],
    direction: str,
    hidden_size: int | None,
    layout: int,
    late_bias: bool = False,
) -> tuple[Node, ...]:
    """Y, and the last of each state. `cell` is given the input's share of its gates."""
    x, w, r, b, lengths = inputs
    if not x.ndim == w.ndim == r.ndim == 3:
        raise FormatError(f"X {x.shape}, W {w.shape} and R {r.shape} must each have three axes")
    x = gg.swapaxes(x, 0, 1) if layout else x
    (steps, batch, _), hidden, ways = x.shape, hidden_size or r.shape[2], len(activations)
    x, r = conform(x, (steps, batch, w.shape[2])), conform(r, (ways, gates * hidden, hidden))
    w = conform(w, (ways, gates * hidden, w.shape[2]))
    shape = (ways, batch, hidden)
    states = [
        gg.zeros(shape, x.dtype) if s is None else conform(s.swapaxes(0, 1) if layout else s, shape)
        for s in initial
    ]
    active = None
    if lengths is not None:
        lengths = conform(lengths, (batch,))
        lengths = CheckIndex(gg.where(lengths < 0, lengths - steps - 1, lengths), steps + 1)
        active = (gg.arange(steps)[:, None] < lengths)[:, :, None]
        x = gg.where(active, x, 0)  # a NaN in the padding must not reach the gradients
    results = []
    for way, reverse in enumerate(DIRECTIONS[direction]):
        projected, late = x @ w[way].T, None
        if b is not None:
            early, late = gg.split(conform(b, (ways, 2 * gates * hidden))[way], 2)
            projected, late = (
                (projected + early, late) if late_bias else (projected + (early + late), None)
            )
        weights = Weights(way, r[way].T, late, activations[way])
        first = tuple(state[way] for state in states)
        results.append(_scan_direction(cell, weights, first, projected, active, reverse))
    ys, *lasts = zip(*results, strict=True)
    y = gg.stack(ys, 1)
    return gg.moveaxis(y, 2, 0) if layout else y, *(gg.stack(s, int(bool(layout))) for s in lasts)


@converter("RNN")
def rnn(
    x: Node,
    w: Node,
    r: Node,
    b: Node | None = None,
    sequence_lens: Node | None = None,
    initial_h: Node | None = None,
    *,
    activation_alpha: Floats,
    activation_beta: Floats,
    activations: list[str] | None,
    clip: float | None,
    direction: str,
    hidden_size: int | None,
    layout: int = 0,
) -> tuple[Node, ...]:
    def cell(weights: Weights, state: State, projected: Node) -> State:
        (f,) = weights.activations
        return (f(_clip(projected + state[0] @ weights.recurrence, clip)),)

    functions = _activations(activations, ["tanh"], direction, activation_alpha, activation_beta)
    inputs = x, w, r, b, sequence_lens
    return _layer(cell, 1, inputs, [initial_h], functions, direction, hidden_size, layout)


@converter("GRU")
def gru(
    x: Node,
    w: Node,
    r: Node,
    b: Node | None = None,
    sequence_lens: Node | None = None,
    initial_h: Node | None = None,
    *,
    activation_alpha: Floats,
    activation_beta: Floats,
    activations: list[str] | None,
    clip: float | None,
    direction: str,
    hidden_size: int | None,
    layout: int = 0,
    linear_before_reset: int,
) -> tuple[Node, ...]:
    def cell(weights: Weights, state: State, projected: Node) -> State:
        (f, g), (h,) = weights.activations, state
        edge = 2 * h.shape[1]  # the two gates come before the candidate
        echo = h @ (weights.recurrence if linear_before_reset else weights.recurrence[:, :edge])
        echo = echo if weights.bias is None else echo + weights.bias
        update, reset = gg.split(f(_clip(projected[:, :edge] + echo[:, :edge], clip)), 2, axis=1)
        if linear_before_reset:
            recalled = reset * echo[:, edge:]
        else:
            recalled = (reset * h) @ weights.recurrence[:, edge:]
        return ((1 - update) * g(_clip(projected[:, edge:] + recalled, clip)) + update * h,)

    usual, late = ["sigmoid", "tanh"], bool(linear_before_reset)
    functions = _activations(activations, usual, direction, activation_alpha, activation_beta)
    inputs = x, w, r, b, sequence_lens
    return _layer(cell, 3, inputs, [initial_h], functions, direction, hidden_size, layout, late)


@converter("LSTM")
def lstm(
    x: Node,
    w: Node,
    r: Node,
    b: Node | None = None,
    sequence_lens: Node | None = None,
    initial_h: Node | None = None,
    initial_c: Node | None = None,
    peepholes: Node | None = None,
    *,
    activation_alpha: Floats,
    activation_beta: Floats,
    activations: list[str] | None,
    clip: float | None,
    direction: str,
    hidden_size: int | None,
    input_forget: int,
    layout: int = 0,
) -> tuple[Node, ...]:
    def cell(weights: Weights, state: State, projected: Node) -> State:
        (f, g, squash), (h, c) = weights.activations, state
        parts = gg.split(
            projected + h @ weights.recurrence, 4, axis=1
        )  # input, output, forget, cell

        def gate(index: int, seen: Node) -> Node:
            total = parts[index]
            if peepholes is not None:
                total = total + gg.split(peepholes[weights.direction], 3)[index] * seen
            return f(_clip(total, clip))

        admitted = gate(0, c)
        kept = 1 - admitted if input_forget else gate(2, c)
        c = kept * c + admitted * g(_clip(parts[3], clip))
        return gate(1, c) * squash(c), c

    usual, initial = ["sigmoid", "tanh", "tanh"], [initial_h, initial_c]
    functions = _activations(activations, usual, direction, activation_alpha, activation_beta)
    inputs = x, w, r, b, sequence_lens
    return _layer(cell, 4, inputs, initial, functions, direction, hidden_size, layout)
