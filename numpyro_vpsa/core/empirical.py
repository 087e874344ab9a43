"""The field of a set of particles' own empirical law."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp

from . import replay
from .arrays import Array
from .field import Field, without_landmarks
from .program import jit_quickly
from .target import Target

_CHUNK = 64  # landmarks whose energies are held at once
_NO_BATCH = np.zeros(2, np.uint32)


def empirical_field(target: Target, points: Array, batch_key: Array = _NO_BATCH) -> Field:
    """Plug the rows of ``points`` in for the population."""
    field = jax.tree.map(jnp.asarray, target.empty_field())._replace(batch_key=batch_key)
    if target.layout.pairs:
        weights = jnp.full((1, len(points)), 1 / len(points))
        field = field._replace(landmarks=points[None], weights=weights, chunks=jnp.int32(1))
    if not field.mean.size:
        return field
    field = empirical_means(target, field, points)
    for _ in range(target.nesting):
        duals = jax.vmap(target.dual, (0, None))(points if target.coupled else points[:1], field)
        field = field._replace(dual=duals.mean(0))
    return field


def empirical_means(target: Target, field: Any, points: Array) -> Any:
    """``field`` with the means of those points. Each sweep settles one more level of nesting."""
    for _ in range(target.nesting if field.mean.size else 0):
        features = jax.vmap(target.features, (0, None))(points, field)
        field = field._replace(mean=jnp.where(target.is_log, 1.0, features.mean(0)))
        if target.layout.log_means:
            logs = jax.nn.logsumexp(features, 0) - np.log(len(points))
            field = field._replace(offset=jnp.where(target.is_log, logs, 0.0))
    return field


def field_of(target: Target, points: np.ndarray) -> Field:
    """``empirical_field`` in memory that does not grow with the number of points."""
    field = target.empty_field(-(-len(points) // _CHUNK), _CHUNK)
    if target.layout.pairs:
        rows = np.arange(field.weights.size).reshape(field.weights.shape)
        weights = ((rows < len(points)) / len(points)).astype(target.dtype)
        field = field._replace(
            landmarks=points[rows % len(points)],
            weights=weights,
            chunks=np.asarray(len(rows), np.int32),
        )
    field = with_means_of(target, field, points)
    for _ in range(target.nesting if field.mean.size else 0):
        sources = points if target.coupled else points[:1]
        blocks = replay.over_particles(partial(_duals, target, field), sources, target.block())
        total = sum(rows.sum(0, dtype=float) for rows in blocks)
        field = field._replace(dual=np.asarray(total / len(sources), target.dtype))
    return field


def with_means_of(target: Target, field: Field, points: np.ndarray) -> Field:
    """``field`` with the plain means of those of the points whose features are finite."""
    for _ in range(target.nesting if field.mean.size else 0):
        total, logs, count = 0.0, -np.inf, 0
        for features in features_in_blocks(target, field, points):
            features = features[(features < np.inf).all(1)]
            total, count = total + features.sum(0, dtype=float), count + len(features)
            if target.layout.log_means and len(features):
                logs = np.logaddexp(logs, logsumexp(features, 0))
        if count:
            field = field._replace(
                mean=np.where(target.is_log, 1, total / count).astype(target.dtype),
                offset=np.where(target.is_log, logs - np.log(count), 0).astype(target.dtype),
            )
    return field


def features_in_blocks(target: Target, field: Field, points: np.ndarray) -> Iterator[np.ndarray]:
    """``φ`` as the model gave it, at each point."""
    features = partial(_features, target, without_landmarks(field))
    return replay.over_particles(features, points, target.block())


def scores_in_blocks(target: Target, points: np.ndarray) -> np.ndarray:
    """``scores`` in bounded memory."""
    field = jax.device_put(field_of(target, points))
    blocks = replay.over_particles(partial(energies, target, field), points, target.block())
    return -replay.join(blocks)[1]


@jit_quickly
def _features(target: Target, field: Field, points: Array) -> jax.Array:
    return target.each(lambda x: target.features(x, field), points)


@jit_quickly
def _duals(target: Target, field: Field, points: Array) -> jax.Array:
    return jax.vmap(target.dual, (0, None))(points, field)


@jax.jit  # older JAX refuses compiler options inside another jit
def energies(target: Target, field: Field, points: Array) -> tuple[jax.Array, jax.Array]:
    """``e / τ`` and its gradient at each point."""
    values, gradients = jax.vmap(target.value_and_grad, (0, None))(points, field)
    return values / target.temperature, gradients / target.temperature


def scores(target: Target, points: Array) -> jax.Array:
    """``b(x) = −∇e(x) / τ`` at each point, in the field of those same points."""
    return -energies(target, empirical_field(target, points), points)[1]
