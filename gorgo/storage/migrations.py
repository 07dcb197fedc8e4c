"""Ops of earlier releases, as today's. `gorgo.pickle_migration` has the modules that moved."""

from __future__ import annotations

from typing import Any

from gorgo.control.custom_ops import CustomVjp
from gorgo.graph.node import Result
from gorgo.graph.origins import OriginScope


def upgrade_custom_gradient(entry: dict[str, Any]) -> dict[str, Any]:
    """A file's `CustomGradient`, which had one result, as the op whose first result that is."""
    (shares,) = entry["attrs"]["body"]["body"]["outputs"]
    attrs = {**entry["attrs"], "count": 1, "variables": len(shares)}
    return {**entry, "op": "CustomVjp", "attrs": attrs}


class CustomGradient:
    """The same op in a pickle. Once it has its state, it turns into that result."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        body = state["body"]
        with OriginScope(state["origin"]):
            op = CustomVjp(*state["inputs"], body=body, count=1, variables=len(body.outputs))
            vars(self).update(vars(Result(op, 0)))
        self.__class__ = Result  # type: ignore[assignment]
