"""Keeping a compiled function with the values of its Params. docs/saving.md gives the format."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from gorgo.compiler.tape import Tape
from gorgo.errors import ArgumentError, FormatError, UnsupportedError
from gorgo.storage import files
from gorgo.storage.reading import tape_from
from gorgo.storage.writing import described
from gorgo.vm import VM

__all__ = ["save", "load", "dumps", "loads", "pickled"]

_known_to_load: WeakSet[Tape] = WeakSet()


def _chunks(op: str, vm: VM) -> list[Any]:
    """The pieces of a file. A function is read back once, so no file is written that cannot be."""
    if not isinstance(vm, VM):
        raise ArgumentError(f"{op} takes the function that gorgo.compile makes, not {vm!r:.60}.")
    tape = vm.portable_tape
    chunks = files.packed(*described(tape))
    if tape not in _known_to_load:
        try:
            tape_from(*files.unpacked(b"".join(chunks)))
        except FormatError as error:
            raise UnsupportedError(f"{op}: this function could not be loaded: {error}") from error
        _known_to_load.add(tape)
    return chunks


def _path(op: str, path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise ArgumentError(f"{op}: the path must be a str or a Path, not {path!r:.60}.")
    return os.fsdecode(path)


def _tape(what: str, read: Callable[[], bytes]) -> Tape:
    try:
        tape = tape_from(*files.unpacked(read()))
    except FormatError as error:
        raise FormatError(f"cannot load {what}: {error}") from error.__cause__
    _known_to_load.add(tape)
    return tape


def save(vm: VM, path: str | os.PathLike[str]) -> None:
    """Write a function and the present values of its Params to a file, whole or not at all."""
    chunks = _chunks("save", vm)
    files.write(_path("save", path), chunks)


def load(
    path: str | os.PathLike[str],
    backend: str = "auto",
    *,
    threads: int | None = None,
    check_finite: bool = False,
) -> VM:
    """The function that `save` wrote, with Params of its own. The options are as for `compile`."""
    name = _path("load", path)
    tape = _tape(name, lambda: files.read(name))
    return VM(tape, backend, threads=threads, check_finite=check_finite)


def dumps(vm: VM) -> bytes:
    """The bytes that `save` would write."""
    return b"".join(_chunks("dumps", vm))


def loads(
    data: bytes, backend: str = "auto", threads: int | None = None, check_finite: bool = False
) -> VM:
    """The function in the bytes that `dumps` gave. Pickles name this function and its arguments."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise ArgumentError(f"loads takes bytes, not {data!r:.60}. For a file, use gorgo.load.")
    tape = _tape("these bytes", lambda: bytes(data))
    return VM(tape, backend, threads=threads, check_finite=check_finite)


def pickled(vm: VM) -> tuple[Callable[..., VM], tuple[Any, ...]]:
    """What `VM.__reduce__` returns."""
    return loads, (dumps(vm), vm.backend, vm.threads, vm.check_finite)
