"""Gradient optimisers, with PyTorch's formulas and defaults."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from gorgo.errors import ArgumentError, GraphError
from gorgo.graph.node import Node
from gorgo.ops.arithmetic import Maximum, Sqrt
from gorgo.ops.exponential import Expm1
from gorgo.ops.operands import as_node
from gorgo.optim.base import Training, like, setting

if TYPE_CHECKING:
    from gorgo.optim.base import Rate, Updates


def _blend(average: Node, sample: Node, decay: float) -> Node:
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
    momentum = setting("sgd", "momentum", momentum)
    if nesterov and not momentum:
        raise GraphError("sgd: nesterov=True needs a momentum, such as 0.9.")
    training = Training("sgd", loss, params, grads, lr)

    def plain(p: Node, g: Node) -> list[Node]:
        return [p - like(training.lr, p) * g]

    def heavy(p: Node, g: Node, velocity: Node) -> list[Node]:
        velocity = momentum * velocity + g
        return [*plain(p, g + momentum * velocity if nesterov else velocity), velocity]

    if not momentum:
        return training.updates(plain, weight_decay)
    return training.updates(heavy, weight_decay, velocity=0)


def _weight_so_far(beta: float, steps: Node) -> Node:
    """1 - beta ** steps, which would cancel if it were written so."""
    return -Expm1(steps * math.log(beta)) if beta else as_node(1.0)


def _adam(
    op: str, training: Training, betas: Any, eps: float, coupled: float, decoupled: float
) -> Updates:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise ArgumentError(f"{op}: betas must be a pair such as (0.9, 0.999), not {betas!r:.60}.")
    beta1, beta2 = (setting(op, "each of betas", beta, below=1) for beta in betas)
    # Both bias corrections are folded into scalars, leaving one root and one division an element.
    root = Sqrt(_weight_so_far(beta2, training.step + 1))
    size = training.lr * root / _weight_so_far(beta1, training.step + 1)
    floor = setting(op, "eps", eps) * root
    kept = 1 - training.lr * setting(op, "weight_decay", decoupled)

    def rule(p: Node, g: Node, mean: Node, square: Node) -> list[Node]:
        mean, square = _blend(mean, g, beta1), _blend(square, g * g, beta2)
        p = like(kept, p) * p if decoupled else p
        return [p - like(size, p) * mean / (Sqrt(square) + like(floor, p)), mean, square]

    return training.updates(rule, coupled, mean=0, square=0)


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
    return _adam("adam", Training("adam", loss, params, grads, lr), betas, eps, weight_decay, 0)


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
    return _adam("adamw", Training("adamw", loss, params, grads, lr), betas, eps, 0, weight_decay)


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
    alpha, eps = setting("rmsprop", "alpha", alpha, below=1), setting("rmsprop", "eps", eps)
    momentum = setting("rmsprop", "momentum", momentum)
    training = Training("rmsprop", loss, params, grads, lr)

    def rule(p: Node, g: Node, *old: Node) -> list[Node]:
        state = [spread := _blend(old[0], g * g, alpha)]
        if centered:
            state.append(mean := _blend(old[1], g, alpha))
            spread = Maximum(spread - mean * mean, 0)  # rounding could make it negative
        direction = g / (Sqrt(spread) + eps)
        if momentum:
            state.append(direction := momentum * old[-1] + direction)
        return [p - like(training.lr, p) * direction, *state]

    roles = ["square"] + ["mean"] * bool(centered) + ["velocity"] * bool(momentum)
    return training.updates(rule, weight_decay, **dict.fromkeys(roles, 0))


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
    lr_decay, eps = setting("adagrad", "lr_decay", lr_decay), setting("adagrad", "eps", eps)
    start = setting("adagrad", "initial_accumulator_value", initial_accumulator_value)
    training = Training("adagrad", loss, params, grads, lr)
    size = training.lr / (1 + training.step * lr_decay) if lr_decay else training.lr

    def rule(p: Node, g: Node, square: Node) -> list[Node]:
        square = square + g * g
        return [p - like(size, p) * g / (Sqrt(square) + eps), square]

    return training.updates(rule, weight_decay, square=start)
