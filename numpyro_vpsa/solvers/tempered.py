"""The steps of the tempered ensemble. Each maps a state to a new one.

A stage renews the cloud in the frozen field, takes a Newton step of the field, and reweights
the cloud to match. Mass passes between wells by the weights, so no particle has to cross a
barrier, and the weights' normalisers multiply to Z.
"""

from functools import reduce
from typing import NamedTuple

import jax
import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, log_expit, ndtri

from ..core.cloud import Cloud, efficiency, log_mean_exp, resample, twin_gaps, weights
from ..core.field import Field
from ..moves.hmc import Mode, Walker
from ..moves.jumps import fit_reference
from ..moves.metric import fit_metric
from ..moves.tuning import jump_rate, retuned
from . import disorder, groups, landmarks
from .optima import tracked
from .response import feed_forward
from .state import PLANE, Change, Context, State, Step
from .transport import Motion
from .update import TRUST_RADIUS, update

_LEAST_EFFICIENCY = 0.5  # that a step towards the target leaves the weights
# The efficiency at which fresh draws from the reference beat moves. Watching for wells lowers it.
_FRESH, _FRESH_WATCHING = 0.6, 0.08
_COLLAPSE, _RETREATS = 0.1, 0.25 ** np.arange(6)  # of the efficiency, and of a step that loses more
_GOOD_FIT = 0.6  # the efficiency above which a reference is not worth fitting again
_REDRAWS = 3  # each from a reference that covers what the last one found
_DECISIVE = 100.0  # a log ratio this far from the typical leaves no doubt which law made a particle
_EVALUATION = 0.25  # the cost of weighing a particle, in moves
_FIT_POINTS = 2048  # that the reference is fitted to
_POINTS_EACH = 64  # or for each well, if that is more
_FLAT_SHARE = 0.5  # as many again are chosen by flattened weights
_NOTABLE_SHARE = 0.25  # of them are chosen by their say in the field, and not by their mass


class Trial(NamedTuple):
    """Particles before and after a stage's moves."""

    starts: Cloud
    ends: Walker
    moves: int
    distinct: float  # about how many independent starts there were


def proposed(state: State, count: int, context: Context) -> Walker:
    """Fresh draws from the reference, with their energies."""
    variates = groups.variates(context.rng, count, state.target.dimension)
    normal, choice = (a.astype(state.target.dtype) for a in (ndtri(variates[1:]).T, variates[0]))
    return state.walk(Walker.at(normal, choice), 0, context, Mode.PROPOSE)


def from_reference(state: State, count: int, context: Context) -> tuple[State, np.ndarray]:
    """The start of a bridge: a cloud from the reference, and each particle's ``log target / q``."""
    walkers = proposed(state._replace(blend=0.0), count, context)
    cloud = walkers.weighted()
    ratios = np.where(np.isfinite(cloud.log_weight), walkers.log_ratio, -np.inf)
    start = state._replace(
        cloud=cloud._replace(log_weight=np.zeros(count)),
        blend=1.0,
        log_z=0.0,
        log_z_variance=0.0,
        fresh=True,
    )
    return start.charged(_EVALUATION, count, context), ratios


def unblended(state: State, ratios: np.ndarray) -> State:
    """Lower the reference's share of an equally weighted cloud's law, as far as weights allow."""
    finite = ratios[np.isfinite(ratios)]

    def slack(log_step: float) -> float:
        return efficiency(np.exp(log_step) * finite) - _LEAST_EFFICIENCY

    step = state.blend
    if slack(np.log(step)) < 0:
        step = np.exp(brentq(slack, -np.log(4 * np.ptp(finite)), np.log(step), xtol=0.01))
    cloud = state.cloud._replace(log_weight=step * ratios)
    state = _normalised(state._replace(blend=state.blend - step), cloud)
    return state if state.target.layout.interacting else state.on_path()


def bridged(state: State, context: Context) -> tuple[State, np.ndarray]:
    """Move the cloud at its present blend. Returns each particle's ``log target / q`` too."""
    state, trial = moved(state, state.cloud.size, context)
    # A metric fitted to these very particles would bias their moves, and so log Z.
    return retune(state, trial, refit=False), trial.ends.log_ratio


def evaluated(state: State, context: Context) -> State:
    """With the gradients of the target, in place of those of a blend."""
    if state.fresh:
        return state
    walkers = state.energies(state.cloud.position, context)
    return state._replace(cloud=walkers.weighted(state.cloud.log_weight))


def renewed(state: State, count: int, context: Context) -> tuple[State, Trial | None]:
    """A new cloud: fresh weighted draws where the reference fits well, or else by moves."""
    least = _least_overlap(state)
    for _ in range(_REDRAWS if state.overlap >= least and not state.twins else 0):
        fresh = refreshed(state, count, context)
        if fresh.overlap >= least:
            return fresh, None
        if least > _FRESH_WATCHING:
            break
        # The heavy draws have found a well that the reference did not know.
        found = fresh.cloud._replace(log_weight=fresh.cloud.log_weight / 2)
        state = refitted(state._replace(steps=fresh.steps), context, found)
    return (covered if state.wells else moved)(state, count, context)


def covered(state: State, count: int, context: Context) -> tuple[State, Trial]:
    """Half of the cloud by moves and half from the reference, weighted as one importance sample.

    The reference gives a small well more particles than its mass would. Where it misses one, the
    moved half keeps the weights bounded.
    """
    state, trial = moved(state, count // 2, context)
    halves = trial.ends, proposed(state, count // 2, context)
    grouped = jax.tree.map(lambda leaf: leaf.reshape(groups.GROUPS, -1, *leaf.shape[1:]), halves)
    walkers = jax.tree.map(
        lambda *both: np.hstack(both).reshape(count, *both[0].shape[2:]), *grouped
    )
    ratios = np.where(walkers.finite, walkers.log_ratio, -np.inf)
    log_z = log_normaliser(ratios, float(np.median(trial.ends.log_ratio[trial.ends.finite])))
    cloud = walkers.weighted(log_expit(ratios - log_z))
    return state._replace(cloud=cloud, log_z=log_z).charged(_EVALUATION, count // 2, context), trial


def log_normaliser(ratios: np.ndarray, typical: float) -> float:
    """The ``log Z`` at which the target and q each explain half of an even mix of both."""
    near = np.clip(ratios - typical, -_DECISIVE, _DECISIVE)
    return typical + brentq(lambda z: expit(near - z).mean() - 0.5, -2 * _DECISIVE, 2 * _DECISIVE)


def refreshed(state: State, count: int, context: Context) -> State:
    """With a cloud of weighted draws from the reference, which gives ``log Z`` afresh."""
    walkers = proposed(state, count, context)
    cloud = walkers.weighted(walkers.log_ratio)
    means = weights(cloud.log_weight).reshape(groups.GROUPS, -1).mean(1)
    fresh = state._replace(
        cloud=cloud,
        log_z=log_mean_exp(cloud.log_weight),
        log_z_variance=float(groups.standard_error(means) ** 2),
        overlap=efficiency(cloud.log_weight),
        fresh=True,
        change=None,
    )
    return fresh.charged(_EVALUATION, count, context)


def moved(state: State, count: int, context: Context) -> tuple[State, Trial]:
    """Resample the cloud to ``count`` particles, and move them."""
    if state.twins:
        starts = disorder.halfway(state, count, context).weighted()
        state = state._replace(cloud=starts, change=None).charged(state.moves, count, context)
    else:
        starts = state.cloud.resampled(context.rng, count)
    if state.last is not None and not state.tuning.jumps and len(state.optima.means):
        starts = _reflected(state, starts, context)
    # A cloud keeps the gradients of the target, so a blend has to evaluate its own.
    known = Walker.at(starts.position) if state.blend else Walker.of(starts)
    ends = state.walk(known, state.moves, context)
    distinct = min(count, state.cloud.size * efficiency(state.cloud.log_weight))
    log_z = state.log_z
    if (change := state.change) is not None:
        # The step was fitted to the old cloud's noise, which flatters log Z. The new one's is not.
        origins = reduce(lambda x, motion: motion.undone(x), change.motions[::-1], ends.position)
        earlier = state._replace(field=change.field).energies(origins, context)
        finite = ends.finite & earlier.finite
        total = np.sum(ends.energy - earlier.energy, dtype=float, where=finite)
        log_z += change.tilt - float(total / finite.sum())
    overlap = jump_rate(state.tuning, ends, state.moves)
    state = state._replace(
        cloud=ends.weighted(), log_z=log_z, overlap=overlap, fresh=False, change=None
    )
    return state.charged(state.moves, count, context), Trial(starts, ends, state.moves, distinct)


def retune(state: State, trial: Trial, refit: bool = True) -> State:
    """Fit the trajectory to particles that have just made it."""
    # Jumps that reach only some wells of an interaction drain the others, for the field to refill.
    spacious = state.target.layout.interacting and not state.watching
    jumping = state.tuning.jumps > 0 and (state.twins or not spacious or state.overlap >= _FRESH)
    ends = trial.ends._replace(jumped=trial.ends.jumped * jumping)
    ends = disorder.contrasts(state.target.layout, ends)
    tuning = retuned(state.tuning, ends, trial.moves, state.limits, refit)
    return state._replace(tuning=tuning._replace(jumps=tuning.jumps * jumping))


def stepped(state: State, context: Context, settled: bool = False) -> tuple[State, Step]:
    """Update the field, and bring the cloud and the reference along."""
    new = update(state, context, settled)
    field, step, least = new.field, new.step, _COLLAPSE * efficiency(state.cloud.log_weight)
    # The step was cut to suit the pool, and a particle outside it can still take all the weight.
    for part in _RETREATS:
        if part < 1:
            field, step = (
                new.shortened(part),
                step._replace(share=part * new.step.share, damped=True),
            )
        after = reweighted(state, field, Motion.translation(part * new.shift), context)[0]
        if efficiency(after.cloud.log_weight) > least:
            break
    else:
        # No step at all is too much, so new landmarks have dug a well where nothing probed them.
        after, step = state, step._replace(share=0.0)
        new = new._replace(resolution=new.resolution._replace(basis=None), notable=None)
    state = after._replace(last=step, resolution=new.resolution)
    # A log mean may rest on particles too rare to show in the weights.
    if (
        state.target.layout.log_means
        or not state.fresh
        or efficiency(state.cloud.log_weight) < _GOOD_FIT
    ):
        state = refitted(state, context, new.notable)
    state = state.on_path().recorded(
        {"field change": step.share * step.size, "freedom": new.freedom}
    )
    return state.noted(stability=step.stability, witnesses=state.cloud.size), step


def reweighted(
    state: State, field: Field, motion: Motion, context: Context
) -> tuple[State, np.ndarray]:
    """Carry the cloud into another field, with exact weights. Also returns each particle's tilt."""
    cloud, after = state.cloud, state._replace(field=field)
    walkers = after.energies(motion(cloud.position), context)
    rises = walkers.energy.astype(float) - cloud.energy
    tilts = np.nan_to_num(rises - motion.log_volume, nan=np.inf, posinf=np.inf)
    if state.twins:
        # Each pair keeps its total weight, and to first order these are the weights given h.
        tilts = np.logaddexp(0, np.nan_to_num(8**0.5 * twin_gaps(tilts))) - np.log(2)
    cloud_after = walkers.weighted(cloud.log_weight - log_mean_exp(cloud.log_weight) - tilts)
    rise = float(
        np.mean(cloud_after.weight * np.where(np.isfinite(cloud_after.log_weight), rises, 0))
    )
    first, motions, earlier = state.change or (state.field, (), 0)
    after = after._replace(change=Change(first, (*motions, motion), earlier + rise))
    return _normalised(after, cloud_after, efficiency(cloud.log_weight)), tilts


def refitted(state: State, context: Context, notable: Cloud | None = None) -> State:
    """Fit the metric and the reference to the cloud, and to what matters more than its mass."""
    if state.twins:
        return disorder.refitted(state, context)
    if not state.tuning.jumps:
        return state
    count = min(state.cloud.size, max(_FIT_POINTS, _POINTS_EACH * state.wells))
    cloud = (
        state.cloud
        if not state.cloud.log_weight.any()
        else state.cloud.resampled(context.rng, count)
    )
    metric, parts = fit_metric(cloud.position, cloud.gradient), [cloud]
    if state.fresh and state.target.layout.interacting:
        # Halfway to the last reference, so that a well that has just been filled stays watched.
        flattened = state.cloud._replace(log_weight=state.cloud.log_weight / 2)
        parts.append(flattened.resampled(context.rng, int(_FLAT_SHARE * count)))
    if notable is not None:
        parts.append(
            notable.resampled(context.rng, int((1 if state.wells else _NOTABLE_SHARE) * count))
        )
    points, gradients = (np.vstack([part[i] for part in parts]) for i in range(2))
    if state.wells and state.overlap < _FRESH / 2 and len(state.optima.means):
        state = state._replace(optima=tracked(state, context))
    reference = fit_reference(
        points, gradients, metric, state.optima, state.wide_share, state.wells
    )
    return state._replace(tuning=state.tuning._replace(metric=metric, reference=reference))


def free_energy(state: State, context: Context) -> float:
    """``F(μ) + τ ∫ μ log μ`` for the state's law, at the full strength of the interaction.

    It is ``loss(m) − g · m − E[Σ a W(X, z)] + ½ E W(X, Y) − τ log Z``. That form is stationary
    in the field, so the field's error enters only squared.
    """
    target, field, cloud = state.target, state.field, state.cloud
    value = -target.temperature * state.log_z
    if field.mean.size:
        value += float(feed_forward(target, field, 1.0, cloud.position).loss)
        value -= field.dual.astype(float) @ field.mean
    if target.layout.pairs:
        weight = cloud.weight / cloud.size
        probes = cloud.position[resample(context.rng, weight, landmarks.TILE[1])]
        probes = landmarks.jittered(probes, state.tuning.metric, context.rng)
        # The landmarks give the true pair field up to a constant, which the probes measure.
        true = weight @ landmarks.gram(target, field, cloud.position, probes)
        constant = np.mean(true - landmarks.pair_field(target, field, probes))
        value += (constant - weight @ landmarks.pair_field(target, field, cloud.position)) / 2
    return float(value)


def _least_overlap(state: State) -> float:
    if not state.watching:
        return _FRESH
    last = state.last
    digging = last is None or last.damped or (last.stray and last.size > TRUST_RADIUS)
    if state.wells and not state.fresh and state.overlap >= _FRESH / 2:
        return _FRESH  # jumps already reach every well, and with far less noise
    return _FRESH_WATCHING if digging or state.target.dimension <= PLANE else _FRESH / 2


def _reflected(state: State, cloud: Cloud, context: Context) -> Cloud:
    """Offer half of the particles their mirror image about the prior's mode, by Metropolis' rule.

    Negating all its weights often leaves a neuron as it was. The field cannot tell such twin
    wells apart, so without this nothing would correct the ratio of their masses.
    """
    rows = np.flatnonzero(context.rng.random(cloud.size) < 0.5)
    mirrored = (2 * state.optima.means[0] - cloud.position[rows]).astype(state.target.dtype)
    images = state.energies(mirrored, context)
    odds = cloud.energy[rows] - images.energy
    taken = images.finite & (odds > np.log(context.rng.random(len(rows))))
    leaves = [np.array(leaf) for leaf in cloud]
    for leaf, new in zip(leaves[:3], images, strict=False):
        leaf[rows[taken]] = new[taken]
    return Cloud(*leaves)


def _normalised(state: State, cloud: Cloud, before: float = 1.0) -> State:
    """With a reweighted cloud, whose weights had mean one and the efficiency ``before``."""
    added = max(1 / efficiency(cloud.log_weight) - 1 / before, 0) / cloud.size
    return state._replace(
        cloud=cloud,
        log_z=state.log_z + log_mean_exp(cloud.log_weight),
        log_z_variance=state.log_z_variance + added,
    )
