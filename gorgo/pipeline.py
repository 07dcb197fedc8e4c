"""The passes from a tape to launches, in order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gorgo.control.scan import Scan
from gorgo.control.while_loop import While
from gorgo.graph.node import Node
from gorgo.loopir.device import Device
from gorgo.loopir.fuse_kernels import fuse_kernels, private_buffers
from gorgo.loopir.inplace import in_place
from gorgo.loopir.ir import Call, Kernel, Program, Step
from gorgo.loopir.loop_nest import Buffer
from gorgo.loopir.lower import lower_function
from gorgo.loopir.scalar_blocks import outline_scalar_blocks
from gorgo.passes.loop_fission import optimize_scans
from gorgo.rewrite import Rule, apply_rules, simplify
from gorgo.tape import Tape


class Planned(NamedTuple):
    """A tape's plan. Its arguments are the inputs and then the Params."""

    plan: Program
    results: list[Node]  # the graph that it was made from
    copies: list[tuple[Buffer, Buffer]]  # each Param that is not updated in place, and its value


def build_program(tape: Tape, rules: Sequence[Rule], device: Device) -> Planned:
    """The plan of a function, after a backend's own rewrites."""
    results = (simplify if tape.optimize else apply_rules)(tape.results, rules)
    results = outline_scalar_blocks(optimize_scans(results), device) if tape.optimize else results
    arguments = [*tape.inputs, *tape.params.values()]
    place = {node: i for i, node in enumerate(arguments)}
    updates = {i: place[param] for i, param in enumerate(tape.updates, len(tape.outputs))}
    plan = fuse_kernels(lower_function(arguments, results, device), device)
    for step in list(plan.all_steps()):
        if isinstance(step, Call) and isinstance(step.node, Scan | While):
            carries = {i: i for i in range(step.node.carries)}
            step.plans = [in_place(step.plans[0], carries, atomic=False)]
    plan = _launched(in_place(plan, updates, atomic=True), device)
    pairs = [(plan.arguments[old], plan.results[new]) for new, old in updates.items()]
    return Planned(plan, results, [(old, new) for old, new in pairs if old is not new])


def _launched(plan: Program, device: Device) -> Program:
    """The plan with each kernel, in its bodies too, as launches."""
    private = private_buffers(plan)
    steps: list[Step] = []
    for step in plan.steps:
        if isinstance(step, Call):
            step.plans = [_launched(body, device) for body in step.plans]
        steps += device.schedule(step, private) if isinstance(step, Kernel) else [step]
    return Program(plan.arguments, steps, plan.results)
