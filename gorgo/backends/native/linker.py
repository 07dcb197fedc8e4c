"""From kernels' text to their addresses: equal kernels once, and files in parallel."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gorgo.codegen.writer import Source, join_sources
from gorgo_native import cache, library

FILE_CHARACTERS = 6000  # less than this is not worth starting another compiler for
PAIR_CHARACTERS = 150_000  # for which two more are started


def c_file(sources: Iterable[Source]) -> str:
    """One C file, in which the kernels are named `kernel0`, `kernel1`, ..."""
    variants, body = join_sources(sources)
    return f'#include "kernel.h"\n{library.preamble(variants, body)}\n{body}'


def _weight(source: Source, present: Iterable[str] = ()) -> int:
    """How much text a kernel adds to a file that has some helpers already."""
    return len(source.text) + sum(map(len, source.helpers.keys() - present))


def link_kernels(sources: Sequence[Source]) -> tuple[list[int], list[cache.Library]]:
    """Each kernel's address, and the libraries, which must outlive any use of those."""
    unique = sorted({source.text: source for source in sources}.values(), key=lambda s: -_weight(s))
    total = sum(map(_weight, unique))
    # The files are the keys of the cache, so their number must not depend on that of the cores.
    count = 1 if total < FILE_CHARACTERS else 2 * (1 + total // PAIR_CHARACTERS)
    files: list[list[Source]] = [[] for _ in range(min(count, len(unique)))]
    helpers, weights = [set[str]() for _ in files], [0] * len(files)
    for source in unique:
        grown = [
            weight + _weight(source, own) for weight, own in zip(weights, helpers, strict=True)
        ]
        lightest = grown.index(min(grown))
        files[lightest].append(source)
        helpers[lightest].update(source.helpers)
        weights[lightest] = grown[lightest]
    files = [file for file in files if file]
    libraries = cache.load([c_file(file) for file in files])
    addresses = {
        source.text: loaded.address(f"kernel{i}")
        for file, loaded in zip(files, libraries, strict=True)
        for i, source in enumerate(file)
    }
    return [addresses[source.text] for source in sources], libraries
