"""empirical_bayes: the coverage of its errors, and its time beside grid EM, NUTS and refitting."""

import argparse
import itertools
import resource
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

from numpyro_vpsa import VPSA, ConvergenceError, empirical_bayes

TRUTH = {"within": 0.5, "between": 1.0, "noise": 1.0}
GRID_CELLS = {1: 200, 3: 48}  # along each axis; 24 were too few to reach our likelihood
GRID_FLOATS = 2**28  # in one of its arrays, of which it holds several
PATIENCE = 3  # times our own time, after which it is stopped
NEAR = 0.5  # of the log likelihood: grid EM stops when it is this near to ours


def model(count, unit, design, within, between, y=None):
    covariates = {"within": within} | ({} if between is None else {"between": between})
    fixed = sum(numpyro.sample(n, dist.Normal(0.0, 5.0)) * z for n, z in covariates.items())
    noise = numpyro.sample("noise", dist.HalfNormal(3.0))
    with numpyro.plate("unit", count):
        x = numpyro.sample("x", dist.Normal(0.0, 1.5).expand(design.shape[1:]).to_event(1))
    mean = jnp.sum(design * x[unit], 1) + fixed
    numpyro.sample("y", dist.Normal(mean, noise), obs=y)


def simulated(rng, count, effects, groups=True):
    """``effects + 4`` rows for each unit. The first effect is an intercept, with an sd of 1.1."""
    unit = np.repeat(np.arange(count), effects + 4)
    x = 0.5 * rng.normal(size=(count, effects))
    x[:, 0] += rng.choice([-1, 1], count) if groups else rng.normal(size=count)
    design = np.column_stack([np.ones(len(unit)), rng.normal(size=(len(unit), effects - 1))])
    within, between = rng.normal(size=len(unit)), rng.normal(size=count)[unit]
    y = np.sum(design * x[unit], 1) + TRUTH["within"] * within + TRUTH["between"] * between
    return count, unit, design, within, between, y + rng.normal(size=len(unit))


def fit(data, seed=0, **options):
    return VPSA(empirical_bayes(model, "unit"), progress_bar=False, **options).run(
        jax.random.key(seed), *data
    )


def timed(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def coverage(sets):
    for groups in (False, True):
        hits, failures = [], 0
        for seed in range(sets):
            data = simulated(np.random.default_rng([seed, groups]), 40, 1, groups)
            try:
                found = fit(data, seed, num_chains=1, num_samples=250)
            except ConvergenceError:
                failures += 1
                continue
            params, errors = found.params, found.standard_errors
            hits.append([abs(params[n] - v) < 1.96 * errors[n] for n, v in TRUTH.items()])
        shares = dict(zip(TRUTH, np.mean(hits, 0).round(3).tolist(), strict=True))
        print("two groups" if groups else "normal", shares, f"{failures} raised", flush=True)


def grid_em(data, goal, deadline):
    """EM for the NPMLE's weights and the shared values together, until it nears ``goal``."""
    count, _, design, within, between, y = data
    axis = np.linspace(-3, 3, GRID_CELLS[design.shape[1]])
    grid = np.stack(np.meshgrid(*[axis] * design.shape[1]), -1).reshape(-1, design.shape[1])
    fixed, rows = np.column_stack([within, between]), design.reshape(count, -1, design.shape[1])
    squares = np.einsum("urd,ure->ude", rows, rows).reshape(count, -1)
    quadratic = jnp.asarray(squares) @ jnp.asarray(
        (grid[:, :, None] * grid[:, None]).reshape(len(grid), -1).T
    )

    @jax.jit
    def step(quadratic, weights, effects, variance):
        residuals = (y - fixed @ effects).reshape(count, -1)
        errors = jnp.sum(residuals**2, 1)[:, None] + quadratic
        errors -= 2 * jnp.einsum("ur,urd->ud", residuals, rows) @ grid.T
        logs = jnp.log(weights) - errors / (2 * variance)
        value = jax.nn.logsumexp(logs, 1).sum() - len(y) * jnp.log(2 * np.pi * variance) / 2
        shares = jax.nn.softmax(logs, 1)
        own = jnp.einsum("urd,ud->ur", rows, shares @ grid).ravel()
        return (
            value,
            shares.mean(0),
            np.linalg.pinv(fixed) @ (y - own),
            jnp.sum(shares * errors) / len(y),
        )

    state = np.full(len(grid), 1 / len(grid)), np.zeros(2), np.float32(4)
    for turn in itertools.count():
        value, *state = step(quadratic, *state)
        if value > goal - NEAR or time.perf_counter() > deadline:
            return turn, goal - float(value)


def nuts(data):
    sampler = MCMC(NUTS(model), num_warmup=500, num_samples=1000, progress_bar=False)
    sampler.run(jax.random.key(0), *data)
    return jax.block_until_ready(sampler.get_samples())


def race(count, effects):
    data = simulated(np.random.default_rng(0), count, effects)
    if effects not in GRID_CELLS:
        # So many effects would absorb a covariate that is constant within units.
        data = *data[:4], None, data[5] - TRUTH["between"] * data[4]
    found, seconds = timed(lambda: fit(data))
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{count} units, {effects} effects: {seconds:.1f} s, {megabytes:.0f} MB", flush=True)
    print(f"  NUTS {timed(lambda: nuts(data))[1]:.1f} s", flush=True)
    if effects in GRID_CELLS and count * GRID_CELLS[effects] ** effects <= GRID_FLOATS:
        goal = found.mean_fields["unit_log_density"].sum(1).mean()
        deadline = time.perf_counter() + PATIENCE * seconds
        (turns, gap), seconds = timed(lambda: grid_em(data, goal, deadline))
        print(f"  grid EM {seconds:.1f} s ({turns} steps, {gap:.1f} short)", flush=True)


def resampling(count=40):
    data = simulated(np.random.default_rng(0), count, 1)
    found = fit(data)
    found.bootstrap(jax.random.key(0), 4)
    refit = timed(lambda: fit(data, 1))[1]
    loo, bootstrap = timed(found.loo)[1], timed(lambda: found.bootstrap(jax.random.key(0)))[1]
    print(
        f"refit {refit:.2f} s; of that, loo {loo / count / refit:.3f} for each unit, "
        f"and the bootstrap {bootstrap / 200 / refit:.3f} for each replicate"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coverage", type=int, metavar="DATA_SETS")
    parser.add_argument("--race", type=int, nargs=2, metavar=("UNITS", "EFFECTS"))
    parser.add_argument("--resampling", action="store_true")
    options = parser.parse_args()
    if options.coverage:
        coverage(options.coverage)
    if options.race:
        race(*options.race)
    if options.resampling:
        resampling()
