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
_REAL = (
    "lanes.h",
    "ordered.h",
    "reals.h",
    "exponential.h",
    "logarithm.h",
    "trigonometric.h",
    "normal.h",
    "gamma.h",
)
_COMPLEX = ("lanes.h", "complexes.h")

# Each template may use the ones before it.
_TEMPLATES: dict[str, tuple[str, ...]] = {
    **{f"{kind}{bits}": _INTEGER for kind in "iu" for bits in (8, 16, 32, 64)},
    "f32": _REAL,
    "f64": _REAL,
    "c64": _COMPLEX,
    "c128": _COMPLEX,
}
_WIDEST_BITS = 512
_DEFINITION = re.compile(r"^GG_(?:INLINE|STATIC) \w+ FN\((\w+)\)", re.MULTILINE)


def preamble(variants: Iterable[tuple[str, int]]) -> str:
    """Return C text that defines the scalar types and each of these variants once."""
    lines = ['#include "base.h"']
    for tag, lanes in sorted(set(variants)):
        templates = _templates(tag, lanes)
        part_bits = int(tag[1:]) // (2 if tag[0] == "c" else 1)
        lines += [
            f"#define GG_TAG {tag}",
            f"#define GG_LANES {lanes}",
            f"#define GG_BITS {part_bits}",
            f"#define GG_KIND '{tag[0]}'",
        ]
        lines += [f'#include "{header}"' for header in ("begin.h", *templates, "end.h")]
    return "\n".join(lines) + "\n"


@cache
def functions(tag: str, lanes: int) -> frozenset[str]:
    """Return every name for which the variant has a function ``gg_<name>_<tag>x<lanes>``."""
    return frozenset(name for header in _templates(tag, lanes) for name in _defined_in(header))


@cache
def _defined_in(header: str) -> tuple[str, ...]:
    return tuple(_DEFINITION.findall((INCLUDE / header).read_text(encoding="utf-8")))


def _templates(tag: str, lanes: int) -> tuple[str, ...]:
    if tag not in _TEMPLATES:
        raise ValueError(f"unknown type tag {tag!r}; the tags are {', '.join(_TEMPLATES)}")
    most = 1 if tag[0] == "c" else _WIDEST_BITS // int(tag[1:])
    if not 1 <= lanes <= most or lanes & (lanes - 1):
        raise ValueError(f"{tag} cannot have {lanes} lanes; use a power of two up to {most}")
    return _TEMPLATES[tag]
