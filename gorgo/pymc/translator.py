"""Walks a PyTensor graph, and gives each op to its converter.

Every shape is a number. An op whose operands are all constants is computed at once, so that the
arithmetic on shapes, of which PyTensor has much, leaves nothing behind.
"""

from __future__ import annotations

import os
import sys
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant as Literal
from pytensor.tensor.random.type import RandomType

from gorgo.backends.numpy import Interpreter
from gorgo.errors import GorgoError, UnsupportedError
from gorgo.graph.dtypes import Array
from gorgo.graph.leaves import Argument, Constant, Input, Param
from gorgo.graph.node import Node
from gorgo.graph.origins import Origin, OriginScope, current_origin
from gorgo.graph.traversal import toposort
from gorgo.ops.views import stretched, unstretched

Variable = Any  # of PyTensor
Converter = TypeVar("Converter", bound=Callable[..., Any])
LIBRARIES = ("pytensor", "pymc")
DRAW, FOREIGN = "<draw>", "<foreign>"  # the keys of the converters for ops that are not listed
_CONVERTERS: dict[str, Callable[..., Any]] = {}
_EAGER_OPERANDS = {"IfElse": 1}  # the rest reach the converter as PyTensor's variables


def converts(*names: str) -> Callable[[Converter], Converter]:
    """Register `convert(site, *operands)` for some of PyTensor's or PyMC's classes, by name.

    It gives a node, or a list with one for each result, or else NotImplemented.
    """

    def register(convert: Converter) -> Converter:
        _CONVERTERS.update(dict.fromkeys(names, convert))
        return convert

    return register


def class_names(op: Any) -> list[str]:
    """An op's classes, nearest first. A user's own has none, unless a graph defines it."""
    own = [kind for kind in type(op).__mro__ if kind.__module__.split(".")[0] in LIBRARIES]
    names = [kind.__name__ for kind in own]
    return names if type(op) in own else [name for name in names if name == "OpFromGraph"]


def fixed_value(x: Any) -> Array | None:
    """The elements of a constant, without their repeats along a broadcast."""
    while isinstance(x, Node) and not isinstance(x, Constant):
        source = unstretched(x) if len(x.inputs) == 1 else x
        if source is x and not (type(x).__name__ == "Reshape" and x.size == 1):
            return None
        x = x.inputs[0]
    return x.value if isinstance(x, Constant) else None


def constant(value: Any) -> Any:
    """A node for an array. Other objects, such as sparse matrices and None, stay as they are."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = np.asarray(value, "float32" if value.dtype == "float16" else None)
    if array.size > 1 and (array == array.flat[0]).all():
        return stretched(Constant(array.flat[0]), array.shape)
    return Constant(array)


def evaluate(nodes: Sequence[Node]) -> list[Array]:
    """The values of nodes that need no input."""
    with np.errstate(all="ignore"):
        return Interpreter([], nodes)([], {})


def is_variable(x: Node) -> bool:
    """Whether a node depends on a parameter, or on the step of a loop."""
    return any(isinstance(node, Input | Argument) for node in toposort([x]))


def _origin(variable: Variable) -> Origin:
    """The user's line that made a variable, if PyTensor recorded it."""
    folders = tuple(
        os.path.dirname(sys.modules[name].__file__ or "") + os.sep for name in LIBRARIES
    )
    folders += (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(os.__file__))
    for stack in getattr(variable.tag, "trace", ()):
        for file, line, *_ in reversed(stack):
            if not file.startswith(folders):
                return Origin(file, line)
    return current_origin()


class Translator:
    """The state of one translation.

    `data` has a Param for each shared variable. Those in `frozen` gave a shape or the like, so the
    graph holds only for their present values. `missing` has an Input in the place of each result
    whose shape alone is known, and the reason.
    """

    def __init__(self, check_bounds: bool = True, lengths: Iterable[Variable] = ()) -> None:
        self.check_bounds, self._lengths = check_bounds, set(lengths)
        self.data: dict[Variable, Any] = {}
        self.frozen: set[Any] = set()
        self.missing: dict[Node, str] = {}

    def run(self, outputs: Sequence[Variable], known: MutableMapping[Variable, Any]) -> list[Any]:
        """The values of some variables, given those of others. It adds to `known`."""
        stack = list(outputs)[::-1]
        while stack:
            if (variable := stack[-1]) in known:
                stack.pop()
            elif (node := variable.owner) is None:
                known[variable] = self._leaf(variable)
            else:
                eager = node.inputs[: _EAGER_OPERANDS.get(type(node.op).__name__)]
                if waiting := [x for x in eager if x not in known]:
                    stack += waiting[::-1]
                    continue
                operands = [*(known[x] for x in eager), *node.inputs[len(eager) :]]
                with OriginScope(origin := _origin(variable)):
                    try:
                        results = Site(self, node, known).convert(operands)
                    except GorgoError as error:
                        if str(origin) not in str(error):
                            error.args = (f"{error} (In {node.op}, at {origin}.)",)
                        raise
                known.update(zip(node.outputs, results, strict=True))
        return [known[y] for y in outputs]

    def _leaf(self, variable: Variable) -> Any:
        if isinstance(variable, Literal):
            return constant(variable.data)
        if isinstance(variable.type, RandomType):
            return None
        if not isinstance(variable, SharedVariable):
            raise UnsupportedError(f"the model uses {variable}, which has no value.")
        if variable not in self.data:
            value = variable.get_value()
            if isinstance(value, np.ndarray | np.generic) and variable not in self._lengths:
                self.data[variable] = Param(value)
            else:
                self.data[variable] = constant(value)
                self.frozen.add(variable)
        return self.data[variable]

    def static(self, x: Any) -> Any:
        """The array that a node stands for, which must not depend on a parameter."""
        if not isinstance(x, Node):
            return x
        if isinstance(x, Constant):
            return x.value
        if is_variable(x):
            raise UnsupportedError(
                "a shape, a mask or the bound of a slice depends on a parameter. Keep the shape "
                "fixed, and choose elements with pt.switch."
            )
        used = set(toposort([x]))
        self.frozen.update(
            own for own, param in self.data.items() if isinstance(param, Param) and param in used
        )
        return evaluate([x])[0]

    def unavailable(self, shape: Sequence[int], dtype: str, reason: str) -> Node:
        """A stand-in for a result that cannot be computed. Its shape may still be of use."""
        self.missing[node := Input(f"missing{len(self.missing)}", tuple(shape), dtype)] = reason
        return node


@dataclass(frozen=True)
class Site:
    """One application of an op, as its converter sees it."""

    translator: Translator
    node: Any
    known: Mapping[Variable, Any]

    @property
    def op(self) -> Any:
        return self.node.op

    @property
    def dtype(self) -> str:
        return _dtype(self.node.outputs[0])

    def array(self, x: Any) -> Any:
        """The value of an operand that must be known now."""
        return self.translator.static(x)

    def integers(self, x: Any) -> Any:
        """The same as a Python integer, or a list of them."""
        return np.asarray(self.array(x), int).tolist()

    def inner(self, inputs: Iterable[Variable], values: Iterable[Any], outputs: Any) -> list[Any]:
        """The outputs of an inner graph."""
        return self.translator.run(outputs, dict(zip(inputs, values, strict=True)))

    def outer(self, variables: Sequence[Variable]) -> list[Any]:
        """Variables of the op's own graph. Nodes that this makes are not shared with later ops."""
        return self.translator.run(variables, ChainMap({}, self.known))  # type: ignore[arg-type]

    def convert(self, operands: Sequence[Any]) -> list[Any]:
        """The op's results, in the dtypes that PyTensor gives them."""
        is_draw = any(isinstance(x.type, RandomType) for x in self.node.inputs)
        names = [DRAW] if is_draw else class_names(self.op)
        convert = next((_CONVERTERS[name] for name in names if name in _CONVERTERS), None)
        found = convert(self, *operands) if convert else NotImplemented
        if found is NotImplemented:
            found = _CONVERTERS[FOREIGN](self, *operands)
        pairs = zip(found if isinstance(found, list) else [found], self.node.outputs, strict=True)
        results = [y.astype(_dtype(own)) if isinstance(y, Node) else y for y, own in pairs]
        if is_draw or any(fixed_value(x) is None for x in operands if x is not None):
            return results
        return [
            constant(evaluate([y])[0]) if isinstance(y, Node) and fixed_value(y) is None else y
            for y in results
        ]


def _dtype(variable: Variable) -> str:
    return "float32" if variable.type.dtype == "float16" else str(variable.type.dtype)
