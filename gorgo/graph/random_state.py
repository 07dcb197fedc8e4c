"""The state of a random generator, and what becomes of it in a copy or a forked process."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from gorgo.errors import GraphError
from gorgo.graph.dtypes import Array, as_dtype
from gorgo.graph.leaves import Constant, Param
from gorgo.graph.node import Node

if TYPE_CHECKING:
    from numpy.random import SeedSequence

    Seed: TypeAlias = int | Sequence[int] | SeedSequence | None

WORD = as_dtype("uint64")
SIBLINGS = 2**32 - 1  # a child that `spawn` never reaches, whose own children seed a function
_UNSEEDED: WeakValueDictionary[int, RandomState] = WeakValueDictionary()


def _as_seed_sequence(seed: Seed) -> SeedSequence | None:
    if seed is None or isinstance(seed, np.random.SeedSequence):
        return seed
    try:
        return np.random.SeedSequence(seed)
    except (TypeError, ValueError):
        raise GraphError(
            "a seed must be an integer from 0 up, a list of them, a SeedSequence or None, not "
            f"{seed!r:.60}."
        ) from None


def _draw_os_keys(count: int) -> Array:
    return np.frombuffer(os.urandom(count * WORD.itemsize), WORD)


class RandomState(Param):
    """A generator's key, and how many calls have drawn from it.

    Without a seed, every copy takes a new key from the operating system, so that workers differ.
    """

    trainable = False
    seeded = True
    _sequence: SeedSequence | None = None  # a file does not keep it

    def __init__(self, seed: Seed, name: str | None = None) -> None:
        super().__init__(np.zeros(2, WORD), name)
        self.seed(seed)

    def seed(self, seed: Seed) -> None:
        """Start again from a seed."""
        sequence = _as_seed_sequence(seed)
        (key,) = _draw_os_keys(1) if sequence is None else sequence.generate_state(1, np.uint64)
        self.value = np.array([key, 0], WORD)
        self.__dict__["_sequence"] = sequence
        self.set_seeded(sequence is not None)

    def set_seeded(self, seeded: bool) -> None:
        """Say whether copies repeat this state's draws."""
        self.__dict__["seeded"] = seeded
        if seeded:
            _UNSEEDED.pop(id(self), None)
        else:
            _UNSEEDED[id(self)] = self

    def spawn(self, count: int) -> Sequence[Seed]:
        """Seeds for new streams, which differ from this one and from those spawned before."""
        if not self.seeded:
            return [None] * count
        if (sequence := self._sequence) is None:
            sequence = self.__dict__["_sequence"] = np.random.SeedSequence(int(self.value[0]))
        return sequence.spawn(count)

    def default_update(self) -> Node:
        return self + Constant([0, 1], WORD)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not self.seeded:
            self.seed(None)


def seed_states(params: Iterable[Param], seed: Seed) -> None:
    """Give each random state among some Params its own stream. The first takes `seed` itself."""
    root = _as_seed_sequence(seed)
    for i, state in enumerate(param for param in params if isinstance(param, RandomState)):
        if root is None or i == 0:
            state.seed(root)
        else:
            path = (*root.spawn_key, SIBLINGS, i)
            state.seed(
                np.random.SeedSequence(root.entropy, spawn_key=path, pool_size=root.pool_size)
            )


def _after_fork_in_child() -> None:
    """Rekey unseeded states after a fork. No other thread or device is in use in the child."""
    states = list(_UNSEEDED.values())
    for state, key in zip(states, _draw_os_keys(len(states)), strict=True):
        state.storage[0] = key


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
