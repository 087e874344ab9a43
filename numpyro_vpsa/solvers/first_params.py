"""Where the params start, and whether the model can tell them apart at all."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize
from scipy.special import ndtri
from scipy.stats import qmc

from ..core.arrays import Array
from ..core.empirical import empirical_means
from ..core.field import Field
from ..core.jaxprs import transparent
from ..core.problem import Problem
from ..core.program import jit_quickly
from ..core.target import JACOBIAN, MEANS, POSITION, Kind, Target
from .state import Context, State

MOST_PARAMS = 256  # each costs a pass over the cloud at every step
_DRAWS = 64, 1024  # of the Gaussian: in an ordinary model, and to estimate means
_MOST_FLOATS = 2**25  # in the largest array of all those draws
_ITERATIONS = 80  # the params need only be near enough for Newton's method
_NARROWINGS = (0.0, -2.0, -5.0)  # of the Gaussian's log scale, until its energy is finite
_PARTNERS = 8  # of each draw, for the pair energies
_PROJECTIONS = 16  # of the features, which a param that changes any of them changes too
_MOVABLE = 64  # dimensions, up to which a shift or a stretch of the law is tested for
_CONFOUNDED = 1e-4  # of a param's effect may be its own, and yet be no more than rounding


def first_params(problem: Problem, context: Context) -> np.ndarray:
    """The params that minimise the free energy over Gaussian laws with independent coordinates."""
    target, size = problem.target, problem.target.dimension
    if target.params.size > MOST_PARAMS:
        raise ValueError(
            f"The shared values {target.layout.params.names} have {target.params.size} entries, "
            f"and at most {MOST_PARAMS} can be learnt. Make those of a unit part of the particle."
        )
    if problem.branch is not None:
        return target.params
    count = _DRAWS[target.layout.interacting]
    count = int(np.clip(2 ** np.floor(np.log2(_MOST_FLOATS / target.width)), _DRAWS[0], count))
    half = ndtri(qmc.LatinHypercube(size, seed=context.rng).random(count // 2))
    normal = (np.vstack([half, -half]) / np.sqrt(np.mean(half**2, 0))).astype(target.dtype)
    centre, spread = problem.start_location()
    best: tuple[float, np.ndarray] = (np.inf, target.params)

    def objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        context.tick()
        value, slope = jax.device_get(
            _objective(vector.astype(target.dtype), target, centre, spread, normal)
        )
        if not (np.isfinite(value) and np.isfinite(slope).all()):
            return 2 * abs(best[0]) + 1, 0 * vector
        if value < best[0]:
            best = float(value), vector[2 * size :].astype(target.dtype)
        return float(value), slope.astype(float)

    for narrowing in _NARROWINGS:
        vector = np.r_[np.zeros(size), np.full(size, narrowing), target.params]
        if np.isfinite(objective(vector)[0]):
            minimize(
                objective, vector, jac=True, method="L-BFGS-B", options={"maxfun": _ITERATIONS}
            )
            break
    return best[1]


def require_identified(state: State, context: Context) -> None:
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
        entries = np.flatnonzero(weights > _CONFOUNDED**0.5)
        names = list(dict.fromkeys(map(target.layout.params.owner, entries)))
        raise ValueError(
            f"The data cannot identify the shared value of {' and '.join(map(repr, names))}: some "
            "change to it leaves the model as it was. Remove or fix what is redundant, such as a "
            "second intercept. Random effects of a second, crossed grouping cannot be shared."
        )


@jit_quickly
@jax.value_and_grad
def _objective(
    vector: Array, target: Target, centre: Array, spread: Array, normal: Array
) -> jax.Array:
    shift, log_scale, params = jnp.split(vector, [target.dimension, 2 * target.dimension])
    x = centre + spread * (shift + jnp.exp(log_scale) * normal)
    field = empirical_means(target, target.empty_field()._replace(params=params), x)
    jacobians = jax.vmap(lambda x: target.evaluate([JACOBIAN], x, field)[JACOBIAN])(x)
    value = jax.vmap(target.level, (0, None))(x, field).mean()
    if target.layout.pairs:
        partners = x[(np.arange(len(x)) + np.arange(1, 1 + _PARTNERS)[:, None]) % len(x)]
        pairs = jax.vmap(target.pair, (0, 0, None))
        value += jax.vmap(pairs, (None, 0, None))(x, partners, field).mean() / 2
    return value - target.temperature * (jacobians.mean() + log_scale.sum())


@jit_quickly
def _effects(change: Array, target: Target, field: Field, x: Array, mixing: Array) -> jax.Array:
    """``(particles, outputs, changes)``: derivatives in the params, then in shifts and stretches."""
    reads, size = target.program.reads, field.params.size
    sites = [s for s in target.outputs(Kind.ENERGY) if reads(s, POSITION) or reads(s, MEANS)]
    own = [site for site in sites if reads(site, POSITION)]

    def outputs(change: Array) -> jax.Array:
        at, moved = field._replace(params=field.params + change[:size]), x
        shift, stretch = jnp.split(change[size:], 2)
        if shift.size:
            moved = x + shift + stretch * (x - x.mean(0))

        def one(x: Array, partner: Array) -> jax.Array:
            terms = target.evaluate([*sites, JACOBIAN], x, at)
            volume = terms.pop(JACOBIAN) + stretch.sum()
            if target.warp is not None:
                volume += target.warp.log_jacobian(x)
            energy = sum(terms.pop(site) for site in own) - target.temperature * volume
            pair = [target.pair(x, partner, at)] if target.layout.pairs else []
            return jnp.hstack([energy, *terms.values(), *pair, target.features(x, at) @ mixing])

        return jax.vmap(one)(moved, jnp.roll(moved, len(x) // 2, 0))

    return jax.jacfwd(transparent(outputs))(change)
