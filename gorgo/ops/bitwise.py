"""Operations on the bits of integers and truth values."""

from __future__ import annotations

import numpy as np

from gorgo.ops.elementwise import Flat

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


class BitwiseAnd(Flat):
    """a & b."""

    numpy = np.bitwise_and
    c = "{0} & {1}"


class BitwiseOr(Flat):
    """a | b."""

    numpy = np.bitwise_or
    c = "{0} | {1}"


class BitwiseXor(Flat):
    """a ^ b."""

    numpy = np.bitwise_xor
    c = "{0} ^ {1}"


class Invert(Flat):
    """~x."""

    numpy = np.invert
    c = {"iu": "~{0}", "b": "{0} == 0"}


class LeftShift(Flat):
    """a << b."""

    numpy = np.left_shift
    c = "left_shift({0}, {1})"


class RightShift(Flat):
    """a >> b."""

    numpy = np.right_shift
    c = "right_shift({0}, {1})"


bitwise_and = BitwiseAnd
bitwise_or = BitwiseOr
bitwise_xor = BitwiseXor
invert = bitwise_not = Invert
left_shift = LeftShift
right_shift = RightShift
