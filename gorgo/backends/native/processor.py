"""A processor, as the compiler sees it."""

from __future__ import annotations

import math
from collections.abc import Set

import numpy as np

from gorgo.backends.registry import kernel_for
from gorgo.codegen.formulas import unknown_calls
from gorgo.compiler.blocking import blocked
from gorgo.compiler.layouts import with_turned_operands
from gorgo.compiler.nests import Buffer, Nest
from gorgo.compiler.packing import Packer
from gorgo.compiler.routines import Routine
from gorgo.compiler.steps import Kernel, Launch
from gorgo.graph.node import Node
from gorgo.ops.elementwise import Elementwise
from gorgo_native.target import Target


class Processor:
    """See `gorgo.compiler.devices.Device`."""

    most_buffers = math.inf

    def __init__(self, target: Target) -> None:
        self.vector_bytes = target.vector_bytes
        self._packer = Packer(target.vector_bytes, target.registers)

    def routine(self, node: Node) -> Routine | None:
        routine: Routine | None = kernel_for(node, "native")
        return routine

    def can_express(self, node: Elementwise) -> bool:
        expression, dtype = node.expression(), np.result_type(node.dtype, node.inputs[-1].dtype)
        return expression is not None and not (
            dtype.kind == "c" and unknown_calls(expression, dtype)
        )

    def can_scatter(self, node: Node) -> bool:
        return True

    def arranged(self, nest: Nest) -> list[Nest]:
        return self._packer.packed(nest) if nest.is_product else with_turned_operands(nest)

    def stands_alone(self, nest: Nest) -> bool:
        return False

    def launches(self, kernel: Kernel, private: Set[Buffer]) -> list[Launch]:
        return blocked(kernel, private, self.vector_bytes)
