"""From C text to loaded code, compiling only what the disk cache lacks."""

import _ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from gorgo_native import store, target, toolchain


class Library:
    """A loaded shared library. Its addresses are valid for as long as this object lives."""

    def __init__(self, path: Path) -> None:
        # ctypes.CDLL cannot unload, and makes a class for each library.
        self._handle = _ctypes.dlopen(str(path), os.RTLD_NOW | os.RTLD_LOCAL)
        # Not at exit, when a daemon thread may still be inside a kernel.
        weakref.finalize(self, _ctypes.dlclose, self._handle).atexit = False

    def address(self, symbol: str) -> int:
        """Where an exported function or variable is."""
        try:
            return _ctypes.dlsym(self._handle, symbol)
        except OSError:
            raise toolchain.ToolchainError(f"The library does not export {symbol!r}.") from None


def load(sources: Sequence[str]) -> list[Library]:
    """One library for each C text, in order. Equal texts share a library."""
    if not sources:
        return []
    compiler = toolchain.find_compiler()
    flags = compiler.flags(target.current())
    headers = [path.read_bytes() for path in sorted(toolchain.INCLUDE.glob("*.h"))]
    setting = store.make_key(compiler.identity, *flags, *headers)
    keys = {source: store.make_key(setting, source) for source in sources}
    libraries = {source: found for source in keys if (found := store.find(keys[source], Library))}

    def build(source: str) -> None:
        libraries[source] = store.add(keys[source], compiler.build([source], flags), Library)

    if missing := [source for source in keys if source not in libraries]:
        # Longest first, so that the cores finish at about the same time.
        _in_parallel(build, sorted(missing, key=len, reverse=True))
        store.trim()
    return [libraries[source] for source in sources]


def _in_parallel(work: Callable[[str], None], items: Iterable[str]) -> None:
    """Work through the items on every usable core, and raise the first error.

    The threads end with the call, so there is no pool for a fork to break.
    """
    waiting = list(items)
    count = min(len(waiting), target.usable_cores())
    queue = iter(waiting)
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            for item in queue:
                work(item)
        except BaseException as error:
            errors.append(error)
            waiting.clear()  # ends the iteration in the other threads

    helpers = [threading.Thread(target=drain) for _ in range(count - 1)]
    for helper in helpers:
        helper.start()
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
