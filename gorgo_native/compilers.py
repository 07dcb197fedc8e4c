"""Which C compilers this machine has. Whether one works is found by trying it, in `cache`."""

import os
import sys
from collections.abc import Iterator

from gorgo_native.toolchain import Compiler, bundled_zig, split_variable, which

OLDEST_GCC, OLDEST_CLANG = 10, 14
# The newest first. Distributions install other versions than their usual one under these names.
_NUMBERED = [
    *(f"gcc-{version}" for version in range(20, OLDEST_GCC - 1, -1)),
    *(f"clang-{version}" for version in range(30, OLDEST_CLANG - 1, -1)),
]
_APPLES_TOOLS = (
    "/var/db/xcode_select_link",
    "/Library/Developer/CommandLineTools/usr/bin/clang",
    "/Applications/Xcode.app",
)

# C that stops a compiler which gorgo does not support, with the reason.
REQUIREMENTS = f"""
#if defined(__clang__) ? __clang_major__ < {OLDEST_CLANG} : __GNUC__ < {OLDEST_GCC}
#error "it is too old: gorgo needs gcc {OLDEST_GCC} or clang {OLDEST_CLANG}, or later"
#elif defined(_WIN32) && !defined(__clang__)
#error "gcc does not align the stack for wide vectors on Windows"
#endif
"""
ADVICE = (
    "Install one with `pip install ziglang`, `apt install gcc` or `xcode-select --install`, or "
    "name yours in the environment variable CC."
)


def find_compilers(problems: list[str]) -> Iterator[Compiler]:
    """Each compiler once, in order of preference. None is run.

    If CC names no program, that is added to `problems`.
    """
    seen = set()
    for name, *arguments in _commands():
        if (program := which(name)) and not _is_stub(program):
            if (key := (os.path.realpath(program), *arguments)) not in seen:
                seen.add(key)
                yield Compiler((program, *arguments))
        elif [name, *arguments] == split_variable("CC"):
            problems.append(f"The environment variable CC names {name!r}, which is not installed.")


def _commands() -> Iterator[list[str]]:
    if words := split_variable("CC"):
        yield words
    # On Windows the usual gcc and clang do not work, and Zig is installed with gorgo.
    if sys.platform != "win32":
        yield from ([name] for name in ("cc", "gcc", "clang", *_NUMBERED))
    if zig := bundled_zig():
        yield [zig, "cc"]
    yield ["zig", "cc"]


def _is_stub(program: str) -> bool:
    """Without the developer tools, running a compiler in a Mac's /usr/bin opens an installer."""
    if sys.platform != "darwin" or os.path.dirname(os.path.realpath(program)) != "/usr/bin":
        return False
    return not any(map(os.path.exists, (os.environ.get("DEVELOPER_DIR", ""), *_APPLES_TOOLS)))
