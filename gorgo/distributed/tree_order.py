"""Orders the leaves of a tree alike on every rank, whose dicts may list their keys in any order."""

from __future__ import annotations

import numbers
from collections.abc import Iterator
from typing import Any

from gorgo.graph.node import Node
from gorgo.graph.tree import flatten


def _key(key: Any) -> str:
    """A key as text that is the same in every process. Where there is none, its position counts."""
    if isinstance(key, tuple):
        return f"({', '.join(map(_key, key))})"
    if isinstance(key, Node):
        return key.name
    if isinstance(key, str):
        return repr(str(key))
    return str(key) if isinstance(key, numbers.Number | bytes | None) else type(key).__name__


def _paths(tree: Any) -> Iterator[tuple[str | int, ...]]:
    if isinstance(tree, dict):
        for key, item in tree.items():
            yield from ((_key(key), *path) for path in _paths(item))
    elif any(leaf is tree for leaf in flatten(tree)):
        yield ()
    else:
        for i, item in enumerate(tree or ()):
            yield from ((i, *path) for path in _paths(item))


def order_leaves(tree: Any) -> tuple[list[int], str]:
    """Return the positions of a tree's leaves in the order that ranks send them, and a label."""
    paths = list(_paths(tree))
    order = sorted(range(len(paths)), key=lambda i: [(isinstance(x, str), x) for x in paths[i]])
    return order, ", ".join("x" + "".join(f"[{step}]" for step in paths[i]) for i in order)
