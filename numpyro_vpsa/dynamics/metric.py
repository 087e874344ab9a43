"""The preconditioner, fitted to the positions and gradients of an ensemble.

It is the geometric mean of ``Cov x`` and ``(Cov ∇e)⁻¹``. For a Gaussian target that is
the exact covariance wherever the particles are, so it works long before they settle.
"""

from typing import NamedTuple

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
        centred = points - points.mean(0, dtype=float)
        return self._apply(centred / self.scale, np.linalg.inv(self.core.astype(float)).T)

    def _apply(self, vector: Array, matrix: Array) -> Array:
        if self.basis is None:
            return vector @ matrix
        inside = vector @ self.basis
        return vector + (inside @ matrix - inside) @ self.basis.T


def fit_metric(positions: np.ndarray, gradients: np.ndarray) -> Metric:
    """Fit a metric to rows of positions and of the gradients there."""
    x, g = (rows - rows.mean(0, dtype=float) for rows in (positions, gradients))
    spread, steepness = (np.sqrt(np.mean(rows**2, 0)) for rows in (x, g))
    moved = spread > 0
    spread = np.where(moved, spread, 1.0)
    # The second term keeps the scale finite along a flat direction.
    scale = np.where(moved, np.sqrt(spread / (steepness + 0.01 / spread)), 1.0)
    x, g, basis = x / scale, g * scale, None
    if x.shape[1] > DENSE_LIMIT:
        basis = np.linalg.qr(np.hstack([leading_axes(rows, _RANK) for rows in (x, g)]))[0]
        x, g = x @ basis, g @ basis
    wide, steep = x.T @ x / len(x), g.T @ g / len(g)
    # Equal ridges leave the directions that no particle has explored at unit scale.
    ridge = np.diag(1e-9 * (np.diag(wide) + np.diag(steep)) + 1e-30)
    root = np.linalg.cholesky(wide + ridge)
    values, vectors = np.linalg.eigh(root.T @ (steep + ridge) @ root)
    core = root @ vectors * np.maximum(values, 1e-15 * values[-1]) ** -0.25
    dtype = positions.dtype
    return Metric(
        scale.astype(dtype), core.astype(dtype), None if basis is None else basis.astype(dtype)
    )


def leading_axes(rows: np.ndarray, count: int) -> np.ndarray:
    """Orthonormal columns close to the leading principal axes of centred rows."""
    axes = rows[np.linspace(0, len(rows) - 1, count).astype(int)].T
    for _ in range(6):
        axes = rows.T @ (rows @ axes)
        axes = np.linalg.qr(axes)[0] if count > 1 else axes / (np.linalg.norm(axes) or 1.0)
    return axes
