"""Standard test problems, for nodes and arrays alike. Each has one vector of parameters."""

from typing import NamedTuple

import numpy as np


class Problem(NamedTuple):
    slope: object  # of a stacking function, a state and the parameters
    start: np.ndarray
    times: np.ndarray
    parameters: np.ndarray
    scale: float  # of the smallest component that matters


def robertson(stack, y, k):
    a, b, c = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return stack([c - a, a - b - c, b])


def van_der_pol(stack, y, k):
    return stack([y[1], k[0] * (1 - y[0] ** 2) * y[1] - y[0]])


def hires(stack, y, k):
    reaction = k[2] * y[5] * y[7]
    return stack(
        [
            -k[0] * y[0] + k[1] * y[1] + 8.32 * y[2] + 0.0007,
            k[0] * y[0] - 8.75 * y[1],
            -10.03 * y[2] + k[1] * y[3] + 0.035 * y[4],
            8.32 * y[1] + k[0] * y[2] - 1.12 * y[3],
            -1.745 * y[4] + k[1] * y[5] + k[1] * y[6],
            -reaction + 0.69 * y[3] + k[0] * y[4] - k[1] * y[5] + 0.69 * y[6],
            reaction - 1.81 * y[6],
            -reaction + 1.81 * y[6],
        ]
    )


def arenstorf(stack, y, k):
    moon, earth = k[0], 1 - k[0]
    near, far = (((y[0] - x) ** 2 + y[1] ** 2) ** 1.5 for x in (-moon, earth))
    pull = earth * (y[0] + moon) / near + moon * (y[0] - earth) / far
    return stack(
        [y[2], y[3], y[0] + 2 * y[3] - pull, y[1] * (1 - earth / near - moon / far) - 2 * y[2]]
    )


POINTS = 40


def brusselator(stack, y, k):
    xp = y.__array_namespace__()

    def diffusion(u, edge):
        ends = xp.full(1, edge)
        return 0.02 * (POINTS + 1) ** 2 * xp.diff(xp.concat([ends, u, ends]), 2)

    u, v = y[:POINTS], y[POINTS:]
    return xp.concat(
        [
            k[0] + u * u * v - (k[1] + 1) * u + diffusion(u, 1.0),
            k[1] * u - u * u * v + diffusion(v, 3.0),
        ]
    )


def _problem(slope, start, times, parameters, scale=1.0):
    return Problem(slope, *(np.array(x, float) for x in (start, times, parameters)), scale)


_WAVE = 1 + np.sin(2 * np.pi * np.arange(1, POINTS + 1) / (POINTS + 1))
PROBLEMS = {
    "Robertson": _problem(
        robertson, [1, 0, 0], [0, *np.logspace(-3, 5, 9)], [0.04, 3e7, 1e4], 1e-6
    ),
    "Van der Pol": _problem(van_der_pol, [2, 0], np.linspace(0, 2000, 5), [1000], 1e-3),
    "HIRES": _problem(
        hires, [1, *[0] * 6, 0.0057], np.linspace(0, 321.8122, 6), [1.71, 0.43, 280], 1e-4
    ),
    "Arenstorf": _problem(
        arenstorf, [0.994, 0, 0, -2.00158510637908], np.linspace(0, 15, 6), [0.012277471]
    ),
    "Brusselator": _problem(brusselator, [*_WAVE, *[3] * POINTS], np.linspace(0, 10, 6), [1, 3]),
}
