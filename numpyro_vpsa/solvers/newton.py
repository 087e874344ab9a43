"""The Newton step for a field, from the linear response of a cloud.

The field's parameters solve ``θ = E s(X, θ)``. Changing them by ``Δθ`` adds the *tilt*
``t(x) = R(x) · Δθ`` to ``e / τ``, which moves any mean by ``−Cov(·, t)``. With
``D = E ∂s/∂θ``, the step is therefore::

    Δθ = (I − D + Cov(s, R))⁻¹ (mean s − θ)

The covariance is kept only on the r functions of ``x`` where feedback is strong, so the
cost is linear in the size of ``θ``.
"""

from typing import NamedTuple

import numpy as np

from ..core.arrays import product
from .controls import Controls
from .groups import Pool, standard_error
from .response import Response

FIRST_RANK, MAX_RANK = 32, 1024  # above the last, the algebra outweighs everything else
PARTICLES_EACH = 4  # for each direction that is kept
ATTRACTION = -0.3  # feedback below this amplifies errors, so it has to be known more exactly
_WEAK_FEEDBACK = 0.5  # a plain step in a direction this weak still halves the error
_OVERSAMPLING = 0.1  # of the directions found are too rough to tell how weak the rest are
_RANK_GROWTH = 1.5
_RANK_CUT = 1e4  # times the squared rounding error, below which a direction is only that error
# A curvature counts as zero within this many of its errors, whose parts are only estimates.
_FLATNESS = 6.0
_FIRM = 0.25  # a curvature above this is not flat, however noisy
_STIFFER = 3.0  # times a curvature: directions whose own steps can still change it
_KICK = 0.5  # the least tilt that leaves a saddle
_ROUNDING = 100  # times the precision: the least error that a curvature has


class Newton(NamedTuple):
    """The feedback of a field on itself, on r orthonormal functions over the pool."""

    functions: np.ndarray  # (n, r), times the root of each particle's weight
    loadings: np.ndarray  # (r, columns): the tilt of a step, in those functions
    pushes: np.ndarray  # (P, r): the plain step that undoes the effect of each as a tilt
    feedback: np.ndarray  # (r, r)
    values: np.ndarray  # (r,), its eigenvalues' real parts, in rising order
    tail: float  # about the largest feedback in the directions left out

    @property
    def complete(self) -> bool:
        return self.tail <= _WEAK_FEEDBACK

    @property
    def stability(self) -> float:
        """The least curvature of the free energy, relative to the entropy's."""
        return 1 + min(float(self.values[0]), 0.0)

    @property
    def freedom(self) -> float:
        """The law's effective degrees of freedom: how many directions the feedback pins."""
        values = np.maximum(self.values, 0)
        return float(np.sum(values / (1 + values)))

    def leverage(self) -> np.ndarray:
        """Each particle's share of the variance, summed over the directions of strong feedback."""
        axes, sizes, _ = np.linalg.svd(self.feedback)
        return (self.functions @ axes) ** 2 @ (sizes / (1 + sizes)) ** 2


class Steps(NamedTuple):
    """Each group's step, and how many directions are flat to within ``flatness``."""

    steps: np.ndarray  # (P, GROUPS)
    flat: int = 0
    flatness: float = 0.0
    flat_noise: float = 0.0  # about what further steps on a cloud of this size would leave of that


def linearise(
    response: Response, pool: Pool, controls: Controls | None, rank: int, rng: np.random.Generator
) -> tuple[Newton, int]:
    """Find the feedback, from a guess at its rank. Also returns a better guess."""
    count, full = response.responses.shape
    most = min(count // PARTICLES_EACH, MAX_RANK)
    rank = min(rank, most)
    newton = _project(response, pool, rank, rng)
    while newton.tail > 1 and rank < most:
        rank = min(2 * rank, most)
        newton = _project(response, pool, rank, rng)
    if newton.values[0] < ATTRACTION:
        pushes = newton.pushes
        if controls:
            weighted = np.sqrt(pool.weight)[:, None] * newton.functions
            pushes = pushes + _push(
                response, product(controls.sharpen(weighted).T, response.statistics)
            )
        feedback = newton.loadings @ pushes[response.columns]
        values = np.sort(np.linalg.eigvals(feedback).real)
        newton = newton._replace(pushes=pushes, feedback=feedback, values=values)
    return newton, rank if newton.complete else min(int(_RANK_GROWTH * rank), MAX_RANK, full)


def solve(newton: Newton, response: Response, residuals: np.ndarray, flat: int) -> Steps:
    """The step for each group's ``mean s − θ``.

    Newton's method is drawn to saddles, so a negative curvature is reversed. Along a direction
    that is flat, as a symmetry makes it, there is no step. The ``flat`` softest are known to be.
    """
    # Directions left out take a plain step, which has to be damped if they are stiff too.
    damping = max(1.0, newton.tail)
    residuals = residuals.T.copy()
    residuals[response.ramps] *= damping
    if newton.values[0] >= ATTRACTION:
        return Steps(follow(newton, response, residuals))
    plain = response.direct(residuals)
    drive = newton.loadings @ plain[response.columns]
    values, vectors = np.linalg.eig(newton.feedback)
    drives, gaps = np.linalg.solve(vectors, drive), damping + values
    soft, means = values.real < ATTRACTION, np.abs(drives.mean(1))
    # A curvature is off by the cloud's noise, and by the field's distance from its goal.
    known = np.argsort(np.argsort(values.real)) < flat
    firm = ~known & (gaps.real > _FIRM)
    stiffer = ~known[:, None] & (firm[:, None] | (gaps.real[:, None] > _STIFFER * np.abs(gaps)))
    moves = drives / np.where(stiffer.any(1), gaps, 1)[:, None]
    distance = np.linalg.norm(vectors @ (stiffer * moves.mean(1)[:, None]), axis=0)
    scatter = np.sqrt(standard_error(moves) ** 2 @ stiffer)
    errors = standard_error(drives) + response.remainder / 2
    limits = _FLATNESS * (errors + distance / 2) + _ROUNDING * np.finfo(response.target.dtype).eps
    is_flat = known | (soft & ~firm & (np.abs(gaps) < np.minimum(limits, _FIRM)) & (means < limits))
    gains = np.where(is_flat, 0, 1 / np.maximum(np.abs(gaps), limits))
    altered = is_flat | (soft & ~firm & (gaps.real < limits))
    answers = np.where(altered, (1 - damping * gains) / values, 1 / gaps)[:, None] * drives
    worst = values.real.argmin()
    if gaps[worst].real < 0 and not (is_flat[worst] or values[worst].imag):
        # On the saddle itself there is no slope to follow.
        missing = max(_KICK - means[worst] * gains[worst], 0)
        answers[worst] -= np.copysign(missing, drives[worst].mean().real) / values[worst]
    answer = (vectors @ answers).real
    bounds = limits, _FLATNESS * (errors + scatter / 2)
    flatness, noise = (float(bound[is_flat & ~known].max(initial=0)) for bound in bounds)
    return Steps((plain - newton.pushes @ answer) / damping, int(is_flat.sum()), flatness, noise)


def follow(newton: Newton, response: Response, residuals: np.ndarray) -> np.ndarray:
    """How the field responds to each column of changes in ``mean s − θ``."""
    damping, plain = max(1.0, newton.tail), response.direct(residuals)
    system = damping * np.eye(len(newton.feedback)) + newton.feedback
    return (
        plain - newton.pushes @ np.linalg.solve(system, newton.loadings @ plain[response.columns])
    ) / damping


def _project(response: Response, pool: Pool, rank: int, rng: np.random.Generator) -> Newton:
    """Keep the feedback on the tilts that ``rank`` random changes of the weights would cause."""
    span, full = response.responses, response.responses.shape[1]
    root = np.sqrt(pool.weight).astype(span.dtype)[:, None]
    if full > rank:
        # Signed sums over slices of the pool are as good as a dense random matrix, and cheaper.
        signs = root[:, 0] * rng.choice(np.array([-1, 1], span.dtype), len(span))
        sums = [signs[i::rank] @ response.statistics[i::rank] for i in range(rank)]
        # Without this, the tilts would span the square of the range that rounding allows.
        steps = _orthonormal(_push(response, np.stack(sums))[response.columns])
        span = span @ steps.astype(span.dtype)
    functions = _orthonormal(root * span)
    weighted = (root * functions).T
    loadings = product(weighted, response.responses)
    same = response.statistics is response.responses
    pushes = _push(response, loadings if same else product(weighted, response.statistics))
    loadings = loadings / response.target.temperature
    feedback = loadings @ pushes[response.columns]
    values = np.linalg.eigvalsh(feedback + feedback.T) / 2
    exhausted = full <= rank or functions.shape[1] < rank
    tail = 0.0 if exhausted else float(np.quantile(np.abs(values), _OVERSAMPLING))
    return Newton(functions, loadings, pushes, feedback, values, tail)


def _push(response: Response, changes: np.ndarray) -> np.ndarray:
    """The plain step, as a column, for each row of changes in the statistics' means."""
    columns = np.zeros((len(response.theta), len(changes)))
    columns[response.rows] = changes.T
    return response.direct(columns)


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    """A basis of their span. It has at least one column, which is zero if they all are."""
    wide = columns.astype(float)
    products = wide.T @ wide
    lengths = np.sqrt(np.diag(products))
    scale = 1 / np.where(lengths > np.finfo(columns.dtype).tiny ** 0.5, lengths, np.inf)
    values, vectors = np.linalg.eigh(products * scale * scale[:, None])
    least = max(_RANK_CUT * np.finfo(columns.dtype).eps ** 2, len(values) * np.finfo(float).eps)
    keep = values > least * values[-1]
    if not keep.any():
        return 0 * columns[:, :1]
    return columns @ (scale[:, None] * vectors[:, keep] / np.sqrt(values[keep])).astype(
        columns.dtype
    )
