"""Operations on the bits of integers and truth values."""

from __future__ import annotations

import numpy as np

from gorgo.ops.elementwise import ZeroGradient

__all__ = [
    "BitwiseAnd",
    "bitwise_and",
    "BitwiseOr",
    "bitwise_or",
    "BitwiseXor",
    "bitwise_xor",
    "Invert",
    "invert",
    "bitwise_not",
    "LeftShift",
    "left_shift",
    "RightShift",
    "right_shift",
]


class BitwiseAnd(ZeroGradient):
    """a & b."""

    numpy = np.bitwise_and
    c = "{0} & {1}"


class BitwiseOr(ZeroGradient):
    """a | b."""

    numpy = np.bitwise_or
    c = "{0} | {1}"


class BitwiseXor(ZeroGradient):
    """a ^ b."""

    numpy = np.bitwise_xor
    c = "{0} ^ {1}"


class Invert(ZeroGradient):
    """~x."""

    numpy = np.invert
    c = {"iu": "~{0}", "b": "{0} == 0"}


class LeftShift(ZeroGradient):
    """a << b."""

    numpy = np.left_shift
    c = "left_shift({0}, {1})"


class RightShift(ZeroGradient):
    """a >> b."""

    numpy = np.right_shift
    c = "right_shift({0}, {1})"


bitwise_and = BitwiseAnd
bitwise_or = BitwiseOr
bitwise_xor = BitwiseXor
invert = bitwise_not = Invert
left_shift = LeftShift
right_shift = RightShift
