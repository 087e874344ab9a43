"""Logarithmic repulsion with no soft core. Stationarity under scaling gives exact moments."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, draws, limit, normal, run

from numpyro_vpsa import load, pairwise_energy


def gas(size, strength):
    pairwise_energy(
        "charge", lambda a, b: -strength * jnp.log(jnp.linalg.norm(a - b)), normal(size)
    )


def assert_mean(values, exact):
    assert abs(values.mean() - exact) < limit() * values.std() / np.sqrt(len(values))


@pytest.mark.parametrize(("size", "strength"), [(1, 3.0), (1, 60.0), (2, 12.0)])
def test_a_log_gas_has_its_virial_moment(size, strength, tmp_path):
    fit = run(gas, size, strength)
    assert_mean((draws(fit) ** 2).sum(1), size + strength / 2)
    fit.save(tmp_path / "gas.npz")
    opened = load(tmp_path / "gas.npz", gas, size, strength)
    np.testing.assert_array_equal(opened.sample(KEY, 50)["x"], fit.sample(KEY, 50)["x"])


def test_charges_on_a_half_line():
    def model():
        x = numpyro.sample("x", dist.Gamma(2.0, 1.0))
        pairwise_energy("charge", lambda a, b: -8 * jnp.log(jnp.abs(a - b)), x)

    fit = run(model)
    assert_mean(draws(fit), 2 + 8 / 2)
    # Towards zero the true field levels off, and the fitted one must dig no well there.
    far = np.array([[-40.0], [-80.0]], np.float32)
    for path in fit.paths:
        own = jax.vmap(fit.problem.target.pair_field, (0, None))(far, jax.device_put(path.field))
        np.testing.assert_allclose(own[1], own[0], atol=0.01)
