"""Reading an op's C expression: what it calls, its numbers, and whether it can run on vectors."""

from __future__ import annotations

import re
from functools import cache

from gorgo.codegen.writer import tag
from gorgo.graph.dtypes import BOOL, DType
from gorgo_native import library

CALL = re.compile(r"\b([A-Za-z_]\w*)\s*\(")
OPERAND = re.compile(r"\{(\d+)\}")
_NUMBER = re.compile(r"(?<![\w{.])\.?\d(?:[eEpP][-+]|[\w.])*")
_DECIMAL = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WHOLE_OPERATORS = ("%", "<<", ">>", "&", "|", "^")
_INNERMOST = re.compile(r"([a-z_][a-z_0-9]*)?\(([^()]*)\)")
_TESTS = ("isnan", "isinf", "isfinite", "signbit")

# An expression is reduced to one letter: T a truth value, V a value, Z the number 0, or W the
# result of integer arithmetic, which may have wrapped in a lane but not in a scalar's `int`.
_COMPARISON = "(T|[VZ]([<>]=?|[=!]=)[VZ]|T[=!]=[TZ])"
_TRUTH = re.compile(f"{_COMPARISON}([&|^]{_COMPARISON})*")
_REAL = re.compile(r"[-+]?[VZ]([-+*/][-+]?[VZ])*")
_WHOLE = re.compile(r"[-+~]?[VZW]([-+*&|^][-+~]?[VZW])*")


@cache
def unknown_calls(expression: str, dtype: DType) -> tuple[str, ...]:
    """The functions in an op's expression that gorgo's C library lacks for a dtype."""
    known = library.functions(tag(dtype), 1)
    return tuple(name for name in CALL.findall(expression) if name not in known)


def with_numbers_cast(expression: str, cast: str, wide: bool) -> str:
    """The expression with a cast on each plain number, unless C needs an integer there."""

    def change(match: re.Match[str]) -> str:
        before, after = expression[: match.start()].rstrip(), expression[match.end() :].lstrip()
        whole = before.endswith(_WHOLE_OPERATORS) or after.startswith(_WHOLE_OPERATORS)
        stays = not _DECIMAL.fullmatch(match[0]) or (whole and match[0].isdigit() and not wide)
        return match[0] if stays else f"{cast}({match[0]})"

    return _NUMBER.sub(change, expression)


@cache
def specialize(expression: str, dtype: DType, variant: str, wide: bool) -> str:
    """The expression with the numbers and the library's functions of one variant of a dtype."""
    known = library.functions(tag(dtype), 1)
    if wide or dtype.kind == "f":
        cast = f"gg_splat_{variant}" if wide else f"({variant})"
        expression = with_numbers_cast(expression, cast, wide)
    return CALL.sub(
        lambda match: f"gg_{match[1]}_{variant}(" if match[1] in known else match[0], expression
    )


@cache
def works_in_lanes(
    expression: str, operands: tuple[DType, ...], dtype: DType, result: DType
) -> bool:
    """Whether an expression in `dtype` surely means the same for vectors, where true is -1."""
    if unknown_calls(expression, dtype) or not {*operands, result} <= {dtype, BOOL}:
        return False
    if re.search("[A-Z]", _NUMBER.sub("", expression)):
        return False
    text = _NUMBER.sub(lambda match: _number_letter(match[0], dtype), expression)
    text = OPERAND.sub(lambda match: "T" if operands[int(match[1])] == BOOL else "V", text)
    text, count = "".join(text.split()), 1
    while count:
        text, count = _INNERMOST.subn(lambda match: _call_letter(match[1], match[2], dtype), text)
    return _letter(text, dtype) in ("T" if result == BOOL else "VZW")


def _number_letter(number: str, dtype: DType) -> str:
    if number == "0":
        return "Z"
    if dtype.kind == "f":
        return "V" if _DECIMAL.fullmatch(number) else "?"
    fits = number.isdigit() and int(number) < 2 ** (8 * min(dtype.itemsize, 4) - 1)
    return "V" if fits and dtype != BOOL else "?"


def _letter(text: str, dtype: DType) -> str:
    """What an expression without brackets is."""
    if text in ("V", "Z"):
        return text
    if _TRUTH.fullmatch(text):
        return "T"
    if dtype.kind == "f":
        return "V" if _REAL.fullmatch(text) else "?"
    return "W" if _WHOLE.fullmatch(text) else "?"


def _call_letter(name: str | None, arguments: str, dtype: DType) -> str:
    letters = "".join(_letter(argument, dtype) for argument in arguments.split(","))
    if name is None:
        return letters if len(letters) == 1 else "?"
    if name == "select":
        return "T" if letters == "TTT" else "V" if re.fullmatch("T[VZW]{2}", letters) else "?"
    if dtype == BOOL or not re.fullmatch("[VZW]+", letters):
        return "?"
    return "T" if name in _TESTS else "V"
