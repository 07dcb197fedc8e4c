"""Identities that keep NaN, infinity and the sign of zero. So x * 0 and x + 0.0 stay."""

from __future__ import annotations

import math

from gorgo.graph.leaves import Constant
from gorgo.graph.node import Node
from gorgo.ops.arithmetic import Add, Div, Mul, Neg, Pow, Sqrt, Sub
from gorgo.ops.bitwise import BitwiseAnd, BitwiseOr
from gorgo.ops.complexes import Conj
from gorgo.ops.elementwise import Cast, Where
from gorgo.ops.logic import NotEqual
from gorgo.ops.reductions import Any, Sum
from gorgo.ops.views import Broadcast, Reshape, filled, reshaped, stretched
from gorgo.rewrite.rewriter import any_input, rewrite

MAX_MULTIPLIED_POWER = 16  # the products are then within 8 ulp
_HAS_CONSTANT = any_input(Constant, Broadcast)  # patterns see through a broadcast


@rewrite(Cast)
def no_change(node: Node) -> Node | None:
    """A cast to the same dtype -> its operand."""
    return node.inputs[0] if node.inputs[0].dtype == node.dtype else None


@rewrite(Add, Sub, Mul, Div, guard=_HAS_CONSTANT)
def neutral_operand(node: Node) -> Node | None:
    """x * 1, x / 1, x - 0.0 and x + -0.0 -> x; x * -1 -> -x."""
    if node.dtype.kind in "bc":  # (inf + 0j) * 1 has a NaN in it
        return None
    a, b = node.first, node.second
    if not any(isinstance(x, Constant) and x.scalar in (0, 1, -1) for x in (a, b)):
        return None
    match node:
        case Mul(x, Constant(1)) | Mul(Constant(1), x) | Div(x, Constant(1)):
            return stretched(x, node.shape)
        case Mul(x, Constant(-1)) | Mul(Constant(-1), x):
            return stretched(-x, node.shape)
        case (
            Add(x, Constant(0 as zero)) | Add(Constant(0 as zero), x) | Sub(x, Constant(0 as zero))
        ):
            neutral = -1 if isinstance(node, Add) else 1
            if node.dtype.kind != "f" or math.copysign(1, zero) == neutral:
                return stretched(x, node.shape)
    return None


@rewrite(Neg, Add, Sub, guard=any_input(Neg, Broadcast))
def absorb_negation(node: Node) -> Node | None:
    """-(-x) -> x; a + -b -> a - b; a - -b -> a + b."""
    match node:
        case Neg(Neg(x)):
            return stretched(x, node.shape)
        case Add(a, Neg(b)) | Add(Neg(b), a):
            return stretched(a - b, node.shape)
        case Sub(a, Neg(b)):
            return stretched(a + b, node.shape)
    return None


@rewrite(Conj, guard=any_input(Conj))
def cancel_conjugates(node: Conj) -> Node | None:
    """conj(conj(z)) -> z."""
    match node:
        case Conj(Conj(z)):
            return stretched(z, node.shape)
    return None


@rewrite(Div, guard=_HAS_CONSTANT)
def divide_by_power_of_two(node: Div) -> Node | None:
    """x / 4 -> x * 0.25, which is quicker, and exact for such divisors alone."""
    match node.second:
        case Constant(float(divisor)) if 2**-100 < abs(divisor) < 2**100:
            if abs(math.frexp(divisor)[0]) == 0.5:
                return node.inputs[0] * (1 / divisor)
    return None


@rewrite(Pow)
def small_power(node: Pow) -> Node | None:
    """x ** n -> products for a small whole n, and square roots for n = 0.5 or -0.5."""
    x, power = node.inputs[0], node.second
    if not isinstance(power, Constant) or power.scalar is None or node.dtype.kind == "c":
        return None
    if (n := power.scalar) in (0.5, -0.5):
        root = Where(x == -math.inf, math.inf, abs(Sqrt(x)))  # pow differs at -inf and at -0.0
        return root if n > 0 else 1 / root
    if not abs(n) <= MAX_MULTIPLIED_POWER or n != int(n) or (n < 0 and node.dtype.kind != "f"):
        return None
    if n == 0:
        return filled(node.type, 1)
    base = result = x if n > 0 else 1 / x
    for bit in f"{abs(int(n)):b}"[1:]:
        result = result * result * base if bit == "1" else result * result
    return result


@rewrite(Where, guard=_HAS_CONSTANT)
def known_choice(node: Where) -> Node | None:
    """where(True, a, b) -> a; where(False, a, b) -> b."""
    match node.first:
        case Constant(bool(condition)):
            return node.inputs[1 if condition else 2]
    return None


@rewrite(BitwiseAnd, BitwiseOr, guard=_HAS_CONSTANT)
def known_truth(node: BitwiseAnd | BitwiseOr) -> Node | None:
    """x & True and x | False -> x; x & False -> False; x | True -> True."""
    match node.first, node.second:
        case (x, Constant(bool(known))) | (Constant(bool(known)), x):
            neutral = known == isinstance(node, BitwiseAnd)
            return stretched(x, node.shape) if neutral else filled(node.type, known)
    return None


@rewrite(NotEqual)
def count_is_not_zero(node: NotEqual) -> Node | None:
    """sum(mask) != 0 -> any(mask), which needs no wide integers."""
    match node:
        case NotEqual(Sum(Cast(mask)) as count, Constant(0)) | NotEqual(
            Reshape(Sum(Cast(mask)) as count), Constant(0)
        ) if mask.dtype.kind == "b" and mask.shape == count.inputs[0].shape:
            return reshaped(Any(mask, count.axis), node.shape) if count.size == node.size else None
    return None


RULES = [
    no_change,
    neutral_operand,
    absorb_negation,
    cancel_conjugates,
    divide_by_power_of_two,
    small_power,
    known_choice,
    known_truth,
    count_is_not_zero,
]
