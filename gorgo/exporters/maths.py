"""The part of the C maths library that some kernels use, as one text."""

from __future__ import annotations

import re
from collections.abc import Iterable

from gorgo_native import library

_COMMENT = r"(?:^/\*(?:(?!\*/)[\s\S])*\*/\n)?"
_FUNCTION = re.compile(
    _COMMENT + r"^GG_(?:INLINE|STATIC) \w+ ((?:FN|HELPER)\(\w+\))"
    r"(?:.*\}|.*\{\n(?:.*\n)*?\})\n\n?",
    re.MULTILINE,
)
_TABLE = re.compile(_COMMENT + r"^GG_TABLE \w+ gg_(\w+)_f\d\d\[\][^;]*;\n\n?", re.MULTILINE)
_MENTION = re.compile(r"\b(?:FN|HELPER)\(\w+\)")
_BORROWED = re.compile(r"\bON_(?:PARTS|SCALARS|HALVES)\((\w+)\)")
_VARIANT = re.compile(r"(?=^#define GG_TAG )", re.MULTILINE)
_SCALAR_TYPE = re.compile(r"^(typedef [\w ]+ [fiuc]\d+);", re.MULTILINE)


def extract_maths(variants: Iterable[tuple[str, int]], code: str) -> str:
    """The types and functions that `code` needs. Scalar types are marked with GG_ANY_TYPE."""
    text = library.with_headers(f'#include "kernel.h"\n{library.preamble(variants, code)}')
    base, *sections = _VARIANT.split(text)
    calls = set(re.findall(r"\bgg_(\w+)_([fiuc]\d+x\d+)\b", code))
    text, borrowed = "", set[str]()
    for section in reversed(sections):  # a complex vector calls functions of earlier variants
        text = (kept := _drop_dead_functions(section, calls, borrowed)) + text
        borrowed.update(_BORROWED.findall(kept))
    text = _TABLE.sub(lambda table: table[0] if f"POLYNOMIAL({table[1]}," in text else "", text)
    return _SCALAR_TYPE.sub(r"\1 GG_ANY_TYPE;", base) + text


def _drop_dead_functions(section: str, calls: set[tuple[str, str]], borrowed: set[str]) -> str:
    """Remove from one variant's text the functions that no call and no macro reaches."""
    own = "x".join(re.findall(r"^#define GG_(?:TAG|LANES) (\w+)", section, re.MULTILINE))
    needed = {f"FN({name})" for name, variant in calls if variant == own}
    needed.update(f"FN({name})" for name in borrowed)
    needed.update(_MENTION.findall(_FUNCTION.sub("", section)))
    for function in reversed(list(_FUNCTION.finditer(section))):  # each uses only earlier ones
        if function[1] in needed:
            needed.update(_MENTION.findall(function[0]))
    return _FUNCTION.sub(lambda function: function[0] if function[1] in needed else "", section)
