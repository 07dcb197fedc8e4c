"""Trees: lists, tuples and dicts, within each other, whose leaves are nodes or arrays.

A `SparseMatrix` is a tree too, whose one leaf is its data.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gorgo.errors import ArgumentError
from gorgo.graph.sparse_matrix import SparseMatrix


def flatten(tree: Any) -> list[Any]:
    """The leaves in order. None is an empty tree."""
    leaves: list[Any] = []
    map_tree(leaves.append, tree)
    return leaves


def map_tree(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same tree, with `function` applied to each leaf."""
    if tree is None:
        return None
    if isinstance(tree, dict):
        return {key: map_tree(function, item) for key, item in tree.items()}
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*(map_tree(function, item) for item in tree))
    if isinstance(tree, tuple):
        return tuple(map_tree(function, item) for item in tree)
    if isinstance(tree, list | _DICT_VALUES):
        return [map_tree(function, item) for item in tree]
    if isinstance(tree, SparseMatrix):
        return tree._with_data(function(tree.data))
    return function(tree)


_DICT_VALUES: Any = type({}.values())


def unflatten(like: Any, leaves: Iterable[Any]) -> Any:
    """The leaves, arranged as the tree `like` is."""
    remaining = iter(leaves)
    return map_tree(lambda _: next(remaining), like)


def leaf_names(tree: Any, path: str = "") -> Iterator[str]:
    """The keys and positions that lead to each of a function's outputs, joined by dots."""
    if hasattr(tree, "_asdict"):
        tree = tree._asdict()
    if isinstance(tree, dict):
        for key, item in tree.items():
            yield from leaf_names(item, f"{path}.{key}" if path else str(key))
    elif isinstance(tree, list | tuple):
        for i, item in enumerate(tree):
            yield from leaf_names(item, f"{path or 'output'}.{i}")
    elif tree is not None:
        yield path or "output"


def flatten_like(like: Any, tree: Any, what: str) -> list[Any]:
    """The parts of `tree` that stand where `like` has leaves. Dicts are matched by key."""
    if like is None and tree is None:
        return []
    if isinstance(like, dict):
        if isinstance(tree, dict) and like.keys() == tree.keys():
            return [leaf for key in like for leaf in flatten_like(like[key], tree[key], what)]
    elif isinstance(like, tuple | list | _DICT_VALUES):
        if isinstance(tree, tuple | list | _DICT_VALUES) and len(like) == len(tree):
            return [
                leaf for pair in zip(like, tree, strict=True) for leaf in flatten_like(*pair, what)
            ]
    elif like is not None and tree is not None and not isinstance(tree, dict):
        return [tree.data if isinstance(tree, SparseMatrix) else tree]
    expected, found = (map_tree(lambda _: ..., part) for part in (like, tree))
    raise ArgumentError(
        f"{what} must be arranged as {expected}, but is {found}.".replace("Ellipsis", "array")
    )
