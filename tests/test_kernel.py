"""VPSA as a kernel of NumPyro's MCMC."""

import pickle

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    KEY,
    Y,
    Z,
    assert_moments,
    draws,
    improper,
    line,
    line_posterior,
    network,
    spring,
)
from numpyro.infer import MCMC
from scipy import stats

from numpyro_vpsa import VPSA, ConvergenceError, ConvergenceWarning, Langevin


def mcmc(model, **options):
    kernel = model if isinstance(model, VPSA) else VPSA(model)
    return MCMC(kernel, **{"num_warmup": 10, "num_samples": 1200, "progress_bar": False} | options)


def assert_distinct(*batches):
    """Float32 draws collide now and then by chance, but not by the dozen."""
    values = np.concatenate([np.ravel(batch) for batch in batches])
    assert len(values) - len(np.unique(values)) < 12


@pytest.mark.parametrize(
    ("method", "bar"),
    [
        ("sequential", False),
        ("sequential", True),
        ("vectorized", False),
        ("vectorized", True),
        (jax.vmap, False),
    ],
)
def test_chain_methods(method, bar, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    sampler = mcmc(spring, num_chains=3, chain_method=method, progress_bar=bar)
    sampler.run(KEY, 3.0, 1.0)
    assert sampler.progress_bar == bar
    assert sampler.get_samples(group_by_chain=True)["x"].shape == (3, 1200)
    assert_moments(draws(sampler), 1, 0.5)
    assert_distinct(draws(sampler))


def test_thinning_extra_fields_summary_and_arviz(capsys):
    sampler = mcmc(network, num_chains=2, thinning=3)
    sampler.run(KEY, Z, Y, extra_fields=("accept_prob", "potential_energy", "mean_fields"))
    assert {name: v.shape for name, v in sampler.get_samples().items()} == {
        "x": (800, 2),
        "slope": (800,),
    }
    extra = sampler.get_extra_fields()
    assert 0.5 < extra["accept_prob"].mean() <= 1
    assert np.abs(extra["mean_fields"]["f"].mean(0) - Y).max() < 0.6
    sampler.print_summary()
    assert "x[1]" in capsys.readouterr().out
    again = mcmc(network, num_chains=2)
    again.run(KEY, Z, Y)
    assert (
        az.summary(az.from_numpyro(again), var_names=["x"])["ess_bulk"].astype(float).min() > 1800
    )


def test_warmup_resumption_and_pickling():
    sampler = mcmc(spring, num_samples=700)
    sampler.warmup(KEY)
    batches = []
    for seed in (1, 2, 1):
        sampler.run(jax.random.key(seed))
        batches.append(draws(sampler))
    np.testing.assert_array_equal(batches[0], batches.pop())
    for current in (sampler, None):
        current = current or pickle.loads(pickle.dumps(sampler))
        current.post_warmup_state = current.last_state
        current.run(current.post_warmup_state.rng_key)
        batches.append(draws(current))
    assert_distinct(*batches)
    assert_moments(np.concatenate(batches), 0, 0.5**0.5)


@pytest.mark.parametrize("jit", [False, True])
def test_new_data_are_never_served_old_draws(jit):
    sampler = mcmc(line, num_samples=500, jit_model_args=jit)
    for y in (Y, -Y):
        sampler.run(KEY, Z, y)
        assert_moments(draws(sampler), *line_posterior(Z, y))
    sampler.post_warmup_state = sampler.last_state
    sampler.run(sampler.last_state.rng_key, Z, 3 * Y)
    assert_moments(draws(sampler), *line_posterior(Z, 3 * Y))
    np.testing.assert_allclose(sampler.get_samples()["mu"], draws(sampler)[:, None] * Z, atol=1e-5)


@pytest.mark.parametrize("method", ["sequential", "vectorized", jax.vmap])
def test_potential_fn_on_a_pytree(method):
    def potential(z):
        return (z["a"] - 1) ** 2 / 2 + jnp.sum(z["b"][0] ** 2) / 8

    sampler = mcmc(VPSA(potential_fn=potential), num_chains=2, chain_method=method)
    sampler.run(KEY, init_params={"a": jnp.zeros(2), "b": (jnp.ones((2, 3)),)})
    assert_moments(sampler.get_samples()["a"], 1, 1)
    assert_moments(sampler.get_samples()["b"][0], 0, 2)
    with pytest.raises(ValueError, match="init_params"):
        sampler.run(KEY)


def test_init_params_set_the_start():
    sampler = mcmc(VPSA(spring, temperature=0, dynamics=Langevin(0.5, 2)), num_samples=5)
    sampler.run(KEY, init_params={"x": 8.0})
    np.testing.assert_allclose(draws(sampler), 2.0)


def test_a_long_chain_renews_its_path():
    """With one witness the paths' errors are large, so a chain that kept its path would be off."""
    sampler = mcmc(VPSA(spring, dynamics=Langevin(0.2, 40)), num_samples=40 * 1024)
    sampler.run(KEY)
    means = draws(sampler).reshape(40, -1).mean(1)
    assert means.std() > 4 * np.sqrt(0.625 / 1024)
    assert abs(means.mean()) < 4 * means.std() / np.sqrt(40)


def test_a_failed_check_is_an_error():
    with pytest.raises(ConvergenceError, match="proper prior"):
        mcmc(improper).run(KEY)
    with pytest.raises(Exception, match="proper prior"):
        sampler = mcmc(improper, num_chains=2, chain_method=jax.vmap)
        sampler.run(KEY)
        draws(sampler)


def test_nuts_extra_fields():
    sampler, names = mcmc(line, num_samples=400), ("energy", "potential_energy", "num_steps")
    sampler.run(
        KEY, Z, Y, extra_fields=(*names, "mean_accept_prob", "accept_prob", "adapt_state.step_size")
    )
    extra = sampler.get_extra_fields()
    assert_moments(extra["energy"] - extra["potential_energy"], 0.5, 0.5**0.5)
    assert abs(extra["mean_accept_prob"][-1] - extra["accept_prob"].mean()) < 0.03
    assert extra["num_steps"].min() >= 1
    assert extra["adapt_state.step_size"].min() > 0


def test_warmup_then_run_with_a_potential_fn():
    sampler = mcmc(VPSA(potential_fn=lambda z: (z - 2) ** 2 / 2))
    sampler.warmup(KEY, init_params=0.0)
    sampler.run(jax.random.key(1))
    assert_moments(sampler.get_samples(), 2, 1)


def test_data_changed_in_place_reach_a_loop_that_mcmc_has_compiled(monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    sampler, z = mcmc(line, progress_bar=True), Z.copy()
    for _ in range(2):
        sampler.run(KEY, z, Y)
        assert_moments(draws(sampler), *line_posterior(z, Y))
        np.testing.assert_allclose(draws(sampler, "mu"), draws(sampler)[:, None] * z, atol=1e-5)
        z *= -2


def test_a_simulation_study_under_jit_and_vmap():
    def study(key, y):
        sampler = mcmc(line, num_chains=2, chain_method="vectorized")
        sampler.run(key, Z, y)
        return sampler.get_samples()["x"], VPSA(line).run(key, Z, y)

    ys = np.outer([1, -1, 3], Y)
    chains, fits = jax.jit(jax.vmap(study))(jax.random.split(KEY, 3), ys)
    assert fits.converged.all()
    for i, y in enumerate(ys):
        for x in (chains[i], fits.samples["x"][i].ravel()):
            assert_moments(x, *line_posterior(Z, y))
        exact = stats.multivariate_normal.logpdf(y, cov=np.eye(len(Z)) + 9 * np.outer(Z, Z))
        assert fits.log_evidence[i].mean() == pytest.approx(exact, abs=0.05)


def test_a_failed_check_under_jit_cannot_pass_for_an_answer():
    with pytest.raises(Exception, match="proper prior"):
        jax.block_until_ready(jax.jit(VPSA(improper).run)(KEY))
    with pytest.warns(ConvergenceWarning, match="proper prior"):
        assert not jax.jit(VPSA(improper, on_failure="warn").run)(KEY).converged
