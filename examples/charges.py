"""Charges in a trap, which repel each other."""

import arviz as az
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from numpyro_vpsa import VPSA, pairwise_energy


def charges():
    x = numpyro.sample("x", dist.Normal(0.0, 1.0))
    pairwise_energy("repel", lambda a, b: 50 * jnp.exp(-((a - b) ** 2) / 2), x)


print(az.summary(VPSA(charges).run().to_arviz()))
