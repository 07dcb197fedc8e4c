"""Import the C runtime, building it first if the install could not."""

import importlib
import importlib.util
import os
import sys
import threading
from contextlib import suppress
from functools import partial
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import ModuleType

import numpy as np

from gorgo_native import cache, store, target, toolchain

NAME = "gorgo_native._runtime"
SOURCES = Path(__file__).absolute().with_name("runtime")

# Two copies of the runtime would mean two thread pools, and two of each type.
_lock = threading.Lock()


def runtime() -> ModuleType:
    """The module `gorgo_native._runtime`."""
    with _lock:
        if NAME not in sys.modules:
            sys.modules[NAME] = _import_installed() or _import_or_build()
        return sys.modules[NAME]


def _import_installed() -> ModuleType | None:
    """The runtime that setup.py built, unless it is absent, out of date or will not load."""
    spec = importlib.util.find_spec(NAME)
    if spec and spec.origin and not _is_stale(Path(spec.origin)):
        with suppress(ImportError):
            return importlib.import_module(NAME)
    return None


def _is_stale(built: Path) -> bool:
    """Sources change only in a checkout; elsewhere a file's time is just when it was unpacked."""
    if not (SOURCES.parent.parent / "setup.cfg").exists():
        return False
    return any(path.stat().st_mtime > built.stat().st_mtime for path in _inputs())


def _import_or_build() -> ModuleType:
    versions = [sys.version, EXTENSION_SUFFIXES[0], np.__version__]
    key = store.make_key(*versions, *map(Path.read_bytes, _inputs()))
    return cache.find_or_build({key: partial(build, isa=target.current())}, _import)[key]


def build(compiler: toolchain.Compiler, isa: target.Target) -> bytes:
    """Compile the runtime for this Python."""
    import sysconfig

    extra = ["-fvisibility=hidden", *(f"-I{x}" for x in (*_python_headers(), np.get_include()))]
    sources = sorted(SOURCES.glob("*.c"))
    if sys.platform == "win32":  # where Python's headers do not say whether it has a GIL
        threaded = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
        extra += ["-DPy_GIL_DISABLED=1"] if threaded else []
        name = f"python{sysconfig.get_config_var('py_version_nodot')}{threaded}.lib"
        sources.append(Path(sys.base_prefix, "libs", name))
    elif sys.platform == "darwin":  # Python's symbols come from the running interpreter
        extra += ["-undefined", "dynamic_lookup"]
    else:
        extra += ["-pthread"]
    return compiler.build(sources, compiler.flags(isa, extra))


def _inputs() -> list[Path]:
    return sorted([*SOURCES.glob("*.[ch]"), *toolchain.INCLUDE.glob("*.h")])


def _python_headers() -> list[str]:
    import sysconfig

    folders = [sysconfig.get_path("include"), sysconfig.get_path("platinclude")]
    if not Path(folders[0], "Python.h").exists():
        version = sysconfig.get_python_version()
        raise toolchain.NoCompiler(
            f"gorgo's runtime needs Python's C headers, and there is no Python.h in {folders[0]}. "
            f"Install them with `apt install python{version}-dev` or `dnf install python3-devel`."
        )
    return folders


def _import(path: Path) -> ModuleType:
    loader = ExtensionFileLoader(NAME, str(path))
    module = importlib.util.module_from_spec(ModuleSpec(NAME, loader, origin=str(path)))
    loader.exec_module(module)
    return module


def _renew_lock() -> None:
    """The thread that held the lock does not exist in a forked child."""
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
