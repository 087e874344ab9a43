"""The slope and the curvature of the free energy in the params, with the law at its optimum.

At the optimum the slope holds the law fixed: it is the mean of ``∂ℓ/∂θ``, where ℓ is a particle's
share of the energy. The curvature follows the law, by the linear response of the Newton step.
Changing θ along a velocity v, and the field by δ, moves any mean by::

    d E f = E[∂f/∂θ + v · ∇f + δ · ∂f/∂field] − Cov(f, t) / τ

where the tilt t is the same derivative of e.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core import sharding, spare
from ..core.arrays import Array
from ..core.cloud import efficiency, thinned, twin_gaps
from ..core.field import Field
from ..core.jaxprs import transparent
from ..core.lanes import across
from ..core.program import jit_quickly
from ..core.target import Target
from . import landmarks, newton, transport
from .controls import Controls
from .groups import GROUPS, Pool, standard_error
from .response import Response
from .state import Context, Points, Profile, State
from .transport import Velocities
from .update import responding

_PASSES = 6  # over the cloud for the field's response; two suffice unless its rank is too high
_SETTLED = 0.1  # of the curvature: the last correction, whose own error is far smaller
# Derivatives take so much room that their blocks are smaller: entries in an array, and particles.
_ENTRIES, _LEAST_BLOCK = 2**19, 8
_CONTROLS_EACH = 3  # particles for each coordinate, to test for a wall


def profile(state: State, context: Context) -> Profile:
    """Differentiate the free energy on a cloud that is consistent with its field."""
    target, cloud, field = state.target, state.cloud, state.field
    count, size, points = field.params.size, field.mean.size, Points.none(target)
    response = feedback = None
    if target.layout.interacting:
        response, pool = responding(state, context)
        feedback = newton.linearise(response, pool, None, state.resolution.rank, context.rng)[0]
        if response.basis is not None:
            field = response.field_after(0 * response.theta)
            partners = landmarks.jittered(response.sample, state.tuning.metric, context.rng)
            points = Points(response.basis.probes, partners)
    everyone = np.arange(cloud.size), cloud.weight / cloud.size
    rows, share = everyone if state.twins else thinned(context.rng, cloud.weight)
    x, scores = cloud.position[rows], cloud.gradient[rows]
    velocities, weight = Velocities.none(count, target.dimension, target.dtype), share
    if not _has_wall(state):
        own = slopes(target, field, x, weight, velocities, points)[2]
        velocities, weight = transport.fitted(x, scores, weight, own)
    steps = np.zeros((0 if response is None else len(response.theta), count))
    if state.profile is not None:
        steps[: 2 * size] = state.profile.lead
    for _ in range(_PASSES):
        changes = _changes(field, response, steps)
        residual, slope, drives, curvature, tilts = _differentiate(
            target, field, x, weight, velocities, points, changes
        )
        if response is None or feedback is None:
            break
        if response.basis is not None:
            drives = np.hstack(
                [drives[:, : 2 * size], response.basis.project(drives[:, 2 * size :])]
            )
        correction = newton.follow(feedback, response, drives.T)
        # The free energy is stationary in the field, so what its response misses enters squared.
        remainder = _paired(correction, drives.T, size)
        curvature += _paired(steps, drives.T, size) + remainder
        slope += _paired(steps + correction, residual, size)
        settled = (
            steps.any()
            and (np.abs(np.diag(remainder)) < _SETTLED * np.abs(np.diag(curvature))).all()
        )
        steps = steps + correction
        if settled:
            break
    tilts -= share @ tilts
    if state.twins:
        # The slope's noise is not only that given the quenched values.
        tilts, errors = tilts * 0.5**0.5, slopes(target, field, x, weight, velocities, points)[2]
    errors = errors - share @ errors if state.twins else tilts
    groups = (rows * GROUPS // cloud.size == np.arange(GROUPS)[:, None]) * share * GROUPS
    return Profile(
        slope,
        (curvature + curvature.T) / 2,
        target.temperature * (groups @ errors).T,
        (tilts.T * share) @ tilts,
        velocities,
        field,
        _changes(field, response, steps),
        points,
        cloud.size * efficiency(cloud.log_weight),
    )


def resloped(known: Profile, state: State) -> Profile:
    """The profile at nearby params: the same curvature and responses, with this cloud's slope."""
    cloud, field = state.cloud, state.field
    residual, slope, _ = slopes(
        state.target,
        field,
        cloud.position,
        cloud.weight / cloud.size,
        known.velocities,
        known.points,
    )
    effective = cloud.size * efficiency(cloud.log_weight)
    return known._replace(
        slope=corrected(known, residual, slope),
        noise=known.noise * np.sqrt(known.effective / effective),
        field=field,
        effective=effective,
    )


def slope_error(known: Profile, root: np.ndarray) -> float:
    """The largest standard error of a param's step, where ``root`` whitens the slope."""
    return float(standard_error(root @ known.noise).max())


def slopes(
    target: Target,
    field: Field,
    x: np.ndarray,
    weight: np.ndarray,
    velocities: Velocities,
    points: Points,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The field's residual and the params' slope, and each particle's ``∂(e / τ)/∂θ``."""
    parts = _over(target, partial(_values, target, field, velocities, points), x, weight)
    residuals, totals, rows = zip(*parts, strict=True)
    return np.sum(residuals, 0, float), np.sum(totals, 0, float), np.vstack(rows)[: len(x)]


def corrected(known: Profile, residual: np.ndarray, slope: np.ndarray) -> np.ndarray:
    """The slope that a field would have once it was consistent."""
    return slope + _paired(known.lead, residual, known.changes.mean.shape[1])


def _has_wall(state: State) -> bool:
    pool = Pool.of(state.cloud.weight, state.cloud.size)
    if state.cloud.size < _CONTROLS_EACH * state.target.dimension or not state.resolution.smooth:
        return True
    return (
        not state.target.layout.interacting
        and Controls.of(state.cloud, pool, state.tuning.metric).biased
    )


def _paired(steps: np.ndarray, residuals: np.ndarray, size: int) -> np.ndarray:
    """The free energy's slope in m is the residual of g, and its slope in g that of m."""
    return steps[:size].T @ residuals[size : 2 * size] + steps[size : 2 * size].T @ residuals[:size]


def _changes(field: Field, response: Response | None, steps: np.ndarray) -> Field:
    """Columns of steps in the Newton step's own layout, as rows of changes in a field."""
    size, count = field.mean.size, field.params.size
    weights = np.zeros((count, *field.weights.shape))
    if response is not None and (basis := response.basis) is not None:
        weights = np.stack([basis.build(field, step[2 * size :], 0.0).weights for step in steps.T])
    arrays = steps[:size].T, steps[size : 2 * size].T, weights, np.eye(count)
    mean, dual, weights, params = (array.astype(field.mean.dtype) for array in arrays)
    nothing: Any = None
    return Field(*[nothing] * len(field))._replace(
        mean=mean, dual=dual, weights=weights, params=params
    )


def _differentiate(
    target: Target,
    field: Field,
    x: np.ndarray,
    weight: np.ndarray,
    velocities: Velocities,
    points: Points,
    changes: Field,
) -> tuple[np.ndarray, ...]:
    """The residual and the slope, their derivatives by row, and each particle's tilts."""
    tangents = partial(_tangents, *jax.device_put((target, field, velocities, points, changes)))
    blocks = _over(target, tangents, x, weight)
    means, moments, tilts = zip(*blocks, strict=True)
    mean, tilt = np.sum(means, 0, float), np.vstack(tilts)[: len(x)].astype(float)
    derivative = np.sum(moments, 0, float) + np.outer(weight @ tilt, mean)
    edge = len(mean) - field.params.size
    return mean[:edge], mean[edge:], derivative[:, :edge], derivative[:, edge:], tilt


def _over(target: Target, function: Any, x: np.ndarray, weight: np.ndarray) -> list[Any]:
    """Apply a function to blocks of particles and their weights, with weightless padding."""
    block = max(min(2 ** round(np.log2(_ENTRIES / target.width)), target.block()), _LEAST_BLOCK)
    block *= sharding.shards()
    rows = np.arange(-(-len(x) // block) * block).reshape(-1, block)
    padded = np.pad(weight, (0, rows.size - len(x))).astype(x.dtype)

    def apply(take: np.ndarray) -> Any:
        inputs = x[take % len(x)], padded[take]
        return jax.device_get(sharding.sharded(lambda both: function(*both), inputs))

    return [*spare.in_order(apply, [*rows])]


def _statistic(
    target: Target, velocities: Velocities, points: Points, x: Array, field: Field
) -> tuple[jax.Array, jax.Array]:
    """One particle's residuals followed by its slopes, and its ``e / τ``."""
    energy, gradient, slope = target.gradients(x, field)
    parts = []
    if field.mean.size:
        parts += [
            target.linear(target.features(x, field), field) - field.mean,
            target.dual(x, field) - field.dual,
        ]
    if target.layout.pairs:
        # The landmarks give the pair field only up to a constant, which the partners measure.
        def pairs(params: Any) -> jax.Array:
            at = field._replace(params=params)
            return jax.vmap(lambda y: target.pair(y, x, at))(points.partners).mean() / 2

        own = jax.vmap(target.pair_field, (0, None))
        slope += jax.grad(pairs)(field.params)
        slope -= (
            jax.jacfwd(
                lambda params: (
                    lambda at: target.pair_field(x, at) + own(points.partners, at).mean()
                )(field._replace(params=params))
            )(field.params)
            / 2
        )
        parts.append(
            jax.vmap(lambda y: target.pair(y, x, field))(points.probes) - own(points.probes, field)
        )
    slope += velocities.at(x) @ gradient - target.temperature * velocities.divergences()
    return jnp.concatenate([*parts, slope]), energy / target.temperature


def _finite(values: jax.Array) -> jax.Array:
    """Far out, a likelihood that has underflowed meets a derivative that has overflowed."""
    return jnp.where(jnp.isfinite(values), values, 0.0)


@jit_quickly
def _values(
    target: Target, field: Field, velocities: Velocities, points: Points, x: Array, weight: Array
) -> tuple[jax.Array, ...]:
    columns = across(lambda x: _finite(_statistic(target, velocities, points, x, field)[0]), x.T)
    edge, mean = len(columns) - field.params.size, columns @ weight
    return mean[:edge], mean[edge:], columns[edge:].T / target.temperature


@jax.jit
def _tangents(
    target: Target,
    field: Field,
    velocities: Velocities,
    points: Points,
    changes: Field,
    x: Array,
    weight: Array,
) -> tuple[jax.Array, ...]:
    names = ("mean", "dual", "weights", "params")

    def statistic(x: Array, parts: list[Any]) -> Any:
        at = field._replace(**dict(zip(names, parts, strict=True)))
        return _statistic(target, velocities, points, x, at)

    def along(direction: Any) -> Any:
        def pushed(x: Array, motion: Array) -> Any:
            primals = x, [getattr(field, name) for name in names]
            both = jax.jvp(transparent(statistic), primals, (motion, direction[1]))
            return jax.tree.map(_finite, both)

        (columns, _), (moved, tilt) = across(pushed, x.T, direction[0])
        tilt = twin_gaps(tilt) * 2**0.5 if target.layout.quenched else tilt
        return columns @ weight, moved @ weight - columns @ (weight * tilt), tilt

    motions = jax.vmap(velocities.at, out_axes=2)(x)
    means, moments, tilts = jax.lax.map(along, (motions, [getattr(changes, n) for n in names]))
    return means[0], moments, tilts.T
