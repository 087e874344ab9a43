"""The search for minima of a free energy that is not convex.

Raising β from nothing follows one branch. Others are reached at full strength, from the field
of a population that sits at one point.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..core import replay
from ..core.arrays import Array
from ..core.empirical import empirical_means, features_in_blocks, with_means_of
from ..core.field import Field, without_landmarks
from ..core.parallel import Workers
from ..core.program import jit_quickly
from ..core.solution import Cause, Finding
from ..core.target import JACOBIAN, Target
from ..moves.jumps import spread_out
from . import checks, landmarks, loop, start, tempered
from .learning import finish
from .loop import Outcome
from .response import COLUMNS, feed_forward
from .state import Context, State

_OUTREACH = 3.0  # times further out than the prior's cloud, since attraction can lead there
_MOST_SEEDS = 8  # points to start from; in one dimension four cover both sides, near and far
# Points among which troughs are sought, and the share of them that a trough has to lie below.
_SURVEYED, _NEIGHBOURS = 512, 1 / 16
_CURVATURE_POINTS = 8  # at which a loss's curvature is tested
_ROUNDING = 1e-3  # of the largest curvature, within which a negative one may be rounding
_SEED_STEPS = 60  # of the budget; a phase that is there at all is reached in far fewer
_SAME_PHASE = 0.15  # sd, the gap that two rough clouds of one phase may have
_RANKING_SIZE = 2**13  # fresh particles, which give log Z to a few thousandths
_BOTTOMLESS = 1000.0  # times τ: far more energy than any difference in entropy makes up for
_TIE = 4.0  # standard errors within which two free energies are equal


class Branch(NamedTuple):
    """A start, and where a cloud went from it."""

    origin: State
    state: State
    failure: Finding | None


def attracts(state: State) -> bool:
    """Whether the interaction is concave enough anywhere to allow a second minimum."""
    target, points = state.target, _candidates(state)
    if target.layout.pairs:
        others = landmarks.jittered(points, state.tuning.metric, np.random.default_rng(0))
        matrix = landmarks.gram(target, state.field, points, others, typical=False).astype(float)
        centring = np.eye(len(points)) - 1 / len(points)
        values, vectors = np.linalg.eigh(centring @ (matrix + matrix.T) / 2 @ centring)
        # The concave part is a sum of squared means. No law gives them more than this variance.
        features = vectors * np.sqrt(np.maximum(-values - _ROUNDING * values[-1], 0))
        if np.sum((features - features[:, None]) ** 2, 2).max() / 4 > target.temperature:
            return True
    return bool(state.field.mean.size) and (target.coupled or _loss_is_concave(state, points))


def origin_at(state: State, points: np.ndarray, starts: np.ndarray, context: Context) -> State:
    """A start at full strength, in the field of a population at those points."""
    blank = start.blank_state(state.target, _field_of(state, points))
    tuning = blank.tuning._replace(reference=state.tuning.reference)
    blank = blank._replace(
        beta=1.0,
        tuning=tuning,
        resolution=blank.resolution._replace(singular=state.resolution.singular),
    )
    walkers = blank.energies(np.resize(starts, state.cloud.position.shape), context)
    walkers = start.replaced(walkers, ~walkers.finite, context.rng)
    return start.covering(start.descend(blank, walkers, context), state.optima, context)


def follow(origin: State, context: Context, max_steps: int) -> Branch:
    """The minimum that a start leads to."""
    return Branch(
        origin, *loop.drive(origin, context, [loop.bridge, loop.temper, finish], max_steps)
    )


def search(
    first: State, context_of: Callable[[int], Context], max_steps: int, workers: Workers
) -> list[Branch]:
    """The distinct minima, lowest first. If there is no answer, only the branch that shows it."""
    count = min(_MOST_SEEDS, 2 + 2 * first.target.dimension)
    (troughs,) = workers.map(_troughs, [first])
    jobs = list(enumerate([None, *troughs, *_candidates(first)[2 : 2 + count]]))

    def rough(job: tuple[int, np.ndarray | None]) -> Branch:
        (context, seed), origin, budget = (context_of(job[0]), job[1]), first, max_steps
        if seed is not None:
            budget = min(max_steps, _SEED_STEPS)
            try:
                origin = origin_at(first, seed[None], first.cloud.position, context)
            except loop.NOT_FINITE:
                return Branch(first, first, Finding(Cause.NOT_FINITE))
        return Branch(origin, *loop.drive(origin, context, [loop.bridge, loop.temper], budget))

    def refined(job: tuple[Branch, Context]) -> Branch:
        outcome: Outcome = loop.drive(job[0].state, job[1], [finish], max_steps)
        return Branch(job[0].origin, *outcome)

    branches = workers.map(rough, jobs)
    if branches[0].failure:
        return branches[:1]
    if falling := workers.map(partial(_falling, context=context_of(0)), [branches])[0]:
        return falling[:1]
    found: list[Branch] = []
    for number, branch in enumerate(branches):
        context = context_of(len(jobs) + number)
        if branch.failure or any(_same(branch.state, known.state, context) for known in found):
            continue
        (branch,) = workers.map(refined, [(branch, context)])
        if branch.failure and not found:
            return [branch]
        if not branch.failure and not any(_same(branch.state, b.state, context) for b in found):
            found.append(branch)
    if len(found) > 1:
        context = context_of(2 * len(jobs))
        (found,) = workers.map(lambda branches: [_reweighed(b, context) for b in branches], [found])
    best, *others = sorted(found, key=lambda branch: branch.state.report.free_energy)
    # A lone cloud in wells may be higher only because it has missed some.
    return [best, *(branch for branch in others if not branch.state.in_wells)]


def _candidates(state: State) -> np.ndarray:
    """Points spread over the prior's cloud, from its centre on, each followed by one beyond it."""
    points = state.cloud.position
    near = points[spread_out(state.tuning.metric.whiten(points), COLUMNS // 2)]
    pairs = np.stack([near, near[0] + _OUTREACH * (near - near[0])], 1)
    return pairs.reshape(COLUMNS, -1).astype(points.dtype)


def _troughs(state: State) -> np.ndarray:
    """The lowest local minima of the energy of a population that sits at one point.

    Those are the phases at zero temperature. An attraction of short range can hold a population
    in any of them, and leads there from nowhere else.
    """
    target, cloud = state.target, state.cloud
    points = np.vstack([cloud.position[:: -(-cloud.size // _SURVEYED)], state.optima.means])
    points = np.unique(points.astype(target.dtype), axis=0)
    lumps = partial(_lump_energies, target, without_landmarks(state.field))
    energies = replay.join(replay.over_particles(lumps, points, target.block()))
    energies = np.where(np.isfinite(energies), energies, np.inf)
    whitened, count = state.tuning.metric.whiten(points), 1 + int(_NEIGHBOURS * len(points))
    gaps = np.sum(whitened**2, 1) - 2 * whitened @ whitened.T
    lowest = energies[np.argpartition(gaps, count - 1)[:, :count]].min(1)
    order = np.argsort(energies)
    minima = order[((energies <= lowest) & (energies < np.inf))[order]]
    return points[minima[:_MOST_SEEDS]]


@jit_quickly
def _lump_energies(target: Target, field: Field, points: Array) -> jax.Array:
    """``F(δₓ) − τ log |det J(x)|``, less a pair energy that is infinite at no distance."""

    def one(x: Array) -> jax.Array:
        own = empirical_means(target, field, x[None])
        pair = target.pair(x, x, own) / 2 if target.layout.pairs else 0.0
        volume = target.evaluate([JACOBIAN], x, own)[JACOBIAN]
        volume += 0.0 if target.warp is None else target.warp.log_jacobian(x)
        return (
            target.level(x, own)
            + jnp.where(jnp.isfinite(pair), pair, 0)
            - target.temperature * volume
        )

    return jax.vmap(one)(points)


def _falling(branches: list[Branch], context: Context) -> list[Branch]:
    """Those that have run away, to far below the first."""
    first = branches[0].state
    floor = _energy(first, context) - _BOTTOMLESS * first.target.temperature
    suspects = [b for b in branches if b.failure and b.failure.cause is Cause.NO_MINIMUM]
    return [branch for branch in suspects if _energy(branch.state, context) < floor]


def _energy(state: State, context: Context) -> float:
    """``F`` of the cloud's own law. Unlike the free energy, it needs no consistent field."""
    points = state.cloud.resampled(context.rng, landmarks.TILE[0]).position
    field = _field_of(state, points)
    field = field._replace(dual=0 * field.dual, weights=field.weights / 2)
    near = landmarks.jittered(points, state.tuning.metric, context.rng)
    energies = state._replace(field=field).energies(near, context).energy
    loss = feed_forward(state.target, field, 1.0, points).loss if field.mean.size else 0
    return float(state.target.temperature * energies.mean(dtype=float) + loss)


def _reweighed(branch: Branch, context: Context) -> Branch:
    """With a free energy that is precise enough to rank it."""
    if not branch.state.fresh:
        return branch
    value = tempered.free_energy(tempered.refreshed(branch.state, _RANKING_SIZE, context), context)
    return branch._replace(state=branch.state.noted(free_energy=value))


def _same(state: State, known: State, context: Context) -> bool:
    """Whether two clouds are in one phase, or in two that a continuous symmetry joins."""
    if known.resolution.flat and state.last and state.last.flat:
        gap = abs(tempered.free_energy(state, context) - known.report.free_energy)
        variance = state.log_z_variance + known.log_z_variance + 1 / state.cloud.size
        if gap < _TIE * state.target.temperature * np.sqrt(variance):
            return True
    clouds = [state.cloud, known.cloud]
    return checks.gaps(clouds, 0, state.target.layout, context.rng).error < _SAME_PHASE


def _field_of(state: State, points: np.ndarray) -> Field:
    """The field of the points' own law, in arrays shaped as the solver's."""
    target, size = state.target, state.field.mean.size
    field = target.empty_field()._replace(
        batch_key=state.field.batch_key, params=state.field.params
    )
    if target.layout.pairs:
        some = points[:: -(-len(points) // landmarks.TILE[0])]
        field = landmarks.with_landmarks(field, some, np.full(len(some), 1 / len(some)))
    field = with_means_of(target, field, points)
    for _ in range(target.nesting if size else 0):
        field = field._replace(dual=feed_forward(target, field, 1.0, points).statistic[size:])
    return field


def _loss_is_concave(state: State, points: np.ndarray) -> bool:
    """Whether the loss curves downwards at one point's features, towards another's."""
    target, field = state.target, state.field
    features = np.vstack(list(features_in_blocks(target, field, points)))
    for own in features[np.r_[0, 2 : 1 + _CURVATURE_POINTS]]:
        at = field._replace(mean=np.where(target.is_log, 1, own), offset=own * target.is_log)
        directions = np.where(target.is_log, np.tanh(features - own), features - own)
        changes = feed_forward(target, at, 1.0, points, np.hstack([directions, 0 * directions]))
        terms = directions * changes.changes[:, len(own) :]
        if (terms.sum(1) < -_ROUNDING * np.abs(terms).sum(1)).any():
            return True
    return False
