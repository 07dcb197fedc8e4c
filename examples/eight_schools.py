"""The eight schools model under Hamiltonian Monte Carlo.

The whole sampler is one graph: a scan over draws, around a scan over leapfrog steps, around the
gradient of the log density. The chains run side by side along the first axis.
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import gorgo as gg

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def log_density(q):
    """mu ~ N(0, 5), tau ~ half-Cauchy(5) and theta = mu + tau * z, for q = (mu, log tau, z)."""
    mu, log_tau, z = q[0], q[1], q[2:]
    tau = gg.exp(log_tau)
    prior = -0.5 * (mu / 5) ** 2 - gg.log1p((tau / 5) ** 2) + log_tau - 0.5 * gg.sum(z**2)
    return prior - 0.5 * gg.sum(((EFFECTS - (mu + tau * z)) / ERRORS) ** 2)


def sampler(log_density, start, draws, steps, step_size, rng):
    """Each draw of each chain, and whether its proposal was accepted."""
    log_densities = gg.vmap(log_density)

    def energy(q, p):
        return 0.5 * gg.sum(p**2, axis=1) - log_densities(q)

    def transition(q, _):
        size = step_size * rng.uniform(0.5, 1.5, (q.shape[0], 1))  # varied, to avoid resonance

        def leapfrog(state, _):
            q, p = state
            q = q + 0.5 * size * p
            p = p + size * gg.grad(gg.sum(log_densities(q)), q)
            return (q + 0.5 * size * p, p), None

        p = rng.standard_normal(q.shape)
        (new_q, new_p), _ = gg.scan(leapfrog, (q, p), length=steps)
        accept = gg.log(rng.random(q.shape[:1])) < energy(q, p) - energy(new_q, new_p)
        q = gg.where(accept[:, None], new_q, q)
        return q, (q, accept)

    return gg.scan(transition, start, length=draws)[1]


def main(draws=20_000, warmup=500, chains=4, out="out"):
    start = gg.Input("start", ("chains", 10))
    rng = gg.random.Generator(0)
    sample = gg.compile([start], sampler(log_density, start, warmup + draws, 16, 0.3, rng))
    q, accepted = sample(np.random.default_rng(0).normal(size=(chains, 10)))
    mu, tau = q[warmup:, :, 0], np.exp(q[warmup:, :, 1])

    print(f"{chains} chains of {draws} draws; {accepted.mean():.0%} of proposals accepted")
    for name, values in {"mu": mu, "tau": tau}.items():
        print(f"{name:3} has posterior mean {values.mean():.2f} and deviation {values.std():.2f}")
    if out:
        figure = Figure((8, 3.2), layout="constrained")
        figure.suptitle("Eight schools: the posterior, one line for each chain")
        left, right = figure.subplots(1, 2)
        left.hist(mu, 40, range=(-8, 16), density=True, histtype="step")
        right.hist(tau, 40, range=(0, 20), density=True, histtype="step")
        left.set(xlabel="mu", ylabel="density")
        right.set(xlabel="tau")
        Path(out).mkdir(parents=True, exist_ok=True)
        figure.savefig(path := Path(out, "eight_schools.png"))
        print(f"Wrote {path}")
    return {"mu": mu, "tau": tau, "acceptance": accepted.mean()}


if __name__ == "__main__":
    main()
