"""Where the params start, and whether the model can tell them apart at all."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import Bounds, minimize
from scipy.special import ndtri
from scipy.stats import qmc

from ..core.arrays import Array
from ..core.empirical import empirical_means
from ..core.field import Field
from ..core.jaxprs import transparent
from ..core.layout import LOG_STRIDE
from ..core.problem import Problem
from ..core.program import jit_quickly
from ..core.target import JACOBIAN, MEANS, POSITION, Kind, Target
from ..core.warp import unwarped
from . import disorder, loop
from .reweigh import Reweighing
from .start import first_state
from .state import Context, State

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]

MOST_PARAMS = 256  # each costs a pass over the cloud at every step
_DRAWS = 64, 1024  # of the Gaussian: in an ordinary model, and to estimate means
_MOST_FLOATS = 2**24  # in the largest array of all those draws
# The params need only be near enough for Newton's method, which goes on from there.
_ROUNDS, _LEAST_GAIN = 30, 0.05
_DESCENT = {"maxfun": 20, "gtol": 0.05}
# After so great a gain in log likelihood, the particles may no longer cover the units.
_COVERS, _NEW_COVER = 3, 20.0
_PROBE = 0.05  # of a width, which float32 can still take a difference over
_NARROWINGS = (0.0, -2.0, -5.0)  # of the Gaussian's log scale, until its energy is finite
_PARTNERS = 8  # of each draw, for the pair energies
_PROJECTIONS = 16  # of the features, which a param that changes any of them changes too
_MOVABLE = 64  # dimensions, up to which a shift or a stretch of the law is tested for
_CONFOUNDED = 1e-4  # of a param's effect may be its own, and yet be no more than rounding


def learning_start(problem: Problem, context: Context) -> State:
    """The first state, at params that are near their optimum."""
    params, widths = _gaussian_params(problem, context)
    state = first_state(problem.with_params(params), context)
    _require_identified(state, context)
    # Tempering is dear where units dig their own wells, and it has to start again from far params.
    dear = problem.target.layout.population and state.wells and problem.branch is None
    for _ in range(_COVERS if dear else 0):
        params, gain = _free_params(state, widths, context)
        if gain > _LEAST_GAIN:
            state = first_state(problem.with_params(params), context)
        if gain < _NEW_COVER:
            break
    return state


def _free_params(state: State, widths: np.ndarray, context: Context) -> tuple[np.ndarray, float]:
    """The params that minimise the free energy over all laws on some particles, and the gain."""
    target, (*_, (bridged, _)) = state.target, loop.bridge(state, context)
    population = unwarped(target.warp, bridged.cloud.position), bridged.cloud.weight
    cover = Reweighing.before_fit(target, state.field, population, context.rng)

    def objective(params: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal cover
        context.tick()
        level, slope, moved = cover.profile(params)
        if not np.isfinite(level + slope.sum()):
            return np.inf, 0 * params
        cover = moved
        return level, slope

    strides = target.layout.strides
    params, gain = _descended(objective, target.params, np.minimum(widths, strides), strides)
    return params.astype(target.dtype), gain


def _gaussian_params(problem: Problem, context: Context) -> tuple[np.ndarray, np.ndarray]:
    """The params that minimise the free energy over Gaussian laws with independent coordinates,
    and their widths there."""
    target, size = problem.target, problem.target.dimension
    if target.params.size > MOST_PARAMS:
        raise ValueError(
            f"The shared values {target.layout.params.names} have {target.params.size} entries, "
            f"and at most {MOST_PARAMS} can be learnt. Make those of a unit part of the particle."
        )
    if problem.branch is not None:
        return target.params, target.layout.strides
    count = _DRAWS[target.layout.interacting]
    count = int(np.clip(2 ** np.floor(np.log2(_MOST_FLOATS / target.width)), _DRAWS[0], count))
    half = ndtri(qmc.LatinHypercube(size, seed=context.rng).random(count // 2))
    normal = (np.vstack([half, -half]) / np.sqrt(np.mean(half**2, 0))).astype(target.dtype)
    centre, spread = problem.start_location()
    if target.layout.quenched:
        normal = normal * target.layout.moving + disorder.values(target, count, context.rng)

    def objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
        context.tick()
        value, slope = jax.device_get(_objective(vector.astype(target.dtype), target, normal))
        sound = np.isfinite(value) and np.isfinite(slope).all()
        return (float(value), slope.astype(float)) if sound else (np.inf, 0 * vector)

    starts = (np.r_[centre, np.log(spread) + narrowing, target.params] for narrowing in _NARROWINGS)
    vector = next((start for start in starts if np.isfinite(objective(start)[0])), None)
    if vector is None:
        return target.params, target.layout.strides
    strides = np.r_[np.full(size, np.inf), np.full(size, LOG_STRIDE), target.layout.strides]
    units = np.r_[spread, np.ones(size + target.params.size)]
    for _ in range(_ROUNDS):
        units = _widths(objective, vector, np.minimum(units, strides), size, context.rng)
        vector, gain = _descended(objective, vector, np.minimum(units, strides), strides)
        if gain < _LEAST_GAIN:
            break
    return vector[2 * size :].astype(target.dtype), units[2 * size :]


def _widths(
    objective: Objective, vector: np.ndarray, units: np.ndarray, size: int, rng: np.random.Generator
) -> np.ndarray:
    """Each coordinate's width by its curvature. The Gaussian's coordinates share two probes."""
    slope, curvature = objective(vector)[1], np.zeros(len(vector))
    for rows in [*np.split(np.arange(2 * size), 2), *np.arange(2 * size, len(vector))]:
        step = np.zeros(len(vector))
        step[rows] = _PROBE * units[rows] * rng.choice([-1, 1], np.shape(rows))
        curvature[rows] = (objective(vector + step)[1] - slope)[rows] / step[rows]
    return 1 / np.sqrt(np.abs(curvature) + (_PROBE / units) ** 2)


def _descended(
    objective: Objective, vector: np.ndarray, units: np.ndarray, strides: np.ndarray
) -> tuple[np.ndarray, float]:
    """The best point of a short descent within the strides, and how much lower it is."""
    seen: list[tuple[float, np.ndarray]] = []

    def scaled(step: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = objective(point := vector + units * step)
        seen.append((value, point))
        # The line search needs a finite value to back away from.
        return min(value - seen[0][0], abs(seen[0][0]) + 1), slope * units

    bounds = Bounds(-strides / units, strides / units)
    minimize(
        scaled, np.zeros(len(vector)), jac=True, method="L-BFGS-B", bounds=bounds, options=_DESCENT
    )
    value, best = min(seen, key=lambda pair: pair[0])
    return best, seen[0][0] - value


def _require_identified(state: State, context: Context) -> None:
    """Refuse params of which some change is undone by the others, or by moving the particles."""
    target, size = state.target, state.target.params.size
    movable = 2 * target.dimension * (target.dimension <= _MOVABLE)
    points = state.cloud.resampled(context.rng, 2 * (size + movable) + _PROJECTIONS).position
    mixing = context.rng.normal(size=(state.field.mean.size, _PROJECTIONS)).astype(target.dtype)
    effects = np.asarray(
        _effects(np.zeros(size + movable, target.dtype), target, state.field, points, mixing), float
    )
    effects = np.where(np.isfinite(effects), effects, 0.0)
    # Each particle and each output counts alike, whatever its size.
    for axes in ((0, 1), (2,), (0, 1)):
        effects /= np.sqrt(np.sum(effects**2, axes, keepdims=True)) + np.finfo(float).tiny
    own, moving = np.split(effects.reshape(-1, size + movable), [size], 1)
    _, sizes, directions = np.linalg.svd(own - moving @ np.linalg.lstsq(moving, own)[0], False)
    if sizes[-1] < _CONFOUNDED:
        weights = np.abs(directions[sizes < _CONFOUNDED]).max(0)
        entries = np.flatnonzero(weights > _CONFOUNDED**0.5).tolist()
        names = list(dict.fromkeys(map(target.layout.params.owner, entries)))
        crossed = " Random effects of a crossed grouping cannot be shared."
        raise ValueError(
            f"The data cannot identify the shared value of {' and '.join(map(repr, names))}: some "
            "change to it leaves the model as it was. Remove or fix what is redundant, such as a "
            "second intercept, or one class's offset in a softmax."
            f"{crossed if target.layout.population else ''}"
        )


@jit_quickly
@jax.value_and_grad
def _objective(vector: Any, target: Target, normal: Array) -> jax.Array:
    """At a learning rate of 1, where neither the data nor the entropy make a narrow valley."""
    centre, log_scale = jnp.split(vector[: 2 * target.dimension], 2)
    params = vector[2 * target.dimension :]
    centre, log_scale = target.free(centre), target.free(log_scale)
    x = centre + jnp.exp(log_scale) * normal
    field = empirical_means(target, target.empty_field()._replace(params=params), x)
    jacobians = jax.vmap(lambda x: target.evaluate([JACOBIAN], x, field)[JACOBIAN])(x)
    value = jax.vmap(target.level, (0, None))(x, field).mean()
    value += (1 / target.learning_rate - 1) * target.loss(field)
    if target.layout.pairs:
        partners = x[(np.arange(len(x)) + np.arange(1, 1 + _PARTNERS)[:, None]) % len(x)]
        pairs = jax.vmap(target.pair, (0, 0, None))
        value += (
            jax.vmap(pairs, (None, 0, None))(x, partners, field).mean() / 2 / target.learning_rate
        )
    return value - target.temperature * (jacobians.mean() + log_scale.sum())


@jit_quickly
def _effects(change: Array, target: Target, field: Field, x: Array, mixing: Array) -> jax.Array:
    """``(particles, outputs, changes)``: derivatives in the params, shifts and stretches."""
    reads, size = target.program.reads, field.params.size
    sites = [s for s in target.outputs(Kind.ENERGY) if reads(s, POSITION) or reads(s, MEANS)]
    own = [site for site in sites if site[1] in target.layout.latents.names]

    # Each particle sees other means, so that a loss of the means shows more than one number.
    features = jax.vmap(target.features, (0, None))(x, field)
    means = jnp.where(target.is_log, 1.0, (field.mean + features) / 2)

    def outputs(change: Array) -> jax.Array:
        shared, moved = field._replace(params=field.params + change[:size]), x
        shift, stretch = jnp.split(change[size:], 2)
        if shift.size:
            shift, stretch = target.free(shift), target.free(stretch)
            moved = x + shift + stretch * (x - x.mean(0))

        def one(x: Array, partner: Array, mean: Any) -> jax.Array:
            at = shared._replace(mean=mean)
            terms = target.evaluate([*sites, JACOBIAN], x, at)
            volume = terms.pop(JACOBIAN) + stretch.sum()
            if target.warp is not None:
                volume += target.warp.log_jacobian(x)
            energy = sum(terms.pop(site) for site in own) - target.temperature * volume
            pair = [target.pair(x, partner, at)] if target.layout.pairs else []
            return jnp.hstack([energy, *terms.values(), *pair, target.features(x, at) @ mixing])

        return jax.vmap(one)(moved, jnp.roll(moved, len(x) // 2, 0), means)

    return jax.jacfwd(transparent(outputs))(change)
