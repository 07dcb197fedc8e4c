"""The C kernel of cumulative sums and products."""

from __future__ import annotations

from gorgo.backends.registry import kernel
from gorgo.graph.dims import product
from gorgo.loopir.extern_kernel import ExternKernel
from gorgo.ops.cumulative import Cumulative


@kernel(Cumulative, "native")
def _cumulative_kernel(node: Cumulative) -> ExternKernel:
    wide = {"f": "f64", "c": "c128"}.get(node.dtype.kind, "T")  # as the NumPy backend carries it
    step = node.step.format(*(f"x{i}[at]" for i in range(len(node.inputs))))
    length, width = node.shape[node.axis], product(node.shape[node.axis + 1 :])
    if width == 1:
        code = f"""
            {wide} last = {node.start};
            for (i64 at = 0; at < length; at++)
                y0[at] = (T)(last = {step});"""
    else:
        code = f"""
            {wide} *carried = scratch;
            for (i64 j = 0; j < width; j++)
                carried[j] = {node.start};
            for (i64 at = 0; at < length * width;)
                for (i64 j = 0; j < width; j++, at++) {{
                    const {wide} last = carried[j];
                    y0[at] = (T)(carried[j] = {step});
                }}"""
    sizes = {"length": length, "width": width}
    return ExternKernel(code, node.axis, sizes, scratch=16 * width, work=2 * length * width)
