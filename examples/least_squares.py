"""Nonlinear least squares, with the whole fit compiled as one function.

With no argument, this fits a damped oscillation. Given a folder of .dat files from NIST's
Statistical Reference Datasets for nonlinear regression, it fits each from both of its starts.
"""

import re
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import gorgo as gg


def fit(model, xs, ys, starts):
    """From each start, the `b` with which `model(b, *xs)` fits `ys`, and its standard errors."""
    start = gg.Input("start", (len(starts[0]),))

    def residuals(b):
        return model(b, *map(gg.Constant, xs)) - ys

    b = gg.solvers.least_squares(residuals, start)
    slopes, variance = gg.jacobian(residuals(b), b), gg.sum(residuals(b) ** 2) / (len(ys) - b.size)
    errors = gg.sqrt(variance * gg.diag(gg.linalg.inv(slopes.T @ slopes)))
    return [*map(gg.compile([start], (b, errors)), starts)]


def oscillation(b, t):
    return b[0] * np.exp(-b[1] * t) * np.cos(b[2] * t + b[3])  # for nodes and arrays alike


def main(points=200, out="out"):
    truth = np.array([2.0, 0.3, 2.5, 0.5])
    t = np.linspace(0, 10, points)
    y = oscillation(truth, t) + np.random.default_rng(0).normal(0, 0.1, points)

    ((estimate, errors),) = fit(oscillation, [t], y, [[1.0, 0.5, 2.2, 0.0]])

    names = ["amplitude", "decay", "frequency", "phase"]
    for name, value, error, true in zip(names, estimate, errors, truth, strict=True):
        print(f"{name:10} {value:.3f} +- {error:.3f}  (true value {true})")
    if out:
        figure = Figure((7, 3.5), layout="constrained")
        axes = figure.subplots(subplot_kw={"xlabel": "t", "title": "A damped oscillation"})
        axes.plot(t, y, ".", color="gray", label="data")
        axes.plot(t, oscillation(estimate, t), label="fit")
        axes.legend()
        Path(out).mkdir(parents=True, exist_ok=True)
        figure.savefig(path := Path(out, "least_squares.png"))
        print(f"Wrote {path}")
    return {"t": t, "y": y, "estimate": estimate, "errors": errors}


def rational(b, x):
    top, bottom = b[: (b.shape[0] + 1) // 2], b[(b.shape[0] + 1) // 2 :]
    powers = gg.stack([x**k for k in range(top.shape[0])])
    return top @ powers / (1 + bottom @ powers[1:])


def peaks(b, x):
    bumps = (b[k] * gg.exp(-(((x - b[k + 1]) / b[k + 2]) ** 2)) for k in (2, 5))
    return b[0] * gg.exp(-b[1] * x) + sum(bumps)


def seasons(b, x):
    def cycle(period, cos, sin):
        return cos * gg.cos(2 * np.pi * x / period) + sin * gg.sin(2 * np.pi * x / period)

    return b[0] + cycle(12, b[1], b[2]) + cycle(*b[3:6]) + cycle(*b[6:9])


NIST_FAMILIES = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD Misra1a": lambda b, x: -b[0] * gg.expm1(-b[1] * x),
    "Chwirut1 Chwirut2": lambda b, x: gg.exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": seasons,
    "Eckerle4": lambda b, x: b[0] / b[1] * gg.exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1 Gauss2 Gauss3": peaks,
    "Hahn1 Kirby2 Thurber": rational,
    "Lanczos1 Lanczos2 Lanczos3": lambda b, x: gg.exp(-gg.outer(x, b[1::2])) @ b[::2],
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * gg.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * gg.exp(-x * b[3]) + b[2] * gg.exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x1, x2: b[0] - b[1] * x1 * gg.exp(-b[2] * x2),  # of log(y)
    "Rat42": lambda b, x: b[0] / (1 + gg.exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + gg.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - gg.arctan(b[2] / (x - b[3])) / np.pi,
}
NIST_MODELS = {name: model for names, model in NIST_FAMILIES.items() for name in names.split()}


def read_nist(path):
    """A file's name, predictors, response, two starts and certified values."""
    text = Path(path).read_text("utf-8", errors="replace")

    def find(what, pattern):
        if not (matches := re.findall(pattern, text, re.MULTILINE)):
            raise ValueError(f"{path} has no {what}. Is it a NIST StRD nonlinear regression file?")
        return matches

    def table(what, lines, rows, columns):
        try:
            values = np.loadtxt(lines, ndmin=2)
        except ValueError as error:
            raise ValueError(f"{path}: cannot read its {what}: {error}") from None
        if (found := len(values)) != int(rows):
            raise ValueError(f"{path} should have {rows} {what}, but has {found}.")
        if (found := values.shape[1]) != columns:
            raise ValueError(f"{path} should have {columns} columns of {what}, but has {found}.")
        return values.T

    name = find("'Dataset Name:' line", r"Dataset Name:\s*(\w+)")[0]
    if name not in NIST_MODELS:
        raise ValueError(f"{path}: there is no model for {name}. Add one to NIST_FAMILIES.")
    unknowns = find("count of parameters", r"(\d+)\s+Parameters")[0]
    count = find("count of observations", r"Number of Observations:\s*(\d+)")[0]
    lines = find("'b1 =' line", r"^\s*b\d+\s*=(.*)")
    *starts, certified, _ = table("parameters", lines, unknowns, 4)
    heading, *lines = find("'Data: y x' table", r"^\s*Data:\s+(y\s+x[\s\S]*)")[0].splitlines()
    y, *xs = table("observations", lines, count, len(heading.split()))
    return name, xs, np.log(y) if name == "Nelson" else y, starts, certified


def nist(folder):
    """For each problem, the certified digits that its worst parameter reaches from each start."""
    paths = sorted(Path(folder).glob("*.[dD][aA][tT]"))
    if not paths:
        raise ValueError(f"{folder} is not a folder with .dat files in it.")
    problems = [read_nist(path) for path in paths]
    digits = {}
    print(f"{'Problem':10} Start 1  Start 2")
    for name, xs, y, starts, certified in problems:
        errors = [abs(b / certified - 1).max() for b, _ in fit(NIST_MODELS[name], xs, y, starts)]
        digits[name] = -np.log10(np.maximum(errors, 1e-11))  # NIST certifies 11 digits
        print(f"{name:10} {digits[name][0]:7.1f}  {digits[name][1]:7.1f}")
    reached = np.array(list(digits.values()))
    print(f"{np.sum(reached >= 6)} of {reached.size} fits reach 6 digits", end="; ")
    print(f"the worst reaches {reached.min():.1f}.")
    return digits


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        try:
            nist(sys.argv[1])
        except (OSError, ValueError) as error:
            sys.exit(str(error))
