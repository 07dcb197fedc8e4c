"""The array that `Param.value` gives: a copy that refuses a write meant for the Param.

`w.value[0] = 1` would change a copy that nothing keeps, while `v = w.value; v[0] = 1` is an
ordinary edit of an array. So a snapshot notes the instruction that read it, and refuses a write by
an instruction whose source text encloses that one's: a write in the expression that read it.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gorgo.errors import GraphError

if TYPE_CHECKING:
    from types import CodeType, FrameType

    from gorgo.graph.dtypes import Array

WRITING_METHODS = ("__setitem__", "fill", "partition", "put", "setfield", "sort")
COPYING_METHODS = (
    *("__copy__", "__deepcopy__", "__getitem__", "argmax", "argmin", "argsort", "astype"),
    *("compress", "copy", "dot", "flatten", "repeat", "round", "take"),
)
OPERATORS = (
    *("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow"),
    *("and", "or", "xor", "lshift", "rshift"),
)
WRITING_FUNCTIONS = (np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask)


class _ReadSite(NamedTuple):
    """The instruction that took a snapshot, and the name of its Param."""

    code: CodeType
    offset: int
    name: str


def _span(code: CodeType, offset: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The line and column at which an instruction's source text starts, and those of its end."""
    line, last, column, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    return (line or 0, column or 0), (last or 0, end or 0)


def _user_frame() -> FrameType:
    """The nearest caller outside this module and NumPy."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_globals is globals() or frame.f_globals.get("__name__", "").startswith("numpy.")
    ):
        frame = frame.f_back
    return frame


def _is_temporary(array: object) -> bool:
    """Whether this is a snapshot, or a view of one, within the expression that took it."""
    if not isinstance(array, Snapshot) or (site := array._site) is None:
        return False
    frame = _user_frame()
    if frame.f_code is site.code:
        start, end = _span(site.code, site.offset)
        outer_start, outer_end = _span(frame.f_code, frame.f_lasti)
        if outer_start <= start and end <= outer_end:
            return True
    array._site = None  # something has kept it, so later writes need no check
    return False


def _check_write(*arrays: Any) -> None:
    for array in filter(_is_temporary, arrays):
        raise GraphError(
            f"the .value of {array._site.name} is a copy, so writing into it would change "
            "nothing. Assign the whole value, as in `v = w.value; v[0] = 1; w.value = v`, "
            "`w.value = new` or `w.value += step`."
        )


def _unwrap(value: Any) -> Any:
    return value.view(np.ndarray) if isinstance(value, Snapshot) else value


def _unwrap_unless_view(value: Any) -> Any:
    return _unwrap(value) if isinstance(value, Snapshot) and value._site is None else value


class Snapshot(np.ndarray[Any, Any]):
    """A copy of a Param's value. Its own copies, and arithmetic on it, give plain arrays."""

    _site: _ReadSite | None = None

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, Snapshot):
            owner = source if source.base is None else source.base
            self._site = source._site if self.base is owner else None

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        outputs = kwargs.get("out", ())
        _check_write(*outputs, *inputs[: method == "at"])
        kwargs = {key: _unwrap(value) for key, value in kwargs.items()}
        if outputs:
            kwargs["out"] = tuple(map(_unwrap, outputs))
        result = getattr(ufunc, method)(*map(_unwrap, inputs), **kwargs)
        return outputs[0] if len(outputs) == 1 else result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        _check_write(kwargs.get("out"), *args[: function in WRITING_FUNCTIONS])
        return _unwrap_unless_view(super().__array_function__(function, types, args, kwargs))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("real", "imag", "flat"):
            _check_write(self)
            setattr(_unwrap(self), name, value)
        else:
            super().__setattr__(name, value)

    @property
    def flat(self) -> Any:
        array = _unwrap(self)
        if _is_temporary(self):
            array.flags.writeable = False  # NumPy's iterator offers no other way to refuse
        return array.flat

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unwrap(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(_unwrap(self))


def _wrap_write(method: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(self: Snapshot, *args: Any, **kwargs: Any) -> Any:
        _check_write(self)
        return method(_unwrap(self), *args, **kwargs)

    return wrapper


def _wrap_copy(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: _unwrap_unless_view(method(*args, **kwargs))


def _wrap_in_place(method: Callable[..., Any]) -> Callable[..., Any]:
    """`w.value += 1` changes the snapshot and then assigns it, so nothing is lost."""
    return lambda self, other: (
        NotImplemented if method(_unwrap(self), other) is NotImplemented else self
    )


for _wrap, _names in (
    (_wrap_write, WRITING_METHODS),
    (_wrap_copy, COPYING_METHODS),
    (_wrap_in_place, [f"__i{name}__" for name in OPERATORS]),
):
    for _name in _names:
        setattr(Snapshot, _name, _wrap(getattr(np.ndarray, _name)))


def take_snapshot(storage: Array, name: str, reader: FrameType) -> Array:
    """Copy a Param's memory, and record the instruction that the frame `reader` is running."""
    snapshot = Snapshot(storage.shape, storage.dtype)
    _unwrap(snapshot)[...] = storage
    snapshot._site = _ReadSite(reader.f_code, reader.f_lasti, name)
    return snapshot
