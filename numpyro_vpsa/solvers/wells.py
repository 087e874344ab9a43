"""Where the field of log means will dig wells, found before it does.

A sharp likelihood, or an outlier's, peaks far above what a cloud from the prior has seen of it.
The field digs a well there, of about the depth that makes up for the prior's lack of mass. Such a
well is made shallow to begin with, and joins the optima, so that the reference watches it deepen.
"""

from functools import partial

import jax
import numpy as np

from ..core import replay
from ..core.arrays import Array
from ..core.empirical import features_in_blocks
from ..core.field import Field
from ..core.lanes import by_row
from ..core.problem import Problem
from ..core.program import jit_quickly
from ..core.target import Target
from ..core.warp import warped
from ..moves.jumps import MIXTURE_LIMIT, Components
from ..moves.metric import Metric
from .optima import Optima, polish
from .response import feed_forward
from .state import Context, State

_SCOUTS = 4096  # dispersed points that look for the peaks
_RARE = 5.0  # a log feature that peaks this far above its mean rests on one particle in 150
_LEAST_DEPTH = 8.0  # over τ, at which such a well begins to hold mass
_PASSES = 30  # of Newton's method, which may start far from a peak
_MOST_CLIMBS = 1024  # for the rarest features; the peaks of any others lie among theirs
_MOST_WELLS = 248  # each costs d² at every draw
_WIDENING = 1.3  # of a well's Gaussian, since its depth is only an estimate
_COVERED = 2.0  # sd from a well's centre, within which another well needs no Gaussian of its own


def with_wells(problem: Problem, state: State, context: Context) -> State:
    """With the optima and the offsets that the wells call for."""
    target, field, size = state.target, state.field, state.field.mean.size
    metric = state.tuning.metric
    drawing = feed_forward(target, field, 1.0, state.cloud.position).statistic[size:] < 0
    scouts = warped(target.warp, problem.starting_points(context.rng, _SCOUTS))
    points = np.vstack([state.cloud.position, scouts])
    heights, places = _peaks(state, points, context)
    rare = np.flatnonzero(target.is_log & drawing & (heights > field.offset + _RARE))
    if not rare.size or target.dimension > MIXTURE_LIMIT:
        return state
    climbed = rare[np.argsort((field.offset - heights)[rare])[:_MOST_CLIMBS]]
    wells = climb(
        target, field, metric, points[places[climbed]], climbed, np.full(len(climbed), _LEAST_DEPTH)
    )
    depths = _depths(state, wells, context)
    wells = climb(target, field, metric, wells.means, climbed, depths)
    heights = np.fmax(heights, _peaks(state, wells.means, context)[0])
    headroom = np.full(size, np.log(_LEAST_DEPTH))
    headroom[climbed] = np.log(depths)
    offset = field.offset.copy()
    offset[rare] = np.maximum(heights - headroom, field.offset)[rare]
    kept = _distinct(wells)
    means = np.vstack([state.optima.means, kept.means])
    factors = np.concatenate([state.optima.factors, _WIDENING * kept.factors])
    optima = Components(np.ones(len(means)) / len(means), means, factors)
    return state._replace(field=field._replace(offset=offset), optima=optima)


def climb(
    target: Target,
    field: Field,
    metric: Metric,
    points: np.ndarray,
    features: np.ndarray,
    depths: np.ndarray,
) -> Optima:
    """Minimise ``e / τ − depth · log feature``, which near a peak is the energy of its well."""

    def energies(x: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = x, features[owners].astype(np.int32), depths[owners].astype(target.dtype)
        lured = partial(_lured, target, field)
        return replay.join(replay.over_particles(lambda block: lured(*block), rows, target.block()))

    return polish(energies, points, metric, _PASSES)


def _depths(state: State, wells: Optima, context: Context) -> np.ndarray:
    """Minus the log of the prior's mass in each well."""
    metric = state.tuning.metric
    volume = np.log(metric.scale).sum() + np.linalg.slogdet(metric.core)[1]
    rise = state.energies(wells.means, context).energy - state.cloud.energy.min()
    return np.fmax(rise + volume - np.linalg.slogdet(wells.factors)[1], _LEAST_DEPTH)


def _distinct(wells: Optima) -> Optima:
    """The wells in order, less those that an earlier one covers."""
    kept: list[int] = []
    for row in np.flatnonzero(np.isfinite(wells.energies)):
        gaps = np.linalg.solve(
            wells.factors[kept], (wells.means[row] - wells.means[kept])[..., None]
        )
        if len(kept) < _MOST_WELLS and not (np.linalg.norm(gaps, axis=1) < _COVERED).any():
            kept.append(int(row))
    return wells.take(kept)


def _peaks(state: State, points: np.ndarray, context: Context) -> tuple[np.ndarray, np.ndarray]:
    """The greatest value of each feature at the points, and the index of the best to climb from."""
    costs = state.energies(points, context).energy / _LEAST_DEPTH
    heights, best = np.full((2, state.field.mean.size), -np.inf)
    places, start = np.zeros(len(best), int), 0
    for features in features_in_blocks(state.target, state.field, points):
        merit = features - costs[start : start + len(features), None]
        merit[~np.isfinite(merit)] = -np.inf
        places = np.where(merit.max(0) > best, start + merit.argmax(0), places)
        heights, best = np.fmax(heights, np.fmax.reduce(features)), np.maximum(best, merit.max(0))
        start += len(features)
    return heights, places


@jit_quickly
def _lured(
    target: Target, field: Field, x: Array, features: Array, depths: Array
) -> tuple[jax.Array, jax.Array]:
    def one(x: Array, feature: Array, depth: Array) -> tuple[jax.Array, jax.Array]:
        energy, gradient = target.value_and_grad(x, field)
        height, slope = jax.value_and_grad(lambda x: target.features(x, field)[feature])(x)
        coldness = 1 / target.temperature
        return coldness * energy - depth * height, coldness * gradient - depth * slope

    return by_row(one, x, features, depths)
