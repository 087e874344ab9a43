"""A Gaussian mixture fitted to an ensemble, for independence jumps.

Jumps cross barriers that no trajectory would, so separated modes get their true weights
and not the weights of their basins.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..energy import Array
from .metric import Metric

JUMP_LIMIT = 64  # dimensions; above it too few jumps are accepted to pay for them


class Components(NamedTuple):
    """Weights ``(K,)``, means ``(K, d)`` and covariance factors ``(K, d, d)``."""

    weights: np.ndarray
    means: np.ndarray
    factors: np.ndarray


class Mixture(NamedTuple):
    """Components laid out so that a density or a draw takes one matrix product."""

    centre: Array  # (d,)
    thresholds: Array  # (K − 1,), cumulative weights
    log_heights: Array  # (K,)
    means: Array  # (d, K), relative to the centre
    factors: Array  # (d, d K)
    whitened_means: Array  # (d, K)
    whiteners: Array  # (d, d K)

    def propose(self, x: jax.Array, normal: jax.Array, choice: jax.Array) -> tuple[Array, Array]:
        """A draw ``y``, and ``log q`` at ``x`` and at ``y``, up to a constant."""
        draws = self.means + (normal @ self.factors).reshape(self.means.shape)
        y = self.centre + jnp.take(draws, jnp.sum(choice > self.thresholds), axis=1, mode="clip")
        whitened = (jnp.stack([x, y]) - self.centre) @ self.whiteners
        gaps = whitened.reshape(2, *self.means.shape) - self.whitened_means
        densities = jax.nn.logsumexp(self.log_heights - jnp.sum(gaps**2, 1) / 2, axis=1)
        return y, densities


def component_counts(dimension: int) -> tuple[int, int]:
    """The most components for the ensemble, and those for the scouts."""
    return (24, 6) if dimension <= 8 else (8, 4) if dimension <= 24 else (2, 2)


def placeholder(dimension: int, dtype: np.dtype) -> Mixture:
    """A mixture of the right shape, so that moves without jumps share the compiled code."""
    unit = Components(np.ones(1), np.zeros((1, dimension)), np.eye(dimension)[None])
    return combine(unit, unit, dtype)


def combine(current: Components, scouts: Components, dtype: np.dtype) -> Mixture:
    """Lay out the ensemble's components with two safeguards.

    The scouts' components keep a mode in reach after the ensemble has left it, and two
    wide ones cover the tails.
    """
    centre = (current.weights @ current.means).astype(dtype)
    gaps = current.means - centre
    moments = current.factors @ current.factors.mT + gaps[:, :, None] * gaps[:, None]
    spread = np.linalg.cholesky(np.tensordot(current.weights, moments, 1))
    weights = np.concatenate([0.85 * current.weights, 0.1 * scouts.weights, [0.035, 0.015]])
    means = np.concatenate([gaps, scouts.means - centre, np.zeros((2, len(centre)))])
    factors = np.concatenate([current.factors, scouts.factors, [1.5 * spread, 4 * spread]])
    # Splitting a component into copies fills the fixed number of places.
    rows = np.arange(sum(component_counts(len(centre))) + 2) % len(weights)
    weights, means, factors = (weights / np.bincount(rows))[rows], means[rows], factors[rows]
    inverses, size = np.linalg.inv(factors), len(centre)
    log_heights = np.log(weights) - np.linalg.slogdet(factors)[1]
    parts = (
        centre,
        weights.cumsum()[:-1],
        log_heights - log_heights.max(),
        means.T,
        factors.T.reshape(size, -1),
        np.einsum("kij,kj->ik", inverses, means),
        inverses.T.reshape(size, -1),
    )
    return Mixture(*(np.ascontiguousarray(part, dtype) for part in parts))


def fit_components(points: np.ndarray, metric: Metric, count: int) -> Components:
    """Fit by a few steps of EM, with covariances shrunk towards the width of a well."""
    size = points.shape[1]
    points = points[:: max(1, len(points) // max(1024, 4 * count * size**2))]
    y = metric.whiten(points)
    # Far-apart seeds give every isolated cluster a component, however small it is.
    far = min(count, 16)
    seeds = y[
        np.concatenate([spread_out(y, far), np.linspace(0, len(y) - 1, count - far).astype(int)])
    ]
    nearest = np.argmax(y @ seeds.T - np.sum(seeds**2, 1) / 2, 1)
    shares = (nearest == np.arange(count)[:, None]) + 1e-9
    prior = 1 + size**2 / 8
    for remaining in (3, 2, 1, 0):
        totals = shares.sum(1)
        means = shares @ y / totals[:, None]
        gaps = y.T - means[:, :, None]
        scatter = (gaps * shares[:, None]) @ gaps.mT + prior * np.eye(size)
        factors = np.linalg.cholesky(scatter / (totals + prior)[:, None, None])
        if remaining:
            heights = np.log(totals) - np.log(np.diagonal(factors, 0, 1, 2)).sum(1)
            logs = heights[:, None] - np.sum((np.linalg.inv(factors) @ gaps) ** 2, 1) / 2
            shares = np.exp(logs - logs.max(0))
            shares = shares / shares.sum(0) + 1e-9
    root = metric.scale[:, None].astype(float) * metric.core
    weights = totals / len(y) + 0.1 / count
    return Components(
        weights / weights.sum(), points.mean(0, float) + means @ root.T, root @ factors
    )


def spread_out(points: np.ndarray, count: int) -> np.ndarray:
    """Indices of ``count`` centred points, each the farthest from those before it."""
    norms = np.sum(points**2, 1)
    chosen, distances = [int(norms.argmin())], np.full(len(points), np.inf)
    for _ in range(count - 1):
        last = chosen[-1]
        distances = np.minimum(distances, norms + norms[last] - 2 * (points @ points[last]))
        chosen.append(int(distances.argmax()))
    return np.array(chosen)
