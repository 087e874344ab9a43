"""What NUTS takes, VPSA takes."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import (
    KEY,
    Y,
    Z,
    assert_distribution,
    assert_moments,
    draws,
    line,
    line_posterior,
    normal,
    run,
    spring,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import handlers, infer
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density
from scipy import stats

from numpyro_vpsa import finite_population, mean_field, pairwise_energy


def test_constraints():
    def model():
        numpyro.sample("simplex", dist.Dirichlet(np.array([1.0, 2.0, 3.0])))
        numpyro.sample("cholesky", dist.LKJCholesky(3, 2.0))
        ordered = numpyro.sample(
            "ordered", dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,))
        )
        numpyro.factor("prior", -jnp.sum(ordered**2) / 2)
        top = numpyro.sample("top", dist.Gamma(2.0, 1.0))
        numpyro.sample("below", dist.Uniform(0.0, top))

    fit = run(model)
    assert_distribution(draws(fit, "simplex")[:, 0], stats.beta(1, 5).cdf)
    assert_distribution((draws(fit, "cholesky")[:, 1, 0] + 1) / 2, stats.beta(2.5, 2.5).cdf)
    assert_distribution(draws(fit, "ordered")[:, 1], lambda x: stats.norm.cdf(x) ** 2)
    assert_distribution(draws(fit, "below"), stats.expon.cdf)


def test_handlers():
    def inner():
        shift = numpyro.param("shift", 1.0)
        x = numpyro.sample("x", dist.Normal(shift, 2.0))
        with numpyro.plate("data", 3), handlers.mask(mask=np.array([True, False, True])):
            numpyro.sample("y", dist.Normal(x, 2.0))
        with handlers.scale(scale=2.0):
            numpyro.sample("rate", dist.Gamma(2.0, 1.0))

    model = handlers.reparam(inner, {"x": LocScaleReparam(0)})
    fit = run(handlers.scope(handlers.condition(model, {"y": np.array([2.0, 99.0, 3.0])}), "a"))
    assert_moments(draws(fit, "a/x"), 2, 2 / 3**0.5)
    assert_distribution(draws(fit, "a/rate"), stats.gamma(3, scale=0.5).cdf)


def test_obs_mask_imputes():
    def model(y):
        x = numpyro.sample("x", dist.Normal())
        with numpyro.plate("data", 3):
            numpyro.sample("y", dist.LogNormal(x, 1.0), obs=y, obs_mask=~np.isnan(y))

    fit = run(model, np.exp([1.0, np.nan, 2.0]))
    assert_moments(draws(fit), 1, 3**-0.5)
    assert_moments(np.log(draws(fit, "y")[:, 1]), 1, (4 / 3) ** 0.5)


def test_scan_with_constrained_latents():
    def model():
        def step(previous, _):
            x = numpyro.sample("x", dist.LogNormal(previous, 1.0))
            return jnp.log(x), None

        scan(step, 0.0, None, length=4)

    assert_moments(np.log(draws(run(model))), 0, np.sqrt(np.arange(1, 5)))


def test_enumeration():
    y = np.array([0.5, 2.5, 3.0, -0.3])

    def model():
        x = numpyro.sample("x", dist.Beta(2.0, 2.0))
        with numpyro.plate("data", 4):
            group = numpyro.sample("group", dist.Bernoulli(x), infer={"enumerate": "parallel"})
            numpyro.sample("y", dist.Normal(3.0 * group, 1.0), obs=y)

    grid = np.linspace(0, 1, 2001)[:, None]
    density = (grid * (1 - grid))[:, 0] * np.prod(
        grid * stats.norm.pdf(y, 3) + (1 - grid) * stats.norm.pdf(y), 1
    )
    assert_distribution(
        draws(run(model)), lambda x: np.interp(x, grid[:, 0], density.cumsum() / density.sum())
    )


@pytest.mark.parametrize(
    "strategy",
    [
        infer.init_to_uniform,
        infer.init_to_median(),
        infer.init_to_sample,
        infer.init_to_feasible,
        infer.init_to_value(values={"x": 40.0}),
    ],
)
def test_init_strategies(strategy):
    assert_moments(draws(run(line, Z, Y, init_strategy=strategy)), *line_posterior(Z, Y))


def test_data_in_any_form_give_the_same_draws():
    def model(z, y):
        numpyro.sample("y", dist.Normal(normal(1) * jnp.asarray(z), 1.0), obs=jnp.asarray(y))

    z, y = np.arange(6), np.array([1, 0, 3, 2, 5, 7])
    expected = draws(run(model, z.astype(float), y.astype(float)))
    for form in (np.asarray, jnp.asarray, np.ndarray.tolist, pd.Series):
        np.testing.assert_allclose(draws(run(model, form(z), form(y))), expected, atol=1e-4)


def test_data_inside_a_jitted_helper_are_never_stale():
    for centre in (1.0, 5.0):
        shifted = jax.jit(lambda x, data=np.full(2, centre): x - data + 0 * x)  # noqa: B008
        helper = jax.jit(lambda x, shifted=shifted: shifted(x))
        fit = run(lambda helper=helper: numpyro.factor("f", -jnp.sum(helper(normal(2)) ** 2) / 2))
        assert_moments(draws(fit), centre / 2, 0.5**0.5)


FAMILIES = {
    "real": lambda a: dist.Normal(10 * a, a),
    "positive": lambda a: dist.Gamma(1 + a, 1 / a),
    "interval": lambda a: dist.Beta(1 + a, 2.0),
    "simplex": lambda a: dist.Dirichlet(np.array([1 + a, 2.0, 3.0])),
}
SITES = st.tuples(
    st.sampled_from(sorted(FAMILIES)),
    st.floats(0.1, 10),
    st.lists(st.integers(1, 3), max_size=2),
    st.booleans(),
)


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(sites=st.lists(SITES, min_size=1, max_size=3), b=st.sampled_from([None, 0.5, 4.0]))
def test_random_models(sites, b):
    def model():
        for i, (family, a, shape, plated) in enumerate(sites):
            if plated:
                with numpyro.plate_stack(f"plate{i}", shape):
                    numpyro.sample(f"site{i}", FAMILIES[family](a))
            else:
                numpyro.sample(f"site{i}", FAMILIES[family](a).expand(shape).to_event(len(shape)))
        if b is not None:
            spring(b)

    fit = run(model)
    for i, (family, a, shape, _) in enumerate(sites):
        prior = FAMILIES[family](a)
        assert draws(fit, f"site{i}").shape == (4000, *shape, *prior.event_shape)
        assert_moments(draws(fit, f"site{i}"), np.asarray(prior.mean), np.sqrt(prior.variance))
    if b is not None:
        assert_moments(draws(fit), 0, (1 + b) ** -0.5)


def rates():
    x = numpyro.sample("x", dist.Gamma(3.0, 1.0))
    pairwise_energy("repel", lambda a, b: 4 * jnp.exp(-((a - b) ** 2)), x)
    numpyro.sample("total", dist.Normal(mean_field("average", x), 0.5), obs=1.5)


def test_finite_population_is_the_hand_written_joint_model():
    x, size, temperature = np.array([0.4, 1.0, 2.5, 3.0, 1.2]), 5, 0.7
    pairs = sum(4 * np.exp(-((x[i] - x[j]) ** 2)) for i in range(size) for j in range(i))
    joint = (
        stats.gamma.logpdf(x, 3).sum()
        + size * stats.norm.logpdf(1.5, x.mean(), 0.5)
        - pairs / (size - 1)
    )
    found, trace = log_density(finite_population(rates, size, temperature), (), {}, {"x": x})
    assert float(found) == pytest.approx(joint / temperature, rel=1e-5)
    assert float(trace["average"]["value"]) == pytest.approx(x.mean())


def nuts(model, count, *args):
    options = {"num_warmup": 300, "num_samples": count, "jit_model_args": True}
    sampler = infer.MCMC(infer.NUTS(model), progress_bar=False, **options)
    sampler.run(KEY, *args)
    return sampler


def test_nuts_on_a_growing_population_approaches_vpsa():
    x = draws(run(rates, num_samples=5000))
    small, large = (
        stats.ks_2samp(draws(nuts(finite_population(rates, n), c)).ravel(), x).statistic
        for n, c in [(2, 8000), (60, 500)]
    )
    assert large < 0.02 < small


def test_finite_population_with_a_support_that_depends_on_a_latent():
    def model(shape):
        numpyro.sample("x", dist.Uniform(0.0, numpyro.sample("top", dist.Gamma(shape, 1.0))))

    x = draws(nuts(finite_population(model, 10), 2000, 2.0))
    assert x.shape == (2000, 10)
    assert stats.kstest(x.ravel(), stats.expon.cdf).statistic < 0.03
