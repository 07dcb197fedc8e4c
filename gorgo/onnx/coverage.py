"""Which of ONNX's ops can be imported. `python -m gorgo.onnx.coverage` prints the docs' table."""

from __future__ import annotations

from onnx import defs

import gorgo.onnx.converters  # noqa: F401
from gorgo.onnx.registry import CONVERTERS
from gorgo.onnx.schemas import NEWEST_OPSET, definition

INLINED, MISSING = "From ONNX's function body", "Not supported"


def op_table() -> str:
    """A Markdown table of the default domain's ops, by the family of converters that has them."""
    rows: dict[str, list[str]] = {}
    for op in sorted({schema.name for schema in defs.get_all_schemas() if not schema.domain}):
        if op in CONVERTERS:
            family = CONVERTERS[op][0].function.__module__.rpartition(".")[2].capitalize()
        else:
            family = INLINED if definition(op, NEWEST_OPSET).has_body else MISSING
        rows.setdefault(family, []).append(op)
    order = sorted(rows, key=lambda family: (family == MISSING, family == INLINED, family))
    lines = [f"| {family} | {', '.join(rows[family])} |" for family in order]
    return "\n".join(["| Family | Ops |", "|---|---|", *lines])


if __name__ == "__main__":
    print(op_table())
