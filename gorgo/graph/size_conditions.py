"""What `==` and `!=` give for two sizes that may or may not be equal at a call."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from gorgo.errors import ShapeError
from gorgo.graph.origins import is_internal, user_frame

if TYPE_CHECKING:
    from types import CodeType

    from gorgo.graph.dims import Size

# The code, the instruction and the line at which a user's Python last took a condition's truth.
_DECIDED: ContextVar[tuple[CodeType, int, int] | None] = ContextVar("decided", default=None)


class SizeCondition:
    """A comparison of sizes. In a graph it has its value at the call.

    To Python, its truth is whether the two expressions are the same, which is what tuples of sizes
    and dict keys need. `& | ^ ~` keep both meanings. `gorgo.operators` supplies the arithmetic. It
    is no subclass of int, since floats and arrays would then take it for a constant.
    """

    __slots__ = ("_build", "_operands", "_truth")

    def __init__(self, truth: bool, build: Callable[..., Size], *operands: Any) -> None:
        self._truth, self._build, self._operands = truth, build, operands

    @property
    def indicator(self) -> Size:
        """The size that is 1 where the condition holds, and 0 elsewhere."""
        return self._build(*self._operands)

    def __bool__(self) -> bool:
        if not is_internal(frame := sys._getframe(1)):
            _DECIDED.set((frame.f_code, frame.f_lasti, frame.f_lineno))
        return self._truth

    def __hash__(self) -> int:
        return hash(self._truth)

    def __invert__(self) -> SizeCondition:
        return SizeCondition(not self._truth, operator.sub, 1, self.indicator)

    def combine(self, logic: Callable[[bool, bool], bool], other: object) -> SizeCondition | None:
        """`logic` of this and another condition or truth value; None if `other` is neither."""
        if not isinstance(other, SizeCondition | bool | np.bool_):
            return None
        theirs = other.indicator if isinstance(other, SizeCondition) else int(other)
        truth = logic(self._truth, bool(other))
        return SizeCondition(truth, _from_truth_table, logic, self.indicator, theirs)

    def __index__(self, *_: Any, **__: Any) -> NoReturn:
        raise ShapeError(
            "a comparison of named sizes has no value until the function is called, so Python "
            "cannot count with it. Pass it to gorgo.where or gorgo.cond, or use bool(...) to ask "
            "whether the two sizes are the same expression."
        )

    __array__ = __index__

    def __repr__(self) -> str:
        return f"<{self._truth} as written; at a call, {self.indicator}>"


def check_not_decided(op: str, condition: object) -> None:
    """Refuse a condition if Python settled a comparison of sizes among this call's arguments.

    `n in (0, 1)`, `or`, `not` and `==` on shapes all do, and leave no trace in their result.
    """
    if isinstance(condition, bool | SizeCondition) and (decided := _DECIDED.get()):
        (code, instruction, line), frame = decided, user_frame()
        if code is frame.f_code and instruction < frame.f_lasti and line >= frame.f_lineno:
            _DECIDED.set(None)
            raise ShapeError(
                f"{op}: Python has compared named sizes as expressions, before they have values. "
                "Compare one size at a time, and write & | ~ for and, or, not, as in "
                "(n == 0) | (n == 1)."
            )


def _from_truth_table(logic: Callable[[bool, bool], bool], a: Size, b: Size) -> Size:
    cases = [(p, q) for p in (False, True) for q in (False, True) if logic(p, q)]
    return sum((a if p else 1 - a) * (b if q else 1 - b) for p, q in cases)
