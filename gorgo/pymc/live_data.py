"""Keeps a translated graph in step with `pm.Data`.

Whatever depends on data alone is computed once, and enters the graph as a Param. So the graph does
not depend on the values, and a gradient does not pay for that work.
"""

from __future__ import annotations

import copyreg
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.link.basic import Container

from gorgo.errors import GorgoError
from gorgo.graph.dtypes import INDEX
from gorgo.graph.leaves import Input, Param
from gorgo.graph.node import Node
from gorgo.graph.traversal import dependents, replace_nodes, toposort
from gorgo.ops.gather_scatter import CheckSize
from gorgo.ops.views import View
from gorgo.pymc.translator import Translator
from gorgo.vm import compile

STALE = (
    "the model's data have changed in a way that its graph cannot follow, such as in their shape. "
    "Translate the model again"
)


class DataTerms:
    """The `outputs`, with a Param in the place of each largest part that depends on data alone."""

    def __init__(self, translator: Translator, outputs: Sequence[Node]) -> None:
        self._translator, order = translator, toposort(outputs)
        moving = dependents(order, (x for x in order if isinstance(x, Input)))
        of_data = dependents(order, (x for x in order if isinstance(x, Param))) - moving
        terms = []
        for x in [*outputs, *(x for node in order if node in moving for x in node.inputs)]:
            while x in of_data and isinstance(x, View):  # a view costs nothing, and a copy might
                (x,) = x.inputs
            terms += [x] * (x in of_data)
        terms = list(dict.fromkeys(terms))
        self._compute = compile([], terms, backend="numpy")
        self._params = [Param(value) for value in self._compute()]
        self.outputs = replace_nodes(outputs, dict(zip(terms, self._params, strict=True)))
        self._first = {shared: shared.get_value() for shared in translator.frozen}

    def refresh(self) -> bool:
        """Take the data's present values, and say whether the graph holds for them."""
        for shared, param in self._translator.data.items():
            value = shared.get_value(borrow=True)
            if shared in self._first:
                if not _same(value, self._first[shared]):
                    return False
            elif np.shape(value) != param.shape:
                return False
            else:
                param.value = value
        try:
            for param, value in zip(self._params, self._compute(), strict=True):
                param.value = value
        except GorgoError:  # the next of several changes may mend it
            return False
        return True

    def follow(self, position: Input) -> list[Node]:
        """The outputs in a form that follows `pm.set_data`, or else fails when it is called."""
        containers = [shared.container for shared in self._translator.data]
        if not containers:
            return self.outputs
        is_stale = Param(np.zeros((), INDEX))
        flag = weakref.ref(is_stale)

        def changed() -> None:
            if (param := flag()) is not None:
                param.value = int(not self.refresh())

        for container in containers:
            container.__class__ = _WatchedContainer
            watchers = _WATCHERS.setdefault(container, [])
            watchers.append(changed)
            weakref.finalize(is_stale, watchers.remove, changed)
        check = CheckSize(is_stale, "GraphError", STALE).astype(position.dtype)
        return replace_nodes(self.outputs, {position: position + check})


def _same(a: Any, b: Any) -> bool:
    if hasattr(a, "nnz"):
        return bool(a.shape == b.shape and not (a != b).nnz)
    return np.array_equal(a, b, equal_nan=True)


_WATCHERS: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


class _WatchedContainer(Container):  # type: ignore[misc]
    """The store of a shared variable. PyTensor has no other way to hear of a new value."""

    def _set(self, value: Any) -> None:
        Container.__set__(self, value)
        for changed in list(_WATCHERS.get(self, ())):
            changed()

    data = value = property(Container.__get__, _set)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is a plain container, so that a pickled model does not need gorgo."""
        return copyreg._reconstructor, (Container, object, None), vars(self)  # type: ignore[attr-defined]
