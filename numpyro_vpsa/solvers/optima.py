"""The local minima of a frozen energy, each with the Gaussian that matches its curvature.

A narrow mode can hold much of the mass and yet be passed by, both by particles at the target's
temperature and by tempering. Descent without noise finds it, and its curvature tells its width.
"""

from typing import NamedTuple

import numpy as np

from ..moves.hmc import Mode, Walker
from ..moves.jumps import MIXTURE_LIMIT, Components
from .state import Context, State

_MOVES = 12  # enough to slow down to a mode a thousand times narrower, and then to near it
_FIRST_STEP = 0.003  # of the differences for the curvature, in the metric's widths
_LATER_STEP = 0.3  # in the widths found by the pass before
_PASSES = 8  # of Newton's method; near a true minimum it needs two or three
_LINE = 0.4 ** np.arange(6)  # the shares of a Newton step that are tried
_FLATTEST = 0.01  # curvature, so that a flat direction widens only tenfold in a pass
_MOST_OPTIMA = 64
_PATIENCE = 2  # candidates in a row that add nothing, after which the rest will not either
_NEGLIGIBLE = np.log(1e-4)  # of the heaviest mode's mass
# The relative error within which a Gaussian predicts a gradient or a curvature.
_EXPLAINED = 0.5


class _Optimum(NamedTuple):
    mean: np.ndarray
    factor: np.ndarray  # of the inverse Hessian
    log_mass: float

    def explains(self, position: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        gaps = np.linalg.solve(self.factor, (position - self.mean).T).T
        errors = np.linalg.norm(gradient @ self.factor - gaps, axis=-1)
        return errors < _EXPLAINED * (1 + np.linalg.norm(gaps, axis=-1))


def minimise(state: State, points: np.ndarray, context: Context) -> Walker:
    """Descend from each point, without noise or jumps."""
    plain = state._replace(tuning=state.tuning._replace(jumps=0, leapfrogs=2, curvature=0.0))
    return plain.walk(Walker.at(points), _MOVES, context, Mode.MINIMISE)


def find_optima(
    state: State, points: np.ndarray, context: Context, every: bool = False
) -> Components:
    """The distinct modes that descent from the points reaches, with equal weights.

    Unless ``every`` is set, the search ends once it finds only negligible or known modes.
    """
    size = state.target.dimension
    if size > MIXTURE_LIMIT:
        return Components.none(size)
    ends = minimise(state, points, context)
    ends = ends.take(ends.finite)
    found: list[_Optimum] = []
    misses = 0
    while len(ends.energy) and (every or misses < _PATIENCE) and len(found) < _MOST_OPTIMA:
        best, misses = ends.position[ends.energy.argmin()], misses + 1
        done = (ends.position == best).all(1)
        if optimum := _polished(state, best, context):
            done |= optimum.explains(ends.position, ends.gradient)
            heaviest = -np.inf if every else max((o.log_mass for o in found), default=-np.inf)
            known = any(other.explains(optimum.mean, np.zeros(size)) for other in found)
            if not known and optimum.log_mass > heaviest + _NEGLIGIBLE:
                found, misses = [*found, optimum], 0
        ends = ends.take(~done)
    if not found:
        return Components.none(size)
    means, factors, _ = map(np.array, zip(*found, strict=True))
    return Components(np.full(len(found), 1 / len(found)), means, factors)


def _polished(state: State, x: np.ndarray, context: Context) -> _Optimum | None:
    """Newton's method, with Hessians by differences. None if it does not reach a minimum."""

    def evaluate(offsets: np.ndarray) -> Walker:
        return state.walk(Walker.at((x + offsets).astype(x.dtype)), 0, context)

    metric, reach = state.tuning.metric, _FIRST_STEP
    factor = metric.scale[:, None].astype(float) * metric.core
    for _ in range(_PASSES):
        around = evaluate(reach * np.vstack([0 * x, factor.T, -factor.T]))
        above, below = np.split(around.gradient[1:], 2)
        hessian = (above - below) @ factor / (2 * reach)
        if not (np.isfinite(hessian).all() and around.finite[0]):
            return None
        values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
        factor, reach = (
            factor @ vectors / np.sqrt(np.maximum(np.abs(values), _FLATTEST)),
            _LATER_STEP,
        )
        whitened = around.gradient[0] @ factor
        if whitened @ whitened > _EXPLAINED**2:
            line = evaluate(np.outer(-np.r_[0, _LINE], factor @ whitened))
            x = line.position[np.where(line.finite, line.energy, np.inf).argmin()]
        elif np.abs(values - 1).max() < _EXPLAINED:
            mass = np.linalg.slogdet(factor)[1] - around.energy[0]
            return _Optimum(x - factor @ whitened, factor, mass)
    return None
