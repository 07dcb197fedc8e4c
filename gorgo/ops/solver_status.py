"""How a solve ended, and the op that turns the result of a failed one into NaN."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gorgo.graph.dtypes import INDEX, DType
from gorgo.graph.node import Composite, Node
from gorgo.ops.elementwise import Elementwise, Where
from gorgo.ops.operands import promote

if TYPE_CHECKING:
    from gorgo.ops.operands import Promotable


class Status(enum.IntEnum):
    """How a solve ended: `SUCCESS`, which is 0, or `MAX_STEPS`, `NOT_FINITE`, `STALLED`,
    `NO_SIGN_CHANGE`, `BAD_TIMES` or `OUTSIDE_BANDS`."""

    SUCCESS = 0
    MAX_STEPS = 1
    NOT_FINITE = 2
    STALLED = 3
    NO_SIGN_CHANGE = 4
    BAD_TIMES = 5
    OUTSIDE_BANDS = 6

    @property
    def reason(self) -> str:
        """What happened, in words."""
        return (
            "it converged",
            "it did not finish within max_steps",
            "its function gave NaN or an infinity",
            "its steps shrank to nothing short of a solution, as they do at a singularity",
            "its function has the same sign at both ends of the bracket",
            "the times do not all rise, or all fall",
            "the Jacobian has elements outside the bands",
        )[self]


class UnlessFailed(Elementwise, Composite):
    """`x`, or NaN where a solver's status is not 0. Its derivatives are NaN there too."""

    numpy: Any = None
    solver: str

    def __init__(self, x: Node, status: Node, solver: str) -> None:
        super().__init__(x, status, solver=solver)

    @classmethod
    def arity(cls) -> int:  # type: ignore[override]
        return 2

    @classmethod
    def dtypes(cls, kinds: Sequence[Promotable]) -> Sequence[DType]:
        return [dtype := promote(kinds[:1]), INDEX, dtype]

    def expand(self) -> Node:
        return Where(self.inputs[1] == 0, self.inputs[0], math.nan)

    def vjp(self, grad: Node) -> tuple[Node, None]:
        return UnlessFailed(grad, self.inputs[1], self.solver), None
