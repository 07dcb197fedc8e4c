"""Ops that have no converter. They run through their own Python code, or give only their shapes."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.null_type import NullType
from pytensor.graph.utils import MethodNotDefined
from pytensor.scalar import ScalarType
from pytensor.tensor.exceptions import ShapeError as UnknownShapeError
from pytensor.tensor.type import DenseTensorType

import gorgo as gg
from gorgo.errors import UnsupportedError
from gorgo.extend import Op
from gorgo.graph.dtypes import Array
from gorgo.graph.node import Node, Type
from gorgo.graph.origins import current_origin
from gorgo.pymc.translator import DRAW, FOREIGN, Site, constant, converts, is_variable

_LOCK = threading.RLock()  # PyTensor's ops keep state, and expect one caller at a time
_CALLS: weakref.WeakValueDictionary[int, _Call] = weakref.WeakValueDictionary()
_KEYS = itertools.count()


def op_name(op: Any) -> str:
    """What a message calls an op."""
    op = getattr(op, "scalar_op", op)
    function = getattr(op, "_FromFunctionOp__fn", None)
    return str(getattr(function, "__name__", type(op).__name__))


def _is_dense(variable: Any) -> bool:
    return isinstance(variable.type, DenseTensorType | ScalarType)


def _perform(node: Any, arrays: Sequence[Any]) -> list[Any]:
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    # An op may write to its operands, or keep them.
    copies = [
        x[()] if isinstance(own.type, ScalarType) else x.copy() if isinstance(x, np.ndarray) else x
        for x, own in zip(arrays, node.inputs, strict=True)
    ]
    try:
        with _LOCK, np.errstate(all="ignore"):
            node.op.prepare_node(node, None, None, "py")
            node.op.perform(node, copies, storage)
    except (MethodNotDefined, NotImplementedError) as error:
        raise UnsupportedError(
            f"gorgo has no {op_name(node.op)}, and that op has no Python code to run."
        ) from error
    return [
        np.asarray(y, own.type.dtype) if _is_dense(own) else y
        for (y,), own in zip(storage, node.outputs, strict=True)
    ]


def _shapes(site: Site, operands: Sequence[Any]) -> list[Any] | None:
    """The shape of each result by the op's own rule, if it has one. Other objects have None."""
    outputs = site.node.outputs
    stated = [getattr(y.type, "shape", () if _is_dense(y) else None) for y in outputs]
    if all(shape is None or None not in shape for shape in stated):
        return stated
    given = [
        tuple(pt.constant(np.int64(n)) for n in x.shape) if hasattr(x, "shape") else None
        for x in operands
    ]
    try:
        shapes = site.op.infer_shape(site.node, given)
    except (AttributeError, NotImplementedError, UnknownShapeError):
        return None
    return [
        shape
        if shape is None
        else tuple(map(site.integers, site.outer([*map(pt.as_tensor, shape)])))
        for shape in shapes
    ]


@converts(DRAW)
def draw(site: Site, *operands: Any) -> list[Any]:
    reason = (
        f"a random draw, {op_name(site.op)} at {current_origin()}. Its variable may not belong to "
        "the model, or the likelihood may be simulated or taken in minibatches"
    )
    if (shapes := _shapes(site, operands)) is None:
        raise UnsupportedError(f"the model needs {reason}.")
    return [
        shape if shape is None else site.translator.unavailable(shape, y.type.dtype, reason)
        for shape, y in zip(shapes, site.node.outputs, strict=True)
    ]


class _Call:
    """An op on inputs of its own. `operands` has its nodes, and its other objects such as None."""

    def __init__(self, site: Site, operands: Sequence[Any], types: Sequence[Type]) -> None:
        self.site, self.operands, self.types = site, operands, tuple(types)
        inputs = [
            own if own.owner is None and hasattr(own, "data") else own.type()
            for own in site.node.inputs
        ]
        self.node = site.node.clone_with_new_inputs(inputs)
        self.key = next(_KEYS)
        _CALLS[self.key] = self

    def with_others(self, values: Sequence[Any]) -> list[Any]:
        rest = iter(values)
        return [next(rest) if isinstance(x, Node) else x for x in self.operands]


class Foreign(Op):
    """An op of PyTensor, run by its `perform`. Its gradient is the graph that PyTensor gives."""

    has_warned = True
    key: int

    def result_types(self, *operands: Type) -> Sequence[Type]:
        self.__dict__["call"] = call = _CALLS[self.key]  # which it must keep alive
        return call.types

    @staticmethod
    def numpy(*arrays: Array, **attrs: Any) -> Any:
        call = _CALLS[attrs["key"]]
        return tuple(_perform(call.node, call.with_others(arrays)))

    def vjp(self, *grads: Node) -> Any:
        call = _CALLS[self.key]
        node, operands = call.node, call.with_others(self.inputs)
        seeds = {y: y.type() for y in node.outputs if np.dtype(y.type.dtype).kind == "f"}
        moving = [
            own
            for own, x in zip(node.inputs, call.operands, strict=True)
            if isinstance(x, Node) and x.dtype.kind == "f" and is_variable(x)
        ]
        lack = UnsupportedError(
            f"{op_name(node.op)}, at {self.origin}, has no gradient, which the sampler needs. "
            "Give the op one, or use pm.sample with a step method that needs none."
        )
        try:
            slopes = pytensor.grad(
                None,
                moving,
                known_grads=seeds,
                disconnected_inputs="ignore",
                null_gradients="return",
            )
        except (AttributeError, NotImplementedError) as error:
            raise lack from error
        if any(isinstance(slope.type, NullType) for slope in slopes):
            raise lack
        known = dict(zip([*node.inputs, *node.outputs], [*operands, *self.results], strict=True))
        known |= {seeds[y]: g for y, g in zip(node.outputs, grads, strict=True) if y in seeds}
        found = dict(zip(moving, call.site.translator.run(slopes, known), strict=True))
        return tuple(
            gg.broadcast_to(found[own], x.shape).astype(x.dtype) if own in found else None
            for own, x in zip(node.inputs, operands, strict=True)
            if isinstance(x, Node)
        )


def foreign_name(node: Foreign) -> str:
    return op_name(_CALLS[node.key].node.op)


@converts(FOREIGN)
def foreign(site: Site, *operands: Any) -> list[Any]:
    nodes = [x for x in operands if isinstance(x, Node)]
    if not any(map(is_variable, nodes)):
        return [constant(y) for y in _perform(site.node, [*map(site.array, operands)])]
    name, outputs = op_name(site.op), site.node.outputs
    if name in ("Nonzero", "Unique") or not all(map(_is_dense, outputs)):
        raise UnsupportedError(
            f"{name} is applied to a parameter, but gives no dense array of a fixed shape."
        )
    if (shapes := _shapes(site, operands)) is None:  # so try it, at a point that most ops can take
        trial = [
            np.full(x.shape, 0.5, x.dtype)
            if isinstance(x, Node) and is_variable(x)
            else site.array(x)
            for x in operands
        ]
        shapes = [y.shape for y in _perform(site.node, trial)]
    types = [
        Type(tuple(own), np.dtype(y.type.dtype)) for own, y in zip(shapes, outputs, strict=True)
    ]
    call = _Call(site, operands, types)
    return list(Foreign.apply(*nodes, key=call.key))


@converts("_PolyaGammaLogDistFunc")
def polya_gamma(site: Site, x: Node, h: Node, z: Node) -> Any:
    """`z` only tilts the density, so there is a gradient by it, which PyMC's op lacks."""
    if not site.op.get_pdf:
        return NotImplemented
    (untilted,) = foreign(site, x, h, gg.zeros(z.shape))
    return untilted + h * (gg.logaddexp(z / 2, -z / 2) - np.log(2)) - z * z * x / 2
