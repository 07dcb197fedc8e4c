"""Fixed text for the exported files: the templates, and arrays as string literals.

A C compiler reads a string many times faster than a list of numbers, and in far less memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from importlib.resources import files

import numpy as np

from gorgo.codegen.writer import ALIGNMENT
from gorgo.graph.dtypes import Array

LINE_BYTES = 1000
LINES_AT_ONCE = 256


def template(name: str) -> str:
    """The text of a file in `templates`."""
    return (files("gorgo.exporters") / "templates" / name).read_text("utf-8")


def _escape_byte(byte: int, before_digit: bool) -> bytes:
    if 32 <= byte < 127 and byte not in b'"\\?':  # `?` may start a trigraph
        return bytes([byte])
    return b"\\%03o" % byte if before_digit else b"\\%o" % byte


# Each is padded to four bytes with zeros, which the text itself never holds.
_ESCAPES = np.array([_escape_byte(i % 256, i >= 256) for i in range(512)], "S4")


def define_array(name: str, array: Array) -> Iterator[bytes]:
    """C that defines the array's little-endian bytes, a piece at a time."""
    data = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)
    yield f'static const char {name}[] __attribute__((aligned({ALIGNMENT}))) = ""'.encode()
    for start in range(0, data.size, LINE_BYTES * LINES_AT_ONCE):
        piece = data[start : start + LINE_BYTES * LINES_AT_ONCE]
        keys = piece.astype(np.uint16)
        keys[:-1] += (piece[1:] >> 3 == ord("0") >> 3) * np.uint16(256)  # "0" to "7" follows
        text, step = _ESCAPES[keys].tobytes(), 4 * LINE_BYTES
        lines = (b'\n"%s"' % text[at : at + step] for at in range(0, len(text), step))
        yield b"".join(lines).translate(None, b"\0")
    yield b";\n"
