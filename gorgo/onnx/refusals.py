"""Collecting all that a model has and gorgo lacks, so that one error can list it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from gorgo.errors import UnsupportedError


class Refusal(NamedTuple):
    """One thing that is not supported, and what would get round it."""

    op: str  # or "input", "output" or "initializer"
    name: str
    reason: str
    constants: tuple[str, ...] = ()  # the inputs whose values would do
    shapes: bool = False  # whether the inputs' sizes might do

    def __str__(self) -> str:
        return f"{self.op} {self.name!r}: {self.reason}"


class Refused(UnsupportedError):
    """A model that cannot be imported. Its message lists `refusals`, grouped by their reason."""

    def __init__(self, refusals: Iterable[Refusal]) -> None:
        self.refusals = list(dict.fromkeys(refusals))
        super().__init__(self.refusals)

    def __str__(self) -> str:
        groups: dict[tuple[str, str], list[str]] = {}
        for refusal in self.refusals:
            groups.setdefault((refusal.op, refusal.reason), []).append(repr(refusal.name))
        lines = [f"  {op} {', '.join(names)}: {why}" for (op, why), names in groups.items()]
        return "\n".join(["this ONNX model cannot be imported:", *lines])
