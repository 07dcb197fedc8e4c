"""The folder of compiled libraries, which any number of processes share without a lock.

An entry is a shared library followed by a checksum, which the dynamic loader ignores. It appears
by atomic rename and is never changed in place. It is verified before each load, because loading
a truncated library kills the process with SIGBUS. A compiler's verdict is kept in the same way.
"""

import hashlib
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, TypeVar

from gorgo_native.target import architecture
from gorgo_native.toolchain import ToolchainError, scratch_folder

T = TypeVar("T")
Kind = Literal["verdict", "program", "cubin"]

DEFAULT_SIZE = "128M"

_DIGEST_BYTES = 16
_OUR_FILES = re.compile(r"([0-9a-f]{32})+\.(so|verdict|program|cubin|[0-9a-f]{16}\.tmp)")
_ABANDONED_SECONDS = 3600
_warned: dict[object, object] = {}


def folder() -> Path:
    """GORGO_CACHE_DIR, or else `gorgo` in the user's cache folder."""
    if chosen := os.environ.get("GORGO_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
    if os.path.isabs(caches := os.environ.get(variable, "")):
        return Path(caches, "gorgo")
    # Anchored at the root, since "~" stays as it is for a user with no home.
    home = Path("/", os.path.expanduser("~"))
    return home / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "gorgo"


def size_limit() -> int:
    """GORGO_CACHE_SIZE, in bytes."""
    text = os.environ.get("GORGO_CACHE_SIZE") or DEFAULT_SIZE
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(?:I?B)?", text.strip().upper())
    if not size:
        raise ValueError(f"GORGO_CACHE_SIZE is {text!r}. Give a size such as 500000, 200M or 2G.")
    return int(float(size[1]) * 1024 ** ["", "K", "M", "G", "T"].index(size[2]))


def make_key(*parts: str | bytes) -> str:
    """The name of the entry that is built from these parts on this kind of machine."""
    return _digest(sys.platform, architecture(), *parts).hex()


def find(key: str, load: Callable[[Path], T]) -> T | None:
    """Load an entry, or return None if it is missing, damaged or will not load."""
    path = folder() / f"{key}.so"
    try:
        return None if _read(path) is None else load(path)
    except (OSError, ImportError):
        return None


def find_any(prefix: str, load: Callable[[Path], T]) -> T | None:
    """Load an entry whose key starts with `prefix`, if there is one that loads."""
    try:
        names = [name for name in os.listdir(folder()) if name.startswith(prefix)]
    except OSError:
        return None
    return next(filter(None, (find(Path(name).stem, load) for name in sorted(names))), None)


def add(key: str, library: bytes, load: Callable[[Path], T], keep: bool = True) -> T:
    """Load a newly built library, and keep it if that is wanted and the cache can."""
    cache = folder()
    try:
        with _temporary_entry(cache, key, library) as temporary:
            # Loading comes first: once published, the file may be evicted by another process.
            loaded = load(temporary)
            if keep:
                with suppress(OSError):
                    temporary.replace(cache / f"{key}.so")
            return loaded
    except (OSError, ImportError) as error:
        loaded = _load_from_scratch(library, load)
        warn_once(
            cache,
            f"gorgo cannot use its cache in {cache} ({error}), so it is using a temporary folder "
            "and will compile again on each run. Set GORGO_CACHE_DIR to a writable folder.",
        )
        return loaded


def find_data(key: str, kind: Kind) -> bytes | None:
    """What `add_data` kept, or None if it is missing or damaged."""
    return _read(folder() / f"{key}.{kind}")


def add_data(key: str, kind: Kind, data: bytes) -> None:
    """Keep the outcome of a compiler's test, a whole program or a GPU's code, if the cache can."""
    with suppress(OSError), _temporary_entry(folder(), key, data) as temporary:
        temporary.replace(temporary.with_name(f"{key}.{kind}"))


def find_verdict(key: str) -> str | None:
    """The outcome of a compiler's test, or None if it is not known."""
    return None if (data := find_data(key, "verdict")) is None else data.decode()


def _read(path: Path) -> bytes | None:
    """An entry without its checksum, if that is right. The entry then counts as recently used."""
    try:
        contents = path.read_bytes()
    except OSError:
        return None
    body = contents[:-_DIGEST_BYTES]
    if contents[-_DIGEST_BYTES:] != _digest(path.stem, body):
        return None
    with suppress(OSError):  # a read-only cache still serves what it has
        os.utime(path)
    return body


@contextmanager
def _temporary_entry(cache: Path, key: str, contents: bytes) -> Iterator[Path]:
    """Write an entry under a temporary name, and remove it afterwards unless it was renamed."""
    temporary = cache / f"{key}.{os.urandom(8).hex()}.tmp"
    try:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        temporary.write_bytes(contents + _digest(key, contents))
        yield temporary
    finally:
        with suppress(OSError):
            temporary.unlink()


def trim() -> None:
    """Remove the least recently used entries until the cache is within its size limit."""
    room = size_limit()
    for path, status in sorted(_list_entries(), key=lambda file: -file[1].st_mtime_ns):
        if path.endswith(".tmp"):  # being written, or left by a process that was killed
            unwanted = time.time() - status.st_mtime > _ABANDONED_SECONDS
        else:
            room -= status.st_size
            unwanted = room < 0
        if unwanted:
            with suppress(OSError):
                os.unlink(path)


def _list_entries() -> list[tuple[str, os.stat_result]]:
    """The folder is the user's choice, so it may hold files that are not ours to remove."""
    files = []
    with suppress(OSError), os.scandir(folder()) as entries:
        for entry in entries:
            if _OUR_FILES.fullmatch(entry.name):
                with suppress(OSError):
                    files.append((entry.path, entry.stat()))
    return files


def _load_from_scratch(library: bytes, load: Callable[[Path], T]) -> T:
    with scratch_folder() as scratch:  # a loaded library outlives its file
        path = scratch / "library.so"
        path.write_bytes(library)
        try:
            return load(path)
        except (OSError, ImportError) as error:
            raise ToolchainError(
                f"Cannot load compiled code: {error}. If the file system forbids running code, "
                "set GORGO_CACHE_DIR to a folder on one that allows it."
            ) from None


def warn_once(topic: object, message: str) -> None:
    """Give a warning, unless this process has given one on the same topic."""
    token = object()
    if _warned.setdefault(topic, token) is token:  # atomic, so one thread wins
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _digest(*parts: str | bytes) -> bytes:
    digest = hashlib.blake2b(digest_size=_DIGEST_BYTES)
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(b"%d:" % len(data))  # so that ("ab", "c") differs from ("a", "bc")
        digest.update(data)
    return digest.digest()
