"""``across`` gives what ``jax.vmap`` gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_vpsa.core.lanes import across

MATRIX = np.random.default_rng(0).normal(size=(3, 3))
PICKS = np.array([[0], [2], [1], [1], [0]])


def gradient(x):
    return jax.value_and_grad(lambda x: jax.nn.logsumexp(jax.nn.softplus(MATRIX @ x) * x[0]))(x)


def indexed(x):
    def energy(x):
        rows = (x[:, None] * MATRIX)[np.array([2, 0, 2, 1, 7])].at[np.array([0, 0, 4]), 1].add(x)
        return jnp.sum(jnp.sin(rows @ MATRIX[:, :2])) + jnp.take_along_axis(rows, PICKS, 1).sum()

    filled = x.at[np.array([1, 5])].get(mode="fill"), jnp.ones(2).at[np.array([1, 1, 9])].add(x)
    return jax.value_and_grad(energy)(x), filled, x.at[jnp.argmin(x)].add(1.0)


def summed(x):
    wide = jnp.outer(x, np.linspace(0, 1, 200)).reshape(2, 3, 100)
    others = (wide > 0).sum(), x[:0].sum(), jax.lax.reshape(wide, (6, 100), (2, 0, 1))
    products = jnp.einsum("abc,db->acd", wide, MATRIX), jnp.einsum("abc,bd->bacd", wide, MATRIX)
    return wide.sum(1), wide.reshape(-1, 2).sum(), jnp.append(x, MATRIX), others, products


def factorised(x):
    return jnp.linalg.cholesky(jnp.eye(3) + jnp.outer(x, x)), jnp.sort(x), x[jnp.argmax(x)]


def own_branch(x):
    return jax.lax.cond(x[0] > 0, jnp.sin, jnp.cumsum, x)


def shared_branch(x):
    return jax.lax.cond(jnp.sum(MATRIX) > 0, lambda: (x, jnp.ones(3)), lambda: (jnp.ones(3), x))


def own_length(x):
    return jax.lax.while_loop(lambda y: jnp.sum(y**2) < 30, lambda y: 1.5 * y, x)


def shared_length(x):
    # The particle reaches each entry of the carry one turn after the last.
    start = jnp.zeros(3), jnp.ones(3), jnp.ones(3)
    return jax.lax.fori_loop(0, jnp.int32(4), lambda i, c: (c[1] + i, c[2], x * c[0]), start)


def scanned(x):
    return jax.lax.scan(lambda carry, row: (jnp.tanh(carry * row), carry.sum()), x, MATRIX)


def scanned_backwards(x):
    def total(x):
        def step(carry, row):
            (count, own), (shared, entry) = carry, row
            return (count + 1, jnp.sin(own @ MATRIX * entry) + shared), (own, count, shared, x)

        (_, last), rows = jax.lax.scan(step, (0, jnp.ones(3)), (MATRIX, x), reverse=True)
        return jnp.sum(last * rows[0]), rows

    return jax.value_and_grad(total, has_aux=True)(x)


def scanned_own_length(x):
    return jax.lax.scan(lambda carry, row: (own_length(carry * row), carry), x, 1 + MATRIX**2)


def random(x):
    key = jax.random.fold_in(jax.random.key(0), (x[0] > 0).astype(int))
    return x + jax.random.normal(jax.lax.select(x[1] > 0, key, jax.random.key(1)), (3,))


def constant(x):
    return 2.0, jnp.asarray(MATRIX), jnp.where(x > 0, 1, 0), jnp.clip(x, -0.5, x[0] ** 2)


@pytest.mark.parametrize("count", [3, 8])
@pytest.mark.parametrize(
    "function",
    [
        gradient,
        indexed,
        summed,
        factorised,
        own_branch,
        shared_branch,
        own_length,
        shared_length,
        scanned,
        scanned_backwards,
        scanned_own_length,
        random,
        constant,
    ],
)
def test_across_agrees_with_vmap(function, count):
    x = np.random.default_rng(1).normal(size=(3, count)).astype(np.float32)
    found = jax.jit(lambda x: across(function, x))(x)
    for ours, theirs in zip(
        *map(jax.tree.leaves, (found, jax.vmap(function, -1, -1)(x))), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)
