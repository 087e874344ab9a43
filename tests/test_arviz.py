"""What ArviZ is given, on either of its lines."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import Y, assert_moments, normal, run
from numpyro import deterministic, handlers, plate, sample
from scipy import stats

KEPT = np.arange(len(Y)) % 3 > 0


def awkward():
    x = sample("chain", dist.Normal())
    handlers.scope(lambda: sample("x", dist.Normal()), "part")()
    sample("part.x", dist.Normal())
    with plate("group", 2):
        vectors = normal(3, name="group_effects")
        deterministic("doubled", 2 * vectors)
        deterministic("unclear", vectors[:, :2])
    with plate("rows", len(Y)), handlers.mask(mask=KEPT), handlers.scale(scale=4.0):
        sample("y", dist.Normal(x, 2.0), obs=jnp.where(KEPT, Y, jnp.nan))


@pytest.fixture(scope="module")
def data():
    labels = {"group": ["a", "b"], "rows": 100 + np.arange(len(Y))}
    return run(awkward).to_arviz(coords=labels, log_likelihood=True, posterior_predictive=True)


def test_every_site_arrives_under_a_name_of_its_own(data):
    names = {"chain_", "part.x", "part.x_", "group_effects", "doubled", "unclear"}
    assert set(data.posterior.data_vars) == names


def test_plates_name_their_own_axes(data):
    for name in ("group_effects", "doubled"):
        assert data.posterior[name].sel(group="b").shape == (4, 1000, 3)
    assert "group" not in data.posterior["unclear"].dims


def test_the_log_likelihood_is_unscaled_and_leaves_out_masked_rows(data):
    x = data.posterior["chain_"].values[..., None]
    np.testing.assert_allclose(data.log_likelihood["y"], stats.norm.logpdf(Y[KEPT], x, 2), 1e-5)
    np.testing.assert_array_equal(data.observed_data["y_kept"], 100 + np.flatnonzero(KEPT))
    assert az.loo(data).n_data_points == KEPT.sum()


def test_predictive_draws_are_new_and_plot(data):
    noise = data.posterior_predictive["y"] - data.posterior["chain_"]
    assert_moments(noise.values.reshape(-1, KEPT.sum()), 0, 2)
    if az.__version__.startswith("0."):
        assert len(az.plot_ppc(data, num_pp_samples=7).lines) > 7
    else:
        assert az.plot_ppc_dist(data, num_samples=7).viz["predictive_dist"]["y"].size == 7
