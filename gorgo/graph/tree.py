"""Nests: lists, tuples and dicts, within each other, whose leaves are nodes or arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gorgo.errors import ArgumentError


def flatten(nest: Any) -> list[Any]:
    """The leaves in order. None is an empty nest."""
    leaves: list[Any] = []
    map_tree(leaves.append, nest)
    return leaves


def map_tree(function: Callable[[Any], Any], nest: Any) -> Any:
    """The same nest, with `function` applied to each leaf."""
    if nest is None:
        return None
    if isinstance(nest, dict):
        return {key: map_tree(function, item) for key, item in nest.items()}
    if isinstance(nest, tuple) and hasattr(nest, "_fields"):
        return type(nest)(*(map_tree(function, item) for item in nest))
    if isinstance(nest, tuple):
        return tuple(map_tree(function, item) for item in nest)
    if isinstance(nest, list | _DICT_VALUES):
        return [map_tree(function, item) for item in nest]
    return function(nest)


_DICT_VALUES: Any = type({}.values())


def unflatten(like: Any, leaves: Iterable[Any]) -> Any:
    """The leaves, arranged as the nest `like` is."""
    remaining = iter(leaves)
    return map_tree(lambda _: next(remaining), like)


def leaf_names(nest: Any, path: str = "") -> Iterator[str]:
    """The keys and positions that lead to each of a function's outputs, joined by dots."""
    if hasattr(nest, "_asdict"):
        nest = nest._asdict()
    if isinstance(nest, dict):
        for key, item in nest.items():
            yield from leaf_names(item, f"{path}.{key}" if path else str(key))
    elif isinstance(nest, list | tuple):
        for i, item in enumerate(nest):
            yield from leaf_names(item, f"{path or 'output'}.{i}")
    elif nest is not None:
        yield path or "output"


def flatten_like(like: Any, nest: Any, what: str) -> list[Any]:
    """The parts of `nest` that stand where `like` has leaves. Dicts are matched by key."""
    if like is None and nest is None:
        return []
    if isinstance(like, dict):
        if isinstance(nest, dict) and like.keys() == nest.keys():
            return [leaf for key in like for leaf in flatten_like(like[key], nest[key], what)]
    elif isinstance(like, tuple | list | _DICT_VALUES):
        if isinstance(nest, tuple | list | _DICT_VALUES) and len(like) == len(nest):
            return [
                leaf for pair in zip(like, nest, strict=True) for leaf in flatten_like(*pair, what)
            ]
    elif like is not None and nest is not None and not isinstance(nest, dict):
        return [nest]
    expected, found = (map_tree(lambda _: ..., part) for part in (like, nest))
    raise ArgumentError(
        f"{what} must be arranged as {expected}, but is {found}.".replace("Ellipsis", "array")
    )
