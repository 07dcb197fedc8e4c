"""Hashes of graphs by their structure. Where a node was made is no part of that."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence

from gorgo.graph.leaves import Constant
from gorgo.graph.node import Node


def is_builtin(op: type[Node]) -> bool:
    """Whether an op is gorgo's own, and not a user's."""
    return op.__module__.startswith("gorgo.")


def digest_graph(leaves: Sequence[Node], order: Iterable[Node], outputs: Iterable[Node]) -> str:
    """A hash of the nodes in `order`, as a function of some leaves.

    It is the same in every process, unless the graph holds a user's op.
    """
    slots = {leaf: i for i, leaf in enumerate(leaves)}
    slot = slots.__getitem__
    parts: list[object] = [(x.shape, x.dtype.char, x.weak) for x in leaves]
    names: dict[type[Node], object] = {}
    hasher = hashlib.blake2b(digest_size=16)
    for node in order:
        if node in slots:
            continue
        slots[node], op = len(slots), type(node)
        if op not in names:
            names[op] = op.__name__ if is_builtin(op) else f"#{id(op)}"
        parts.append(names[op])
        if isinstance(node, Constant):
            parts += node.shape, node.dtype.char
            hasher.update(node.value.data if node.value.size else b"")
            continue
        parts += map(slot, node.inputs)
        if node.attrs:
            # A user's op may have attrs whose text does not tell them apart.
            parts.append(node.attrs if is_builtin(op) else [*map(_exactly, node.attrs.values())])
    hasher.update(repr([parts, [*map(slot, outputs)]]).encode(errors="surrogatepass"))
    return hasher.hexdigest()


def _exactly(value: object) -> object:
    if type(value) is tuple:
        return tuple(map(_exactly, value))
    return value if type(value) in (bool, int, float, str, type(None)) else ("id", id(value))
