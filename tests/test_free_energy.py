"""Free energies, evidence, phases and warm starts, against exact values."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import (
    KEY,
    Y,
    Z,
    assert_moments,
    draws,
    flat,
    line,
    line_posterior,
    normal,
    run,
    spring,
)
from numpyro.infer import MCMC
from scipy import optimize, special, stats

from numpyro_vpsa import VPSA, Langevin, mean_field, pairwise_energy


def assert_within_its_error(fit, exact, most):
    value, error = fit.pooled_free_energy()
    assert abs(value - exact) < 5 * error + 1e-5 * abs(exact)  # and rounding
    assert error < most


@pytest.mark.parametrize("size", [2, 30, 100])
def test_log_evidence_of_a_regression(size):
    z = np.random.default_rng(size).normal(size=(150, size))
    y = z[:, 0] + np.random.default_rng(1).normal(size=150)
    fit = run(lambda: numpyro.sample("y", dist.Normal(z @ normal(size, 30.0), 1.0), obs=y))
    exact = stats.multivariate_normal(cov=900 * z @ z.T + np.eye(150)).logpdf(y)
    assert_within_its_error(fit, -exact, 0.05)
    np.testing.assert_array_equal(fit.log_evidence, -fit.free_energy)


def test_log_evidence_of_a_law_that_is_far_from_gaussian():
    """In 80 dimensions no reference fits, so the normaliser comes from the bridge."""
    counts = np.random.default_rng(0).poisson(1.0, 80)

    def model():
        numpyro.sample(
            "n", dist.Poisson(numpyro.sample("x", dist.Exponential(np.ones(80)))), obs=counts
        )

    assert_within_its_error(run(model), np.log(2) * np.sum(counts + 1), 0.15)


def test_free_energy_at_a_temperature_is_on_the_latents_own_scale():
    fit = run(lambda: numpyro.sample("x", dist.Gamma(3.0, 1.0)), temperature=0.5)
    assert_within_its_error(fit, -0.5 * np.log(special.gamma(5) / 2**5 / 4), 0.02)
    with pytest.raises(ValueError, match="temperature 1"):
        fit.log_evidence  # noqa: B018


@pytest.mark.parametrize(("b", "temperature"), [(3.0, 1.0), (-0.5, 2.0)])
def test_free_energy_of_a_pair_energy(b, temperature):
    variance = temperature / (1 + b)
    energy = (np.log(2 * np.pi) + (1 + b) * variance) / 2
    entropy = np.log(2 * np.pi * np.e * variance) / 2
    fit = run(spring, b, temperature=temperature)
    assert_within_its_error(fit, energy - temperature * entropy, 0.03)


def test_free_energy_of_a_mean_with_data_on_each_particle():
    def model():
        x = normal(1)[0]
        numpyro.sample("own", dist.Normal(x, 0.5), obs=1.0)
        numpyro.sample("y", dist.Normal(mean_field("m", x), 0.1), obs=2.0)

    mean = (4 + 200) / (5 + 100)
    exact = -stats.norm.logpdf(1, 0, 1.25**0.5) + 2.5 * (mean - 0.8) ** 2
    fit = run(model)
    assert_within_its_error(fit, exact - stats.norm.logpdf(2, mean, 0.1), 0.02)
    assert_moments(draws(fit), mean, 5**-0.5)


def spins(coupling):
    numpyro.factor(
        "order", coupling * mean_field("m", numpyro.sample("x", dist.Beta(1.0, 1.0))) ** 8
    )


def spin_phases(coupling):
    """The mean and the free energy at each minimum, lowest first, by a scan over the tilt."""
    tilt = np.linspace(0.01, 80, 80_000)
    mean = 1 / -np.expm1(-tilt) - 1 / tilt
    energy = tilt * mean - np.log(np.expm1(tilt) / tilt) - coupling * mean**8
    lows = 1 + np.flatnonzero((energy[1:-1] < energy[:-2]) & (energy[1:-1] < energy[2:]))
    lows = lows[np.argsort(energy[lows])]
    return mean[lows], energy[lows]


@pytest.mark.parametrize("coupling", [2.6, 3.8])
def test_the_lowest_of_two_phases_is_the_answer(coupling):
    fit, (means, energies) = run(spins, coupling), spin_phases(coupling)
    np.testing.assert_allclose([p.mean_fields["m"] for p in fit.phases], means, atol=0.02)
    np.testing.assert_allclose([p.free_energy for p in fit.phases], energies, atol=0.03)
    np.testing.assert_allclose(draws(fit).mean(), means[0], atol=0.02)


def test_a_start_keeps_its_branch_on_the_way_up_and_down():
    low, high = run(spins, 2.6), run(spins, 3.8)
    for start, coupling in ((low, 3.8), (high, 2.6), (low.phases[1], 2.6)):
        fit, (means, energies) = run(spins, coupling, start=start), spin_phases(coupling)
        np.testing.assert_allclose(fit.mean_fields["m"], means[1], atol=0.02)
        np.testing.assert_allclose(fit.free_energy.mean(), energies[1], atol=0.03)


def test_a_start_takes_new_data_and_a_new_temperature(line_fit, network_fit):
    mean, sd = line_posterior(Z[:9], 5 * Y[:9])
    assert_moments(draws(run(line, Z[:9], 5 * Y[:9], start=line_fit, temperature=4)), mean, 2 * sd)
    with pytest.raises(ValueError, match=r"start gives 'x' shape \(2,\)"):
        run(line, Z, Y, start=network_fit)
    with pytest.raises(TypeError, match="Fit or a Phase"):
        VPSA(line, start={"x": 1.0})
    with pytest.raises(ValueError, match="default dynamics"):
        VPSA(line, start=line_fit, dynamics=Langevin(0.1, 5))


def mirrored():
    x = flat(1)[0]
    numpyro.factor("wells", 1.5 * x**2 - x**4 / 4)
    pairwise_energy("spring", lambda u, v: 2 * (u - v) ** 2, x)


def test_a_tie_puts_every_chain_in_one_phase():
    grid = np.linspace(-5, 5, 2001)

    def response(m):
        return special.softmax(1.5 * grid**2 - grid**4 / 4 - 2 * (grid - m) ** 2) @ grid

    exact, fit = optimize.fixed_point(response, 2.0), run(mirrored, num_chains=8)
    sampler = MCMC(
        VPSA(mirrored),
        num_warmup=0,
        num_samples=1000,
        num_chains=6,
        chain_method="sequential",
        progress_bar=False,
    )
    sampler.run(KEY)
    for result in (fit, sampler):
        means = np.asarray(result.get_samples(group_by_chain=True)["x"]).mean(1)
        np.testing.assert_allclose(means * np.sign(means[0]), exact, atol=0.06)
    first, second = (float(phase.samples["x"].mean()) for phase in fit.phases)
    assert first == pytest.approx(-second, abs=0.06)


def test_a_continuous_symmetry_is_one_phase():
    """Unit vectors align to the length r = coth(5 r) − 1 / (5 r), in any direction."""

    def model():
        x = normal(3)
        numpyro.factor("align", 2.5 * jnp.sum(mean_field("m", x / jnp.linalg.norm(x)) ** 2))

    fit, exact = run(model), optimize.brentq(lambda r: 1 / np.tanh(5 * r) - 1 / (5 * r) - r, 0.1, 1)
    assert np.linalg.norm(fit.mean_fields["m"].mean(0)) == pytest.approx(exact, abs=0.01)
    assert len(fit.phases) == 1
    assert "flat in 2" in fit.checks[0].remark


def test_a_sweep_through_a_continuous_transition_stays_on_the_bessel_curve():
    def kuramoto(coupling):
        angle = numpyro.sample("x", dist.Uniform(-np.pi, np.pi))
        m = mean_field("m", jnp.array([jnp.cos(angle), jnp.sin(angle)]))
        numpyro.factor("align", coupling * jnp.sum(m**2) / 2)

    fit = run(kuramoto, 1.9)
    for seed, coupling in enumerate([2.15, 2.15, 2.15, 3.0]):
        found, exact = run(kuramoto, coupling, start=fit, key=jax.random.key(seed)), 1.0
        for _ in range(500):
            exact = special.i1(coupling * exact) / special.i0(coupling * exact)
        np.testing.assert_allclose(np.linalg.norm(found.mean_fields["m"], axis=1), exact, atol=0.02)
        assert "flat in 1 direction" in found.checks[0].remark


@pytest.mark.parametrize("seed", range(4))
def test_an_attraction_of_short_range_has_a_phase_in_each_trough(seed):
    def model(places, depths):
        x = numpyro.sample("x", dist.Normal(0.0, 2.0))
        numpyro.factor("landscape", jnp.sum(depths * jnp.exp(-((x - places) ** 2) / 0.3)))
        pairwise_energy("attraction", lambda a, b: -6 * jnp.exp(-((a - b) ** 2)), x)

    rng, grid = np.random.default_rng(seed), np.linspace(-8, 8, 321)
    places, depths = np.array([-2.5, 0.0, 2.5]) + rng.uniform(-0.5, 0.5, 3), rng.uniform(1, 3, 3)
    own = -stats.norm.logpdf(grid, 0, 2) - np.exp(-((grid[:, None] - places) ** 2) / 0.3) @ depths
    pairs, laws = -6 * np.exp(-((grid[:, None] - grid) ** 2)), np.eye(len(grid))[::10]
    for _ in range(500):
        laws = special.softmax(-(own + laws @ pairs) / 0.5, 1)
    entropy = special.entr(laws).sum(1) + np.log(grid[1] - grid[0])
    exact = np.unique((np.sum(laws * (own + laws @ pairs / 2), 1) - 0.5 * entropy).round(3))
    fit = run(model, places, depths, temperature=0.5, num_chains=1)
    assert len(exact) > 1
    np.testing.assert_allclose([phase.free_energy for phase in fit.phases], exact, atol=0.03)
