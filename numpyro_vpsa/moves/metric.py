"""The preconditioner, fitted to the positions and gradients of an ensemble.

It is the geometric mean of ``Cov x`` and ``(Cov ∇e)⁻¹``. For a Gaussian target that is
the exact covariance wherever the particles are, so it works long before they settle.
"""

from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array

DENSE_LIMIT = 256  # dimensions; above it the eigendecomposition outweighs the gradients
_RANK = 16  # of the widest and of the steepest directions, which are kept above that
_FLAT = 0.01  # the least steepness × spread, which keeps the scale finite along a flat direction
_RIDGE = 1e-9  # relative; it leaves directions that no particle has explored at unit scale
_POWER_STEPS = 6  # enough, as only well separated axes matter


class Metric(NamedTuple):
    """A factor ``L`` of the covariance ``L Lᵀ``.

    Dense: ``L = diag(scale) core``. Above ``DENSE_LIMIT`` dimensions ``core`` acts on the
    span of ``basis`` alone: ``L = diag(scale) (I + basis (core − I) basisᵀ)``.
    """

    scale: np.ndarray  # (d,)
    core: np.ndarray  # (k, k)
    basis: np.ndarray | None  # (d, k)

    @staticmethod
    def unit(dimension: int, dtype: np.dtype) -> "Metric":
        basis = np.eye(dimension, 2 * _RANK, dtype=dtype) if dimension > DENSE_LIMIT else None
        core = np.eye(dimension if basis is None else 2 * _RANK, dtype=dtype)
        return Metric(np.ones(dimension, dtype), core, basis)

    def velocity(self, momentum: Array) -> Any:
        """``L p``."""
        return self.scale * self.apply(momentum, self.core.T)

    def force(self, gradient: Array) -> Any:
        """``Lᵀ ∇e``."""
        return self.apply(self.scale * gradient, self.core)

    def whiten(self, points: np.ndarray) -> np.ndarray:
        """``L⁻¹ (x − mean)`` for each row."""
        inverse = np.linalg.inv(self.core.astype(float)).T
        # A dense core may be ill-conditioned. In many dimensions the time matters more.
        dtype = float if self.basis is None else points.dtype
        return self.apply(_centred(points, dtype) / self.scale, inverse.astype(dtype))

    def apply(self, vector: Any, matrix: np.ndarray) -> Any:
        """``vector @ matrix``, with the matrix in the place of ``core``."""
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
    scale = np.where(moved, np.sqrt(spread / (steepness + _FLAT / spread)), 1.0)
    x, g, basis = x / scale.astype(x.dtype), g * scale.astype(x.dtype), None
    if not dense:
        basis = np.linalg.qr(np.hstack([leading_axes(rows, _RANK) for rows in (x, g)]))[0]
        x, g = ((rows @ basis).astype(float) for rows in (x, g))
    wide, steep = x.T @ x / len(x), g.T @ g / len(g)
    ridge = np.diag(_RIDGE * (np.diag(wide) + np.diag(steep)) + 1e-30)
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
    for _ in range(_POWER_STEPS):
        loadings = rows @ axes
        axes = rows.T @ (np.linalg.qr(loadings)[0] if count > 1 else _unit(loadings))
    return _unit(axes)


def _unit(columns: np.ndarray) -> np.ndarray:
    return columns / (np.sqrt(np.sum(columns**2, 0)) + 1e-30)


def _centred(rows: np.ndarray, dtype: Any) -> np.ndarray:
    return rows - rows.mean(0, dtype=float).astype(dtype)
