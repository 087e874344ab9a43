"""One update of the field: a Newton step, cut to what the cloud's weights can follow."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..core.cloud import Cloud, efficiency, log_mean_exp
from ..core.field import Field
from . import checks, controls, landmarks, newton
from .controls import Controls
from .groups import Pool, standard_error
from .newton import Newton, Steps
from .response import SAMPLE, Response, is_valid, respond
from .state import Context, Resolution, State, Step

TRUST_RADIUS = 0.7  # sd of the largest Gaussian tilt that resampling follows; it keeps 60%
_PEAK = 2.5  # the most that a step may add to a particle's log weight, above the average
_NOISE_LIMIT = TRUST_RADIUS / 2  # of a step's noise, which has to leave the law about as it was
_TRANSLATION = 0.1  # a step is a translation if all but this share of its tilt is one
_REACH_GROWTH = 4  # of a translation in one stage, while the last one has held
_BACKTRACK, _LEAST_SHARE = 0.8, 1e-9  # of a step that the weights cannot follow
_HALVINGS = 20  # of a step that takes a mean to where the model is not defined
_POOL_EACH, _LEAST_POOL = 12, 2048  # particles, for covariances that are right to a third
_POOL_FLOATS = 2**26  # the most that the pool's statistics may hold
_HELPFUL = 0.7  # controls that leave more of the noise only react to the cloud's lag


class Update(NamedTuple):
    """A new field, and what the cloud needs to follow it."""

    field: Field
    shift: np.ndarray  # (d,), carries the particles where the law merely moves
    resolution: Resolution
    notable: Cloud | None  # the pool, weighted by each particle's say in the stiff directions
    step: Step
    freedom: float  # the law's effective degrees of freedom
    shortened: Callable[[float], Field]  # the field after only that part of this update


def force(state: State, context: Context) -> float:
    """The sd of the tilt that the whole interaction would add to a cloud that feels none."""
    response, pool = responding(state._replace(beta=1.0), context)
    return pool.spread(response.tilt(response.direct(response.residuals.T)).mean(1))


def update(state: State, context: Context, settled: bool) -> Update:
    """Step towards the field that is consistent with the cloud at strength ``state.beta``.

    ``settled`` says that the cloud is in equilibrium with a field that barely changes.
    """
    target, cloud, resolution = state.target, state.cloud, state.resolution
    response, pool = responding(state, context)
    if not (np.isfinite(response.residuals).all() and np.isfinite(response.responses.sum())):
        raise FloatingPointError
    stein = _controls(state, pool)
    if stein and settled and stein.biased:
        stein, resolution = None, resolution._replace(smooth=False)
    feedback, rank = newton.linearise(response, pool, stein, resolution.rank, context.rng)
    steps, tilts, controlled = _quietest(feedback, response, pool, stein, resolution.flat)
    tilt, noise = tilts.mean(1), pool.spread(standard_error(tilts))
    gain = min(1.0, _NOISE_LIMIT / max(noise, np.finfo(float).tiny))
    share, shift, bend = _share(state, tilt, pool, stein, gain)
    field, share = _within_domain(response, steps.steps.mean(1), share)

    tolerance = checks.path_tolerance(context.num_samples)
    roughness = np.inf if resolution.singular else response.roughness
    counts = resolution.landmarks.refined(response.remainder, roughness, tolerance)
    rough = counts != resolution.landmarks or response.remainder > landmarks.SLACK * tolerance
    effects = _probes(cloud, pool, response.sample) @ tilts
    step = Step(
        share=share,
        damped=share < gain,
        carried=bool(shift.any()),
        size=pool.spread(tilt),
        noise=noise,
        strain=float(np.sqrt(max(pool.spread(bend) ** 2 - noise**2, 0))),
        effect=float(np.abs(effects.mean(1)).max()),
        error=float(standard_error(effects).max()),
        stability=feedback.stability,
        flat=steps.flat,
        flatness=steps.flatness,
        flat_noise=steps.flat_noise,
        remainder=response.remainder,
        resolved=not rough and (feedback.tail <= 1 or rank == newton.MAX_RANK),
        stray=response.stray,
    )
    notable = None
    if state.tuning.jumps and (says := feedback.leverage()).any():
        log_says = np.log(says + np.finfo(float).tiny) + np.minimum(-share * bend, _PEAK)
        notable = cloud.take(pool.rows)._replace(log_weight=log_says)
    shift = (share * state.tuning.metric.velocity(shift)).astype(target.dtype)
    # New landmarks miss another part of the field, which in a stiff one is a step of its own.
    lasting = (
        state.beta == 1
        and step.size < TRUST_RADIUS
        and not (rough or counts.averaged or target.coupled)
    )
    resolution = resolution._replace(
        rank=rank,
        landmarks=counts,
        basis=response.basis if lasting else None,
        controlled=controlled,
    )
    taken = share * steps.steps.mean(1)
    return Update(
        field,
        shift,
        resolution,
        notable,
        step,
        feedback.freedom,
        lambda part: response.field_after(part * taken),
    )


def _controls(state: State, pool: Pool) -> Controls | None:
    """Control variates, where they are valid and likely to be worth their cost."""
    promising = state.resolution.controlled or state.attracting or state.beta == 1
    enough = len(pool.weight) >= controls.PARTICLES_EACH * state.target.dimension
    usable = state.resolution.smooth and enough and promising
    return Controls.of(state.cloud, pool, state.tuning.metric) if usable else None


def _within_domain(response: Response, step: np.ndarray, share: float) -> tuple[Field, float]:
    """The field after at most that share of a step, and the share."""
    for _ in range(_HALVINGS):
        if is_valid(response.target, field := response.field_after(share * step), response.sample):
            return field, share
        share /= 2
    raise FloatingPointError


def responding(state: State, context: Context) -> tuple[Response, Pool]:
    """The cloud's statistics, and the pool that holds them in full."""
    target, cloud, field = state.target, state.cloud, state.field
    wanted = max(_LEAST_POOL, _POOL_EACH * state.resolution.rank) / efficiency(cloud.log_weight)
    if state.attracting or state.wells:
        # A small curvature is a difference, and a small well has few particles to spare.
        wanted = cloud.size
    room = max(
        _POOL_FLOATS / max(field.mean.size, 1), newton.PARTICLES_EACH * state.resolution.rank
    )
    pool = Pool.of(cloud.weight, min(wanted, room), state.twins)
    sample, basis = cloud.resampled(context.rng, SAMPLE).position, state.resolution.basis
    if target.layout.pairs and basis is None:
        counts, metric = state.resolution.landmarks, state.tuning.metric
        basis = landmarks.new_basis(
            target, field, counts, cloud, metric, context.rng, state.resolution.singular
        )
    return respond(target, field, state.beta, cloud.position, pool, sample, basis), pool


def _quietest(
    feedback: Newton, response: Response, pool: Pool, stein: Controls | None, flat: int
) -> tuple[Steps, np.ndarray, bool]:
    """Each group's step and tilt, with control variates if they help, and whether they do."""
    steps = newton.solve(feedback, response, response.residuals, flat)
    tilts = response.tilt(steps.steps)
    if stein is None:
        return steps, tilts, False
    residuals = response.residuals.copy()
    residuals[:, response.rows] -= stein.explain(response.statistics)
    quieter = newton.solve(feedback, response, residuals, flat)
    their_tilts = response.tilt(quieter.steps)
    noises = [pool.spread(standard_error(rows)) for rows in (tilts, their_tilts)]
    # Noise can make a direction look flat, and then there is no step to be noisy.
    if quieter.flat < steps.flat or noises[1] < _HELPFUL * noises[0]:
        return quieter, their_tilts, True
    return steps, tilts, False


def _probes(cloud: Cloud, pool: Pool, sample: np.ndarray) -> np.ndarray:
    """Rows that turn a tilt into the change that it makes to each probe's mean, in its sd."""
    values = checks.probes(cloud.position[pool.rows], sample)[0]
    spreads = np.sqrt(pool.weight @ (values - pool.weight @ values) ** 2) + checks.NO_SPREAD
    return (pool.centred(values) / spreads).T * pool.weight


def _share(
    state: State, tilt: np.ndarray, pool: Pool, stein: Controls | None, gain: float
) -> tuple[float, np.ndarray, np.ndarray]:
    """How much of a step to take, its whitened shift, and the tilt that this leaves to weights."""
    size, shift, last = pool.spread(tilt), np.zeros(state.target.dimension), state.last
    if stein is not None and size > TRUST_RADIUS / 2:
        translation, bend = stein.translation(tilt)
        if pool.spread(bend) < _TRANSLATION * size:
            # The law merely moves, so the cloud can be carried much further than reweighted.
            reach = TRUST_RADIUS + (_REACH_GROWTH * last.share * last.size if last else 0)
            tilt, shift, gain = bend, translation, min(gain, reach / size)
    logs = state.cloud.log_weight[pool.rows]
    logs = logs - log_mean_exp(logs)
    while gain > _LEAST_SHARE and not can_follow(logs, gain * tilt):
        gain *= _BACKTRACK
    return gain, shift, tilt


def can_follow(logs: np.ndarray, tilt: np.ndarray) -> bool:
    """Whether log weights, of mean weight one, keep enough of their particles under a tilt."""
    change = -tilt - log_mean_exp(logs - tilt)
    kept = -log_mean_exp(logs + 2 * change)
    return bool(kept > -(TRUST_RADIUS**2) and np.max(np.minimum(logs, 0) + change) < _PEAK)
