"""How badly an op's slope can behave, which tells differentiation where masks can matter."""

from __future__ import annotations

from enum import IntEnum


class Regularity(IntEnum):
    """The classes of slope, from the tamest up. Claiming a higher one is always safe."""

    LINEAR = 0  # piece by piece: the slope is finite whatever the operands are
    POLYNOMIAL = 1  # the slope is finite wherever the result is
    SMOOTH = 2  # the slope is finite at finite operands, and the op may flatten out towards inf
    SINGULAR = 3  # the slope can be infinite or NaN at finite operands, as that of sqrt can
