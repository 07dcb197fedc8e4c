"""Params' copies on devices, kept coherent with the host's.

A function that updates a Param on a device leaves the new value there. It comes back only when
someone else takes a turn at that Param: `Param.value`, `save`, or a function on another backend.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import cast

from gorgo.backends.gpu.driver import Driver, Place
from gorgo.graph.leaves import Param
from gorgo.graph.param_lock import ACTIVE, ParamLock

# By the identity of the storage, which several Param nodes may share.
_MIRRORS: dict[int, dict[Driver, DeviceParam]] = {}
_LOCK = threading.RLock()


class DeviceParam:
    """A Param's memory on one device. It lasts as long as the Param does."""

    def __init__(self, param: Param, driver: Driver) -> None:
        self._storage, self._driver = weakref.ref(param.storage), driver
        self.place = Place(driver.allocate(param.storage.nbytes))
        self.valid = False  # whether it holds the Param's value
        self.ahead = False  # whether nothing else does

    def refresh(self) -> None:
        """Give the device the host's value, if that is newer."""
        with _LOCK:
            if not self.valid and (storage := self._storage()) is not None:
                self._driver.write(self.place, storage)
                self.valid = True

    def hand_back(self) -> None:
        """Give the host the device's value, if that is newer."""
        with _LOCK:
            if self.ahead and (storage := self._storage()) is not None:
                with self._driver.in_use():
                    self._driver.read(self.place, storage)
                self.ahead = False


class DeviceLock(ParamLock):
    """A claim by a function that runs on a device."""

    def __init__(self, used: Iterable[Param], written: Iterable[Param], driver: Driver) -> None:
        super().__init__(used, written)
        self.driver = driver


class _Keeper(ParamLock):
    """Stands in the list of claims while there are mirrors, to see every turn begin."""

    def before(self, other: ParamLock) -> None:
        own = other.driver if isinstance(other, DeviceLock) else None
        for param in cast("frozenset[Param]", other.used):
            for driver, mirror in _MIRRORS.get(id(param.storage), {}).copy().items():
                if driver is not own:
                    mirror.hand_back()
                    mirror.valid &= param not in other.written


_KEEPER = _Keeper(())


def device_param(param: Param, driver: Driver) -> DeviceParam:
    """A Param's one copy on a device."""
    key = id(param.storage)
    with _LOCK:
        if key not in _MIRRORS:
            _MIRRORS[key] = {}
            weakref.finalize(param.storage, _forget, key).atexit = False
        if _KEEPER not in ACTIVE:
            ACTIVE.append(_KEEPER)
        if driver not in _MIRRORS[key]:
            _MIRRORS[key][driver] = DeviceParam(param, driver)
        return _MIRRORS[key][driver]


def _forget(key: int) -> None:
    with _LOCK:
        _MIRRORS.pop(key, None)
        if not _MIRRORS:
            with suppress(ValueError):  # a fork has emptied the list
                ACTIVE.remove(_KEEPER)


def _before_fork() -> None:
    """A child cannot use its parent's device, so it must find every value on the host."""
    _LOCK.acquire()
    for mirrors in list(_MIRRORS.values()):
        for mirror in mirrors.values():
            ahead = mirror.ahead
            mirror.hand_back()
            mirror.ahead = ahead  # another thread may be in the middle of a call


def _in_child() -> None:
    global _LOCK
    _LOCK = threading.RLock()
    for mirrors in _MIRRORS.values():
        for mirror in mirrors.values():
            mirror.valid = mirror.ahead = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _LOCK.release(), after_in_child=_in_child
    )
