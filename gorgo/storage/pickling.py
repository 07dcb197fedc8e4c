"""Pickles of functions, which is how they reach the workers of a cluster.

A worker may be sent one function with every task, so it keeps the last few that it has compiled.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

from gorgo.compiler.tape import Tape
from gorgo.graph.node import Node
from gorgo.storage import files
from gorgo.storage.converting import chunks_of, tape_in
from gorgo.storage.naming import users_classes
from gorgo.vm import VM

Classes = Mapping[str, type[Node]]
Reduced = tuple[Callable[..., VM], tuple[Any, ...]]

MOST_KEPT = 8
MOST_BYTES_KEPT = 256 << 20  # of their pickles; the newest stays whatever its size
_kept: dict[object, tuple[VM, int]] = {}  # the one used last is last


def pickled(vm: VM) -> Reduced:
    """What `VM.__reduce__` returns. Users' classes go along, for the pickler to import or copy."""
    data = b"".join(chunks_of("pickle", vm))
    classes = users_classes(vm.portable_tape)
    return unpickled, (data, classes, vm.requested_backend, vm.threads, vm.check_finite)


def unpickled(
    data: bytes, classes: Classes, backend: str, threads: int | None, check_finite: bool
) -> VM:
    """The function in a pickle. Pickles name this function and its arguments."""

    def built() -> VM:
        tape = tape_in("this pickle", lambda: data, classes)
        return VM(tape, backend, threads=threads, check_finite=check_finite)

    key = (data[-files.CHECKSUM_BYTES :], *classes.values(), backend, threads, check_finite)
    found = _kept.pop(key, None)
    vm = built() if found is None else found[0]
    tape = vm.portable_tape
    if tape.updates or _returns_nodes(tape):
        return vm
    _keep(key, vm, len(data))
    if not tape.params:
        return vm  # nothing in it can change
    return _Borrowed(vm, built, (unpickled, (data, classes, backend, threads, check_finite)))


def _keep(key: object, vm: VM, size: int) -> None:
    _kept[key] = vm, size
    total = 0
    for age, (old, (_, nbytes)) in enumerate(reversed(_kept.copy().items())):
        total += nbytes
        if age >= MOST_KEPT or (age and total > MOST_BYTES_KEPT):
            _kept.pop(old, None)


def _returns_nodes(tape: Tape) -> bool:
    """Whether a dict among the outputs has a Param or an input as a key."""
    parts = [tape.structure]
    for part in parts:  # grows as it goes
        if isinstance(part, dict):
            parts += [*part, *part.values()]
        elif isinstance(part, list | tuple):
            parts += part
    return any(isinstance(part, Node) for part in parts)


class _Borrowed(VM):
    """Runs a kept function until its Params could be reached, and then builds its own."""

    def __init__(self, kept: VM, build: Callable[[], VM], reduced: Reduced) -> None:
        own = {k: v for k, v in vars(kept).items() if k not in ("portable_tape", "_runner")}
        vars(self).update(own)
        self._build, self._reduced, self._lock = build, reduced, threading.Lock()
        setattr(self, "__call__", kept.__call__)  # noqa: B010

    def __getattr__(self, name: str) -> Any:
        if name not in ("portable_tape", "_runner"):
            raise AttributeError(f"'VM' object has no attribute {name!r}")
        with self._lock:
            if name not in vars(self):
                own = self._build()
                setattr(self, "__call__", own.__call__)  # noqa: B010
                vars(self).update(vars(own))
        return vars(self)[name]

    def __reduce__(self) -> Reduced:
        return pickled(self) if "portable_tape" in vars(self) else self._reduced
