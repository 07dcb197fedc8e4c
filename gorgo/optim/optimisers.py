"""Gradient optimisers, with PyTorch's formulas and defaults."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from gorgo.errors import ArgumentError, GraphError
from gorgo.graph.node import Node
from gorgo.ops.arithmetic import Maximum, Sqrt
from gorgo.ops.exponential import Expm1
from gorgo.ops.operands import as_node
from gorgo.optim.base import UpdateBuilder, as_hyperparameter, cast_like

if TYPE_CHECKING:
    from gorgo.optim.base import Rate, Updates


def _moving_average(average: Node, sample: Node, decay: float) -> Node:
    return decay * average + (1 - decay) * sample


def sgd(
    loss: Any,
    params: Any = None,
    lr: Rate = 1e-3,
    momentum: float = 0.0,
    *,
    nesterov: bool = False,
    weight_decay: float = 0.0,
    grads: Any = None,
) -> Updates:
    """Gradient descent, with plain or Nesterov momentum."""
    momentum = as_hyperparameter("sgd", "momentum", momentum)
    if nesterov and not momentum:
        raise GraphError("sgd: nesterov=True needs a momentum, such as 0.9.")
    builder = UpdateBuilder("sgd", loss, params, grads, lr)

    def plain(p: Node, g: Node) -> list[Node]:
        return [p - cast_like(builder.lr, p) * g]

    def with_momentum(p: Node, g: Node, velocity: Node) -> list[Node]:
        velocity = momentum * velocity + g
        return [*plain(p, g + momentum * velocity if nesterov else velocity), velocity]

    if not momentum:
        return builder.updates(plain, weight_decay)
    return builder.updates(with_momentum, weight_decay, velocity=0)


def _bias_correction(beta: float, steps: Node) -> Node:
    """Adam's bias correction 1 - beta ** steps, computed without cancellation."""
    return -Expm1(steps * math.log(beta)) if beta else as_node(1.0)


def _adam(
    op: str, builder: UpdateBuilder, betas: Any, eps: float, coupled: float, decoupled: float
) -> Updates:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise ArgumentError(f"{op}: betas must be a pair such as (0.9, 0.999), not {betas!r:.60}.")
    beta1, beta2 = (as_hyperparameter(op, "each of betas", beta, below=1) for beta in betas)
    # Both bias corrections are folded into scalars, leaving one root and one division an element.
    root = Sqrt(_bias_correction(beta2, builder.step + 1))
    size = builder.lr * root / _bias_correction(beta1, builder.step + 1)
    floor = as_hyperparameter(op, "eps", eps) * root
    shrink = 1 - builder.lr * as_hyperparameter(op, "weight_decay", decoupled)

    def rule(p: Node, g: Node, mean: Node, square: Node) -> list[Node]:
        mean, square = _moving_average(mean, g, beta1), _moving_average(square, g * g, beta2)
        p = cast_like(shrink, p) * p if decoupled else p
        return [p - cast_like(size, p) * mean / (Sqrt(square) + cast_like(floor, p)), mean, square]

    return builder.updates(rule, coupled, mean=0, square=0)


def adam(
    loss: Any,
    params: Any = None,
    lr: Rate = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    grads: Any = None,
) -> Updates:
    """Adam. `weight_decay` times each Param is added to its gradient."""
    return _adam(
        "adam", UpdateBuilder("adam", loss, params, grads, lr), betas, eps, weight_decay, 0
    )


def adamw(
    loss: Any,
    params: Any = None,
    lr: Rate = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    *,
    grads: Any = None,
) -> Updates:
    """Adam with decoupled decay: each step first shrinks a Param by `lr * weight_decay`."""
    return _adam(
        "adamw", UpdateBuilder("adamw", loss, params, grads, lr), betas, eps, 0, weight_decay
    )


def rmsprop(
    loss: Any,
    params: Any = None,
    lr: Rate = 1e-2,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
    centered: bool = False,
    *,
    grads: Any = None,
) -> Updates:
    """Steps divided by the gradient's running root mean square, or if `centered`, its deviation."""
    alpha, eps = (
        as_hyperparameter("rmsprop", "alpha", alpha, below=1),
        as_hyperparameter("rmsprop", "eps", eps),
    )
    momentum = as_hyperparameter("rmsprop", "momentum", momentum)
    builder = UpdateBuilder("rmsprop", loss, params, grads, lr)

    def rule(p: Node, g: Node, *old: Node) -> list[Node]:
        state = [variance := _moving_average(old[0], g * g, alpha)]
        if centered:
            state.append(mean := _moving_average(old[1], g, alpha))
            variance = Maximum(variance - mean * mean, 0)  # rounding could make it negative
        direction = g / (Sqrt(variance) + eps)
        if momentum:
            state.append(direction := momentum * old[-1] + direction)
        return [p - cast_like(builder.lr, p) * direction, *state]

    roles = ["square"] + (["mean"] if centered else []) + (["velocity"] if momentum else [])
    return builder.updates(rule, weight_decay, **dict.fromkeys(roles, 0))


def adagrad(
    loss: Any,
    params: Any = None,
    lr: Rate = 1e-2,
    lr_decay: float = 0.0,
    weight_decay: float = 0.0,
    initial_accumulator_value: float = 0.0,
    eps: float = 1e-10,
    *,
    grads: Any = None,
) -> Updates:
    """Steps divided by the root of the sum of all squared gradients so far."""
    lr_decay, eps = (
        as_hyperparameter("adagrad", "lr_decay", lr_decay),
        as_hyperparameter("adagrad", "eps", eps),
    )
    start = as_hyperparameter("adagrad", "initial_accumulator_value", initial_accumulator_value)
    builder = UpdateBuilder("adagrad", loss, params, grads, lr)
    size = builder.lr / (1 + builder.step * lr_decay) if lr_decay else builder.lr

    def rule(p: Node, g: Node, square: Node) -> list[Node]:
        square = square + g * g
        return [p - cast_like(size, p) * g / (Sqrt(square) + eps), square]

    return builder.updates(rule, weight_decay, square=start)
