"""Predictively oriented posteriors, against their minimisers on a grid."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_distribution, draws, grid_cdf, limit, normal, run, spring
from scipy import optimize, special, stats

from numpyro_vpsa import predictively_oriented

RNG = np.random.default_rng(0)
GROUPS = np.where(RNG.random(150) < 0.3, 3.0, -2.0) + RNG.normal(size=150)


def log_score_law(log_prior, log_likelihood, rate=1.0):
    """Minimise −rate Σ log(q · p) + KL(q ‖ prior) over grid weights q, by EM."""
    likelihood = np.exp(log_likelihood - log_likelihood.max(0))
    q, multiplier = np.full(len(log_prior), 1 / len(log_prior)), rate * likelihood.shape[1]
    for _ in range(3000):
        counts = rate * q * (likelihood @ (1 / (q @ likelihood))) + 1e-300
        for _ in range(3):
            omega = special.wrightomega(np.log(counts) - log_prior + multiplier)
            q = np.exp(log_prior - multiplier + omega)
            multiplier += np.log(q.sum()) * q.sum() / (q / (1 + omega)).sum()
        q /= q.sum()
    return q


def quadratic_law(log_prior, linear, pair):
    """Minimise q · linear + ½ qᵀ pair q + KL(q ‖ prior), by raising the strength in stages."""
    field = np.zeros(len(linear))
    for strength in np.geomspace(1e-3, 1, 20):

        def residual(field, strength=strength):
            q = special.softmax(log_prior - field)
            jacobian = np.eye(len(q)) + strength * pair @ (np.diag(q) - np.outer(q, q))
            return field - strength * (linear + pair @ q), jacobian

        field = optimize.root(residual, field, jac=True).x
    return special.softmax(log_prior - field)


def location(y, noise=1.0, centre=0.0, spread=3.0, family=dist.Normal, size=None):
    x = numpyro.sample("x", dist.Normal(centre, spread))
    with numpyro.plate("data", size or len(y)):
        numpyro.sample("y", family(x, noise), obs=y)


GRID = np.linspace(-8, 9, 400)
PRIOR = stats.norm.logpdf(GRID, 0, 3)


@pytest.fixture(scope="module")
def groups():
    return run(predictively_oriented(location), GROUPS), log_score_law(
        PRIOR, stats.norm.logpdf(GROUPS, GRID[:, None])
    )


def test_log_score(groups):
    assert_distribution(draws(groups[0]), grid_cdf(GRID, groups[1]))


def test_raw_units_far_from_zero(groups):
    fit = run(predictively_oriented(location), 4000 + 400 * GROUPS, 400.0, 4000.0, 1200.0)
    assert_distribution((draws(fit) - 4000) / 400, grid_cdf(GRID, groups[1]))


def test_held_out_density_beats_the_bayesian_posterior(groups):
    fit, q = groups
    y = np.array([-3.0, -2.0, 3.0, 4.0])
    density = fit.log_predictive_density(y)["y"]
    np.testing.assert_allclose(density, np.log(q @ stats.norm.pdf(y, GRID[:, None])), atol=0.12)
    assert density.sum() > run(location, GROUPS).log_predictive_density(y)["y"].sum() + 5


def test_each_predicted_observation_has_its_own_particle(groups):
    fit, q = groups
    y = np.asarray(fit.predict(KEY, None, size=3)["y"])
    assert_distribution(y[:, 0], lambda v: stats.norm.cdf(v[:, None], GRID) @ q)
    assert np.abs(np.corrcoef(y.T) - np.eye(3)).max() * len(y) ** 0.5 < limit(3)


def test_unit_posteriors(groups):
    fit, q = groups
    weights = q[:, None] * stats.norm.pdf(GROUPS, GRID[:, None])
    weights /= weights.sum(0)
    units = fit.unit_posteriors(0.8)["x"]
    assert np.abs(units["mean"] - GRID @ weights).mean() < 0.03
    inside = (GRID[:, None] >= units["lower"]) & (GRID[:, None] <= units["upper"])
    assert (weights * inside).sum(0).mean() == pytest.approx(0.8, abs=0.03)


def test_gross_outliers_get_their_own_mass():
    y, grid = np.append(RNG.normal(size=100), [50.0, -30.0]), np.linspace(-34, 54, 1800)
    q = log_score_law(stats.norm.logpdf(grid, 0, 3), stats.norm.logpdf(y, grid[:, None]))
    x = draws(run(predictively_oriented(location), y, num_samples=5000))
    for region in (lambda v: v > 20, lambda v: v < -20):
        mass = q @ region(grid)
        assert abs(region(x).mean() - mass) < limit(2) * np.sqrt(mass / len(x))


def test_counts_with_a_mask_and_a_learning_rate():
    y, keep = RNG.poisson(np.where(RNG.random(100) < 0.4, 2.0, 15.0)), np.arange(100) % 4 > 0

    def model():
        x = numpyro.sample("x", dist.Gamma(2.0, 0.2))
        with numpyro.plate("data", 100), numpyro.handlers.mask(mask=keep):
            numpyro.sample("y", dist.Poisson(x), obs=np.where(keep, y, 999))

    grid = np.linspace(0.025, 39.975, 800)
    q = log_score_law(
        stats.gamma.logpdf(grid, 2, scale=5), stats.poisson.logpmf(y[keep], grid[:, None]), 0.5
    )
    assert_distribution(
        draws(run(predictively_oriented(model, learning_rate=0.5))), grid_cdf(grid, q)
    )


@pytest.mark.parametrize("unit", [None, "people"])
def test_units_across_sites_and_events(unit):
    first, second = GROUPS[:60], GROUPS[:60, None] + RNG.normal(size=(60, 2))

    def model(first=None, second=None):
        x = numpyro.sample("x", dist.Normal(0.0, 3.0))
        with numpyro.plate("people", 60):
            numpyro.sample("first", dist.Normal(x, 1.0), obs=first)
            numpyro.sample(
                "second", dist.MultivariateNormal(x * jnp.ones(2), np.eye(2)), obs=second
            )

    parts = [
        stats.norm.logpdf(first, GRID[:, None]),
        stats.norm.logpdf(second, GRID[:, None, None]).sum(2),
    ]
    fit = run(predictively_oriented(model, unit=unit), first, second)
    assert_distribution(
        draws(fit), grid_cdf(GRID, log_score_law(PRIOR, sum(parts) if unit else np.hstack(parts)))
    )
    predicted = fit.predict(KEY)
    correlation = np.corrcoef(predicted["first"][:, 0], predicted["second"][:, 0, 0])[0, 1]
    assert correlation > 0.7 if unit else abs(correlation) < 0.07


def test_a_well_specified_model_concentrates():
    y = 1 + RNG.normal(size=3000)
    few, many = (
        np.abs(draws(run(predictively_oriented(location), y[:n], num_chains=2)) - 1).mean()
        for n in (30, 3000)
    )
    assert many < 0.6 * few


@pytest.mark.parametrize("family", [dist.Normal, dist.Laplace])
def test_mmd_score(family):
    """Normal observations take the closed form, and Laplace ones are simulated."""
    grid, levels, y = np.linspace(-11, 12, 231), (np.arange(200) + 0.5) / 200, GROUPS[:40]
    noise = {dist.Normal: stats.norm, dist.Laplace: stats.laplace}[family].ppf(levels)
    distances = np.abs(y[:, None] - y)
    width = np.median(distances[distances > 0])

    def smoothed(gaps, shifts):
        table = np.linspace(-25, 25, 1001)
        return np.interp(
            gaps, table, np.exp(-((table[:, None] + shifts) ** 2) / (2 * width**2)).mean(1)
        )

    pair = 2 * len(y) * smoothed(grid[:, None] - grid, (noise[:, None] - noise).ravel())
    q = quadratic_law(
        stats.norm.logpdf(grid, 0, 3), -2 * smoothed(grid[:, None] - y, noise).sum(1), pair
    )
    fit = run(predictively_oriented(location, "mmd"), y, 1.0, 0.0, 3.0, family, num_chains=2)
    assert_distribution(draws(fit), grid_cdf(grid, q))


def latent_per_row():
    with numpyro.plate("data", 3):
        numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal()), 1.0), obs=np.ones(3))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (latent_per_row, {}, r"'z' is inside the data plate"),
        (lambda: normal(1), {}, "no observed site"),
        (spring, {}, "ordinary model"),
        (lambda: location(GROUPS), {"unit": "rows"}, "unit='rows'"),
        (
            lambda: numpyro.sample("n", dist.Poisson(jnp.exp(normal(1))), obs=np.ones(3, int)),
            {"score": "mmd"},
            r"'n'.*Poisson",
        ),
        (spring, {"score": "brier"}, "score"),
        (spring, {"bandwidth": 1.0}, "bandwidth"),
        (spring, {"learning_rate": 0}, "learning_rate"),
        (lambda: location(np.append(GROUPS, np.nan)), {}, "'y'.*NaN"),
        (lambda: location(np.append(GROUPS, np.nan)), {"score": "mmd"}, "'y'.*NaN"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(ValueError, match=message):
        run(predictively_oriented(model, **options))
