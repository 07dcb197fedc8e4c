"""From C text to loaded code, compiling only what the disk cache lacks.

An entry's key has two halves: what was built, and which compiler built it. So a machine with no
compiler can look for the first half alone.
"""

import _ctypes
import ctypes
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from gorgo_native import compilers, store, target, toolchain
from gorgo_native.toolchain import Compiler, CompilerFailed, NoCompiler, ToolchainError

T = TypeVar("T")
Build = Callable[[Compiler], bytes]

# By cache folder and key: why a compiler cannot be used, so "" is a pass.
_verdicts: dict[tuple[Path, str], str] = {}


class Library:
    """A loaded shared library. Its addresses are valid for as long as this object lives."""

    def __init__(self, path: Path) -> None:
        # ctypes.CDLL cannot unload, so the handle is kept here.
        if sys.platform == "win32":
            self._handle, unload = _ctypes.LoadLibrary(str(path)), _ctypes.FreeLibrary
        else:
            self._handle = _ctypes.dlopen(str(path), os.RTLD_NOW | os.RTLD_LOCAL)
            unload = _ctypes.dlclose
        # Not at exit, when a daemon thread may still be inside a kernel.
        weakref.finalize(self, unload, self._handle).atexit = False

    def address(self, symbol: str) -> int:
        """Where an exported function or variable is."""
        try:
            return ctypes.addressof(ctypes.c_char.in_dll(self, symbol))  # type: ignore[arg-type]
        except ValueError:
            raise ToolchainError(f"The library does not export {symbol!r}.") from None


def load(sources: Sequence[str]) -> list[Library]:
    """One library for each C text, in order. Equal texts share a library."""
    isa = target.current()

    def build(source: str, compiler: Compiler) -> bytes:
        return compiler.build([source], compiler.flags(isa))

    # Longest first, so that the cores finish at about the same time.
    builds = {text: partial(build, text) for text in sorted(sources, key=len, reverse=True)}
    libraries = find_or_build(builds, Library) if sources else {}
    return [libraries[source] for source in sources]


def find_or_build(builds: Mapping[str, Build], load: Callable[[Path], T]) -> dict[str, T]:
    """Load some libraries, each named by a text that changes whenever its own sources do.

    They come from the first compiler that works or, if none does, from any that filled the cache.
    Only a compiler that has passed its test adds to the cache, so what is found needs no verdict.
    """
    flags = *toolchain.COMMON_FLAGS, *target.current().flags, *toolchain.extra_flags()
    setting = store.make_key(*flags, *map(Path.read_bytes, sorted(toolchain.INCLUDE.glob("*.h"))))
    keys = {name: store.make_key(setting, name) for name in builds}
    problems: list[str] = []
    for compiler in compilers.find_compilers(problems):
        maker = store.make_key(compiler.identity)
        found = {name: own for name in keys if (own := store.find(keys[name] + maker, load))}
        if missing := {name: build for name, build in builds.items() if name not in found}:
            problem, built = _test_and_build(compiler, setting + maker, missing)
            if problem:
                problems.append(problem)
                continue
            found |= {name: store.add(keys[name] + maker, built[name], load) for name in missing}
            store.trim()
        _report(problems, f"the C compiler `{compiler}`")
        return found
    found = {name: own for name in keys if (own := store.find_any(keys[name], load))}
    if len(found) < len(keys):
        raise NoCompiler(
            " ".join([*problems, "No working C compiler was found.", compilers.ADVICE])
        )
    _report(problems, "code from its cache")
    return found


def _test_and_build(
    compiler: Compiler, key: str, builds: Mapping[str, Build]
) -> tuple[str, dict[str, bytes]]:
    """Why a compiler cannot be used, or else the libraries. An untested one takes its test now."""
    from gorgo_native import selftest

    isa, cores, built = target.current(), target.default_threads(), dict[str, bytes]()
    place, tests = (store.folder(), key), list[bytes]()

    def build(name: str) -> None:
        built[name] = builds[name](compiler)

    def build_early(name: str) -> None:
        with suppress(CompilerFailed):  # only the test can tell whether the compiler is at fault
            build(name)

    def build_test() -> None:
        tests.append(compiler.build([selftest.source(isa)], compiler.flags(isa)))

    def run_test(path: Path) -> str:
        wrong = selftest.run(Library(path).address)
        return wrong and selftest.explain(compiler, isa, wrong)

    def take_test() -> str:
        try:  # with a thread more, so that no kernel waits for the test
            early = (partial(build_early, name) for name in builds if name not in built)
            _run_in_parallel([build_test, *early], cores + 1)
        except CompilerFailed as error:  # which the next process tries again, as it may be mended
            return f"The C compiler `{compiler}` does not work: {error.reason}."
        verdict = store.add(key, tests[0], run_test, keep=False)
        store.add_data(key, "verdict", verdict.encode(errors="backslashreplace"))
        return verdict

    problem = _verdicts[place] if place in _verdicts else store.find_verdict(key)
    if problem == "":
        _run_in_parallel([partial(build_early, name) for name in builds], cores)
    # A pass may be another machine's, or older than the loss of the compiler's headers.
    if problem is None or (not problem and len(built) < len(builds)):
        problem = take_test()
    _verdicts[place] = problem
    for name in () if problem else builds.keys() - built.keys():
        build(name)  # the fault is the source's, so this raises
    return problem, built


def _report(problems: Sequence[str], instead: str) -> None:
    if problems:
        message = " ".join([*problems, f"gorgo uses {instead}."])
        store.warn_once(message, message)


def _run_in_parallel(jobs: Iterable[Callable[[], None]], threads: int) -> None:
    """Work through the jobs on at most so many threads, and raise the first error.

    The threads end with the call, so there is no pool for a fork to break.
    """
    waiting, errors = deque(jobs), list[BaseException]()

    def drain() -> None:
        while not errors:
            try:
                job = waiting.popleft()
            except IndexError:
                return
            try:
                job()
            except BaseException as error:
                errors.append(error)

    helpers = [threading.Thread(target=drain) for _ in range(min(len(waiting), threads) - 1)]
    for helper in helpers:
        helper.start()
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
