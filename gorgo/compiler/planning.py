"""The passes from a tape to launches, in order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gorgo.compiler.aliasing import in_place
from gorgo.compiler.devices import Device
from gorgo.compiler.fusion import fused, private_buffers
from gorgo.compiler.lowering import lowered
from gorgo.compiler.nests import Buffer
from gorgo.compiler.steps import Call, Kernel, Plan, Step
from gorgo.compiler.tape import Tape
from gorgo.control.hoisting import relieved
from gorgo.control.repeating import While
from gorgo.control.scanning import Scan
from gorgo.graph.node import Node
from gorgo.rewrite import Rule, rewritten, simplified


class Planned(NamedTuple):
    """A tape's plan. Its arguments are the inputs and then the Params."""

    plan: Plan
    results: list[Node]  # the graph that it was made from
    copies: list[tuple[Buffer, Buffer]]  # each Param that is not updated in place, and its value


def planned(tape: Tape, rules: Sequence[Rule], device: Device) -> Planned:
    """The plan of a function, after a backend's own rewrites."""
    results = (simplified if tape.optimize else rewritten)(tape.results, rules)
    results = relieved(results) if tape.optimize else results
    arguments = [*tape.inputs, *tape.params.values()]
    place = {node: i for i, node in enumerate(arguments)}
    updates = {i: place[param] for i, param in enumerate(tape.updates, len(tape.outputs))}
    plan = fused(lowered(arguments, results, device), device)
    for step in list(plan.all_steps()):
        if isinstance(step, Call) and isinstance(step.node, Scan | While):
            carries = {i: i for i in range(step.node.carries)}
            step.plans = [in_place(step.plans[0], carries, atomic=False)]
    plan = _launched(in_place(plan, updates, atomic=True), device)
    pairs = [(plan.arguments[old], plan.results[new]) for new, old in updates.items()]
    return Planned(plan, results, [(old, new) for old, new in pairs if old is not new])


def _launched(plan: Plan, device: Device) -> Plan:
    """The plan with each kernel, in its bodies too, as launches."""
    private = private_buffers(plan)
    steps: list[Step] = []
    for step in plan.steps:
        if isinstance(step, Call):
            step.plans = [_launched(body, device) for body in step.plans]
        steps += device.launches(step, private) if isinstance(step, Kernel) else [step]
    return Plan(plan.arguments, steps, plan.results)
