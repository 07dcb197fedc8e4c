"""Sample a hierarchical PyMC model of exam scores, in which small schools borrow from the rest.

It needs Python 3.12 and the `pymc` extra. The only line that is gorgo's is the call of `sample`.
"""

from pathlib import Path

import arviz
import numpy as np
import pymc as pm
from matplotlib.figure import Figure

import gorgo.pymc

TRUTH = {"average": 60.0, "between": 5.0, "per_hour": 2.0, "within": 10.0}


def simulate(schools):
    """Each pupil's school, hours of study above the mean, and score. Later schools are larger."""
    rng = np.random.default_rng(0)
    school = np.repeat(np.arange(schools), np.geomspace(2, 80, schools).astype(int))
    levels = rng.normal(TRUTH["average"], TRUTH["between"], schools)
    hours = rng.normal(0, 2, school.size)
    return school, hours, rng.normal(levels[school] + TRUTH["per_hour"] * hours, TRUTH["within"])


def plot(trace, school, hours, scores):
    figure = Figure((10, 5.5), layout="constrained")
    axes = figure.subplot_mosaic([["schools", "schools"], ["chains", "density"]])
    posterior, sizes = trace.posterior, np.bincount(school)
    low, middle, high = posterior["level"].quantile([0.05, 0.5, 0.95], ["chain", "draw"]).values
    own = np.bincount(school, scores - float(posterior["per_hour"].mean()) * hours) / sizes
    places, panel = np.arange(sizes.size), axes["schools"]
    panel.errorbar(places, middle, [middle - low, high - middle], fmt="o", label="posterior, 90%")
    panel.plot(places, own, "x", label="the school's own mean")
    panel.axhline(float(posterior["average"].mean()), color="grey", linewidth=0.8)
    panel.set(xlabel="pupils in the school", ylabel="level")
    panel.set_xticks(places, sizes)
    panel.legend(ncols=2)
    for chain in posterior["between"].values:
        axes["chains"].plot(chain, linewidth=0.4)
        axes["density"].hist(chain, np.linspace(0, 12, 31), density=True, histtype="step")
    axes["density"].axvline(TRUTH["between"], color="black", label="true value")
    axes["density"].legend()
    axes["chains"].set(xlabel="draw", ylabel="spread between schools")
    axes["density"].set(xlabel="spread between schools", ylabel="density in each chain")
    return figure


def main(schools=30, draws=1000, out="out"):
    school, hours, scores = data = simulate(schools)
    with pm.Model(coords={"school": range(schools)}):
        average, between = pm.Normal("average", 50, 20), pm.HalfNormal("between", 10)
        offset = pm.Normal("offset", dims="school")
        level = pm.Deterministic("level", average + between * offset, dims="school")
        expected = level[school] + pm.Normal("per_hour", 0, 5) * hours
        pm.Normal("score", expected, pm.HalfNormal("within", 20), observed=scores)
        trace = gorgo.pymc.sample(draws, random_seed=0)

    print(arviz.summary(trace, list(TRUTH)))
    if out:
        Path(out).mkdir(parents=True, exist_ok=True)
        plot(trace, *data).savefig(path := Path(out, "hierarchical.png"))
        print(f"Wrote {path}")
    return {"trace": trace}


if __name__ == "__main__":
    main()
