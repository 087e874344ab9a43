"""Normalised laws fitted to a cloud: where tempering starts, and what jumps are drawn from.

Jumps cross barriers that no trajectory would, so separated modes get their true weights
and not the weights of their basins.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import gammaln

from ..core.arrays import Array
from .metric import Metric

MIXTURE_LIMIT = 64  # dimensions; above it a cloud is too small to fit several covariances
# Weights of the safeguards: the optima, and a Gaussian and a Cauchy law around the whole cloud.
_OPTIMA_WEIGHT, WIDE_WEIGHT, _CAUCHY_WEIGHT = 0.1, 0.03, 0.02
_WIDENING = 1.5  # of those last two, so that they outlast the cloud's own tails
_FLOOR = 0.1  # of the weight is spread evenly, so that a small cluster is still proposed
_EM_STEPS = 4  # more improve the jumps' acceptance by too little to pay
_FIT_POINTS = 1024  # likewise
_WELL_POINTS = 6  # for each coordinate, which place a well to within half its width
_FAR_SEEDS = 16  # clusters found by distance alone, however small they are
_SLOTS = 8  # places for optima, or a power of two more, so that few shapes are compiled
_LEAST_LOG_SHARE = -20.0  # of a point in a component, so that none is ever empty
_CANCELLATION = 1e-13  # of a second moment, which taking the mean's square from it may lose
_LEAST_RADIUS = 1e-6  # of the Cauchy's divisor, which keeps its draws finite


class Components(NamedTuple):
    """Gaussians: weights ``(K,)``, means ``(K, d)`` and covariance factors ``(K, d, d)``."""

    weights: np.ndarray
    means: np.ndarray
    factors: np.ndarray

    @staticmethod
    def none(dimension: int) -> "Components":
        return Components(
            np.zeros(0), np.zeros((0, dimension)), np.zeros((0, dimension, dimension))
        )


class Mixture(NamedTuple):
    """K − 1 Gaussians and a Cauchy law, laid out so that a density takes one matrix product."""

    centre: np.ndarray  # (d,)
    thresholds: np.ndarray  # (K − 1,), cumulative weights
    log_heights: np.ndarray  # (K,), as if all were Gaussian
    means: np.ndarray  # (d, K), relative to the centre
    factors: np.ndarray  # (d, d K)
    whitened_means: np.ndarray  # (d, K)
    whiteners: np.ndarray  # (d, d K)

    def draw(self, normal: jax.Array, choice: jax.Array) -> jax.Array:
        """A draw, from d normal variates and a uniform one."""
        beyond = (choice - self.thresholds[-1]) / (1 - self.thresholds[-1])
        level = jnp.clip(beyond, _LEAST_RADIUS, 1 - _LEAST_RADIUS)
        normal /= jnp.where(beyond > 0, 2**0.5 * jax.lax.erf_inv(level), 1.0)
        draws = self.means + (normal @ self.factors).reshape(self.means.shape)
        return self.centre + jnp.take(draws, jnp.sum(choice > self.thresholds), 1, mode="clip")

    def whiten(self, x: Array) -> Array:
        """``(d, K)``: the point in each component's own coordinates."""
        return ((x - self.centre) @ self.whiteners).reshape(self.means.shape) - self.whitened_means

    def log_density(self, x: Array) -> jax.Array:
        squares, half = jnp.sum(self.whiten(x) ** 2, 0), (len(self.centre) + 1) / 2
        height = gammaln(half) + (half - 0.5) * np.log(2) - np.log(np.pi) / 2
        cauchy = height - half * jnp.log1p(squares[-1])
        is_last = np.arange(len(squares)) == len(squares) - 1
        return jax.nn.logsumexp(self.log_heights + jnp.where(is_last, cauchy, -squares / 2))


class Gaussian(NamedTuple):
    """``centre + L z``, with the factor of a metric."""

    centre: np.ndarray  # (d,)
    metric: Metric
    inverse_core: np.ndarray
    log_height: np.ndarray  # ()

    @staticmethod
    def of(centre: np.ndarray, metric: Metric) -> "Gaussian":
        core, dtype = metric.core.astype(float), metric.scale.dtype
        volume = np.log(metric.scale.astype(float)).sum() + np.linalg.slogdet(core)[1]
        height = np.asarray(-volume - len(centre) * np.log(2 * np.pi) / 2, dtype)
        return Gaussian(centre.astype(dtype), metric, np.linalg.inv(core).astype(dtype), height)

    def draw(self, normal: jax.Array, choice: jax.Array) -> Array:
        return self.centre + self.metric.velocity(normal)

    def log_density(self, x: Array) -> jax.Array:
        z = self.metric.apply((x - self.centre) / self.metric.scale, self.inverse_core.T)
        return self.log_height - jnp.sum(z**2) / 2


Reference = Mixture | Gaussian


def component_count(dimension: int) -> int:
    """The most that are fitted to a cloud. Each costs d² at every jump."""
    return 22 if dimension <= 8 else 6 if dimension <= 24 else 2


def unit_reference(metric: Metric, mixture: bool = False, wells: int = 0) -> Reference:
    """One of the right shape, so that moves without jumps share the compiled code."""
    size = len(metric.scale)
    if size > MIXTURE_LIMIT and not mixture:
        return Gaussian.of(np.zeros(size), metric)
    unit = Components(np.ones(1), np.zeros((1, size)), np.eye(size)[None])
    return _lay_out(
        unit, max(component_count(size), wells), _slots(0, wells), WIDE_WEIGHT, metric.scale.dtype
    )


def fit_reference(
    points: np.ndarray,
    gradients: np.ndarray,
    metric: Metric,
    optima: Components,
    wide: float = WIDE_WEIGHT,
    wells: int = 0,
) -> Reference:
    """Fit equally weighted points, and keep the ``optima`` as they are but for their weights.

    A share ``wide`` goes to a Gaussian that is wider than all of them. With many ``wells`` there
    are as many components, each of which takes the metric's shape where it has few points.
    """
    size = points.shape[1]
    if size > MIXTURE_LIMIT:
        # On a Gaussian, one Newton step from the points' mean is the exact centre.
        step = metric.velocity(metric.force(gradients.mean(0, float)))
        return Gaussian.of(points.mean(0, float) - step, metric)
    room, most = _room(size), max(component_count(size), wells)
    room = min(room, _WELL_POINTS * size) if most == wells else room
    count = int(np.clip(len(points) // room, 2, most))
    rows = slice(None, None, max(1, len(points) // max(_FIT_POINTS, 2 * count * room)))
    fitted = _fit_components(points[rows], metric, count, optima)
    return _lay_out(fitted, most, _slots(len(optima.weights), wells), wide, metric.scale.dtype)


def fit_mixture(points: np.ndarray, metric: Metric, wide: float) -> Mixture:
    """In any dimension, a mixture with lower triangular factors. ``metric`` is dense."""
    size = points.shape[1]
    most = component_count(size)
    count = int(np.clip(len(points) // _room(size), 1, most))
    parts = _fit_components(points, metric, count, Components.none(size))
    parts = parts._replace(factors=np.linalg.qr(parts.factors.mT, "r").mT)
    return _lay_out(parts, most, _SLOTS, wide, metric.scale.dtype)


def _slots(optima: int, wells: int) -> int:
    """Places for the optima, with room for the wells that may join them."""
    return int(2 ** np.ceil(np.log2(max(optima, wells + _SLOTS))))


def _room(size: int) -> int:
    """The points that a component needs."""
    return 12 + 2 * size**2


def spread_out(points: np.ndarray, count: int) -> np.ndarray:
    """Indices of ``count`` centred points, each the farthest from those before it."""
    norms = np.sum(points**2, 1)
    chosen, distances = [int(norms.argmin())], np.full(len(points), np.inf)
    for _ in range(count - 1):
        last = chosen[-1]
        distances = np.minimum(distances, norms + norms[last] - 2 * (points @ points[last]))
        chosen.append(int(distances.argmax()))
    return np.array(chosen)


def _fit_components(
    points: np.ndarray, metric: Metric, count: int, optima: Components
) -> Components:
    """A few steps of EM in whitened coordinates. The optima come last."""
    size, centre = points.shape[1], points.mean(0, float)
    root = metric.scale[:, None].astype(float) * metric.core
    y = metric.whiten(points)
    kept = np.linalg.solve(root, (optima.means - centre).T).T, np.linalg.solve(root, optima.factors)
    # On these monomials each step of EM is two matrix products.
    upper = np.triu_indices(size)
    monomials = np.vstack([y.T[upper[0]] * y.T[upper[1]], y.T, np.ones(len(y))])
    kept_logs = _coefficients(*kept) @ monomials
    far = min(count, max(_FAR_SEEDS, count // 2))
    seeds = y[np.r_[spread_out(y, far), np.linspace(0, len(y) - 1, count - far).astype(int)]]
    nearest = np.argmax(y @ seeds.T - np.sum(seeds**2, 1) / 2, 1)
    shares = (nearest == np.arange(count)[:, None]) + np.exp(_LEAST_LOG_SHARE)
    totals = np.r_[shares.sum(1), len(y) * optima.weights]
    prior = 1 + size**2 / 8  # pseudo-points, with the width of a well
    for remaining in range(_EM_STEPS, -1, -1):
        sums, counts = shares[:count] @ monomials.T, totals[:count, None, None]
        means, scatter = sums[:, -1 - size : -1] / counts[:, 0], np.zeros((count, size, size))
        scatter[:, *upper] = scatter.mT[:, *upper] = sums[:, : -1 - size]
        ridge = prior + _CANCELLATION * scatter.trace(axis1=1, axis2=2)[:, None, None]
        scatter += ridge * np.eye(size) - counts * means[:, :, None] * means[:, None]
        factors = np.linalg.cholesky(scatter / (counts + prior))
        if remaining:
            logs = np.vstack([_coefficients(means, factors) @ monomials, kept_logs])
            logs += np.log(totals)[:, None]
            logs -= logs.max(0)
            shares = np.exp(np.maximum(logs, _LEAST_LOG_SHARE, out=logs), dtype=np.float32)
            shares = shares / shares.sum(0, float)
            totals = shares.sum(1)
    weights = totals / len(y) + _FLOOR / len(totals)
    weights[count:] += _OPTIMA_WEIGHT * optima.weights
    return Components(
        weights / weights.sum(),
        np.vstack([centre + means @ root.T, optima.means]),
        np.concatenate([root @ factors, optima.factors]),
    )


def _coefficients(means: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Of each Gaussian's log density, up to a constant, in the monomials of degree 2, 1 and 0."""
    inverses, (rows, columns) = np.linalg.inv(factors), np.triu_indices(means.shape[1])
    precisions = inverses.mT @ inverses
    slopes = (precisions @ means[:, :, None])[:, :, 0]
    heights = -np.linalg.slogdet(factors)[1] - np.sum(slopes * means, 1) / 2
    squares = -precisions[:, rows, columns] / (1 + (rows == columns))
    return np.column_stack([squares, slopes, heights])


def _lay_out(parts: Components, most: int, slots: int, wide: float, dtype: np.dtype) -> Mixture:
    """Add the two wide components, and fill a fixed number of places."""
    centre = (parts.weights @ parts.means).astype(dtype)
    gaps, size = parts.means - centre, len(centre)
    # A QR factor of the stacked roots is a factor of the covariance that cannot fail to exist.
    roots = np.concatenate([parts.factors, gaps[:, :, None]], 2).mT
    spread = np.linalg.qr((roots * parts.weights[:, None, None] ** 0.5).reshape(-1, size), "r").T
    safeguards = [wide, _CAUCHY_WEIGHT]
    weights = np.r_[(1 - sum(safeguards)) * parts.weights, safeguards]
    means = np.vstack([gaps, np.zeros((2, size))])
    factors = np.concatenate([parts.factors, [_WIDENING * spread] * 2])
    # Splitting the Gaussians into copies fills the places.
    places = most + slots + 1
    rows = np.r_[np.arange(places) % (len(weights) - 1), len(weights) - 1]
    weights, means, factors = (weights / np.bincount(rows))[rows], means[rows], factors[rows]
    inverses = np.linalg.inv(factors)
    arrays = (
        centre,
        weights.cumsum()[:-1],
        np.log(weights) - np.linalg.slogdet(factors)[1] - size * np.log(2 * np.pi) / 2,
        means.T,
        factors.T.reshape(size, -1),
        np.einsum("kij,kj->ik", inverses, means),
        inverses.T.reshape(size, -1),
    )
    return Mixture(*(np.ascontiguousarray(array, dtype) for array in arrays))
