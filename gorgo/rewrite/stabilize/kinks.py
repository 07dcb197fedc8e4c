"""Even functions of abs, norm and hypot. They are smooth at 0, where the chain rule sees a kink."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gorgo.graph.node import Node
from gorgo.ops.arithmetic import Abs, Div, Hypot, Minimum, Mul, Neg, Pow
from gorgo.ops.elementwise import Where
from gorgo.ops.exponential import Expm1, Log1p
from gorgo.ops.gather_scatter import Gather
from gorgo.ops.norm import Norm
from gorgo.ops.reductions import Sum
from gorgo.ops.trigonometric import Arctan, Cos, Cosh, Sin, Sinh, Tanh
from gorgo.ops.views import filled
from gorgo.rewrite.stabilize.patterns import NUMBERS, VIEWS, Matcher, opaque, pattern

MAX_DEPTH = 5  # factors and views between an even function and a magnitude
_MAGNITUDES = frozenset({Abs, Hypot, Norm})
_MOVES = VIEWS | {Gather}
# The inputs in which an op is linear.
_LINEAR: dict[type[Node], tuple[int, ...]] = {
    **dict.fromkeys([*_MOVES, Div, Neg], (0,)),
    Mul: (0, 1),
}
# Those in which it is linear near 0, and is 0 there.
_LINEAR_AT_ZERO: dict[type[Node], tuple[int, ...]] = {
    **_LINEAR,
    **dict.fromkeys([Sin, Sinh, Tanh, Arctan, Expm1, Log1p], (0,)),
    Minimum: (0, 1),
}


class Factor(NamedTuple):
    """A magnitude, and the way from it to a product that has it as a factor."""

    magnitude: Node
    path: tuple[tuple[Node, int], ...]  # each op, and which of its inputs leads to the magnitude

    @property
    def moves(self) -> Factor:
        """The same without the other factors."""
        return Factor(self.magnitude, tuple(step for step in self.path if type(step[0]) in _MOVES))

    @property
    def linear(self) -> bool:
        """Whether the product is proportional to the magnitude, and not only near 0."""
        return all(type(node) in _LINEAR for node, _ in self.path)

    def substitute(self, new: Node) -> Node:
        """The product, with `new` in place of the magnitude."""
        for node, position in self.path:
            new = node.with_inputs(new if i == position else x for i, x in enumerate(node.inputs))
        return new


def _factors(node: Node, matcher: Matcher, depth: int = MAX_DEPTH) -> Iterator[Factor]:
    if type(node) in _MAGNITUDES:
        yield Factor(node, ())
    elif depth and type(node) in _LINEAR_AT_ZERO:
        operands = matcher.operands(node)
        for position in _LINEAR_AT_ZERO[type(node)]:
            for magnitude, path in _factors(operands[position], matcher, depth - 1):
                yield Factor(magnitude, (*path, (node, position)))


def _abs_operand(magnitude: Node) -> Node | None:
    """x, if the magnitude is abs(x) for a real x."""
    real = isinstance(magnitude, Abs) and magnitude.inputs[0].dtype.kind == "f"
    return magnitude.inputs[0] if real else None


def _one_sided_abs(x: Node) -> Node:
    """abs(x), with its right-hand slope at 0. A smooth function has the same from either side."""
    return Where(x < 0, -x, x)


def _square(x: Node) -> Node:
    """abs(x) ** 2, with no abs in it."""
    if x.dtype.kind == "c":
        return x.real * x.real + x.imag * x.imag
    return x * x if (y := _abs_operand(x)) is None else y * y


def _smooth_square(magnitude: Node, matcher: Matcher) -> Node:
    squares = [_square(x) for x in matcher.operands(magnitude)]
    if isinstance(magnitude, Norm):
        return Sum(squares[0], magnitude.axis, magnitude.keepdims)
    return sum(squares[1:], squares[0])


def _product(a: Node, b: Node, matcher: Matcher) -> Node | None:
    """a * b without the kink, if the same elements of one magnitude are a factor of both."""
    for right in _factors(b, matcher):
        size = right.moves.substitute(right.magnitude)
        for left in _factors(a, matcher):
            if not matcher.equivalent(left.moves.substitute(left.magnitude), size):
                continue
            linear = left.linear and right.linear
            if (x := _abs_operand(left.magnitude)) is not None:
                x = x if linear else _one_sided_abs(x)
                return left.substitute(x) * right.substitute(x)
            if not linear:
                continue
            square = left.substitute(_smooth_square(left.magnitude, matcher))
            if all(len(side.moves.path) == len(side.path) for side in (left, right)):
                return square
            # Away from the kink the product stays, since its factors may keep the square in range.
            smooth = square * right.substitute(filled(right.magnitude.type, 1))
            return Where(size == 0, smooth, opaque(a) * opaque(b))
    return None


def _may_be_square(inputs: Sequence[type[Node]]) -> bool:
    leading = {*_MAGNITUDES, *_LINEAR_AT_ZERO}  # the ops that may lead to a magnitude
    return inputs[0] in leading and (inputs[1] in leading or inputs[1] in NUMBERS)


@pattern(Mul, Pow, guard=_may_be_square)
def square_of_magnitude(node: Node, matcher: Matcher) -> Node | None:
    """abs(x) ** 2 -> x * x, and so for norms, for other even powers, and through factors."""
    a, b = matcher.operands(node)
    if isinstance(node, Mul):
        return _product(a, b, matcher)
    power = matcher.number(b)
    if power is None or power <= 0 or power % 2 or (square := _product(a, a, matcher)) is None:
        return None
    return square if power == 2 else square ** (power / 2)


@pattern(Cos, Cosh)
def even_function_of_magnitude(node: Node, matcher: Matcher) -> Node | None:
    """cos(abs(x)) -> cos(x), and so for cosh. Of a norm, they become their series at 0."""
    x = matcher.operand(node)
    for factor in _factors(x, matcher):
        if (signed := _abs_operand(factor.magnitude)) is not None:
            signed = signed if factor.linear else _one_sided_abs(signed)
            return node.with_inputs([factor.substitute(signed)])
    if (square := _product(x, x, matcher)) is None:
        return None
    square = -square if isinstance(node, Cos) else square
    series = 1 + square * (1 / 2 + square * (1 / 24 + square / 720))
    return Where(x == 0, series, node.with_inputs([opaque(x)]))


PATTERNS = [square_of_magnitude, even_function_of_magnitude]
