"""What NumPy and the array API standard ask about arrays and dtypes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gorgo.errors import (
    ShapeError,
)
from gorgo.graph.dims import (
    Dim,
    Shape,
    ShapeLike,
    Size,
    product,
    size_min,
)
from gorgo.graph.dtypes import DTYPES, INDEX, DType, as_dtype
from gorgo.graph.leaves import Constant
from gorgo.graph.node import Node
from gorgo.ops.creation import zeros
from gorgo.ops.logic import IsNan
from gorgo.ops.operands import (
    as_node,
    check_device,
    common_shape,
    is_number,
    many_axes,
    promotable,
    promote,
)
from gorgo.ops.views import reshaped

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from gorgo.ops.operands import Axes, Operand

__all__ = [
    "shape",
    "ndim",
    "size",
    "broadcast_shapes",
    "result_type",
    "can_cast",
    "isdtype",
    "finfo",
    "iinfo",
    "iscomplexobj",
    "isrealobj",
    "iscomplex",
    "isreal",
    "array_equal",
    "array_equiv",
]


def shape(a: Operand) -> Shape:
    """The length of each axis."""
    return as_node(a).shape


def ndim(a: Operand) -> int:
    """The number of axes."""
    return as_node(a).ndim


def size(a: Operand, axis: Axes = None) -> Size:
    """The number of elements along some axes; by default, all."""
    x = as_node(a)
    return product(x.shape[i] for i in many_axes("size", axis, x.ndim))


def broadcast_shapes(*shapes: ShapeLike) -> Shape:
    """The shape that some shapes broadcast to. They may have named sizes."""
    return common_shape("broadcast_shapes", [zeros(shape) for shape in shapes])


def _dtype_of(value: Any) -> Any:
    return value.dtype if isinstance(value, Node | np.ndarray) else value


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that arithmetic on some operands, or on arrays of some dtypes, gives."""
    values = [as_node(x) if isinstance(x, Dim) else x for x in arrays_and_dtypes]
    return promote(
        promotable(x) if isinstance(x, Node) or is_number(x) else np.result_type(x) for x in values
    )


def can_cast(from_: Any, to: DTypeLike, casting: Any = "safe") -> bool:
    """Whether a dtype, or a node's, converts to another by one of NumPy's rules."""
    return np.can_cast(_dtype_of(from_), to, casting)


def isdtype(dtype: DTypeLike, kind: Any) -> bool:
    """Whether a dtype is of a kind that the array API standard names, such as "real floating"."""
    return np.isdtype(np.dtype(dtype), kind)


def finfo(dtype: Any) -> np.finfo[Any]:
    """The limits of a floating dtype, or of a node's."""
    return np.finfo(_dtype_of(dtype))


def iinfo(int_type: Any) -> np.iinfo[Any]:
    """The limits of an integer dtype, or of a node's."""
    return np.iinfo(_dtype_of(int_type))


def iscomplexobj(x: Operand) -> bool:
    """Whether the dtype is complex."""
    return as_node(x).dtype.kind == "c"


def isrealobj(x: Operand) -> bool:
    """Whether the dtype is not complex."""
    return not iscomplexobj(x)


def iscomplex(x: Operand) -> Node:
    """Whether each imaginary part is other than 0."""
    return as_node(x).imag != 0


def isreal(x: Operand) -> Node:
    """Whether each imaginary part is 0."""
    return as_node(x).imag == 0


def array_equal(a1: Operand, a2: Operand, equal_nan: bool = False) -> Node:
    """Whether two arrays have the same shape and the same elements."""
    a, b = as_node(a1), as_node(a2)
    if a.ndim != b.ndim:
        return Constant(False)
    same: Node = Constant(True)
    for m, n in zip(a.shape, b.shape, strict=True):
        same = same & (as_node(m) == as_node(n))
    common = list(map(size_min, a.shape, b.shape))
    a, b = (reshaped(x[tuple(map(slice, common))], common) for x in (a, b))
    return same & ((a == b) | (IsNan(a) & IsNan(b)) if equal_nan else a == b).all()


def array_equiv(a1: Operand, a2: Operand) -> Node:
    """Whether two arrays broadcast together, and then have the same elements."""
    a, b = as_node(a1), as_node(a2)
    try:
        return (a == b).all()
    except ShapeError:
        if all(isinstance(size, int) for size in a.shape + b.shape):
            return Constant(False)
        raise


class NamespaceInfo:
    """What `__array_namespace_info__` gives, as the array API standard defines it."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": False, "data-dependent shapes": False, "max dimensions": 32}

    def default_device(self) -> str:
        return "cpu"

    def devices(self) -> list[str]:
        return ["cpu"]

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        check_device(device)
        floats = {"real floating": as_dtype(float), "complex floating": as_dtype(complex)}
        return {**floats, "integral": INDEX, "indexing": INDEX}

    def dtypes(self, *, device: str | None = None, kind: Any = None) -> dict[str, DType]:
        check_device(device)
        return {dtype.name: dtype for dtype in DTYPES if kind is None or isdtype(dtype, kind)}
