"""Converters for the ops that hold a graph or another op: batches, calls, branches and loops."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pytensor.tensor as pt

import gorgo as gg
from gorgo.errors import UnsupportedError
from gorgo.graph.node import Node
from gorgo.ops.views import reshaped, stretched
from gorgo.pymc.translator import Site, class_names, converts, fixed_value

ODE_TOLERANCE = 1.49012e-8  # that of SciPy's odeint, which PyMC calls


@converts("Blockwise")
def blockwise(site: Site, *operands: Node) -> Any:
    """`vmap` over those operands that are not the same for every item."""
    core = site.op.core_op
    if class_names(core)[:1] == ["Dot"] and site.op.signature == "(m,k),(k,n)->(m,n)":
        return gg.matmul(*(x.astype(site.dtype) for x in operands))
    rank = site.op.batch_ndim(site.node)
    batch = gg.broadcast_shapes(*(x.shape[:rank] for x in operands))
    inputs = [pt.tensor(dtype=x.dtype.name, shape=x.shape[rank:]) for x in operands]
    outputs = core.make_node(*inputs).outputs
    shared = {
        i: reshaped(x, x.shape[rank:])
        for i, x in enumerate(operands)
        if math.prod(x.shape[:rank]) == 1
    }
    mapped = {
        i: reshaped(stretched(x, batch + x.shape[rank:]), (math.prod(batch), *x.shape[rank:]))
        for i, x in enumerate(operands)
        if i not in shared
    }

    def item(own: dict[int, Node]) -> list[Node]:
        return site.inner(inputs, [(shared | own)[i] for i in range(len(inputs))], outputs)

    if not mapped:
        return [reshaped(y, batch + y.shape) for y in item({})]
    return [reshaped(y, batch + y.shape[1:]) for y in gg.vmap(item)(mapped)]


@converts("OpFromGraph")
def call(site: Site, *operands: Any) -> list[Any]:
    return site.inner(site.op.inner_inputs, operands, site.op.inner_outputs)


@converts("IfElse")
def branch(site: Site, condition: Node, *sides: Any) -> list[Any]:
    first, second = sides[: site.op.n_outs], sides[site.op.n_outs :]
    if (value := fixed_value(condition)) is not None:
        return site.outer(first if value else second)
    return list(gg.cond(condition != 0, lambda: site.outer(first), lambda: site.outer(second)))


@converts("Scan")
def scan(site: Site, *operands: Any) -> Any:
    """Each recurrent output carries a window of its last values, as long as its oldest tap."""
    op, info, given = site.op, site.op.info, list(operands)
    if info.as_while:
        raise UnsupportedError(
            "a scan with `until` gives arrays whose length depends on a parameter. Run a fixed "
            "number of steps, and hold the state with pt.switch."
        )
    if info.n_mit_mot:  # only the gradient of a scan has these
        return NotImplemented
    steps, taps = site.integers(given[0]), [*info.mit_sot_in_slices, *info.sit_sot_in_slices]
    buffers = [*op.outer_mitsot(given), *op.outer_sitsot(given)]
    starts = [buffer[: -min(own)] for buffer, own in zip(buffers, taps, strict=True)]

    def step(carry: Any, items: list[Node]) -> Any:
        windows, states = carry
        past = [window[tap] for window, own in zip(windows, taps, strict=True) for tap in own]
        values = [*(items or ()), *past, *states, *op.outer_non_seqs(given)]
        found = site.inner(op.inner_inputs, values, op.inner_outputs)
        new = [*op.inner_mitsot_outs(found), *op.inner_sitsot_outs(found)]
        new = [y.astype(window.dtype) for y, window in zip(new, windows, strict=True)]
        windows = [
            gg.concatenate([window[1:], y[None]]) if len(window) > 1 else y[None]
            for window, y in zip(windows, new, strict=True)
        ]
        states = list(op.inner_untraced_sit_sot_outs(found))
        return (windows, states), (new, list(op.inner_nitsot_outs(found)))

    sequences = [x[:steps] for x in op.outer_seqs(given)] or None
    first = starts, list(op.outer_untraced_sit_sot(given))
    (_, states), (histories, mapped) = gg.scan(step, first, sequences, steps)
    whole = [
        gg.concatenate([start, history, buffer[len(start) + steps :]])[-len(buffer) :]
        for start, history, buffer in zip(starts, histories, buffers, strict=True)
    ]
    return [*whole, *mapped, *states]


@converts("DifferentialEquation")
def differential_equation(site: Site, start: Node, parameters: Node) -> list[Node]:
    op = site.op
    inputs = pt.vector(shape=(op.n_states,)), pt.scalar(), pt.vector(shape=(op.n_theta,))
    given = op.func(*inputs)
    slope = pt.stack(list(given)) if isinstance(given, list | tuple) else pt.as_tensor(given)

    def fn(t: Node, y: Node) -> Node:
        return gg.reshape(site.inner(inputs, (y, t, parameters), [slope])[0], y.shape)

    times = np.array([op.t0, *op.times], float)
    states = gg.solvers.odeint(fn, start, times, rtol=ODE_TOLERANCE, atol=ODE_TOLERANCE)[1:]
    reason = "the sensitivities of a DifferentialEquation, which gorgo does not give"
    return [states, site.translator.unavailable((*states.shape, op.n_p), site.dtype, reason)]
