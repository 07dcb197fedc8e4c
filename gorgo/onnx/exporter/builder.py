"""An ONNX graph under construction, and values on which Python's operators add nodes to it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from onnx import GraphProto, ValueInfoProto, helper, numpy_helper

from gorgo.graph.dims import Dim, Factor, Heaviside, Positive, Root, Shape, Size, never_negative
from gorgo.graph.dtypes import BOOL, INDEX, Array, DType

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

PREDICATES = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN"}
# onnxruntime has these for int32 and int64 but not for all other integers, which go through int64.
# Each is listed with the operands that hold data.
FEW_INTEGERS = {
    "CumSum": (0,),
    "MatMul": (0, 1),
    "Neg": (0,),
    "Pad": (0, 2),
    "ScatterElements": (0, 2),
    "Where": (1, 2),
}
SMALL_BYTES = 256  # constants up to this size are stored once, however often they occur


class Inexpressible(Exception):
    """Raised by a converter, with the reason why its op cannot be written."""


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether one dtype has every value of another."""
    return np.can_cast(narrow, wide) and (wide.itemsize > narrow.itemsize or narrow.kind == "b")


def _operator(op: str, swapped: bool = False) -> Callable[[Value, Value | float], Value]:
    def method(self: Value, other: Value | float) -> Value:
        return self.graph.op(op, *((other, self) if swapped else (self, other)))

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the graph. A Python number beside it takes its dtype."""

    graph: Graph
    name: str
    dtype: DType
    known: Array | None = None  # the elements, if it is a constant
    narrow: Value | None = None  # what it was cast from, if that lost nothing

    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__ = _operator("Sub")
    __rsub__ = _operator("Sub", swapped=True)
    __truediv__ = _operator("Div")  # truncates integers
    __rtruediv__ = _operator("Div", swapped=True)
    __lt__ = _operator("Less")
    __le__ = _operator("LessOrEqual")
    __gt__ = _operator("Greater")
    __ge__ = _operator("GreaterOrEqual")
    __and__ = _operator("And")
    __or__ = _operator("Or")
    __xor__ = _operator("Xor")
    equals = _operator("Equal")

    def __neg__(self) -> Value:
        return self.apply("Neg")

    def __abs__(self) -> Value:
        return self.apply("Abs")

    def __invert__(self) -> Value:
        return self.apply("Not")

    def apply(self, op: str, *others: Value | float, **attrs: Any) -> Value:
        """An ONNX op with this as its first operand."""
        return self.graph.op(op, self, *others, **attrs)

    def cast(self, dtype: DTypeLike) -> Value:
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        # onnxruntime drops a cast there and back, even where a body still reads its result.
        if self.narrow and (dtype == self.narrow.dtype or _holds(self.dtype, self.narrow.dtype)):
            return self.narrow.cast(dtype)
        value = self.graph.op("Cast", self, dtype=dtype, to=helper.np_dtype_to_tensor_dtype(dtype))
        wraps = {dtype.kind, self.dtype.kind} == {
            "i",
            "u",
        } and dtype.itemsize >= self.dtype.itemsize
        return replace(value, narrow=self) if wraps or _holds(dtype, self.dtype) else value

    def reshape(self, shape: Iterable[Size]) -> Value:
        return self.apply("Reshape", self.graph.sizes(shape), allowzero=1)

    def expand(self, shape: Iterable[Size]) -> Value:
        shape = tuple(shape)
        return self.apply("Expand", self.graph.sizes(shape)) if shape else self

    def transpose(self, order: Iterable[int]) -> Value:
        order = tuple(order)
        return self if order == tuple(sorted(order)) else self.apply("Transpose", perm=order)


class Step(NamedTuple):
    """One ONNX node."""

    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any]


@dataclass(eq=False)
class Scope:
    """The main graph, or the body of a Loop or an If."""

    inputs: list[ValueInfoProto] = field(default_factory=list)
    outputs: list[ValueInfoProto] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    made: dict[object, Value] = field(default_factory=dict)

    def proto(self, name: str, needed: set[str]) -> GraphProto:
        """The steps that the outputs need. The names that those read are added to `needed`."""
        needed.update(output.name for output in self.outputs)
        nodes = []
        for op, inputs, outputs, attrs in reversed(self.steps):
            if not needed.isdisjoint(outputs):
                needed.update(inputs)
                settings = {
                    key: item.proto(f"{outputs[0]}/{key}", needed)
                    if isinstance(item, Scope)
                    else item
                    for key, item in attrs.items()
                }
                nodes.append(helper.make_node(op, inputs, outputs, outputs[0], **settings))
        return helper.make_graph(nodes[::-1], name, self.inputs, self.outputs)


def _described(value: Value, shape: Shape) -> ValueInfoProto:
    sizes = [size if isinstance(size, int) else str(size) for size in shape]
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(value.name, element, sizes)


class Graph:
    """The graph. Equal nodes are made once, and sizes are computed outside all loops."""

    def __init__(self, reserved: Iterable[str], bindings: Mapping[str, Size]) -> None:
        self.axes: dict[str, tuple[Value, int]] = {}  # the input axes that `bindings` refer to
        self.arrays: dict[str, Array] = {}
        self._bindings, self._reserved = bindings, set(reserved)
        self._scopes = [Scope()]
        self._constants: dict[object, Value] = {}
        self._numbers = itertools.count()

    def fresh(self, stem: str, dtype: DType, known: Array | None = None) -> Value:
        """A value with a name of its own, which nothing defines yet."""
        names = (f"{stem}_{number}" for number in self._numbers)
        return Value(self, next(name for name in names if name not in self._reserved), dtype, known)

    def input(self, dtype: DType, shape: Shape, name: str | None = None) -> Value:
        """The next input of the innermost scope."""
        value = Value(self, name, dtype) if name else self.fresh("argument", dtype)
        self._scopes[-1].inputs.append(_described(value, shape))
        return value

    def output(self, value: Value, shape: Shape, name: str | None = None) -> None:
        """Make a value the next output of the innermost scope."""
        copy = Value(self, name, value.dtype) if name else self.fresh("result", value.dtype)
        self._scopes[-1].steps.append(Step("Identity", (value.name,), (copy.name,), {}))
        self._scopes[-1].outputs.append(_described(copy, shape))

    @contextmanager
    def body(self) -> Iterator[Scope]:
        """Within this block, nodes go into a new scope, which can read the outer ones."""
        self._scopes.append(Scope())
        try:
            yield self._scopes[-1]
        finally:
            self._scopes.pop()

    def constant(self, value: Any, dtype: DTypeLike | None = None) -> Value:
        array = np.asarray(value, dtype)
        small = array.nbytes <= SMALL_BYTES
        key = (array.dtype, array.shape, array.tobytes()) if small else id(array)
        if key not in self._constants:
            self._constants[key] = made = self.fresh("constant", array.dtype, array)
            self.arrays[made.name] = array
        return self._constants[key]

    def define(self, result: Value, op: str, operands: Sequence[Value]) -> None:
        """Make a fresh value the result of an ONNX op, whose node takes the value's name."""
        self._scopes[-1].steps.append(Step(op, tuple(x.name for x in operands), (result.name,), {}))

    def several(
        self, op: str, operands: Sequence[Value | None], dtypes: Sequence[DType], **attrs: Any
    ) -> list[Value]:
        """The results of an ONNX op, just as it is given. None is an operand left out."""
        results = [self.fresh(op, dtype) for dtype in dtypes]
        inputs = tuple(x.name if x else "" for x in operands)
        self._scopes[-1].steps.append(Step(op, inputs, tuple(y.name for y in results), attrs))
        return results

    def op(
        self, op: str, *operands: Value | float, dtype: DType | None = None, **attrs: Any
    ) -> Value:
        """The result of an ONNX op. Unless given, its dtype is that of the data."""
        data = FEW_INTEGERS.get(op, range(len(operands)))
        own = next(x for i, x in enumerate(operands) if i in data and isinstance(x, Value)).dtype
        values = [x if isinstance(x, Value) else self.constant(x, own) for x in operands]
        if op in FEW_INTEGERS and own.kind != "f" and own not in ("int32", "int64"):
            wide = (x.cast(INDEX) if i in data else x for i, x in enumerate(values))
            return self.op(op, *wide, **attrs).cast(own)
        key = (op, *(x.name for x in values), *attrs.items())
        for scope in self._scopes:
            if key in scope.made:
                return scope.made[key]
        dtype = dtype or (BOOL if op in PREDICATES else own)
        (self._scopes[-1].made[key],) = self.several(op, values, [dtype], **attrs)
        return self._scopes[-1].made[key]

    def sizes(self, sizes: Iterable[Size]) -> Value:
        """Sizes as a vector of int64."""
        sizes, scopes = tuple(sizes), self._scopes
        if not any(isinstance(size, Dim) for size in sizes):
            return self.constant(sizes, INDEX)
        self._scopes = scopes[:1]
        try:
            parts = list(map(self._size, sizes))
            return self.op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]
        finally:
            self._scopes = scopes

    def size(self, size: Size) -> Value:
        """A size as an int64 scalar."""
        if not isinstance(size, Dim):
            return self.constant(size, INDEX)
        return self.sizes([size]).apply("Squeeze", self.sizes([0]))

    def _size(self, size: Size) -> Value:
        if not isinstance(size, Dim):
            return self.constant([size], INDEX)
        terms = []
        for factors, weight in size.terms.items():
            parts = [*map(self._factor, factors)]
            parts += [self._size(weight)] if weight != 1 or not parts else []
            terms.append(self.chain("Mul", parts))
        return self.chain("Add", terms)

    def _factor(self, factor: Factor) -> Value:
        if isinstance(factor, Positive):
            return self._size(factor.of).apply("Max", 0)
        if isinstance(factor, Heaviside | Root):
            positive = self._size(factor.of).apply("Max", 0)
            if isinstance(factor, Root):  # exact, as a double holds any length that memory can
                return positive.cast("float64").apply("Sqrt").cast(INDEX)
            return positive.apply("Min", 1)
        if not isinstance(factor, str):
            top, bottom = map(self._size, factor)
            divides = None
            if isinstance(factor.bottom, Dim):  # it may be 0, and then so is the quotient
                divides = (bottom * bottom).apply("Min", 1)
                bottom = bottom + (1 - divides)
            if not all(map(never_negative, factor)):  # Div rounds towards zero
                top = top - top.apply("Mod", bottom)
            return top / bottom * divides if divides else top / bottom
        if factor in self._bindings:
            return self._size(self._bindings[factor])
        x, axis = self.axes[factor]
        return self.op("Shape", x, dtype=INDEX, start=axis, end=axis + 1)

    def chain(self, op: str, values: Iterable[Value]) -> Value:
        """One or more values, combined by a binary op."""
        total, *others = values
        for value in others:
            total = self.op(op, total, value)
        return total

    def range(self, count: Size, start: Size = 0) -> Value:
        """`count` consecutive int64 values."""
        return self.op("Range", *map(self.size, (start, start + count, 1)))

    def full(self, shape: Iterable[Size], value: float, dtype: DType) -> Value:
        return self.constant(value, dtype).expand(shape)

    def proto(self, limit: int) -> GraphProto:
        """The finished graph, unless its arrays take more than `limit` bytes."""
        needed: set[str] = set()
        graph = self._scopes[0].proto("gorgo", needed)
        arrays = {name: array for name, array in self.arrays.items() if name in needed}
        if (total := graph.ByteSize() + sum(array.nbytes for array in arrays.values())) > limit:
            raise Inexpressible(f"it takes {total:,} bytes, and one ONNX file holds only 2 GB")
        graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in arrays.items())
        return graph


def where(condition: Value, a: Value | float, b: Value | float) -> Value:
    """`a` where the condition holds, else `b`. At least one of the two must be a Value.

    onnxruntime turns -0 into 0 on Where's true side, so whatever may hold a -0 goes on the other.
    """
    graph = condition.graph
    dtype = next(x.dtype for x in (a, b) if isinstance(x, Value))
    a, b = (x if isinstance(x, Value) else graph.constant(x, dtype) for x in (a, b))

    def safe(x: Value) -> bool:
        return x.known is not None and not np.signbit(x.known[x.known == 0]).any()

    if dtype.kind != "f" or safe(a):
        return graph.op("Where", condition, a, b)
    fails = condition ^ True  # with Not, onnxruntime would swap the sides back
    if safe(b):
        return graph.op("Where", fails, b, a)
    return graph.op("Where", fails, 1, a) * graph.op("Where", condition, 1, b)
