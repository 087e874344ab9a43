"""The MMD score of one observed site, in terms of the mean-field primitives.

With kernel k, and Y and Y′ drawn from independent particles,
``MMD²(P_Q, δ_y) = E k(Y, Y′) − 2 E k(Y, y) + 1``: a pair energy and a mean.
"""

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from .primitives import mean_field, pairwise_energy
from .sites import Site, unmasked
from .trace import noise_key

_QUANTILES, _SIMULATIONS = 144, 2048  # in each of a particle's two sets, over all observations


def add_score(site: Site, learning_rate: float, bandwidth: float | None) -> None:
    """Add ``learning_rate · Σᵢ MMD²(P_Q, δ at yᵢ)`` to the energy."""
    name, events = site["name"], tuple(range(-site["fn"].event_dim, 0))
    shape = jnp.broadcast_shapes(site["fn"].shape(), jnp.shape(site["value"]))
    batch = shape[: len(shape) - len(events)]
    _refuse_partial_events(site["fn"])
    base, mask = unmasked(site["fn"])
    scale = 1.0 if site["scale"] is None else site["scale"]
    weights = jnp.broadcast_to(learning_rate * scale * jnp.asarray(mask, float), batch)
    present = jnp.broadcast_to(mask, batch)
    y = jnp.where(jnp.expand_dims(present, events), jnp.broadcast_to(site["value"], shape), 0.0)
    width = _median_distance(y, present) if bandwidth is None else bandwidth

    def kernel(gap: jax.Array, variance: Any = 0.0) -> jax.Array:
        """``E k`` at a normal difference, for each observation."""
        total = width**2 + variance
        terms = jnp.sqrt(width**2 / total) * jnp.exp(-(gap**2) / (2 * total))
        return jnp.prod(
            jnp.broadcast_to(terms, terms.shape[: terms.ndim - len(events)] + shape[len(batch) :]),
            events,
        )

    def aligned(values: Any) -> jax.Array:
        return jnp.reshape(values, (1,) * (len(shape) - jnp.ndim(values)) + jnp.shape(values))

    if isinstance(base, dist.Normal):
        value = (aligned(base.loc), aligned(base.scale) ** 2)
        fit = kernel(value[0] - y, value[1])

        def similarity(a: Any, b: Any) -> jax.Array:
            return kernel(a[0] - b[0], a[1] + b[1])
    else:
        value = _simulate(name, base, shape, len(events))
        fit = jax.vmap(lambda draw: kernel(draw - y))(jnp.concatenate(value)).mean(0)

        def similarity(a: Any, b: Any) -> jax.Array:
            # The two sets have independent noise, which keeps the estimate unbiased.
            return (jax.vmap(kernel)(a[0] - b[1]) + jax.vmap(kernel)(a[1] - b[0])).mean(0) / 2

    def repulsion(a: Any, b: Any) -> jax.Array:
        values = similarity(a, b)
        # Observations that share a distribution are one term, not many.
        shared = tuple(axis for axis, size in enumerate(values.shape) if size == 1)
        return 2 * jnp.sum(weights.sum(shared, keepdims=True) * values)

    pairwise_energy(f"{name}_spread", repulsion, value)
    # As a mean, the data term is tempered together with the pair term that balances it.
    numpyro.factor(f"{name}_score", 2 * mean_field(f"{name}_fit", jnp.sum(weights * fit)))


def _refuse_partial_events(fn: Any) -> None:
    while hasattr(fn, "base_dist"):
        if isinstance(fn, dist.Independent) and isinstance(fn.base_dist, dist.MaskedDistribution):
            raise ValueError("score='mmd' cannot mask part of an event. Use score='log'.")
        fn = fn.base_dist


def _simulate(
    name: str, fn: Any, shape: tuple[int, ...], event_dim: int
) -> tuple[jax.Array, jax.Array]:
    """Two independent sets of draws, differentiable in the parameters."""
    if not fn.has_rsample:
        raise ValueError(
            f"score='mmd' needs a reparameterisable distribution, but site {name!r} is "
            f"{type(fn).__name__}. Use score='log', which takes any."
        )
    # Entries of one event need their own noise even where they share parameters.
    own = jnp.broadcast_shapes(
        fn.shape(), (1,) * (len(shape) - event_dim) + shape[len(shape) - event_dim :]
    )
    key, groups = noise_key(name), math.prod(own[: len(own) - event_dim])
    if not event_dim:
        # A shifted lattice of quantiles is as unbiased, and far more even than random draws.
        count = max(2, _QUANTILES // groups)
        index, shifts = np.arange(count * groups), jax.random.uniform(key, (2, 1))
        lattice = np.stack([index / len(index), index * (5**0.5 - 1) / 2 % 1])
        levels = jnp.clip((lattice + shifts) % 1, 1e-6, 1 - 1e-6).reshape(2, count, *own)
        with contextlib.suppress(NotImplementedError, ImportError):  # not every family has them
            first, second = fn.icdf(levels)
            return first, second
    fn = fn.expand(own[: len(own) - fn.event_dim])
    first, second = fn.rsample(key, (2, max(4, _SIMULATIONS // groups)))
    return first, second


def _median_distance(y: jax.Array, present: jax.Array) -> Any:
    """The median distance between distinct observations, from at most 512 of them."""
    rows, present = y.reshape(present.size, -1), present.ravel()
    take = np.unique(np.linspace(0, len(rows) - 1, 512).astype(int))
    rows, present = rows[take], present[take]
    distances = jnp.sqrt(jnp.sum((rows[:, None] - rows) ** 2, -1))
    median = jnp.nanmedian(
        jnp.where(present[:, None] & present & (distances > 0), distances, jnp.nan)
    )
    return jnp.where(jnp.isnan(median), 1.0, median)
