"""What `==` and `!=` give for two sizes that may or may not be equal at a call."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from gorgo.errors import ShapeError

if TYPE_CHECKING:
    from gorgo.graph.dims import Size


class SizeCondition:
    """A comparison of sizes. In a graph it has its value at the call.

    To Python, its truth is whether the two expressions are the same, which is what tuples of sizes
    and dict keys need. `& | ^ ~` keep both meanings. `gorgo.binding` supplies the arithmetic. It is
    no subclass of int, since floats and arrays would then take it for a constant.
    """

    __slots__ = ("_build", "_operands", "_truth")

    def __init__(self, truth: bool, build: Callable[..., Size], *operands: Any) -> None:
        self._truth, self._build, self._operands = truth, build, operands

    @property
    def indicator(self) -> Size:
        """The size that is 1 where the condition holds, and 0 elsewhere."""
        return self._build(*self._operands)

    def __bool__(self) -> bool:
        return self._truth

    def __hash__(self) -> int:
        return hash(self._truth)

    def __invert__(self) -> SizeCondition:
        return SizeCondition(not self._truth, operator.sub, 1, self.indicator)

    def combined(self, logic: Callable[[bool, bool], bool], other: object) -> SizeCondition | None:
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


def _from_truth_table(logic: Callable[[bool, bool], bool], a: Size, b: Size) -> Size:
    cases = [(p, q) for p in (False, True) for q in (False, True) if logic(p, q)]
    return sum((a if p else 1 - a) * (b if q else 1 - b) for p, q in cases)
