"""Random numbers as nodes, drawn afresh at each call."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from gorgo.errors import ArgumentError, DTypeError, GraphError, RangeError, ShapeError
from gorgo.graph.dims import (
    Dim,
    Shape,
    ShapeLike,
    Size,
    SizeLike,
    as_shape,
    never_negative,
    product,
    size_max,
)
from gorgo.graph.dtypes import DType, as_dtype
from gorgo.graph.leaves import Constant, Iota
from gorgo.graph.node import Node
from gorgo.graph.random_state import WORD, RandomState
from gorgo.graph.trace_context import iteration_indices
from gorgo.ops.arithmetic import Sqrt
from gorgo.ops.creation import zeros
from gorgo.ops.elementwise import Where, astype
from gorgo.ops.exponential import Log
from gorgo.ops.gather_scatter import CheckIndex
from gorgo.ops.manipulation import along
from gorgo.ops.operands import (
    as_float,
    as_node,
    common_shape,
    has_shape,
    node_or_number,
    one_axis,
    promotable,
    promote,
)
from gorgo.ops.reductions import ArgMax
from gorgo.ops.shapes import moveaxis
from gorgo.ops.softmax_family import LogSoftmax
from gorgo.ops.sort_family import argsort, top_k
from gorgo.ops.trigonometric import Cos
from gorgo.ops.views import reshaped, stretched
from gorgo.search import searchsorted

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from gorgo.graph.random_state import Seed
    from gorgo.ops.operands import Operand

__all__ = ["Generator", "default_rng"]

DOUBLE = as_dtype("float64")
LOW_32_BITS = 2**32 - 1


def _split_mix(seed: Node, index: Node | int) -> Node:
    """Output number `index` of the SplitMix64 stream that starts from `seed`."""
    bits = (seed + 0x9E3779B97F4A7C15) + astype(index, WORD) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def _to_unit_float(bits: Node, dtype: DType) -> Node:
    """Convert random bits to a float in [0, 1), using as many top bits as it holds exactly."""
    digits = np.finfo(dtype).nmant + 1
    whole = (bits >> (64 - digits)).astype(f"i{dtype.itemsize}")  # signed converts faster
    return whole.astype(dtype) * 2.0**-digits


def _multiply_high(a: Node, b: Node) -> Node:
    """The high 64 bits of the 128-bit product a * b."""
    (a1, a0), (b1, b0) = ((x >> 32, x & LOW_32_BITS) for x in (a, b))
    first = a1 * b0 + ((a0 * b0) >> 32)
    second = a0 * b1 + (first & LOW_32_BITS)
    return a1 * b1 + (first >> 32) + (second >> 32)


class _Counter:
    """The numbers of a generator's draws. A shallow copy of the generator shares it."""

    def __init__(self, count: int = 0) -> None:
        self.count = count

    def __next__(self) -> int:
        self.count += 1
        return self.count - 1


class Generator:
    """A seeded source of random nodes. With no seed, the operating system gives one.

    Each call of a method makes an independent draw. `size` is the draw's shape and may hold names;
    by default it is that of the parameters. `name` names the Param `state`.

    A pickled, deep-copied or forked copy repeats the draws of a generator that was given a seed,
    and is independent of one that was not.
    """

    def __init__(self, seed: Seed = None, *, name: str | None = None) -> None:
        self.state = RandomState(seed, name)
        self._key = _split_mix(self.state[0], self.state[1])
        self._draws = _Counter()

    def seed(self, seed: Seed = None) -> None:
        """Start again from a seed, in the functions already compiled too."""
        self.state.seed(seed)

    def spawn(self, n_children: int) -> list[Generator]:
        """New generators with independent streams, such as one for each worker.

        They follow from this generator's seed if it has one, and each call gives others.
        """
        if not isinstance(n_children, int | np.integer) or n_children < 0:
            raise GraphError(f"spawn takes a count from 0 up, not {n_children!r:.60}.")
        return [type(self)(seed) for seed in self.state.spawn(int(n_children))]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not isinstance(self._draws, _Counter):  # an older pickle holds an itertools.count
            self._draws = _Counter(next(self._draws))

    def _bits(self, shape: Shape) -> Node:
        """A new draw of 64 bits for each element.

        A draw is a pure function of the seed, the number of calls so far, its own number in its
        generator, its indices in the loops and maps around it and each element's index. Each of
        these in turn picks an output of a SplitMix64 stream, which seeds the next stream. So no
        element waits for another, and neither the backend nor the number of threads changes the
        bits.
        """
        key = _split_mix(self._key, next(self._draws))
        for index in iteration_indices():
            key = _split_mix(key, index)
        return _split_mix(key, reshaped(Iota(product(shape), WORD), shape))

    def random(self, size: ShapeLike | None = None, dtype: DTypeLike = "float64") -> Node:
        """Uniform in [0, 1)."""
        return _to_unit_float(
            self._bits(_draw_shape("random", size)), _as_float_dtype("random", dtype)
        )

    def uniform(
        self,
        low: Operand = 0.0,
        high: Operand = 1.0,
        size: ShapeLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> Node:
        """Uniform in [low, high). It has gradients in `low` and `high`."""
        low, high = _as_parameters("uniform", dtype, low, high)
        if isinstance(low, Constant) and isinstance(high, Constant):
            common_shape("uniform", [low, high])
            with np.errstate(all="ignore"):
                width = high.value - low.value
            if not np.all(np.isfinite(width) & (width >= 0)):
                raise GraphError("uniform: high - low must be finite, and not negative.")
        fraction = self.random(_draw_shape("uniform", size, low, high), low.dtype)
        value = low + (high - low) * fraction
        return Where((value >= high) & (low < high), low, value)  # rounding can reach high

    def standard_normal(self, size: ShapeLike | None = None, dtype: DTypeLike = "float64") -> Node:
        """Normal with mean 0 and variance 1, by Box and Muller's transform. It is always finite."""
        shape, dtype = (
            _draw_shape("standard_normal", size),
            _as_float_dtype("standard_normal", dtype),
        )
        bits = self._bits(shape)
        # In float32 one word is enough: 40 bits for the radius, and 24 for the angle.
        digits, others = (53, self._bits(shape)) if dtype == DOUBLE else (40, bits << 40)
        positive = ((bits >> (64 - digits)) + 1).astype("int64").astype(dtype) * 2.0**-digits
        return Sqrt(-2 * Log(positive)) * Cos(math.pi * _to_unit_float(others, dtype))

    def normal(
        self,
        loc: Operand = 0.0,
        scale: Operand = 1.0,
        size: ShapeLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> Node:
        """Normal with mean `loc` and standard deviation `scale`. It has gradients in both."""
        loc, scale = _as_parameters("normal", dtype, loc, scale)
        shape = _draw_shape("normal", size, loc, _check_scale("normal", scale))
        return loc + scale * self.standard_normal(shape, loc.dtype)

    def bernoulli(
        self, p: Operand = 0.5, size: ShapeLike | None = None, dtype: DTypeLike = "bool"
    ) -> Node:
        """True with probability `p`."""
        (p,) = _as_parameters("bernoulli", DOUBLE, p)
        if isinstance(p, Constant) and not np.all((p.value >= 0) & (p.value <= 1)):
            raise GraphError("bernoulli: p must be from 0 to 1. For a shape, pass size=.")
        return (self.random(_draw_shape("bernoulli", size, p)) < p).astype(dtype)

    def integers(
        self,
        low: Operand,
        high: Operand | None = None,
        size: ShapeLike | None = None,
        dtype: DTypeLike = "int64",
        endpoint: bool = False,
    ) -> Node:
        """Uniform integers in [low, high), or in [0, low). With `endpoint`, `high` is included.

        Where bounds that are nodes leave no integer to draw, the result is `low`.
        """
        given = (0, low) if high is None else (low, high)
        dtype, (low, high) = as_dtype(dtype), map(_as_bound, given)
        shape = _draw_shape("integers", size, *(x for x in (low, high) if isinstance(x, Node)))
        known = _known_span(low, high, dtype, endpoint)
        first, last = _to_uint64(low), _to_uint64(high)
        span = last - first + int(endpoint)  # 0 stands for 2**64
        bits = self._bits(shape)
        offset = _multiply_high(bits, span)
        if known is None or known > LOW_32_BITS:  # 64 more bits keep the bias below 2**-32 here too
            lower = bits * span
            offset += lower + _multiply_high(self._bits(shape), span) < lower
            offset = Where(span == 0, bits, offset)
        if known is None:
            offset = Where(high >= low if endpoint else high > low, offset, 0)
        return (first + offset).astype(dtype)

    def _exponential(self, shape: Shape) -> Node:
        """With mean 1, in float64. It is never 0 or infinite, so its logarithm is finite too."""
        return -Log(_to_unit_float(self._bits(shape) | 1 << 11, DOUBLE))

    def exponential(
        self, scale: Operand = 1.0, size: ShapeLike | None = None, dtype: DTypeLike | None = None
    ) -> Node:
        """Exponential with mean `scale`, in which it has a gradient."""
        (scale,) = _as_parameters("exponential", dtype, scale)
        shape = _draw_shape("exponential", size, _check_scale("exponential", scale))
        return scale * self._exponential(shape).astype(scale.dtype)

    def gumbel(
        self,
        loc: Operand = 0.0,
        scale: Operand = 1.0,
        size: ShapeLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> Node:
        """Gumbel's distribution of maxima. It has gradients in `loc` and `scale`."""
        loc, scale = _as_parameters("gumbel", dtype, loc, scale)
        shape = _draw_shape("gumbel", size, loc, _check_scale("gumbel", scale))
        return loc - scale * Log(self._exponential(shape)).astype(loc.dtype)

    def categorical(
        self, logits: Operand, size: ShapeLike | None = None, *, axis: int = -1
    ) -> Node:
        """Indices along an axis of `logits`, with the probabilities `softmax(logits, axis)`.

        The other axes of `logits` must broadcast to `size`. Logits whose softmax is NaN make the
        call raise IndexError.
        """
        logits = as_float("categorical", logits)
        logits = moveaxis(logits, one_axis("categorical", axis, logits.ndim), -1)
        shape = _draw_shape("categorical", size, zeros(logits.shape[:-1]))
        # Without the shift, the noise would be rounded away beside very large logits.
        shifted = LogSoftmax(logits.astype(DOUBLE))
        drawn = ArgMax(self.gumbel(shifted, size=(*shape, logits.shape[-1])), -1)
        return _check_valid(drawn, (shifted == shifted).all(-1), logits.shape[-1])

    def permutation(self, x: Operand | SizeLike, axis: int = 0) -> Node:
        """An array shuffled along an axis, or for a size, `arange(x)` shuffled."""
        items, axis = _as_population("permutation", x, axis)
        return along(items, axis, argsort(self._bits((items.shape[axis],))))

    def choice(
        self,
        a: Operand | SizeLike,
        size: ShapeLike | None = None,
        replace: bool = True,
        p: Operand | None = None,
        axis: int = 0,
    ) -> Node:
        """Items of an array along an axis, or for a size, of `arange(a)`.

        `p` gives each item's probability; a node is scaled to add up to 1. With `replace=False`,
        no item is drawn twice. A node `p` that allows no such draw makes the call raise IndexError.
        """
        (items, axis), shape = _as_population("choice", a, axis), _draw_shape("choice", size)
        length, count = items.shape[axis], product(shape)
        if (length == 0 or not replace) and never_negative(count - length - 1):
            raise ShapeError(f"choice: cannot draw {count} of {length} items.")
        weights = None if p is None else _as_probabilities(p, length, 1 if replace else count)
        if weights is not None:
            drawn = self._draw_weighted(weights, shape, replace)
        elif replace:
            drawn = self.integers(size_max(length, 1), size=shape)
        else:
            drawn = top_k(self._bits((length,)), count)[1]
        return along(items, axis, reshaped(drawn, shape))

    def _draw_weighted(self, weights: Node, shape: Shape, replace: bool) -> Node:
        totals = weights.cumsum()
        valid = (weights >= 0).all() & (totals[-1] > 0) & (totals[-1] < math.inf)
        if replace:
            drawn = searchsorted(totals / totals[-1], self.random(shape), "right")
        else:  # an exponential race: the items that arrive first, each at a rate of its weight
            speeds, drawn = top_k(weights / self._exponential(weights.shape), product(shape))
            valid &= speeds > 0
        return _check_valid(drawn, valid, weights.size)


def _check_valid(indices: Node, valid: Node, length: Size) -> Node:
    """Wrap indices so that the call fails where their distribution is not valid."""
    return CheckIndex(Where(valid, indices, length), length)


def _as_population(op: str, given: Any, axis: int) -> tuple[Node, int]:
    """What to draw from, and the axis of its items."""
    if isinstance(given, int | np.integer | str | Dim):
        given = Iota(as_shape(given)[0])
    if not (items := as_node(given)).ndim:
        raise ShapeError(f"{op} takes an array, or a size that does not depend on data: {items!r}.")
    return items, one_axis(op, axis, items.ndim)


def _as_probabilities(p: Operand, length: Size, fewest: Size) -> Node:
    """One probability for each item. Known ones are checked, and `fewest` must be above 0."""
    (weights,) = _as_parameters("choice", DOUBLE, p)
    if not has_shape(weights, (length,)):
        raise ShapeError(
            f"choice: p must have shape ({length},), one for each item, not {weights.shape}. "
            "For a batch of distributions, use categorical."
        )
    if isinstance(weights, Constant):
        # The tolerance lets through probabilities that were computed in float32.
        if not (np.all(weights.value >= 0) and abs(weights.value.sum() - 1) < 1e-4):
            raise GraphError("choice: p must not be negative, and must add up to 1.")
        if never_negative(fewest - 1 - int(np.count_nonzero(weights.value))):
            raise GraphError(f"choice: fewer than {fewest} items have a probability above 0.")
    return weights


def _check_scale(op: str, scale: Node) -> Node:
    if isinstance(scale, Constant) and np.any(scale.value < 0):
        raise GraphError(f"{op}: scale must not be negative.")
    return scale


def _draw_shape(op: str, size: ShapeLike | None, *parameters: Node) -> Shape:
    """The shape of a draw, to which its parameters must broadcast."""
    if size is None:
        return common_shape(op, parameters) if parameters else ()
    for parameter in parameters:
        try:
            stretched(parameter, as_shape(size))
        except ShapeError as error:
            raise ShapeError(f"{op}: the parameters must broadcast to the size. {error}") from None
    return as_shape(size)


def _as_float_dtype(op: str, dtype: DTypeLike) -> DType:
    if (chosen := as_dtype(dtype)).kind != "f":
        raise DTypeError(f"{op}: the dtype must be float32 or float64, not {chosen}.")
    return chosen


def _as_parameters(op: str, dtype: DTypeLike | None, *given: Operand) -> list[Node]:
    """A distribution's parameters in the draw's dtype, which by default is their own."""
    if any(isinstance(x, tuple) and any(isinstance(n, str | Dim) for n in x) for x in given):
        raise ArgumentError(f"{op}: a shape was given as a parameter. Pass it as size=.")
    values = [node_or_number(value) for value in given]
    own = _as_float_dtype(op, promote([*map(promotable, values), float]))
    chosen = own if dtype is None else _as_float_dtype(op, dtype)
    return [
        Constant(value.value, chosen) if isinstance(value, Constant) else astype(value, chosen)
        for value in values
    ]


def _as_bound(value: Operand) -> Any:
    """A Python integer as it is, since 2**64 fits no dtype; anything else as a node."""
    if type(value) is int:
        return value
    if (node := as_node(value)).dtype.kind not in "biu":
        raise DTypeError(f"integers: the bounds must be integers, not {node.dtype}.")
    return node


def _to_uint64(bound: Node | int) -> Node:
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


def __dir__() -> list[str]:
    return __all__
