"""The steps of the tempered ensemble. Each maps a state to a new one.

A stage renews the cloud in the frozen field, takes a Newton step of the field, and reweights
the cloud to match. Mass passes between wells by the weights, so no particle has to cross a
barrier, and the weights' normalisers multiply to Z.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtri

from ..core.cloud import Cloud, efficiency, log_mean_exp, resample, weights
from ..moves.hmc import Mode, Walker
from ..moves.jumps import fit_reference
from ..moves.metric import fit_metric
from ..moves.tuning import jump_rate, retuned
from . import groups, landmarks
from .response import feed_forward
from .state import Change, Context, State, Step
from .update import Update, update

_LEAST_EFFICIENCY = 0.5  # that a step towards the target leaves the weights
# The efficiency at which fresh draws from the reference beat moves. Lattices lower it.
_FRESH, _FRESH_LATTICE = 0.3, 0.08
_GOOD_FIT = 0.6  # the efficiency above which a reference is not worth fitting again
_REDRAWS = 3  # each from a reference that covers what the last one found
_EVALUATION = 0.25  # the cost of weighing a particle, in moves
_FIT_POINTS = 2048  # that the reference is fitted to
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
    ratios = np.where(np.isfinite(cloud.log_weight), _log_ratios(walkers), -np.inf)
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
    return retune(state, trial), _log_ratios(trial.ends)


def evaluated(state: State, context: Context) -> State:
    """With the gradients of the target, in place of those of a blend."""
    if state.fresh:
        return state
    walkers = state.walk(Walker.at(state.cloud.position), 0, context)
    return state._replace(cloud=walkers.weighted(state.cloud.log_weight))


def renewed(state: State, count: int, context: Context) -> tuple[State, Trial | None]:
    """A new cloud: fresh weighted draws where the reference fits well, or else by moves."""
    if state.target.dimension > groups.LATTICE_LIMIT:
        if (
            state.overlap >= _FRESH
            and (fresh := refreshed(state, count, context)).overlap >= _FRESH
        ):
            return fresh, None
        return moved(state, count, context)
    for _ in range(_REDRAWS):
        fresh = refreshed(state, count, context)
        if fresh.overlap >= _FRESH_LATTICE:
            return fresh, None
        # The heavy draws have found a well that the reference did not know.
        found = fresh.cloud._replace(log_weight=fresh.cloud.log_weight / 2)
        state = refitted(state._replace(steps=fresh.steps), context, found)
    return moved(state, count, context)


def refreshed(state: State, count: int, context: Context) -> State:
    """With a cloud of weighted draws from the reference, which gives ``log Z`` afresh."""
    walkers = proposed(state, count, context)
    cloud = walkers.weighted(_log_ratios(walkers))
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
    starts = state.cloud.resampled(context.rng, count)
    # A cloud keeps the gradients of the target, so a blend has to evaluate its own.
    known = Walker.at(starts.position) if state.blend else Walker.of(starts)
    ends = state.walk(known, state.moves, context)
    distinct = min(count, state.cloud.size * efficiency(state.cloud.log_weight))
    log_z = state.log_z
    if (change := state.change) is not None:
        # The step was fitted to the old cloud's noise, which flatters log Z. The new one's is not.
        before = state._replace(field=change.field, tuning=state.tuning._replace(jumps=0))
        tilts = (
            ends.energy - before.walk(Walker.at(ends.position - change.shift), 0, context).energy
        )
        log_z += change.tilt - float(tilts[np.isfinite(tilts)].mean(dtype=float))
    overlap = jump_rate(state.tuning, ends, state.moves)
    state = state._replace(
        cloud=ends.weighted(), log_z=log_z, overlap=overlap, fresh=False, change=None
    )
    return state.charged(state.moves, count, context), Trial(starts, ends, state.moves, distinct)


def retune(state: State, trial: Trial) -> State:
    """Fit the trajectory to particles that have just made it."""
    # Jumps that reach only some wells of an interaction drain the others, for the field to refill.
    spacious = state.target.layout.interacting and state.target.dimension > groups.LATTICE_LIMIT
    jumping = state.tuning.jumps > 0 and (not spacious or state.overlap >= _FRESH)
    ends = trial.ends._replace(jumped=trial.ends.jumped * jumping)
    tuning = retuned(state.tuning, ends, trial.moves, state.limits)
    return state._replace(tuning=tuning._replace(jumps=tuning.jumps * jumping))


def stepped(state: State, context: Context, settled: bool = False) -> tuple[State, Step]:
    """Update the field, and bring the cloud and the reference along."""
    new = update(state, context, settled)
    state, step = reweighted(state, new, context)._replace(last=new.step), new.step
    # A log mean may rest on particles too rare to show in the weights.
    if (
        state.target.layout.log_means
        or not state.fresh
        or efficiency(state.cloud.log_weight) < _GOOD_FIT
    ):
        state = refitted(state, context, new.notable)
    state = state.on_path().recorded({"field change": step.share * step.size})
    return state.noted(stability=step.stability, witnesses=state.cloud.size), step


def reweighted(state: State, new: Update, context: Context) -> State:
    """Take the cloud into the updated field, with exact weights."""
    cloud, after = state.cloud, state._replace(field=new.field, resolution=new.resolution)
    plain = after._replace(tuning=state.tuning._replace(jumps=0))
    walkers = plain.walk(Walker.at(cloud.position + new.shift), 0, context)
    tilts = walkers.energy.astype(float) - cloud.energy
    cloud_after = walkers.weighted(cloud.log_weight - log_mean_exp(cloud.log_weight) - tilts)
    tilt = float(
        np.mean(cloud_after.weight * np.where(np.isfinite(cloud_after.log_weight), tilts, 0))
    )
    field, shift, earlier = state.change or (state.field, 0, 0)
    after = after._replace(change=Change(field, shift + new.shift, earlier + tilt))
    return _normalised(after, cloud_after, efficiency(cloud.log_weight))


def refitted(state: State, context: Context, notable: Cloud | None = None) -> State:
    """Fit the metric and the reference to the cloud, and to what matters more than its mass."""
    if not state.tuning.jumps:
        return state
    count = min(state.cloud.size, _FIT_POINTS)
    cloud = (
        state.cloud
        if not state.cloud.log_weight.any()
        else state.cloud.resampled(context.rng, count)
    )
    metric, parts = fit_metric(cloud.position, cloud.gradient), [cloud]
    if notable is not None:
        parts.append(notable.resampled(context.rng, int(_NOTABLE_SHARE * count)))
    points, gradients = (np.vstack([part[i] for part in parts]) for i in range(2))
    reference = fit_reference(points, gradients, metric, state.optima, state.wide_share)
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


def _log_ratios(walkers: Walker) -> np.ndarray:
    return -walkers.energy.astype(float) - walkers.log_reference


def _normalised(state: State, cloud: Cloud, before: float = 1.0) -> State:
    """With a reweighted cloud, whose weights had mean one and the efficiency ``before``."""
    added = max(1 / efficiency(cloud.log_weight) - 1 / before, 0) / cloud.size
    return state._replace(
        cloud=cloud,
        log_z=state.log_z + log_mean_exp(cloud.log_weight),
        log_z_variance=state.log_z_variance + added,
    )
