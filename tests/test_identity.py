"""Compiled code is reused only for the same model."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from helpers import Y, Z, assert_moments, draws, line, normal, run

from numpyro_vpsa import VPSA
from numpyro_vpsa.core.arrays import vector
from numpyro_vpsa.core.program import stage

OUT = "test", "out"


def code(function):
    return stage(lambda x: {OUT: function(x)}, vector(3)).code


def backward_rule(y):
    function = jax.custom_vjp(lambda x: x.sum())
    function.defvjp(lambda x: (jnp.sum(x), None), lambda _, g: (g * y,))
    return function


def forward_rule(y):
    function = jax.custom_jvp(lambda x: x.sum())
    function.defjvp(lambda x, t: (function(x[0]), t[0] @ y))
    return function


def rule_within_a_rule(y):
    function = jax.custom_jvp(lambda x: x.sum())
    function.defjvp(lambda x, t: (function(x[0]), forward_rule(y)(x[0]) * t[0].sum()))
    return function


def callback(y):
    return lambda x: jax.pure_callback(lambda x: x * y, x, x)


def rule_in_a_loop(y):
    return lambda x: jax.lax.map(backward_rule(y), x[None])


@pytest.mark.parametrize(
    "make", [backward_rule, forward_rule, rule_within_a_rule, callback, rule_in_a_loop]
)
def test_data_that_a_closure_hides_make_other_code(make):
    assert code(make(np.float32([1, 2, 3]))) is not code(make(np.float32([1, 2, 4])))


def test_custom_rules_alone_compile_nothing_again():
    y = np.float32([1, 2, 3])
    for make in (backward_rule, rule_in_a_loop, lambda _: lambda x: jax.scipy.special.xlogy(x, x)):
        assert code(make(y)) is code(make(y))


def test_new_data_share_the_code():
    first, second = (VPSA(line).prepare((Z, y), {}).target.program for y in (Y, 2 * Y))
    assert first.code is second.code


def test_a_refit_follows_a_likelihood_computed_outside_jax():
    def model(y):
        def outside(function, x):
            return jax.pure_callback(function, x, x, vmap_method="expand_dims")

        energy = jax.custom_vjp(lambda x: outside(lambda x: (x - y) ** 2 / 2, x))
        energy.defvjp(lambda x: (energy(x), x), lambda x, g: (g * outside(lambda x: x - y, x),))
        numpyro.factor("fit", -energy(normal(1)[0]))

    for y in (4.0, -4.0):
        assert_moments(draws(run(model, y, num_chains=1)), y / 2, 0.5**0.5)
