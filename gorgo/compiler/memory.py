"""Placing buffers in one arena, so that those which are never alive together share memory."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

K = TypeVar("K")


def stacked(lives: Mapping[K, tuple[int, int]], sizes: Mapping[K, int]) -> dict[K, list[K]]:
    """For each buffer, from the bottom of the arena up, those that it must lie above.

    `lives` gives the first and the last time that each is used. The sizes choose the arrangement,
    but it stays valid for any others, so a named size costs new offsets and no new plan.
    """
    offsets = _offsets(lives, sizes)
    times: list[int] = [-1]  # the skyline: from each of these times on, `tops` is uppermost
    tops: list[K | None] = [None]
    below = {}
    for key in sorted(lives, key=offsets.__getitem__):
        first, last = lives[key]
        start, end = bisect.bisect_right(times, first) - 1, bisect.bisect_right(times, last + 1)
        covered = tops[start : bisect.bisect_right(times, last)]
        below[key] = [top for top in dict.fromkeys(covered) if top is not None]
        start += times[start] < first
        times[start:end], tops[start:end] = [first, last + 1], [key, tops[end - 1]]
    return below


def _offsets(lives: Mapping[K, tuple[int, int]], sizes: Mapping[K, int]) -> dict[K, int]:
    """Largest first, each in the lowest gap that is free for all its life."""
    keys = sorted(lives, key=lambda key: -sizes[key])
    table = np.zeros((4, len(keys)), np.int64)
    offsets = {}
    for count, key in enumerate(keys):
        first, last = lives[key]
        size = min(max(sizes[key], 1), 2**44)
        births, deaths, starts, ends = table[:, :count]
        (alive,) = np.nonzero((births <= last) & (deaths >= first))
        alive = alive[np.argsort(starts[alive])]
        floors = np.concatenate([[0], np.maximum.accumulate(ends[alive])])
        (gaps,) = np.nonzero(starts[alive] - floors[:-1] >= size)
        offsets[key] = offset = int(floors[gaps[0] if gaps.size else -1])
        table[:, count] = first, last, offset, offset + size
    return offsets
