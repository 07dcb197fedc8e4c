"""Random numbers as nodes, drawn afresh at each call.

A draw is a pure function of the seed, the number of calls so far, its own number in its generator,
the steps of the loops around it and each element's index. Each of these in turn picks an output of
a SplitMix64 stream, which seeds the next stream. So no element waits for another, and neither the
backend nor the number of threads changes the bits.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gorgo.control.carrying import loop_steps
from gorgo.errors import ArgumentError, DTypeError, GraphError, RangeError, ShapeError
from gorgo.graph.dims import Dim, Shape, ShapeLike, as_shape, product
from gorgo.graph.dtypes import Array, DType, as_dtype
from gorgo.graph.leaves import Constant, Iota, Param
from gorgo.graph.node import Node
from gorgo.ops.arithmetic import Sqrt
from gorgo.ops.elementwise import Where, astype
from gorgo.ops.exponential import Log
from gorgo.ops.operands import as_node, common_shape, node_or_number, promotable, promote
from gorgo.ops.trigonometric import Cos
from gorgo.ops.views import reshaped, stretched

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from gorgo.ops.operands import Operand

__all__ = ["Generator", "default_rng"]

WORD = as_dtype("uint64")
DOUBLE = as_dtype("float64")
HALF = 2**32 - 1


def _split_mix(seed: Node, index: Node | int) -> Node:
    """Output number `index` of the SplitMix64 stream that starts from `seed`."""
    bits = (seed + 0x9E3779B97F4A7C15) + astype(index, WORD) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def _fraction(bits: Node, dtype: DType) -> Node:
    """A float in [0, 1) from as many of the top bits as it holds exactly."""
    digits = np.finfo(dtype).nmant + 1
    whole = (bits >> (64 - digits)).astype(f"i{dtype.itemsize}")  # signed converts faster
    return whole.astype(dtype) * 2.0**-digits


def _upper_product(a: Node, b: Node) -> Node:
    """The top 64 bits of a * b."""
    (a1, a0), (b1, b0) = ((x >> 32, x & HALF) for x in (a, b))
    first = a1 * b0 + ((a0 * b0) >> 32)
    second = a0 * b1 + (first & HALF)
    return a1 * b1 + (first >> 32) + (second >> 32)


def _first_state(seed: int | Sequence[int] | None) -> Array:
    try:
        (key,) = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    except (TypeError, ValueError):
        raise GraphError(
            f"a seed must be an integer from 0 up, a list of them, or None, not {seed!r:.60}."
        ) from None
    return np.array([key, 0], WORD)


class RandomState(Param):
    """A generator's key, and how many calls have drawn from it."""

    trainable = False

    def default_update(self) -> Node:
        return self + Constant([0, 1], WORD)


class Generator:
    """A seeded source of random nodes. With no seed, the operating system gives one.

    Each call of a method makes an independent draw. `size` (or `shape`) is the draw's shape and may
    hold names; by default it is that of the parameters. `name` names the Param `state`.
    """

    def __init__(self, seed: int | Sequence[int] | None = None, name: str | None = None) -> None:
        self.state = RandomState(_first_state(seed), name)
        self._key = _split_mix(self.state[0], self.state[1])
        self._draws = itertools.count()

    def seed(self, seed: int | Sequence[int] | None = None) -> None:
        """Start again from a seed, in the functions already compiled too."""
        self.state.value = _first_state(seed)

    def _bits(self, shape: Shape) -> Node:
        key = _split_mix(self._key, next(self._draws))
        for step in loop_steps():
            key = _split_mix(key, step)
        return _split_mix(key, reshaped(Iota(product(shape), WORD), shape))

    def random(
        self,
        size: ShapeLike | None = None,
        dtype: DTypeLike = "float64",
        *,
        shape: ShapeLike | None = None,
    ) -> Node:
        """Uniform in [0, 1)."""
        return _fraction(self._bits(_shape("random", size, shape)), _real("random", dtype))

    def uniform(
        self,
        low: Operand = 0.0,
        high: Operand = 1.0,
        size: ShapeLike | None = None,
        dtype: DTypeLike | None = None,
        *,
        shape: ShapeLike | None = None,
    ) -> Node:
        """Uniform in [low, high). It has gradients in `low` and `high`."""
        low, high = _parameters("uniform", dtype, low, high)
        if isinstance(low, Constant) and isinstance(high, Constant):
            common_shape("uniform", [low, high])
            with np.errstate(all="ignore"):
                width = high.value - low.value
            if not np.all(np.isfinite(width) & (width >= 0)):
                raise GraphError("uniform: high - low must be finite, and not negative.")
        fraction = self.random(_shape("uniform", size, shape, low, high), low.dtype)
        value = low + (high - low) * fraction
        return Where((value >= high) & (low < high), low, value)  # rounding can reach high

    def standard_normal(
        self,
        size: ShapeLike | None = None,
        dtype: DTypeLike = "float64",
        *,
        shape: ShapeLike | None = None,
    ) -> Node:
        """Normal with mean 0 and variance 1, by Box and Muller's transform. It is always finite."""
        shape, dtype = _shape("standard_normal", size, shape), _real("standard_normal", dtype)
        bits = self._bits(shape)
        # In float32 one word is enough: 40 bits for the radius, and 24 for the angle.
        digits, others = (53, self._bits(shape)) if dtype == DOUBLE else (40, bits << 40)
        positive = ((bits >> (64 - digits)) + 1).astype("int64").astype(dtype) * 2.0**-digits
        return Sqrt(-2 * Log(positive)) * Cos(math.pi * _fraction(others, dtype))

    def normal(
        self,
        loc: Operand = 0.0,
        scale: Operand = 1.0,
        size: ShapeLike | None = None,
        dtype: DTypeLike | None = None,
        *,
        shape: ShapeLike | None = None,
    ) -> Node:
        """Normal with mean `loc` and standard deviation `scale`. It has gradients in both."""
        loc, scale = _parameters("normal", dtype, loc, scale)
        if isinstance(scale, Constant) and np.any(scale.value < 0):
            raise GraphError("normal: scale must not be negative.")
        shape = _shape("normal", size, shape, loc, scale)
        return loc + scale * self.standard_normal(shape, loc.dtype)

    def bernoulli(
        self,
        p: Operand = 0.5,
        size: ShapeLike | None = None,
        dtype: DTypeLike = "bool",
        *,
        shape: ShapeLike | None = None,
    ) -> Node:
        """True with probability `p`."""
        (p,) = _parameters("bernoulli", DOUBLE, p)
        if isinstance(p, Constant) and not np.all((p.value >= 0) & (p.value <= 1)):
            raise GraphError("bernoulli: p must be from 0 to 1. For a shape, pass size=.")
        return (self.random(_shape("bernoulli", size, shape, p)) < p).astype(dtype)

    def integers(
        self,
        low: Operand,
        high: Operand | None = None,
        size: ShapeLike | None = None,
        dtype: DTypeLike = "int64",
        endpoint: bool = False,
        *,
        shape: ShapeLike | None = None,
    ) -> Node:
        """Uniform integers in [low, high), or in [0, low). With `endpoint`, `high` is included.

        Where bounds that are nodes leave no integer to draw, the result is `low`.
        """
        given = (0, low) if high is None else (low, high)
        dtype, (low, high) = as_dtype(dtype), map(_bound, given)
        shape = _shape("integers", size, shape, *(x for x in (low, high) if isinstance(x, Node)))
        known = _known_span(low, high, dtype, endpoint)
        first, last = _wrapped(low), _wrapped(high)
        span = last - first + int(endpoint)  # 0 stands for 2**64
        bits = self._bits(shape)
        offset = _upper_product(bits, span)
        if known is None or known > HALF:  # 64 more bits keep the bias below 2**-32 here too
            lower = bits * span
            offset += lower + _upper_product(self._bits(shape), span) < lower
            offset = Where(span == 0, bits, offset)
        if known is None:
            offset = Where(high >= low if endpoint else high > low, offset, 0)
        return (first + offset).astype(dtype)


def _shape(op: str, size: ShapeLike | None, shape: ShapeLike | None, *parameters: Node) -> Shape:
    """The shape of a draw, to which its parameters must broadcast."""
    if size is not None and shape is not None:
        raise ArgumentError(f"{op}: size and shape are the same argument; give one of them.")
    if (given := shape if size is None else size) is None:
        return common_shape(op, parameters) if parameters else ()
    for parameter in parameters:
        try:
            stretched(parameter, as_shape(given))
        except ShapeError as error:
            raise ShapeError(f"{op}: the parameters must broadcast to the size. {error}") from None
    return as_shape(given)


def _real(op: str, dtype: DTypeLike) -> DType:
    if (chosen := as_dtype(dtype)).kind != "f":
        raise DTypeError(f"{op}: the dtype must be float32 or float64, not {chosen}.")
    return chosen


def _parameters(op: str, dtype: DTypeLike | None, *given: Operand) -> list[Node]:
    """A distribution's parameters in the draw's dtype, which by default is their own."""
    if any(isinstance(x, tuple) and any(isinstance(n, str | Dim) for n in x) for x in given):
        raise ArgumentError(f"{op}: a shape was given as a parameter. Pass it as size=.")
    values = [node_or_number(value) for value in given]
    own = _real(op, promote([*map(promotable, values), float]))
    chosen = own if dtype is None else _real(op, dtype)
    return [
        Constant(value.value, chosen) if isinstance(value, Constant) else astype(value, chosen)
        for value in values
    ]


def _bound(value: Operand) -> Any:
    """A Python integer as it is, since 2**64 fits no dtype; anything else as a node."""
    if type(value) is int:
        return value
    if (node := as_node(value)).dtype.kind not in "biu":
        raise DTypeError(f"integers: the bounds must be integers, not {node.dtype}.")
    return node


def _wrapped(bound: Node | int) -> Node:
    return astype(bound % 2**64 if isinstance(bound, int) else bound, WORD)


def _known_span(low: Node | int, high: Node | int, dtype: DType, endpoint: bool) -> int | None:
    """Check the bounds that are known, and give the most integers between them if both are."""
    if dtype.kind not in "biu":
        raise DTypeError(f"integers: the dtype must be an integer type or bool, not {dtype}.")
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    first, last = (
        np.array(x.value if isinstance(x, Constant) else x, object)
        if isinstance(x, int | Constant)
        else None
        for x in (low, high)
    )
    if (first is not None and np.any((first < least) | (first > most))) or (
        last is not None and np.any(last > most + (not endpoint))
    ):
        raise RangeError(f"integers: the bounds do not fit {dtype}.")
    if first is None or last is None:
        return None
    spans = last - first + int(endpoint)
    if np.any(spans < 1):
        raise GraphError("integers: there is no integer to draw, as high is not above low.")
    return int(np.max(np.array(spans, object), initial=1))


default_rng = Generator
