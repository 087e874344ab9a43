"""Bad input gets an error that names its cause."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, Y, Z, line, network, normal, run, spring
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS

from numpyro_vpsa import VPSA, Adaptive, Langevin, Stein, mean_field, pairwise_energy


def in_plate():
    with numpyro.plate("units", 3):
        mean_field("m", numpyro.sample("x", dist.Normal()))


def closes_over_latent():
    x = normal(1)[0]
    pairwise_energy("w", lambda a, b: x * a * b, x)


def closes_over_mean():
    x = normal(1)[0]
    m = mean_field("m", x)
    pairwise_energy("w", lambda a, b: m * a * b, x)


def in_scan():
    x = normal(1)
    scan(lambda carry, _: (carry + mean_field("m", x), None), x, None, length=2)


def counts(y):
    numpyro.sample("n", dist.Poisson(jnp.exp(normal(1))), obs=y)


MISUSES = {
    r"'m'.*plate 'units'": in_plate,
    "'w' closes over": closes_over_latent,
    "'w' closes over a latent or a mean_field": closes_over_mean,
    r"'m'.*outside scan": in_scan,
    r"'w'.*shape \(2,\).*scalar": lambda: pairwise_energy("w", lambda a, b: a * b, normal(2)),
    r"'w' is NaN": lambda: pairwise_energy("w", lambda a, b: jnp.log(a * b).sum(), normal(1)),
    "Two sites are named 'x'": lambda: mean_field("x", normal(1)),
    "Two sites are named 'x'. Give": lambda: (normal(1), normal(1)),
    "Two sites are named 'x'. Give each": lambda: (normal(1), numpyro.plate("x", 2)),
    "no continuous latent": lambda: numpyro.sample("y", dist.Normal(), obs=1.0),
    r"'k'.*infinite support": lambda: (normal(1), numpyro.sample("k", dist.Poisson(2.0))),
    r"'k'.*mean-field": lambda: (spring(), numpyro.sample("k", dist.Bernoulli(0.5))),
    r"No finite starting point.*'never'": lambda: numpyro.factor(
        "never", jnp.log(-1 - normal(1) ** 2)
    ),
    r"'n'.*outside its support": lambda: counts(np.array([1, -2])),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misused_models(message):
    with pytest.raises(ValueError, match=message):
        run(MISUSES[message])


@pytest.mark.parametrize("dynamics", [Adaptive(), Langevin(0.01, 5)])
@pytest.mark.parametrize("model", [line, network])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_data_that_are_not_finite(model, value, dynamics):
    with pytest.raises(ValueError, match=r"site 'y'.*NaN or infinite"):
        run(model, Z, np.where(Z > 1, value, Y), dynamics=dynamics)
    with pytest.raises(ValueError, match="argument 0 holds NaN"):
        run(model, np.where(Z > 1, np.nan, Z), Y, dynamics=dynamics)


def test_other_inference_is_pointed_to_finite_population():
    with pytest.raises(ValueError, match=r"'spring'.*finite_population"):
        MCMC(NUTS(spring), num_warmup=1, num_samples=1, progress_bar=False).run(KEY)


@pytest.mark.parametrize(
    "arguments", [(Z, Y), (200,), (np.array([1, 2]), Y), (jax.random.split(KEY),)]
)
def test_a_forgotten_key(arguments):
    with pytest.raises(TypeError, match="rng_key"):
        VPSA(line).run(*arguments)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: VPSA(spring, num_samples=0), "num_samples"),
        (lambda: VPSA(spring, num_chains=-1), "num_chains"),
        (lambda: VPSA(spring, num_samples=10.5), "num_samples"),
        (lambda: VPSA(spring, temperature=np.nan), "temperature"),
        (lambda: run(spring, temperature=0), "temperature"),
        (lambda: VPSA(spring, on_failure="ignore"), "on_failure"),
        (lambda: VPSA(spring, dynamics=Adaptive), "dynamics"),
        (lambda: VPSA(), "model"),
        (lambda: Adaptive(max_steps=0), "max_steps"),
        (lambda: Langevin(0.0, 10), "step_size"),
        (lambda: Langevin(0.1, 10, save_at=[2.0]), "save_at"),
        (lambda: Stein(kernel="cubic"), "kernel"),
        (lambda: run(spring, dynamics=Langevin(0.1, 5, init=lambda key: {"y": 1.0})), "'x'"),
        (lambda: run(spring, num_samples=10**13), "GiB of memory"),
        (lambda: run(spring, dynamics=Langevin(0.1, 10**13)), "GiB of memory"),
    ],
)
def test_bad_settings(make, name):
    with pytest.raises((TypeError, ValueError), match=name):
        make()


def test_bad_requests_leave_the_fit_whole(line_fit):
    for count in (0, 10**13):
        with pytest.raises(ValueError, match="num_samples"):
            line_fit.sample(KEY, count)
    with pytest.raises(TypeError, match="rng_key"):
        line_fit.predict(Z)
    with pytest.raises(ValueError, match="'y' has no data"):
        line_fit.log_predictive_density(Z)
    assert line_fit.sample(KEY, 3)["mu"].shape == (3, len(Z))
