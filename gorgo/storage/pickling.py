"""Pickles of functions, which is how they reach the workers of a cluster.

A pickle holds the function's file without the Params' values, and beside it the Params themselves,
so that whatever else in the pickle holds them still shares them.

A worker may be sent one function with every task, so it keeps the last few that it has compiled.
"""

from __future__ import annotations

import dataclasses
import hashlib
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from gorgo.graph.leaves import Param, aligned_copy
from gorgo.graph.node import Node
from gorgo.graph.param_lock import read
from gorgo.graph.pickling import Journal, Journaled
from gorgo.graph.traversal import replace_nodes
from gorgo.storage import files
from gorgo.storage.op_names import users_classes
from gorgo.storage.serialize import chunks_of, tape_in
from gorgo.tape import Tape
from gorgo.vm import VM

Classes = Mapping[str, type[Node]]
Reduced = tuple[Callable[..., VM], tuple[Any, ...]]

MOST_KEPT = 8
MOST_BYTES_KEPT = 256 << 20  # of their pickles; the newest stays whatever its size
_kept: dict[object, tuple[VM, int]] = {}  # the one used last is last


def reduce_vm(vm: VM) -> Reduced:
    """What `VM.__reduce__` returns. Users' classes go along, for the pickler to import or copy."""
    data = b"".join(chunks_of("pickle", vm, with_values=False))
    classes = users_classes(vm.portable_tape)
    arguments = data, classes, vm.requested_backend, vm.threads, vm.check_finite
    return _reduced(arguments, list(vm.params.values()))


def _reduced(arguments: tuple[Any, ...], params: Sequence[Param]) -> Reduced:
    def read_together(journal: Journal) -> list[Param]:
        """Another thread may be training, so take the values from between two of its calls."""
        new = [param for param in params if param not in journal]
        journal.values.update(zip(new, read(new), strict=True))
        return list(params)

    # Pickle writes a string once for each object, so equal ones must be one for equal bytes.
    arguments = tuple(sys.intern(x) if type(x) is str else x for x in arguments)
    return unpickled, (*arguments, Journaled(read_together))


def unpickled(
    data: bytes,
    classes: Classes,
    backend: str,
    threads: int | None,
    check_finite: bool,
    params: Sequence[Param] | None = None,
) -> VM:
    """The function in a pickle. Pickles name this function and its arguments.

    Older ones have no `params`, and hold the values in `data`.
    """

    def tape_on(params: Sequence[Param] | None) -> Tape:
        return tape_in("this pickle", lambda: data, classes, params)

    def built(tape: Tape) -> VM:
        return VM(tape, backend, threads=threads, check_finite=check_finite)

    if params is None or any(param.watchers is None for param in params):
        return built(tape_on(params))
    values = ((x.type, hashlib.sha256(x.storage.data).digest()) for x in params)
    key = (
        data[-files.CHECKSUM_BYTES :],
        *values,
        *classes.values(),
        backend,
        threads,
        check_finite,
    )
    if found := _kept.pop(key, None):
        vm = found[0]
    else:
        tape = tape_on(params)
        if tape.updates or _returns_nodes(tape):
            return built(tape)
        vm = built(_on_copies(tape))
    _keep(key, vm, len(data) + sum(param.storage.nbytes for param in params))
    if not params:
        return vm  # nothing in it can change
    arguments = data, classes, backend, threads, check_finite
    return _Borrowed(vm, lambda: built(tape_on(params)), arguments, params)


def _on_copies(tape: Tape) -> Tape:
    """A tape with no updates, on copies of its Params that nothing else can reach."""
    copies: dict[Any, Any] = {param: param.clone(()) for param in tape.params.values()}
    for copy in copies.values():
        copy.__dict__.update(storage=aligned_copy(copy.storage), watchers=None)
    params = {name: copies[param] for name, param in tape.params.items()}
    return dataclasses.replace(
        tape, outputs=tuple(replace_nodes(tape.outputs, copies)), params=params
    )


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
    """Runs a kept function whose Params equal its own, and builds its own when they may differ."""

    def __init__(
        self, kept: VM, build: Callable[[], VM], arguments: tuple[Any, ...], params: Sequence[Param]
    ) -> None:
        own = {k: v for k, v in vars(kept).items() if k not in ("portable_tape", "_runner")}
        vars(self).update(own)
        self._build, self._arguments, self._lock = build, arguments, threading.Lock()
        self._params = dict(zip(kept.params, params, strict=True))
        setattr(self, "__call__", kept.__call__)  # noqa: B010
        for param in params:
            assert param.watchers is not None
            param.watchers.append(partial(_stop_borrowing, weakref.ref(self)))

    @property
    def params(self) -> dict[str, Param]:
        return dict(self._params)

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
        return _reduced(self._arguments, list(self._params.values()))


def _stop_borrowing(reference: weakref.ref[_Borrowed]) -> None:
    """Make the next call build the function on its own Params."""
    if (vm := reference()) is not None and "_runner" not in vars(vm):
        setattr(vm, "__call__", lambda *args, **kwargs: vm._runner.call(*args, **kwargs))  # noqa: B010
