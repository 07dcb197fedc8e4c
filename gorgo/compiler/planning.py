"""The passes from a graph to launches, in order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gorgo.compiler.aliasing import in_place
from gorgo.compiler.blocking import blocked
from gorgo.compiler.fusion import fused
from gorgo.compiler.lowering import Device, lowered
from gorgo.compiler.steps import Call, Plan
from gorgo.control.repeating import While
from gorgo.control.scanning import Scan
from gorgo.graph.node import Node


def planned(
    arguments: Sequence[Node], outputs: Sequence[Node], updates: Mapping[int, int], device: Device
) -> Plan:
    """The plan of a function. `updates` maps outputs to the arguments that they will replace."""
    plan = fused(lowered(arguments, outputs, device))
    for step in list(plan.all_steps()):
        if isinstance(step, Call) and isinstance(step.node, Scan | While):
            carries = {i: i for i in range(step.node.carries)}
            step.plans = [in_place(step.plans[0], carries, atomic=False)]
    return blocked(in_place(plan, updates, atomic=True), device.vector_bytes)
