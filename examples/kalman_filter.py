"""Track a target in the plane with a Kalman filter, and learn its noise by maximum likelihood."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import gorgo as gg
from gorgo import linalg

# The state is (x, y, x's speed, y's speed). Random kicks change the speeds; a sensor sees (x, y).
MOVE = np.eye(4) + np.eye(4, k=2)
KICK = np.vstack([0.5 * np.eye(2), np.eye(2)])
SEE = np.eye(2, 4)
TRUTH = np.array([0.1, 2.0])  # the standard deviations of a kick and of the sensor's error


def kalman(readings, kick, error):
    """The filtered states, and the log likelihood, from a state that starts as N(0, I)."""

    def step(belief, reading):
        mean, cov = belief
        surprise = reading - SEE @ mean
        spread = SEE @ cov @ SEE.T + error**2 * np.eye(2)
        gain = linalg.solve(spread, SEE @ cov).T
        distance = surprise @ linalg.solve(spread, surprise)
        likelihood = -0.5 * (distance + linalg.slogdet(2 * np.pi * spread).logabsdet)

        mean = mean + gain @ surprise
        keep = np.eye(4) - gain @ SEE
        cov = keep @ cov @ keep.T + error**2 * gain @ gain.T  # this form stays symmetric
        forecast = MOVE @ mean, MOVE @ cov @ MOVE.T + kick**2 * (KICK @ KICK.T)
        return forecast, (mean, likelihood)

    _, (means, likelihoods) = gg.scan(step, (np.zeros(4), np.eye(4)), readings)
    return means, gg.sum(likelihoods)


def main(steps=300, out="out"):
    rng = np.random.default_rng(0)
    states = [rng.normal(size=4)]
    for _ in range(steps - 1):
        states.append(MOVE @ states[-1] + KICK @ rng.normal(0, TRUTH[0], 2))
    track = np.array(states) @ SEE.T
    seen = track + rng.normal(0, TRUTH[1], track.shape)

    readings = gg.Input("readings", ("steps", 2))
    logs = gg.Param(np.zeros(2), name="logs")
    means, likelihood = kalman(readings, *gg.exp(logs))
    result = gg.optim.minimize(-likelihood, logs, readings=seen)
    filtered = gg.compile([readings], means)(seen)

    noise = np.exp(logs.value)
    before, after = (np.sqrt(np.mean((xy - track) ** 2)) for xy in (seen, filtered[:, :2]))
    print(f"Kick {noise[0]:.3f} and sensor error {noise[1]:.3f} (true values {TRUTH.tolist()})")
    print(f"RMS error in position: {before:.2f} as read, {after:.2f} filtered")
    if out:
        figure = Figure((7, 4), layout="constrained")
        axes = figure.subplots()
        axes.set(xlabel="x", ylabel="y", title="A Kalman filter: the first 80 steps")
        axes.plot(*seen[:80].T, ".", color="gray", label="readings")
        axes.plot(*track[:80].T, "k--", label="truth")
        axes.plot(*filtered[:80, :2].T, label="filtered")
        axes.legend()
        Path(out).mkdir(parents=True, exist_ok=True)
        figure.savefig(path := Path(out, "kalman_filter.png"))
        print(f"Wrote {path}")
    return {"readings": seen, "noise": noise, "likelihood": -result.fun, "filtered": filtered}


if __name__ == "__main__":
    main()
