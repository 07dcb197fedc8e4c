"""The record of a NaN or an infinity coming into being, and the message that explains it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gorgo.graph.dtypes import Array
from gorgo.graph.leaves import Constant, Input, Param
from gorgo.graph.node import Node
from gorgo.ops.elementwise import Elementwise
from gorgo.ops.solver_status import Status, UnlessFailed
from gorgo.ops.views import Broadcast

SHOWN = 12  # elements; a larger operand is summarised


class Fault(NamedTuple):
    """One run of an op, or one leaf, whose result has bad elements."""

    node: Node
    name: str
    operands: Sequence[Array]
    result: Array
    within: tuple[str, ...]  # the loop steps and branches around it, outermost first

    def explain(self, element: int, reached: str) -> str:
        """The message for one element of the result, counted in C order, that reached somewhere."""
        node = self.node
        index = np.unravel_index(element, self.result.shape)
        what = f"{self.result[index]!s}{at_index(index)}"
        stage = "gradient" if node.origin.gradient else "forward"
        if isinstance(node, Input | Param):
            kind = "argument" if isinstance(node, Input) else "Param"
            head = f"the {kind} {self.name!r} already held {what} when the call began"
        elif isinstance(node, Constant):
            head = f"a constant, or an op on constants alone, gave {what} in the {stage} pass"
        elif isinstance(node, UnlessFailed):
            reason = Status(int(self.operands[1][index])).reason
            head = f"{node.solver} failed, since {reason}. So it gave {what}"
        else:
            head = f"{self.name} made {what} in the {stage} pass"
        lines = [f"{head}, and it reached {reached}."]
        operands = () if isinstance(node, UnlessFailed) else self.operands
        for i, (x, value) in enumerate(zip(node.inputs, operands, strict=False)):
            shown = str(value[index]) if isinstance(node, Elementwise) else _summary(value)
            source = x.inputs[0] if isinstance(x, Broadcast) else x
            name = source.name if source.inputs or isinstance(source, Input | Param) else ""
            lines.append(f"operand {i} = {shown}  (of {f'{name} {x.type}'.lstrip()})")
        lines += self.within
        lines.append(f"{'differentiating' if node.origin.gradient else 'at'} {node.origin}")
        if code := node.origin.code:
            lines.append(f"  {code}")
        return "\n  ".join(lines)


def at_index(index: Sequence[int | np.integer]) -> str:
    """Where in an array, or nothing for a scalar."""
    return f" at index {[int(i) for i in index]}" if len(index) else ""


def _summary(value: Array) -> str:
    if value.size <= SHOWN:
        return " ".join(np.array2string(value, separator=", ").split())
    what, values = ("magnitudes", abs(value)) if value.dtype.kind == "c" else ("values", value)
    return f"{what} from {values.min()!s} to {values.max()!s}"
