"""Hard targets give the right answer or a ConvergenceError."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import (
    assert_distribution,
    assert_moments,
    draws,
    flat,
    funnel,
    improper,
    limit,
    normal,
    run,
    spring,
)
from scipy import stats

from numpyro_vpsa import Adaptive, ConvergenceError, ConvergenceWarning, mean_field, pairwise_energy


def test_funnel_is_loud():
    with pytest.raises(ConvergenceError, match="Reparameterise") as error:
        run(funnel, num_chains=2)
    assert error.value.fit.get_samples()["v"].shape == (2000,)


def separated_data():
    numpyro.sample("y", dist.Bernoulli(logits=flat(1) * np.array([-1, 2])), obs=np.array([0, 1]))


@pytest.mark.parametrize("model", [improper, separated_data])
def test_improper_posterior_is_loud(model):
    with pytest.raises(ConvergenceError, match="proper prior"):
        run(model)


def test_attraction_without_a_minimum_is_loud():
    with pytest.raises(ConvergenceError):
        run(lambda: numpyro.factor("pull", mean_field("m", normal(1)[0]) ** 2), num_chains=1)


@pytest.mark.parametrize(
    ("size", "left", "right", "width", "weight"),
    [(1, -5, 5, 0.5, 0.2), (1, 0, 25, 1.0, 0.7), (2, -20, 20, 0.2, 0.9), (5, 0, 10, 1.0, 0.03)],
)
def test_separated_modes_get_their_weights(size, left, right, width, weight):
    def model():
        x = flat(size)
        first = np.log(weight) + dist.Normal(left, 1.0).log_prob(x).sum()
        second = np.log1p(-weight) + dist.Normal(right, width).log_prob(x).sum()
        numpyro.factor("modes", jnp.logaddexp(first, second))

    share = np.mean(draws(run(model))[:, 0] < (left + right) / 2)
    assert abs(share - weight) < limit() * np.sqrt(weight * (1 - weight) / 4000)


def test_modes_beyond_the_reach_of_jumps_are_loud():
    def model():
        x = flat(70)
        numpyro.factor(
            "modes", jnp.logaddexp(-jnp.sum((x - 3) ** 2) / 2 - 1, -jnp.sum((x + 3) ** 2) / 2)
        )

    with pytest.raises(ConvergenceError, match="separated modes"):
        run(model, num_chains=1, dynamics=Adaptive(max_steps=150))


def test_chains_land_in_phases_and_say_when_they_differ():
    def model():
        x = flat(1)[0]
        numpyro.factor("wells", 1.5 * x**2 - x**4 / 4)
        pairwise_energy("spring", lambda u, v: 2 * (u - v) ** 2, x)

    with pytest.raises(ConvergenceError, match="different phases") as error:
        run(model, num_chains=16)
    means = error.value.fit.get_samples(group_by_chain=True)["x"].mean(1)
    np.testing.assert_allclose(np.abs(means), 1.63, atol=0.06)
    assert all(check.stability > 0 for check in error.value.fit.checks)


def test_budget_is_named_and_warn_returns_the_fit():
    with pytest.warns(ConvergenceWarning, match=r"Adaptive\(max_steps=5\)"):
        fit = run(spring, 20.0, dynamics=Adaptive(max_steps=5), on_failure="warn")
    assert "NOT CONVERGED" in repr(fit)


def test_heavy_tails():
    assert_distribution(draws(run(lambda: numpyro.sample("x", dist.Cauchy()))), stats.cauchy.cdf)


def test_a_wall_does_not_bias_the_field():
    """The mean score is not zero at a wall, so control variates have to be dropped."""

    def model():
        x = normal(1)[0]
        numpyro.factor("wall", jnp.where(x > 0, 0.0, -jnp.inf))
        numpyro.sample("y", dist.Normal(mean_field("m", x), 0.3), obs=np.sqrt(2 / np.pi))

    assert_moments(draws(run(model)), *np.sqrt([2 / np.pi, 1 - 2 / np.pi]))


def test_a_scale_that_float32_cannot_resolve_is_loud_and_float64_solves_it():
    def model():
        numpyro.sample("x", dist.Normal(1e4, 1e-4))

    with pytest.raises(ConvergenceError):
        run(model, num_chains=1)
    with jax.enable_x64(True):
        fit = run(model)
        assert fit.get_samples()["x"].dtype == np.float64
        assert_moments(draws(fit), 1e4, 1e-4)
