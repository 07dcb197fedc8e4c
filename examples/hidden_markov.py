"""Fit a hidden Markov model, and decode its states.

Only forward passes are written. The gradient of the log likelihood by the emission scores is the
posterior of each state; with max in place of logsumexp, it marks the likeliest path.
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import gorgo as gg

MEANS = np.array([-2.0, 0.0, 2.5])
DEVIATIONS = np.array([0.7, 1.0, 0.8])
MOVES = np.array([[0.95, 0.04, 0.01], [0.03, 0.94, 0.03], [0.02, 0.08, 0.90]])


def forward(log_moves, emissions, combine):
    """The scores of all paths, combined. Each state is equally likely at first."""

    def step(scores, emission):
        return combine(scores[:, None] + log_moves, axis=0) + emission, None

    scores, _ = gg.scan(step, emissions[0] - np.log(emissions.shape[1]), emissions[1:])
    return combine(scores)


def main(steps=2000, out="out"):
    rng = np.random.default_rng(0)
    states = [0]
    for _ in range(steps - 1):
        states.append(rng.choice(3, p=MOVES[states[-1]]))
    seen = rng.normal(MEANS[states], DEVIATIONS[states])

    y = gg.Input("y", ("time",))
    means = gg.Param(np.quantile(seen, [0.1, 0.5, 0.9]))
    deviations = gg.exp(gg.Param(np.zeros(3)))
    log_moves = gg.log_softmax(gg.Param(2 * np.eye(3)), axis=1)
    z = (y[:, None] - means) / deviations
    emissions = -0.5 * z**2 - gg.log(deviations * np.sqrt(2 * np.pi))

    likelihood = forward(log_moves, emissions, gg.logsumexp)
    gg.optim.minimize(-likelihood, gg.params(likelihood), y=seen)
    outputs = {
        "likelihood": likelihood,
        "means": means,
        "deviations": deviations,
        "moves": gg.exp(log_moves),
        "posterior": gg.grad(likelihood, emissions),
        "path": gg.grad(forward(log_moves, emissions, gg.max), emissions).argmax(axis=1),
    }
    found = gg.compile([y], outputs)(seen)

    accuracy = np.mean(found["path"] == states)
    print(f"Means      {found['means'].round(2)}  (true values {MEANS})")
    print(f"Deviations {found['deviations'].round(2)}  (true values {DEVIATIONS})")
    print(f"The likeliest path has the right state at {accuracy:.1%} of {steps} steps")
    if out:
        figure = Figure((8, 4), layout="constrained")
        top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 1])
        top.scatter(np.arange(steps)[:300], seen[:300], 8, [f"C{s}" for s in states[:300]])
        top.plot(found["means"][found["path"][:300]], "k", linewidth=1, drawstyle="steps-mid")
        top.set(ylabel="y", title="Readings, coloured by true state, and the likeliest path")
        bottom.stackplot(np.arange(steps)[:300], found["posterior"][:300].T)
        bottom.set(xlabel="step", ylabel="posterior", ylim=(0, 1))
        Path(out).mkdir(parents=True, exist_ok=True)
        figure.savefig(path := Path(out, "hidden_markov.png"))
        print(f"Wrote {path}")
    return {"y": seen, "accuracy": accuracy, **found}


if __name__ == "__main__":
    main()
