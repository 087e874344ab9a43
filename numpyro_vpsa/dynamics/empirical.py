"""The field of a set of particles' own empirical law."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from .. import engine
from ..energy import Array, Energy, Field
from ..program import jit_quickly
from .testimony import with_means_of

_CHUNK = 64
_NO_BATCH = np.zeros(2, np.uint32)


def empirical_field(energy: Energy, points: Array, batch_key: Array = _NO_BATCH) -> Field:
    """Plug the rows of ``points`` in for the population."""
    field = jax.tree.map(jnp.asarray, energy.empty_field())._replace(batch_key=batch_key)
    if energy.layout.pairs:
        weights = jnp.full((1, len(points)), 1 / len(points))
        field = field._replace(landmarks=points[None], weights=weights, chunks=jnp.int32(1))
    if not field.mean.size:
        return field
    # Each sweep settles one more level of nested means, and then of their reactions.
    for _ in range(energy.nesting):
        features = jax.vmap(energy.features, (0, None))(points, field)
        field = field._replace(mean=jnp.where(energy.is_log, 1.0, features.mean(0)))
        if energy.layout.log_means:
            logs = jax.nn.logsumexp(features, 0) - np.log(len(points))
            field = field._replace(offset=jnp.where(energy.is_log, logs, 0.0))
    for _ in range(energy.nesting):
        reactions = jax.vmap(energy.reaction, (0, None))(
            points if energy.coupled else points[:1], field
        )
        field = field._replace(reaction=reactions.mean(0))
    return field


def field_of(energy: Energy, points: np.ndarray, block: int) -> Field:
    """``empirical_field`` in memory that does not grow with the number of points."""
    field = energy.empty_field(-(-len(points) // _CHUNK), _CHUNK)
    if energy.layout.pairs:
        rows = np.arange(field.weights.size).reshape(field.weights.shape)
        weights = ((rows < len(points)) / len(points)).astype(energy.dtype)
        field = field._replace(
            landmarks=points[rows % len(points)], weights=weights, chunks=np.int32(len(rows))
        )
    field = with_means_of(energy, field, points, block)
    for _ in range(energy.nesting if field.mean.size else 0):
        sources = points if energy.coupled else points[:1]
        blocks = engine.in_blocks(partial(_reactions, energy, field), sources, block)
        total = sum(rows.sum(0, dtype=float) for rows in blocks)
        field = field._replace(reaction=np.asarray(total / len(sources), energy.dtype))
    return field


def scores_in_blocks(energy: Energy, points: np.ndarray, block: int) -> np.ndarray:
    """``scores`` in bounded memory."""
    field = jax.device_put(field_of(energy, points, block))
    return engine.join(engine.in_blocks(partial(_scores_in, energy, field), points, block))


@jit_quickly
def _reactions(energy: Energy, field: Field, points: Array) -> jax.Array:
    return jax.vmap(energy.reaction, (0, None))(points, field)


@jax.jit
def _scores_in(energy: Energy, field: Field, points: Array) -> jax.Array:
    gradients = jax.vmap(energy.value_and_grad, (0, None))(points, field)[1]
    return -gradients / energy.temperature


def scores(energy: Energy, points: Array) -> jax.Array:
    """``b(x) = −∇e(x) / τ`` at each point, in the field of those same points."""
    return _scores_in(energy, empirical_field(energy, points), points)
