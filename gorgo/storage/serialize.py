"""Between a function and the bytes of its file."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakSet

from gorgo.errors import ArgumentError, FormatError, UnsupportedError
from gorgo.graph.leaves import Param
from gorgo.graph.node import Node
from gorgo.storage import files
from gorgo.storage.op_names import users_classes
from gorgo.storage.reader import tape_from
from gorgo.storage.writer import described
from gorgo.tape import Tape
from gorgo.vm import VM

_known_to_load: WeakSet[Tape] = WeakSet()


def chunks_of(op: str, vm: VM, with_values: bool = True) -> list[Any]:
    """The pieces of a file. A function is read back once, so no file is written that cannot be."""
    if not isinstance(vm, VM):
        raise ArgumentError(f"{op} takes the function that gorgo.compile makes, not {vm!r:.60}.")
    tape = vm.portable_tape
    chunks = files.pack(*described(tape, with_values))
    if tape not in _known_to_load:
        params = None if with_values else list(tape.params.values())
        try:
            tape_from(*files.unpack(b"".join(chunks)), users_classes(tape), params)
        except FormatError as error:
            raise UnsupportedError(f"{op}: this function could not be loaded: {error}") from error
        _known_to_load.add(tape)
    return chunks


def tape_in(
    what: str,
    read: Callable[[], bytes],
    classes: Mapping[str, type[Node]] = {},
    params: Sequence[Param] | None = None,
) -> Tape:
    """The tape in a file. A pickle brings along users' classes, by name, and the Params."""
    try:
        tape = tape_from(*files.unpack(read()), classes, params)
    except FormatError as error:
        raise FormatError(f"cannot load {what}: {error}") from error.__cause__
    _known_to_load.add(tape)
    return tape
