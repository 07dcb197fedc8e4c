"""What constructors take on trust, checked for the nodes that come from a file.

Kernels rely on all of it to stay within their arrays. An op or an attr of gorgo's own that is not
covered here is refused, so a new primitive needs a row in `RULES` before it can be saved.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gorgo.control.cond import Cond
from gorgo.control.custom_derivatives import CustomGradient
from gorgo.control.scan import Scan
from gorgo.control.while_loop import While
from gorgo.errors import FormatError, IndexingError, ShapeError
from gorgo.graph.collectives import Collective
from gorgo.graph.dims import Dim, Shape, Size, never_negative, size_max
from gorgo.graph.dtypes import BOOL, INDEX
from gorgo.graph.function import Function, arguments_like
from gorgo.graph.leaves import Constant, Iota, SizeValue
from gorgo.graph.node import Composite, MultiOutputOp, Node, Requirement, Result, Type
from gorgo.graph.traversal import toposort
from gorgo.ops.assembly import Concatenate, Overwrite, Place
from gorgo.ops.contraction import Contract
from gorgo.ops.cumulative import Cumulative
from gorgo.ops.elementwise import Elementwise
from gorgo.ops.fourier import Fourier
from gorgo.ops.gather_scatter import CheckIndex, Gather, Scatter
from gorgo.ops.linear import PerMatrix
from gorgo.ops.reductions import OverAxes
from gorgo.ops.sort_family import ArgSort
from gorgo.ops.views import Broadcast, Region, Reshape, Slice, Transpose, View
from gorgo.storage.op_names import is_own

Kind = Callable[[Any], bool]
Requirements = Iterator[Requirement]


def _of(*types: Any) -> Kind:
    return lambda value: type(value) in types


def _many(kind: Kind) -> Kind:
    return lambda value: type(value) is tuple and all(map(kind, value))


def _row(*kinds: Kind) -> Kind:
    return lambda value: (
        type(value) is tuple
        and len(value) == len(kinds)
        and all(kind(part) for kind, part in zip(kinds, value, strict=True))
    )


def _integer(value: Any) -> bool:
    return type(value) is int and abs(value) < 2**63


def _count(value: Any) -> bool:
    return _integer(value) and value >= 0


def _step(value: Any) -> bool:
    return _integer(value) and value > 0


def _size(value: Any) -> bool:
    return _integer(value) or isinstance(value, Dim)


def _number(value: Any) -> bool:
    return isinstance(value, int | float | complex | np.generic)


_moves = _many(lambda move: move is None or _row(_count, _integer)(move))

# The attrs of gorgo's own ops. The only strings are for messages, and never reach a kernel.
ATTRS: dict[str, Kind] = {
    **dict.fromkeys(["keepdims", "reverse", "lower", "transposed", "unit", "average"], _of(bool)),
    **dict.fromkeys(["index", "carries", "sequences", "number", "level", "total"], _count),
    **dict.fromkeys(["length", "of", "groups"], _size),
    **dict.fromkeys(["shape", "starts"], _many(_size)),
    **dict.fromkeys(["fill", "eps", "momentum"], _number),
    "axis": lambda value: _count(value) or _many(_count)(value),
    "axes": _many(_count),
    "body": _of(Function),
    "bodies": _many(_of(Function)),
    "dtype": lambda value: isinstance(value, np.dtype),
    "label": _of(str),
    "labels": _row(*[_many(_count)] * 3),
    "moves": _moves,
    "needs": _many(_row(_size, _of(str))),
    "regions": _many(_row(_many(_size), _moves)),
    "replay": _of(bool),
    "strong": _row(_of(bool), _of(bool)),
    "windows": _many(_row(_size, _step, _step, _size, _size, _step)),
}


@functools.cache
def _parameters(constructor: Callable[..., None]) -> frozenset[str]:
    return frozenset(inspect.signature(constructor).parameters)


def check_attrs(op: type[Node], attrs: Mapping[str, Any]) -> None:
    """Refuse an attr of the wrong kind, or one that would hide a member, such as an op's C."""
    for name, value in attrs.items():
        if name not in _parameters(op.__init__) and (is_own(op) or hasattr(op, name)):
            raise FormatError(f"{op.__name__} has no attr {name!r:.60}.")
        if is_own(op) and not (name in ATTRS and ATTRS[name](value)):
            raise FormatError(f"{op.__name__} cannot have {name}={value!r:.60}.")


def same(built: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    """Whether a constructor kept the attrs as they were. It may add some, from its defaults."""
    return all(
        name in built and (built[name] is value or built[name] == value)
        for name, value in given.items()
    )


def _indices(op: type[Node], inputs: Sequence[Node]) -> range:
    """The positions of the inputs that index the first one."""
    return range(
        1 if issubclass(op, Gather) else 2 if issubclass(op, Scatter) else len(inputs), len(inputs)
    )


class IndexRanges:
    """Knows which indices are in range. Folding removes checks, so a file may lack them."""

    def __init__(self) -> None:
        self._sources: dict[Node, Node] = {}  # of views, whose elements are their source's

    def note(self, node: Node) -> None:
        if isinstance(node, View):
            self._sources[node] = self._sources.get(node.inputs[0], node.inputs[0])

    def _within(self, index: Node, length: Size) -> bool:
        source = self._sources.get(index, index)
        if source.dtype != INDEX:
            return False
        if isinstance(source, CheckIndex | Iota):
            return never_negative(length - source.attrs["length"])
        if isinstance(source, Constant) and source.value.size:
            return source.value.min() >= 0 and never_negative(length - 1 - int(source.value.max()))
        return False

    def guarded(self, op: type[Node], inputs: Sequence[Node]) -> list[Node]:
        """An op's inputs, with a check on each index that is not sure to be in range."""
        safe = list(inputs)
        for axis, position in enumerate(_indices(op, inputs)):
            index, length = inputs[position], inputs[0].shape[axis]
            if not self._within(index, length):
                safe[position] = CheckIndex(index, length)
        return safe


def _insist(node: Node, holds: object, what: str) -> None:
    if not holds:
        raise FormatError(f"{node.name} is not valid: {what}.")


def _types(nodes: Sequence[Node]) -> list[Type]:
    return [node.type for node in nodes]


def _inside(node: Node, region: Region, shape: Shape, whole: Shape) -> Requirements:
    """A region of this shape lies within an array of the `whole` shape, unless it is empty."""
    axes = [move[0] for move in region.moves if move]
    fits = len(region.starts) == len(whole) > max(axes, default=-1)
    _insist(node, fits and len(region.moves) == len(shape), "a region has the wrong axes")
    low, high = list(region.starts), list(region.starts)
    for move, size in zip(region.moves, shape, strict=True):
        if move:
            (high if move[1] > 0 else low)[move[0]] += move[1] * (size - 1)
    room = [length - 1 - last for length, last in zip(whole, high, strict=True)]
    for margin in [*low, *room] if 0 not in shape else []:
        if not never_negative(margin):
            empty = (-size for size in dict.fromkeys(shape) if isinstance(size, Dim))
            message = f"a region of shape {shape} does not lie within {whole}"
            yield Requirement(functools.reduce(size_max, empty, margin), IndexingError, message)


def _slice(node: Slice) -> Requirements:
    return _inside(node, node.region, node.shape, node.inputs[0].shape)


def _overwrite(node: Overwrite) -> Requirements:
    _insist(node, node.inputs[1].dtype == node.dtype, "its operands' dtypes differ")
    return _inside(node, node.region, node.inputs[1].shape, node.shape)


def _place(node: Place) -> Requirements:
    _insist(node, all(x.dtype == node.dtype for x in node.inputs), "its pieces' dtypes differ")
    with np.errstate(over="ignore"):
        np.array(np.array(node.fill).item(), node.dtype)  # raises if it does not fit
    for piece, region in zip(node.inputs, node.regions, strict=True):
        yield from _inside(node, region, piece.shape, node.shape)


def _contract(node: Contract) -> None:
    (a, b), sizes, labels = node.inputs, node.sizes, node.labels
    every = [label for part in labels for label in part]
    _insist(node, all(len(set(part)) == len(part) for part in labels), "an axis is repeated")
    _insist(node, all(every.count(label) > 1 for label in every), "an axis is in one array only")
    shapes = [tuple(sizes[label] for label in part) for part in labels[:2]]
    _insist(node, shapes == [a.shape, b.shape] and a.dtype == b.dtype, "its operands do not match")


def _indexed(node: Gather | Scatter) -> None:
    base, indices = node.inputs[0], [node.inputs[i] for i in _indices(type(node), node.inputs)]
    _insist(node, 0 < len(indices) <= base.ndim, "it has the wrong number of indices")
    _insist(node, set(_types(indices)) == {Type(indices[0].shape, INDEX)}, "its indices differ")
    picked = Type(indices[0].shape + base.shape[len(indices) :], base.dtype)
    values = node if isinstance(node, Gather) else node.inputs[1]
    _insist(node, values.type == picked, "its values do not match its indices")


def _running(node: Cumulative) -> None:
    operands = _types(node.inputs) == [node.type] * node.step.count("{")
    _insist(node, operands and node.dtype != BOOL, "its operands do not match")


def _elementwise(node: Elementwise) -> None:
    _insist(node, all(x.shape == node.shape for x in node.inputs), "its operands' shapes differ")


def _argsort(node: ArgSort) -> None:
    _insist(node, node.ndim and node.inputs[0].dtype.kind != "c", "its operand has no order")


def _fourier(node: Fourier) -> Requirements:
    _insist(node, node.ndim, "its operand has no axis")
    yield Requirement(node.shape[-1] - 1, ShapeError, "its axis is empty")


def _body(node: Node, body: Function, arguments: list[Type], outputs: Sequence[Type]) -> None:
    _insist(node, _types(body.arguments) == arguments, "a body's arguments do not match")
    _insist(node, _types(body.outputs) == list(outputs), "a body's outputs do not match")


def _cond(node: Cond) -> None:
    _insist(node, node.inputs[0].type == Type((), BOOL), "its condition is not one bool")
    _insist(node, len(node.bodies) == 2, "it needs two bodies")
    for body in node.bodies:
        _body(node, body, _types(node.inputs[1:]), node.types)


def _while(node: While) -> None:
    (body,) = node.bodies
    _insist(node, node.types[:1] == (Type((), BOOL),), "its condition is not one bool")
    _body(node, body, _types(node.inputs), _types(node.inputs[: node.carries]))


def _scan(node: Scan) -> Requirements:
    (body,), count, arguments = node.bodies, node.carries, _types(node.inputs)
    _insist(node, node.captures >= 0, "it has too few inputs")
    for i in range(count, count + node.sequences):
        shape, dtype = arguments[i]
        _insist(node, shape[:1] == (node.length,), "a sequence has the wrong length")
        arguments[i] = Type(shape[1:], dtype)
    _body(node, body, arguments, arguments[:count] + _types(body.outputs[count:]))
    yield Requirement(node.length, ShapeError, f"the length {node.length} is negative")


def _custom_gradient(node: CustomGradient) -> None:
    shares = _types(node.inputs[1:])[: len(node.body.outputs)]
    _body(node, node.body, [node.type, *_types(node.inputs)], shares)


def _composite(node: Composite) -> Requirements:
    """A composite op is valid if what it expands into is."""
    expanded = node.with_inputs(arguments_like(node.inputs)).expand()
    _insist(node, expanded.type == node.type, "its operands and attrs do not match")
    ranges = IndexRanges()
    for part in toposort([expanded]):
        if part.inputs or part.attrs:
            pairs = zip(ranges.guarded(type(part), part.inputs), part.inputs, strict=True)
            _insist(node, all(new is old for new, old in pairs), "it does not check its indices")
            ranges.note(part)
            yield from _conditions(part)


# None marks the ops whose constructors check everything.
RULES: dict[type[Node], Callable[[Any], Requirements | None] | None] = {
    **dict.fromkeys([Iota, SizeValue, Result, Reshape, Broadcast, Transpose, Concatenate]),
    **dict.fromkeys([OverAxes, PerMatrix, Collective]),
    Slice: _slice,
    Overwrite: _overwrite,
    Place: _place,
    Contract: _contract,
    Gather: _indexed,
    Scatter: _indexed,
    Cumulative: _running,
    Elementwise: _elementwise,
    ArgSort: _argsort,
    Fourier: _fourier,
    Cond: _cond,
    While: _while,
    Scan: _scan,
    CustomGradient: _custom_gradient,
    Composite: _composite,
}


def _conditions(node: Node) -> Requirements:
    families = [family for family in type(node).__mro__ if family in RULES]
    _insist(node, families or not is_own(type(node)), "gorgo.storage has no check for it")
    yield from node.requirements()
    for value in node.results if isinstance(node, MultiOutputOp) else [node]:
        for size in value.shape:
            if not never_negative(size):
                yield Requirement(size, ShapeError, f"the shape {value.shape} has a negative size")
    for family in families:
        if rule := RULES[family]:
            yield from rule(node) or ()


def requirements(node: Node) -> Requirements:
    """Check a node, and give what must hold of the named sizes for it to stay in bounds."""
    for margin, error, message in _conditions(node):
        if not never_negative(margin):
            _insist(node, isinstance(margin, Dim), message)
            yield Requirement(margin, error, f"{node.name} at {node.origin}: {message}")
