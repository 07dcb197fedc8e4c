"""From C text to loaded code, compiling only what the disk cache lacks."""

import _ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from gorgo_native import store, target, toolchain

# By cache folder and setting: the test kernels that the compiler gets wrong, so "" is a pass.
_verdicts: dict[tuple[Path, str], str] = {}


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


class _Builder:
    """The compiler, flags, target and headers that kernels are now built with."""

    def __init__(self) -> None:
        self._compiler, self._target = toolchain.find_compiler(), target.current()
        self._flags = self._compiler.flags(self._target)
        headers = [path.read_bytes() for path in sorted(toolchain.INCLUDE.glob("*.h"))]
        self.setting = store.make_key(self._compiler.identity, *self._flags, *headers)

    def build(self, sources: Sequence[str]) -> dict[str, bytes]:
        """Each text's library, unless the compiler fails its test. An untested one takes it now."""
        from gorgo_native import selftest

        built: dict[str, bytes] = {}

        def compile_one(source: str) -> None:
            built[source] = self._compiler.build([source], self._flags)

        def run_test(path: Path) -> str:
            library = Library(path)
            return selftest.run(library.address)

        # Longest first, so that the cores finish at about the same time.
        jobs, cores = sorted(sources, key=len, reverse=True), target.default_threads()
        place = store.folder(), self.setting
        wrong = _verdicts[place] if place in _verdicts else store.find_verdict(self.setting)
        if wrong is None:
            test = selftest.source(self._target)
            _run_in_parallel(compile_one, [test, *jobs], cores + 1)  # no kernel waits for the test
            wrong = store.add(self.setting, built.pop(test), run_test, keep=False)
            store.add_data(self.setting, "verdict", wrong.encode())
        elif not wrong:
            _run_in_parallel(compile_one, jobs, cores)
        _verdicts[place] = wrong
        if wrong:
            raise selftest.make_rejection(self._compiler, self._target, wrong)
        return built


def check_compiler() -> None:
    """Raise CompilerRejected unless the compiler passes its test, or has passed it before."""
    _Builder().build([])


def load(sources: Sequence[str]) -> list[Library]:
    """One library for each C text, in order. Equal texts share a library.

    Only a compiler that has passed its test adds to the cache, so what is found needs no verdict.
    """
    if not sources:
        return []
    builder = _Builder()
    keys = {source: store.make_key(builder.setting, source) for source in sources}
    libraries = {source: found for source in keys if (found := store.find(keys[source], Library))}
    if missing := [source for source in keys if source not in libraries]:
        for source, contents in builder.build(missing).items():
            libraries[source] = store.add(keys[source], contents, Library)
        store.trim()
    return [libraries[source] for source in sources]


def _run_in_parallel(work: Callable[[str], None], items: Iterable[str], threads: int) -> None:
    """Work through the items on at most so many threads, and raise the first error.

    The threads end with the call, so there is no pool for a fork to break.
    """
    waiting = list(items)
    count = min(len(waiting), threads)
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
