"""Analyses an op's C expression: its calls, its literals, and whether it can be vectorised."""

from __future__ import annotations

import re
from functools import cache

import numpy as np

from gorgo.codegen.writer import tag
from gorgo.graph.dtypes import BOOL, DType
from gorgo_native import library

CALL = re.compile(r"\b([A-Za-z_]\w*)\s*\(")
OPERAND = re.compile(r"\{(\d+)\}")
_NUMBER = re.compile(r"(?<![\w{.])\.?\d(?:[eEpP][-+]|[\w.])*")
_DECIMAL = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_INTEGER_OPERATORS = ("%", "<<", ">>", "&", "|", "^")
_INNERMOST = re.compile(r"([a-z_][a-z_0-9]*)?\(([^()]*)\)")
_PREDICATES = ("isnan", "isinf", "isfinite", "signbit", "iszero")

# An expression is reduced to one letter: T a truth value, V a value, Z the number 0, or W the
# result of integer arithmetic, which may have wrapped in a lane but not in a scalar's `int`.
_COMPARISON = "(T|[VZ]([<>]=?|[=!]=)[VZ]|T[=!]=[TZ])"
_TRUTH = re.compile(f"{_COMPARISON}([&|^]{_COMPARISON})*")
_REAL = re.compile(r"[-+]?[VZ]([-+*/][-+]?[VZ])*")
_INTEGER = re.compile(r"[-+~]?[VZW]([-+*&|^][-+~]?[VZW])*")
# C is a complex value, and V a real one.
_COMPLEX_CALLS = {
    "(C)": "C",
    "mul(C,C)": "C",
    "conj(C)": "C",
    "select(T,C,C)": "C",
    "iszero(C)": "T",
}
_COMPLEX_CALLS |= {"div(C,C)": "C", "real(C)": "V", "imag(C)": "V", "make(V,V)": "C"}


@cache
def unknown_calls(expression: str, dtype: DType) -> tuple[str, ...]:
    """The functions in an op's expression that gorgo's C library lacks for a dtype."""
    known = library.functions(tag(dtype), 1)
    return tuple(name for name in CALL.findall(expression) if name not in known)


def cast_literals(expression: str, cast: str, wide: bool) -> str:
    """Cast each numeric literal in an expression, except where C needs an integer."""

    def change(match: re.Match[str]) -> str:
        before, after = expression[: match.start()].rstrip(), expression[match.end() :].lstrip()
        integer = before.endswith(_INTEGER_OPERATORS) or after.startswith(_INTEGER_OPERATORS)
        stays = not _DECIMAL.fullmatch(match[0]) or (integer and match[0].isdigit() and not wide)
        return match[0] if stays else f"{cast}({match[0]})"

    return _NUMBER.sub(change, expression)


@cache
def specialize(expression: str, dtype: DType, variant: str, wide: bool) -> str:
    """Specialise an expression's literals and library calls for one dtype and vector width."""
    known = library.functions(tag(dtype), 1)
    if wide or dtype.kind == "f":
        cast = f"gg_splat_{variant}" if wide else f"({variant})"
        expression = cast_literals(expression, cast, wide)
    return CALL.sub(
        lambda match: f"gg_{match[1]}_{variant}(" if match[1] in known else match[0], expression
    )


@cache
def is_vectorizable(
    expression: str, operands: tuple[DType, ...], dtype: DType, result: DType
) -> bool:
    """Whether an expression in `dtype` is sure to mean the same on vectors, where true is -1."""
    if dtype.kind == "c":
        return _is_complex_vector(expression, operands, dtype, result)
    if unknown_calls(expression, dtype) or not {*operands, result} <= {dtype, BOOL}:
        return False
    if re.search("[A-Z]", _NUMBER.sub("", expression)):
        return False
    text = _NUMBER.sub(lambda match: _classify_number(match[0], dtype), expression)
    text = OPERAND.sub(lambda match: "T" if operands[int(match[1])] == BOOL else "V", text)
    text, count = "".join(text.split()), 1
    while count:
        text, count = _INNERMOST.subn(lambda match: _classify_call(match[1], match[2], dtype), text)
    return _classify(text, dtype) in ("T" if result == BOOL else "VZW")


def _is_complex_vector(
    expression: str, operands: tuple[DType, ...], dtype: DType, result: DType
) -> bool:
    """Whether an expression has only sums and the functions of complex vectors, rightly typed."""
    letters = {dtype: "C", np.finfo(dtype).dtype: "V", BOOL: "T"}
    text = OPERAND.sub(lambda match: letters.get(operands[int(match[1])], "?"), expression)
    if re.search("[A-Z]", expression):
        return False
    text, count = "".join(text.split()), 1
    while count:
        text = re.sub(r"[-+]?C([-+]C)*", "C", text)
        text, count = _INNERMOST.subn(lambda match: _COMPLEX_CALLS.get(match[0], "?"), text)
    return text == letters.get(result)


def _classify_number(number: str, dtype: DType) -> str:
    if number == "0":
        return "Z"
    if dtype.kind == "f":
        return "V" if _DECIMAL.fullmatch(number) else "?"
    fits = number.isdigit() and int(number) < 2 ** (8 * min(dtype.itemsize, 4) - 1)
    return "V" if fits and dtype != BOOL else "?"


def _classify(text: str, dtype: DType) -> str:
    """Classify an expression that has no parentheses."""
    if text in ("V", "Z"):
        return text
    if _TRUTH.fullmatch(text):
        return "T"
    if dtype.kind == "f":
        return "V" if _REAL.fullmatch(text) else "?"
    return "W" if _INTEGER.fullmatch(text) else "?"


def _classify_call(name: str | None, arguments: str, dtype: DType) -> str:
    letters = "".join(_classify(argument, dtype) for argument in arguments.split(","))
    if name is None:
        return letters if len(letters) == 1 else "?"
    if name == "select":
        return "T" if letters == "TTT" else "V" if re.fullmatch("T[VZW]{2}", letters) else "?"
    if dtype == BOOL or not re.fullmatch("[VZW]+", letters):
        return "?"
    return "T" if name in _PREDICATES else "V"
