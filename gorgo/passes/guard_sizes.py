"""Size checks for branches, whose requirements hold only if they are taken."""

from __future__ import annotations

from collections.abc import Sequence

from gorgo.graph.function import HigherOrderOp, map_ops
from gorgo.graph.leaves import SizeValue
from gorgo.graph.node import Node
from gorgo.graph.requirements import RequirementsOf, collect_requirements
from gorgo.ops.gather_scatter import CheckSize


def guard_sizes(outputs: Sequence[Node], of: RequirementsOf) -> list[Node]:
    """The outputs, with each condition failing if it picks a branch that the sizes do not fit."""

    def guard(old: HigherOrderOp, op: HigherOrderOp) -> Node | None:
        if not op.conditional:
            return None
        condition = checked = op.inputs[0]
        for body, taken in zip(old.bodies, (True, False), strict=True):
            for margin, error, message in collect_requirements(body.nodes, of):
                fails = (condition == taken) & (SizeValue(margin) < 0)
                text = f"{message}, in a branch that was taken"
                checked = checked & (CheckSize(fails.astype("int64"), error.__name__, text) == 0)
        return op.with_inputs([checked, *op.inputs[1:]])

    return map_ops(outputs, guard)
