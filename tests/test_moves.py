"""The parts of the default dynamics that its speed rests on."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import FALSE_ALARM, assert_distribution, normal
from scipy import stats

from numpyro_vpsa import VPSA
from numpyro_vpsa.dynamics.ensemble import Ensemble
from numpyro_vpsa.dynamics.hmc import Tuning, Walker
from numpyro_vpsa.dynamics.witnesses import GROUPS, lattice


def moved(model, starts, moves, step_size, curvature):
    problem = VPSA(model).prepare((), {})
    ensemble = Ensemble(problem, np.random.default_rng(0), lambda: None)
    metric, mixture = ensemble.tuning[:2]
    tuning = Tuning.of(metric, mixture, step_size, leapfrogs=2, jumps=0, curvature=curvature)
    return ensemble.walk(Walker.at(starts.astype(np.float32)), moves, tuning=tuning)


def test_large_steps_are_exact_on_a_gaussian_of_the_right_curvature():
    starts = np.random.default_rng(1).normal(size=(256, 200))
    assert moved(lambda: normal(200), starts, 1, 1.2, curvature=1.0).accepted.min() > 0.99
    assert moved(lambda: normal(200), starts, 1, 1.2, curvature=0.0).accepted.mean() < 0.5


@pytest.mark.parametrize("curvature", [0.0, 0.3, 5.0])
def test_any_curvature_leaves_the_law_alone(curvature):
    def model():
        numpyro.sample("x", dist.Gumbel())

    walkers = moved(model, np.zeros((8192, 1)), 200, 1.0, curvature)
    assert_distribution(walkers.position, stats.gumbel_r.cdf)


@pytest.mark.parametrize("size", [2, 5])
def test_lattice_groups_are_unbiased_and_quieter_than_independent_variates(size):
    rng, members = np.random.default_rng(0), 256
    points = np.hstack([lattice(rng, GROUPS * members, size) for _ in range(50)])
    products = np.prod(0.5 + points, 0)
    means = products.reshape(-1, members).mean(1)
    assert stats.ttest_1samp(means, 1.0).pvalue > FALSE_ALARM
    assert means.std() < 0.5 * products.std() / members**0.5


def test_compiled_code_is_shared_by_new_data_and_by_nothing_else():
    @jax.custom_vjp
    def wave(x):
        return jnp.sin(x)

    wave.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))

    def code(function, data=3.0):
        def model():
            x = normal(2)
            numpyro.factor("f", data * jnp.sum(wave(jax.jit(function)(x, x + 1))))

        return VPSA(model).prepare((), {}).energy.program.code

    assert code(lambda a, b: a - b, 3.0) == code(lambda a, b: a - b, 4.0)
    functions = [
        lambda a, b: a - b,
        lambda a, b: b - a,
        lambda a, b: a + b,
        lambda a, b: a**2,
        lambda a, b: a**3,
        lambda a, b: 3 * a,
        lambda a, b: 3.0000005 * a,
    ]
    assert len(set(map(code, functions))) == len(functions)


def test_a_straggler_goes_only_if_it_is_both_high_and_stuck():
    problem, rng = VPSA(lambda: normal(1000)).prepare((), {}), np.random.default_rng(0)
    x = rng.normal(size=(128, 1000))
    x[:2] *= 1.2
    accepted = np.r_[0.1, 0.9, 0.1, np.ones(125)]
    walkers = Walker.at(x)._replace(energy=np.sum(x**2, 1) / 2, accepted=accepted)
    kept, lost = Ensemble(problem, rng, lambda: None).drop_stragglers(walkers, 1)
    assert lost == 1
    np.testing.assert_array_equal(kept.position[1:], x[1:])
