"""Which of ONNX's ops can be imported. `python -m gorgo.onnx.coverage` prints the docs' table."""

from __future__ import annotations

from onnx import defs

import gorgo.onnx.converters  # noqa: F401
from gorgo.onnx.registry import CONVERTERS
from gorgo.onnx.schemas import NEWEST, definition

INLINED, MISSING = "From ONNX's function body", "Not supported"


def op_table() -> str:
    """A Markdown table of the ops of both domains, by the family of converters that has them."""
    rows: dict[str, list[str]] = {}
    known = {(own.domain, own.name) for own in defs.get_all_schemas() if own.domain in NEWEST}
    for domain, op in sorted(known):
        if entries := CONVERTERS.get(f"{domain}.{op}".lstrip(".")):
            family = entries[0].function.__module__.rpartition(".")[2].capitalize()
        else:
            family = INLINED if definition(op, NEWEST[domain], domain).has_body else MISSING
        family += f" ({domain})" if domain else ""
        rows.setdefault(family, []).append(op)
    order = sorted(rows, key=lambda family: (MISSING in family, family == INLINED, family))
    lines = [f"| {family} | {', '.join(rows[family])} |" for family in order]
    return "\n".join(["| Family | Ops |", "|---|---|", *lines])


if __name__ == "__main__":
    print(op_table())
