"""ONNX's standard backend interface, through which its conformance suite runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from gorgo.errors import ArgumentError, BackendError, IndexingError, ShapeError
from gorgo.graph.dtypes import Array, as_array
from gorgo.graph.signature import Signature
from gorgo.onnx.model import load
from gorgo.onnx.protobuf import read_model
from gorgo.onnx.refusals import Refused
from gorgo.tape import lower
from gorgo.vm import VM

MAX_CACHED = 16  # compiled functions cached per model, each for other shapes or axes


class Prepared(base.BackendRep):
    """A model that is ready to run. Inputs that are shapes or settings are fixed at each call."""

    def __init__(self, model: Any, options: Mapping[str, Any]) -> None:
        proto, path = read_model(model)
        self._model, self._options = path or proto, options
        stored = {t.name for t in proto.graph.initializer}
        stored |= {t.values.name for t in proto.graph.sparse_initializer}
        self._names = [x.name for x in proto.graph.input if x.name not in stored]
        self._optional = [x.name for x in proto.graph.input if x.name in stored]
        self._outputs = base.namedtupledict("Outputs", [y.name for y in proto.graph.output])
        self.fixed: set[str] = set()  # the inputs whose values are compiled in
        self.sized = False  # whether the inputs' sizes are
        self._functions: dict[object, tuple[Signature, VM]] = {}
        try:
            self._get_function({})
        except Refused as error:
            self._specialize(error)

    def _specialize(self, error: Refused) -> None:
        """Make static the inputs that the refusals name, or raise them if that cannot help."""
        wanted = {name for refusal in error.refusals for name in refusal.constants} - self.fixed
        if not all(refusal.constants or refusal.shapes for refusal in error.refusals):
            raise error
        if not wanted and self.sized:
            raise error
        self.fixed |= wanted
        self.sized |= not wanted

    def _get_function(self, arrays: Mapping[str, Array]) -> tuple[Signature, VM]:
        constants = {k: a for k, a in arrays.items() if k in self.fixed or k in self._optional}
        shapes = {k: a.shape for k, a in arrays.items() if self.sized}
        key = (*((k, a.shape, a.dtype, a.tobytes()) for k, a in constants.items()), *shapes.items())
        if key not in self._functions:
            model = load(self._model, constants=constants, shapes=shapes)
            if len(self._functions) == MAX_CACHED:
                del self._functions[next(iter(self._functions))]
            options = dict(self._options)
            tape = lower(model.inputs, model.outputs, optimize=options.pop("optimize", True))
            self._functions[key] = tape.signature, VM(tape, **options)
        return self._functions[key]

    def _by_name(self, inputs: Any) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) != len(self._names):
                raise ArgumentError(f"the model takes {self._names}, but is given {len(listed)}.")
            inputs = dict(zip(self._names, listed, strict=True))
        if not set(self._names) <= set(inputs) <= {*self._names, *self._optional}:
            raise ArgumentError(f"the model takes {self._names}, but is given {list(inputs)}.")
        return {name: as_array(value, f"the input {name!r}") for name, value in inputs.items()}

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name, for a list or a dict of arrays."""
        arrays = self._by_name(inputs)
        while True:
            try:
                signature, function = self._get_function(arrays)
            except Refused as error:
                self._specialize(error)
                continue
            arguments = [arrays[x.name] for x in signature.inputs]
            if self.sized or _shapes_fit(signature, arguments):
                return self._outputs(*map(np.asarray, function(*arguments)))
            self.sized = True  # ONNX lets a named size stretch where it is 1, and gorgo does not


def _shapes_fit(signature: Signature, arguments: Sequence[Array]) -> bool:
    try:
        signature.sizes(arguments)
    except (ShapeError, IndexingError):
        return False
    return True


class Backend(base.Backend):
    """`Backend.prepare(model).run(inputs)`, as `onnx.backend.base.Backend` defines it."""

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **options: Any) -> Prepared:
        """Import a model. `backend`, `optimize`, `threads` and `check_finite` go to `compile`."""
        if not cls.supports_device(device):
            raise BackendError(f"Backend runs on the device 'CPU', not on {device!r}.")
        taken = ("backend", "optimize", "threads", "check_finite")  # test runners add tolerances
        return Prepared(model, {key: options[key] for key in taken if key in options})

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Run one node, in the opset `opset_version` or else in the newest."""
        helper = onnx.helper
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        version: Any = options.get("opset_version", onnx.defs.onnx_opset_version())
        model = helper.make_model(
            helper.make_graph([node], node.op_type, declared, outputs),
            opset_imports=[helper.make_opsetid("", version)],
        )
        return cls.prepare(model, device, **options).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.split(":")[0] == "CPU"
