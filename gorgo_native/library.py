"""The C maths library: which template headers make up a variant, and what they define.

A variant is a (tag, lanes) pair such as ("f32", 16). It has the C type ``f32x16`` and functions
such as ``gg_exp_f32x16``. Code that uses it needs ``-I INCLUDE``, and links against libm.
"""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

INCLUDE: Path = Path(__file__).parent / "include"

_INTEGER = ("lanes.h", "ordered.h", "integers.h")
_REAL = ("lanes.h", "ordered.h", "reals.h")
_COMPLEX = ("lanes.h", "complexes.h", "complex_functions.h")
_COMPLEX_VECTOR = ("complex_lanes.h",)
_NOT_ON_GPUS = ("complex_functions.h",)

# These take most of the time to parse, and most kernels need few of them.
_TRANSCENDENTAL = (
    "exponential.h",
    "logarithm.h",
    "power.h",
    "hyperbolic.h",
    "trigonometric.h",
    "normal.h",
    "gamma.h",
)

# Each template may use the ones before it.
_TEMPLATES: dict[str, tuple[str, ...]] = {
    **{f"{kind}{bits}": _INTEGER for kind in "iu" for bits in (8, 16, 32, 64)},
    "f32": _REAL + _TRANSCENDENTAL,
    "f64": _REAL + _TRANSCENDENTAL,
    "c64": _COMPLEX,
    "c128": _COMPLEX,
}
_WIDEST_BITS = 512

_DEFINITION = re.compile(r"^GG_(?:INLINE|STATIC) \w+ (FN|HELPER)\((\w+)\)", re.MULTILINE)
_MENTION = re.compile(r"\b(FN|HELPER)\((\w+)\)")
_INCLUSION = re.compile(r'^#include "(\w+\.h)"\n', re.MULTILINE)
_ONCE = "#pragma once\n"
_CALL = re.compile(r"\bgg_(\w+)_(f32|f64)x(\d+)\b")


def preamble(
    variants: Iterable[tuple[str, int]], source: str | None = None, gpu: bool = False
) -> str:
    """Return C text that defines the scalar types and each of these variants once.

    Given the `source` that will follow, it leaves out the families of transcendental functions
    that the source never names, so that it compiles sooner.
    """
    calls = set(_CALL.findall(source or ""))
    lines = [f'#include "{"gpu" if gpu else "base"}.h"']
    for tag, lanes in sorted(_with_parts(variants), key=lambda own: (own[0][0] == "c", own)):
        templates = _templates(tag, lanes, gpu)
        if source is not None:
            names = [name for name, *variant in calls if variant == [tag, str(lanes)]]
            templates = _select_templates(templates, names)
        part_bits = int(tag[1:]) // (2 if tag[0] == "c" else 1)
        lines += [
            f"#define GG_TAG {tag}",
            f"#define GG_LANES {lanes}",
            f"#define GG_BITS {part_bits}",
            f"#define GG_KIND '{tag[0]}'",
        ]
        lines += [f'#include "{header}"' for header in ("begin.h", *templates, "end.h")]
    return "\n".join(lines) + "\n"


def _with_parts(variants: Iterable[tuple[str, int]]) -> set[tuple[str, int]]:
    """Some variants, and those in whose terms the complex vectors among them are written."""
    found = set(variants)
    for tag, lanes in [(tag, lanes) for tag, lanes in found if tag[0] == "c" and lanes > 1]:
        _templates(tag, lanes, gpu=False)  # so that an error names the variant that was asked for
        part = f"f{int(tag[1:]) // 2}"
        found |= {(tag, 1), (part, lanes), (part, 2 * lanes)}
    return found


def with_headers(text: str) -> str:
    """Return C text with the library's headers in place of the lines that include them."""
    seen: set[str] = set()

    def contents(match: re.Match[str]) -> str:
        header = _read(match[1])
        if _ONCE in header and match[1] in seen:
            return ""
        seen.add(match[1])
        return _INCLUSION.sub(contents, header.replace(_ONCE, ""))

    return _INCLUSION.sub(contents, text)


@cache
def functions(tag: str, lanes: int, gpu: bool = False) -> frozenset[str]:
    """Return every name for which the variant has a function ``gg_<name>_<tag>x<lanes>``."""
    found = (_scan(header, _DEFINITION) for header in _templates(tag, lanes, gpu))
    return frozenset(name for pairs in found for macro, name in pairs if macro == "FN")


def _select_templates(templates: tuple[str, ...], names: Iterable[str]) -> tuple[str, ...]:
    wanted = {("FN", name) for name in names}
    kept: tuple[str, ...] = ()
    for header in reversed(templates):
        if header not in _TRANSCENDENTAL or wanted & _scan(header, _DEFINITION):
            wanted |= _scan(header, _MENTION)
            kept = (header, *kept)
    return kept


@cache
def _scan(header: str, pattern: re.Pattern[str]) -> frozenset[tuple[str, str]]:
    """Return the (macro, name) pairs that `pattern` finds in a header."""
    return frozenset(pattern.findall(_read(header)))


@cache
def _read(header: str) -> str:
    return (INCLUDE / header).read_text(encoding="utf-8")


def _templates(tag: str, lanes: int, gpu: bool) -> tuple[str, ...]:
    if tag not in _TEMPLATES:
        raise ValueError(f"unknown type tag {tag!r}; the tags are {', '.join(_TEMPLATES)}")
    most = _WIDEST_BITS // int(tag[1:])
    if not 1 <= lanes <= most or lanes & (lanes - 1):
        raise ValueError(f"{tag} cannot have {lanes} lanes; use a power of two up to {most}")
    if tag[0] == "c" and lanes > 1:
        return _COMPLEX_VECTOR
    return tuple(header for header in _TEMPLATES[tag] if not (gpu and header in _NOT_ON_GPUS))
