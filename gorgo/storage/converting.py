"""Between a function and the bytes of its file."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakSet

from gorgo.compiler.tape import Tape
from gorgo.errors import ArgumentError, FormatError, UnsupportedError
from gorgo.graph.node import Node
from gorgo.storage import files
from gorgo.storage.naming import users_classes
from gorgo.storage.reading import tape_from
from gorgo.storage.writing import described
from gorgo.vm import VM

_known_to_load: WeakSet[Tape] = WeakSet()


def chunks_of(op: str, vm: VM) -> list[Any]:
    """The pieces of a file. A function is read back once, so no file is written that cannot be."""
    if not isinstance(vm, VM):
        raise ArgumentError(f"{op} takes the function that gorgo.compile makes, not {vm!r:.60}.")
    tape = vm.portable_tape
    chunks = files.packed(*described(tape))
    if tape not in _known_to_load:
        try:
            tape_from(*files.unpacked(b"".join(chunks)), users_classes(tape))
        except FormatError as error:
            raise UnsupportedError(f"{op}: this function could not be loaded: {error}") from error
        _known_to_load.add(tape)
    return chunks


def tape_in(what: str, read: Callable[[], bytes], classes: Mapping[str, type[Node]] = {}) -> Tape:
    """The tape in a file. `classes` has users' ops by name, where they came with it."""
    try:
        tape = tape_from(*files.unpacked(read()), classes)
    except FormatError as error:
        raise FormatError(f"cannot load {what}: {error}") from error.__cause__
    _known_to_load.add(tape)
    return tape
