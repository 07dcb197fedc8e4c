"""Names in C. No text from a user or a file reaches the code unless it has passed through here."""

from __future__ import annotations

import ctypes
import ctypes.util
import re
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import quote

from gorgo.errors import GraphError

_WORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await
    co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    contract_assert decltype default delete do double dynamic_cast else enum explicit export extern
    false float for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr
    operator or or_eq private protected public register reinterpret_cast requires restrict return
    short signed sizeof static static_assert static_cast struct switch template this thread_local
    throw true try typedef typeid typename typeof typeof_unqual union unsigned using virtual void
    volatile while xor xor_eq

    complex errno i386 imaginary linux math_errhandling noreturn std stderr stdin stdout unix
"""
_RESERVED = frozenset(_WORDS.split())  # keywords of C and C++, and common macros
# The file's own names, macros of C's library, and headers that ours would hide.
_TAKEN = re.compile(
    r"(gg|GG)_.*|Gg[A-Z].*|[fiuc](8|16|32|64|128)(x\d+)?|transpose_[fiuc]\d+x\d+"
    r"|[a-z]+_[0-9a-f]{16}"
    r"|.*_t|(U?INT\w*|SIZE|PTRDIFF)_M(IN|AX)|main|NULL|NAN|INFINITY|EOF|I|assert|offsetof|signbit"
    r"|fpclassify|is(finite|inf|nan|normal)|ctype|features|limits|math|string"
    r"|std(arg|bool|def|int|io|lib)"
)
MAX_LENGTH = 60


def check_function_name(name: str) -> None:
    """Refuse a name that would not compile, or that would replace a function of C's library."""
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
        raise GraphError(
            f"export: the name {name!r:.60} cannot be a C function's. Use ASCII letters, digits "
            "and underscores, starting with a letter."
        )
    if name in _RESERVED or _TAKEN.fullmatch(name) or _in_c_library(name):
        raise GraphError(
            f"export: the name {name!r} already means something in C, in C++ or in the exported "
            f"code. Choose another, such as 'my_{name}_model'."
        )


def _in_c_library(name: str) -> bool:
    with suppress(OSError, TypeError, AttributeError):  # not every system can be asked
        return ctypes.CDLL(ctypes.util.find_library("m"))[name] is not None  # libc's too
    return False


def parameter_names(names: Iterable[str], taken: Iterable[str]) -> list[str]:
    """A distinct identifier for each name. They are lower-case, as callers' macros seldom are."""
    used, chosen = {*_RESERVED, *taken}, []
    for name in names:
        stem = "_".join(re.findall("[a-z0-9]+", name.lower()))[:MAX_LENGTH].rstrip("_")
        stem = stem if stem[:1].isalpha() else f"x{stem}"
        candidate, count = stem, 1
        while candidate in used or candidate.endswith("_t"):
            candidate, count = f"{stem}_{count}", count + 1
        used.add(candidate)
        chosen.append(candidate)
    return chosen


def quote_for_comment(name: str) -> str:
    """A name in quotes, with %XX for each byte that could end a comment or hide in one."""
    return '"' + quote(name, safe=" /:,()[]", errors="backslashreplace") + '"'
