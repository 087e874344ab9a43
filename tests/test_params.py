"""Shared params, against closed forms."""

import itertools

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_moments, draws, normal, run
from numpyro import factor, param, plate, sample
from numpyro.distributions.constraints import positive
from numpyro.infer import MCMC

from numpyro_vpsa import VPSA, Langevin, load, mean_field, pairwise_energy
from numpyro_vpsa.solvers import learning, transport

Y = np.random.default_rng(0).normal(3, 2, 40)


def assert_params(fit, **answers):
    """Within a tenth of a standard error, which is itself right to a tenth."""
    for name, (value, error) in answers.items():
        assert float(fit.params[name]) == pytest.approx(value, abs=error / 10)
        assert float(fit.standard_errors[name]) == pytest.approx(error, rel=0.1)


def biased(y=None):
    """The prior keeps the mean at 0, so the bias and the noise are the data's own."""
    centre = mean_field("m", normal(1)) + param("bias", 0.0)
    with plate("rows", len(Y)):
        sample("y", dist.Normal(centre, param("noise", 30.0, constraint=positive)), obs=y)


@pytest.fixture(scope="module")
def fit():
    return run(biased, Y)


def test_a_bias_and_a_noise_scale(fit):
    errors = (1 + Y.var() / len(Y)) ** 0.5, Y.std() / (2 * len(Y)) ** 0.5
    assert_params(fit, bias=(Y.mean(), errors[0]), noise=(Y.std(), errors[1]))


def test_params_are_printed_saved_predicted_with_and_continued(fit, tmp_path, capsys):
    fit.print_summary()
    assert f"{fit.standard_errors['noise']:#.4g}" in capsys.readouterr().out
    assert fit.to_arviz().constant_data["bias"] == fit.params["bias"]
    assert_moments(fit.predict(KEY)["y"][:, 0], Y.mean(), Y.std())
    fit.save(tmp_path / "fit.npz")
    loaded = load(tmp_path / "fit.npz", biased, Y)
    assert (loaded.params, loaded.standard_errors) == (fit.params, fit.standard_errors)
    assert float(run(biased, Y + 1, start=fit).params["bias"]) == pytest.approx(
        Y.mean() + 1, abs=0.1
    )


def test_params_under_mcmc(fit):
    sampler = MCMC(VPSA(biased), num_warmup=0, num_samples=10, progress_bar=False)
    sampler.run(KEY, Y, extra_fields=["params"])
    np.testing.assert_allclose(sampler.get_extra_fields()["params"]["noise"], Y.std(), 0.02)


def test_a_param_of_a_pair_energy():
    """The profile is log(1 + k) / 2 − log(k) / 4."""

    def model():
        k = param("k", 3.0, constraint=positive)
        pairwise_energy("spring", lambda a, b: k * jnp.sum((a - b) ** 2) / 2, normal(1))
        factor("reward", jnp.log(k) / 4)

    assert_params(run(model), k=(1, 8**0.5))


def hierarchy():
    centre, spread = param("centre", 0.0), param("spread", 1.0, constraint=positive)
    sample("y", dist.Normal(normal(len(Y), spread, centre)), obs=Y)


def test_marginal_maximum_likelihood():
    fit, variance, size = run(hierarchy, learn_params=True), Y.var(), len(Y)
    spread = (variance - 1) ** 0.5
    errors = (variance / size) ** 0.5, variance / spread / (2 * size) ** 0.5
    assert_params(fit, centre=(Y.mean(), errors[0]), spread=(spread, errors[1]))
    exact = -size * (1 + np.log(2 * np.pi * variance)) / 2
    assert fit.log_evidence.mean() == pytest.approx(exact, abs=0.2)


def test_an_ordinary_models_params_stay_fixed_unless_asked():
    fit = run(hierarchy)
    assert fit.params == {}
    assert_moments(draws(fit), Y / 2, 0.5**0.5)


def test_params_that_cannot_be_learnt_are_named():
    def twice():
        sample(
            "y", dist.Normal(mean_field("m", normal(1)) + param("a", 0.0) + param("b", 0.0)), obs=Y
        )

    with pytest.raises(ValueError, match="cannot identify the shared value of 'a' and 'b'"):
        run(twice)
    with pytest.raises(ValueError, match="Langevin cannot learn the param 'bias'"):
        run(biased, Y, dynamics=Langevin(0.1, 2))
    with pytest.raises(ValueError, match="at most 256"):
        run(lambda: mean_field("m", normal(1) * param("wide", jnp.ones(300))))


@pytest.mark.parametrize("size", [2, 20])
def test_a_motion_takes_a_gaussian_to_its_new_params(size):
    """With θ = (mean, log sd), the energy's slopes are −x and 1 − x²."""
    x = np.random.default_rng(0).normal(size=(2000, size))
    slopes = np.column_stack([-x.sum(1), (1 - x**2).sum(1)])
    velocities, weights = transport.fitted(x, x, np.full(len(x), 1 / len(x)), slopes)
    np.testing.assert_allclose([weights @ x, weights @ x**2 - 1], 0, atol=1e-6)
    np.testing.assert_allclose(velocities.flow(np.array([5.0, 0]))(x), x + 5, atol=1e-4)
    stretch = velocities.flow(np.array([0, np.log(3)]))
    np.testing.assert_allclose(stretch(x), 3 * x, atol=1e-4)
    np.testing.assert_allclose(stretch.undone(3 * x), x, atol=1e-4)
    assert stretch.log_volume == pytest.approx(size * np.log(3))


def test_one_spoilt_curvature_does_not_become_the_standard_error(monkeypatch):
    calls, honest = itertools.count(), learning.profile

    def spoilt(state, context):
        known = honest(state, context)
        sharpened = context.num_samples > 1 and not next(calls)
        return known._replace(curvature=known.curvature * (25 if sharpened else 1))

    monkeypatch.setattr(learning, "profile", spoilt)
    assert_params(run(biased, Y, num_chains=1), noise=(Y.std(), Y.std() / (2 * len(Y)) ** 0.5))
