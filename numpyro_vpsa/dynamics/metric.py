"""The preconditioner, fitted to the positions and gradients of an ensemble.

It is the geometric mean of ``Cov x`` and ``(Cov ∇e)⁻¹``. For a Gaussian target that is
the exact covariance wherever the particles are, so it works long before they settle.
"""

from typing import Any, NamedTuple

import numpy as np

from ..energy import Array

DENSE_LIMIT = 256
_RANK = 16


class Metric(NamedTuple):
    """A factor ``L`` of the covariance ``L Lᵀ``.

    Dense: ``L = diag(scale) core``. Above ``DENSE_LIMIT`` dimensions ``core`` acts on the
    span of ``basis`` alone: ``L = diag(scale) (I + basis (core − I) basisᵀ)``.
    """

    scale: Array
    core: Array
    basis: Array | None

    def velocity(self, momentum: Array) -> Array:
        """``L p``."""
        return self.scale * self._apply(momentum, self.core.T)

    def force(self, gradient: Array) -> Array:
        """``Lᵀ ∇e``."""
        return self._apply(self.scale * gradient, self.core)

    def whiten(self, points: np.ndarray) -> np.ndarray:
        """``L⁻¹ (x − mean)`` for each row."""
        inverse = np.linalg.inv(self.core.astype(float)).T
        # A dense core may be ill-conditioned. In many dimensions the time matters more.
        dtype = float if self.basis is None else points.dtype
        return self._apply(_centred(points, dtype) / self.scale, inverse.astype(dtype))

    def _apply(self, vector: Array, matrix: Array) -> Array:
        if self.basis is None:
            return vector @ matrix
        inside = vector @ self.basis
        return vector + (inside @ matrix - inside) @ self.basis.T


def fit_metric(positions: np.ndarray, gradients: np.ndarray) -> Metric:
    """Fit a metric to rows of positions and of the gradients there."""
    dtype, dense = positions.dtype, positions.shape[1] <= DENSE_LIMIT
    x, g = (_centred(rows, float if dense else dtype) for rows in (positions, gradients))
    spread, steepness = (np.sqrt(np.einsum("ij,ij->j", r, r, dtype=float) / len(r)) for r in (x, g))
    moved = spread > 0
    spread = np.where(moved, spread, 1.0)
    # The second term keeps the scale finite along a flat direction.
    scale = np.where(moved, np.sqrt(spread / (steepness + 0.01 / spread)), 1.0)
    x, g, basis = x / scale.astype(x.dtype), g * scale.astype(x.dtype), None
    if not dense:
        basis = np.linalg.qr(np.hstack([leading_axes(rows, _RANK) for rows in (x, g)]))[0]
        x, g = ((rows @ basis).astype(float) for rows in (x, g))
    wide, steep = x.T @ x / len(x), g.T @ g / len(g)
    # Equal ridges leave the directions that no particle has explored at unit scale.
    ridge = np.diag(1e-9 * (np.diag(wide) + np.diag(steep)) + 1e-30)
    root = np.linalg.cholesky(wide + ridge)
    values, vectors = np.linalg.eigh(root.T @ (steep + ridge) @ root)
    core = root @ vectors * np.maximum(values, 1e-15 * values[-1]) ** -0.25
    return Metric(
        scale.astype(dtype), core.astype(dtype), None if basis is None else basis.astype(dtype)
    )


def leading_axes(rows: np.ndarray, count: int) -> np.ndarray:
    """Unit columns that span about the leading principal axes of centred rows."""
    rows = rows / (np.abs(rows).max() or 1)  # so that no product overflows
    axes = rows[np.linspace(0, len(rows) - 1, count).astype(int)].T
    for _ in range(6):
        loadings = rows @ axes
        axes = rows.T @ (np.linalg.qr(loadings)[0] if count > 1 else _unit(loadings))
    return _unit(axes)


def _unit(columns: np.ndarray) -> np.ndarray:
    return columns / (np.sqrt(np.sum(columns**2, 0)) + 1e-30)


def _centred(rows: np.ndarray, dtype: Any) -> np.ndarray:
    return rows - rows.mean(0, dtype=float).astype(dtype)
