"""Functions of a matrix's eigenvalues or singular values, and their derivatives of every order.

`v @ diag(f(w)) @ adjoint(v)` is smooth where eigenvalues repeat, although `v` is not. Its kth
derivative needs only the kth divided differences of f (Daleckii and Krein's formula), which become
f's own derivatives at a tie. The function is also the gradient of a number, so each derivative is
symmetric in its directions and its cotangent, and the gradient of one is the next.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, Self

import numpy as np

from gorgo.autodiff.forward import partial_derivative
from gorgo.autodiff.vmap import batch_graph, with_batch
from gorgo.graph.dims import Size, size_min
from gorgo.graph.dtypes import real_dtype
from gorgo.graph.function import Function
from gorgo.graph.leaves import Argument, SizeValue
from gorgo.graph.node import Composite, Node, Requirement, Type
from gorgo.graph.regularity import Regularity
from gorgo.linalg.orthogonal import QR
from gorgo.linalg.per_matrix import PerMatrix, adjoint, block, check_matrix
from gorgo.ops.assembly import Concatenate
from gorgo.ops.creation import zeros
from gorgo.ops.elementwise import Where
from gorgo.ops.padding import pad
from gorgo.ops.reductions import Sum
from gorgo.ops.shapes import expand_dims
from gorgo.ops.softmax_family import Peak, finite_or_zero
from gorgo.ops.views import reshaped, stretched

ROUNDINGS = 32  # that a value of f is taken to have had
GENTLE = 1e-3  # the most that a derivative may change between two values, for them to be close


def _along(x: Node, axis: int, count: int, width: int = 1) -> Node:
    """The last `width` axes of `x`, placed from `axis` on among `count` last axes."""
    lead = x.ndim - width
    return reshaped(
        x, (*x.shape[:lead], *[1] * axis, *x.shape[lead:], *[1] * (count - axis - width))
    )


def _mean(terms: Sequence[Node]) -> Node:
    return sum(terms[1:], terms[0]) / len(terms)


def divided_differences(values: Node, jets: Sequence[Node], order: int) -> Node:
    """f[x_i, x_j, ...] for every `order + 1` of the values, from `order + 2` derivatives of f.

    Each is a quotient of differences, or where rounding spoils that, a corrected mean of
    derivatives. The mean is taken if the quotient's own error bound cannot tell it to be wrong.
    """
    unit, table = ROUNDINGS * float(np.finfo(values.dtype).eps), jets[0]
    noise = unit * (abs(table) + abs(values * jets[1]))
    for k in range(1, order + 1):
        x, own, following, bend = (
            [_along(y, i, k + 1) for i in range(k + 1)] for y in (values, *jets[k : k + 3])
        )
        # Each has a value, and the table and its noise with that value left out.
        low, *others = (
            [x[i], *(expand_dims(y, i - k - 1) for y in (table, noise))] for i in range(k + 1)
        )
        high = low
        for other in others:
            low = [Where(other[0] < low[0], a, b) for a, b in zip(other, low, strict=True)]
            high = [Where(other[0] >= high[0], a, b) for a, b in zip(other, high, strict=True)]
        spread, rise, centre, lead = high[0] - low[0], low[1] - high[1], _mean(x), _mean(own)
        variance = _mean([(y - centre) ** 2 for y in x])
        correction = Where(spread == 0, 0, _mean(bend) * variance * ((k + 1) / (2 * k + 4)))
        mean, error = (lead - correction) / math.factorial(k), low[2] + high[2]
        # An f such as sqrt(1 + x) - 1 is rounded to the scale of the whole spectrum.
        changes = [abs(a - lead) + abs(b) * spread for a, b in zip(own, following, strict=True)]
        largest = _along(Peak(abs(values), -1, keepdims=True), 0, k + 1)
        error += Where(_mean(changes) < GENTLE * abs(lead), unit * largest * abs(lead), 0)
        close = ((spread == 0) & (rise == 0)) | (abs(mean * spread - rise) <= error)
        table, noise = (
            Where(close, mean, rise / spread),
            Where(close, unit * abs(mean), error / spread),
        )
    return table


def _in_eigenbasis(table: Node, directions: Sequence[Node]) -> Node:
    """A derivative at a diagonal matrix: the table's sum over all paths through the directions."""
    count = len(directions) + 1
    paths = [
        functools.reduce(operator.mul, (_along(x, i, count, 2) for i, x in enumerate(path)))
        for path in itertools.permutations(directions)
    ]
    return Sum(table * sum(paths[1:], paths[0]), range(1 - count, -1))


class SpectralFunction(PerMatrix, Composite):
    """A real function of a matrix's values, or its derivative along some directions in turn.

    The inputs are the matrix, its factors, the function's parameters for each matrix, and `order`
    directions. `body` is the function, of one value and the parameters, which are all scalars.
    """

    factor_count: ClassVar[int]
    body: Function
    order: int

    def __init__(self, a: Node, *others: Node, body: Function, order: int = 0) -> None:
        check_matrix(self, a)
        super().__init__([a, *others], a.type, body=body, order=order)

    @classmethod
    def of(
        cls, a: Node, factors: Sequence[Node], f: Callable[..., Node], *parameters: Node
    ) -> Self:
        """The op for a Python function."""
        arguments = [Argument(Type((), x.dtype)) for x in (a.real, *parameters)]
        body = Function(tuple(arguments), (f(*arguments),))
        return cls(a, *factors, *(stretched(x, a.shape[:-2]) for x in parameters), body=body)

    def _split(self) -> tuple[Sequence[Node], Sequence[Node], Sequence[Node]]:
        """The factors, the parameters and the directions."""
        start, end = 1 + self.factor_count, len(self.inputs) - self.order
        return self.inputs[1:start], self.inputs[start:end], self.inputs[end:]

    def verify(self) -> Iterable[Requirement]:
        self.insist(len(self.inputs) > self.factor_count + self.order, "it has too few inputs")
        value = Type((), real_dtype(self.dtype))
        self.body.verify(self, [value, *(Type((), x.dtype) for x in self._split()[1])], [value])
        return ()

    def _jets(self, values: Node, count: int) -> list[Node]:
        """The function and its first derivatives, at some values."""
        outputs, size = list(self.body.outputs), values.size
        while len(outputs) < count:
            outputs.append(partial_derivative(outputs[-1], self.body.arguments[0]))
        given = [values, *(stretched(x[..., None], values.shape) for x in self._split()[1])]
        flat = {x: reshaped(y, (size,)) for x, y in zip(self.body.arguments, given, strict=True)}
        pairs = zip(*batch_graph(outputs, flat), strict=True)
        return [reshaped(with_batch(y, mapped, size), values.shape) for y, mapped in pairs]

    def _as_direction(self, grad: Node) -> Node:
        return grad

    def regularity_in(self, position: int) -> Regularity:
        is_direction = position >= len(self.inputs) - self.order
        return Regularity.SMOOTH if is_direction else Regularity.SINGULAR

    def vjp(self, grad: Node) -> list[Node | None]:
        op, (_, parameters, directions) = type(self), self._split()
        fixed, own = self.inputs[: len(self.inputs) - self.order], self._as_direction(grad)
        of_parameters: list[Node | None] = []
        for argument, _ in zip(self.body.arguments[1:], parameters, strict=True):
            slope = None
            if argument.dtype.kind == "f":
                body = self.body.with_outputs([partial_derivative(self.body.outputs[0], argument)])
                slope = Sum(
                    (grad * op(*self.inputs, body=body, order=self.order).conj()).real, (-2, -1)
                )
            of_parameters.append(slope)
        of_directions = (
            op(*fixed, *directions[:i], own, *directions[i + 1 :], **self.attrs)
            for i in range(self.order)
        )
        of_matrix = op(*self.inputs, own, body=self.body, order=self.order + 1)
        return [of_matrix, *[None] * self.factor_count, *of_parameters, *of_directions]


class EigenFunction(SpectralFunction):
    """`v @ diag(f(w)) @ adjoint(v)`, given a whole Hermitian matrix and its `Eigh`."""

    factor_count = 2

    def _as_direction(self, grad: Node) -> Node:
        return 0.5 * (grad + adjoint(grad))

    def expand(self) -> Node:
        (w, v), _, directions = self._split()
        if not directions:
            return (v * self._jets(w, 1)[0][..., None, :]) @ adjoint(v)
        table = divided_differences(w, self._jets(w, self.order + 3), self.order)
        return v @ _in_eigenbasis(table, [adjoint(v) @ x @ v for x in directions]) @ adjoint(v)


class SingularFunction(SpectralFunction):
    """`u @ diag(f(s)) @ vh`, given a matrix and its thin `SVD`.

    It is a corner of the odd function of [[0, a], [adjoint(a), 0]], whose eigenvalues are s, -s and
    zeros.
    """

    factor_count = 3

    def _table(self, s: Node, zero_count: Size) -> Node:
        """The divided differences of the odd function, over s, -s and some zeros."""
        origin = zeros((*s.shape[:-1], zero_count), s.dtype)
        pairs = zip(*(self._jets(x, self.order + 3) for x in (s, origin)), strict=True)
        jets = [
            Concatenate(
                y, y if j % 2 else -y, finite_or_zero(at_zero) if j % 2 else origin, axis=-1
            )
            for j, (y, at_zero) in enumerate(pairs)
        ]
        return divided_differences(Concatenate(s, -s, origin, axis=-1), jets, self.order)

    def expand(self) -> Node:
        (u, s, vh), _, directions = self._split()
        if not directions:
            return (u * self._jets(s, 1)[0][..., None, :]) @ vh
        if self.order == 1:
            return self._first_derivative(u, s, vh, *directions)
        # The zeros need only as many vectors as it takes to span the directions.
        v = adjoint(vh)
        left, right = _complement(u, directions), _complement(v, [*map(adjoint, directions)])
        half, counts = math.sqrt(0.5), (left.shape[-1], right.shape[-1])
        left = Concatenate(half * u, half * u, pad(left, {-1: (0, counts[1])}), axis=-1)
        right = Concatenate(half * v, -half * v, pad(right, {-1: (counts[0], 0)}), axis=-1)
        corners = [adjoint(left) @ x @ right for x in directions]
        core = _in_eigenbasis(self._table(s, sum(counts)), [x + adjoint(x) for x in corners])
        return left @ core @ adjoint(right)

    def _first_derivative(self, u: Node, s: Node, vh: Node, direction: Node) -> Node:
        """The same as the general formula gives, in a few products of the matrix's own size."""
        (m, n), r, table = self.shape[-2:], s.shape[-1], self._table(s, 1)
        same, opposite, ratios = (
            block(table, r, k, 0, at) for k, at in ((r, 0), (r, r), (1, 2 * r))
        )
        moved = direction @ adjoint(vh)
        inner = adjoint(u) @ moved
        core = 0.5 * (same * (inner + adjoint(inner)) + opposite * (inner - adjoint(inner)))
        left = u @ core
        if m != r:
            left += Where(SizeValue(m - r) > 0, (moved - u @ inner) * ratios.mT, 0)
        if n == r:
            return left @ vh
        rest = Where(SizeValue(n - r) > 0, (adjoint(u) @ direction - inner @ vh) * ratios, 0)
        return left @ vh + u @ rest


def _complement(vectors: Node, others: Sequence[Node]) -> Node:
    """Orthonormal columns that, with some orthonormal vectors, span other matrices' columns."""
    m, r = vectors.shape[-2:]
    if m == r:
        return block(vectors, m, 0)
    joined = Concatenate(vectors, *others, axis=-1)
    return block(QR(joined, False).results[0], m, size_min(m, joined.shape[-1]) - r, 0, r)
