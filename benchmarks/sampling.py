"""Effective draws a second of PyMC models, by gorgo, by nutpie with numba, and by NumPyro.

    sampling.py [MODEL ...]

Each system runs in its own process from empty caches, with 4 chains of 1,000 + 1,000 draws on all
cores. The count is the least bulk ESS of any free variable. The first figure times everything from
the built model to the trace. The second times a repeat of the sampling alone, tuning included.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

SIZES = {"draws": 1000, "tune": 1000, "chains": 4}


def schools(pm, rng):
    """A few numbers, so the sampler's own work counts."""
    errors = rng.uniform(9, 18, 8)
    effects = pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * pm.Normal("raw", shape=8)
    pm.Normal("y", effects, errors, observed=rng.normal(8, errors))


def groups(pm, rng):
    """10,000 observations in 300 groups."""
    group, x = rng.integers(300, size=10_000), rng.normal(size=10_000)
    level = pm.Normal("mu") + pm.HalfNormal("spread") * pm.Normal("raw", shape=300)
    y = rng.normal(0, 0.3, 300)[group] + 0.5 * x + rng.normal(size=x.size)
    pm.Normal("y", level[group] + pm.Normal("slope") * x, pm.HalfNormal("sigma"), observed=y)


def logistic(pm, rng):
    """5,000 observations of 20 features."""
    x = rng.normal(size=(5000, 20))
    y = rng.logistic(x @ rng.normal(0, 0.3, 20)) > 0
    pm.Bernoulli("y", logit_p=x @ pm.Normal("weights", shape=20), observed=y)


def mixture(pm, rng):
    """2,000 observations from three normals."""
    ordered = pm.distributions.transforms.ordered
    means = pm.Normal("means", 0, 5, shape=3, transform=ordered, initval=[-4, 0, 4])
    y = rng.normal(rng.choice([-4, 0, 4], 2000))
    pm.NormalMixture("y", pm.Dirichlet("w", np.full(3, 5)), means, pm.HalfNormal("s"), observed=y)


def garch(pm, rng):
    """A scan of 500 steps."""
    alpha = pm.Uniform("alpha")
    beta = pm.Uniform("beta", 0, 1 - alpha)
    pm.GARCH11("y", pm.HalfNormal("omega"), alpha, beta, 1.0, observed=rng.standard_t(5, 500))


MODELS = {build.__name__: build for build in (schools, groups, logistic, mixture, garch)}


def with_gorgo(model):
    import nutpie

    import gorgo.pymc

    launch, models = nutpie.sample, []
    nutpie.sample = lambda compiled, **options: (
        models.append(compiled) or launch(compiled, **options)
    )
    trace = gorgo.pymc.sample(model=model, random_seed=1, quiet=True, **SIZES)
    return trace, lambda: launch(models[0], seed=1, progress_bar=False, **SIZES)


def with_numba(model):
    import nutpie

    compiled = nutpie.compile_pymc_model(model)

    def run():
        return nutpie.sample(compiled, seed=1, progress_bar=False, **SIZES)

    return run(), run


def with_numpyro(model):
    """JAX's disk cache is what spares a repeat its compiling. It is traced again, as for a user."""
    import jax
    from pymc.sampling.jax import sample_numpyro_nuts

    jax.config.update("jax_compilation_cache_dir", os.environ["GORGO_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

    def run():
        options = {"progressbar": False, "compute_convergence_checks": False}
        return sample_numpyro_nuts(model=model, random_seed=1, **options, **SIZES)

    return run(), run


SYSTEMS = {"gorgo": with_gorgo, "numba": with_numba, "NumPyro": with_numpyro}


def measure(name, system):
    import arviz
    import nutpie  # noqa: F401  (so that no system's time has this import)
    import pymc as pm

    with pm.Model() as model:
        MODELS[name](pm, np.random.default_rng(0))
    start = time.perf_counter()
    trace, repeat = SYSTEMS[system](model)
    middle = time.perf_counter()
    repeat()
    seconds = middle - start, time.perf_counter() - middle
    sizes = arviz.ess(trace, var_names=[x.name for x in model.free_RVs])
    print(json.dumps([min(float(size.min()) for size in sizes.values()), *seconds]))


def spawn(name, system):
    with tempfile.TemporaryDirectory() as folder:
        env = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
        env |= {"GORGO_CACHE_DIR": folder, "NUMBA_CACHE_DIR": folder}
        env["PYTENSOR_FLAGS"] = f"base_compiledir={folder},cxx="
        command = [sys.executable, __file__, "--worker", name, system]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return measure(*options.worker)
    print(f"{'':18}{'ESS':>6}{'seconds':>9}{'ESS/s':>8}{'without compiling':>19}")
    for name in options.models:
        for system in SYSTEMS:
            size, whole, alone = spawn(name, system)
            line = f"{size:6.0f}{whole:9.1f}{size / whole:8.0f}{size / alone:19.0f}"
            print(f"{name:10}{system:8}{line}", flush=True)


if __name__ == "__main__":
    main()
