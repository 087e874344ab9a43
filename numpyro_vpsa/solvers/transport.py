"""Affine motions of the particles that go with a change of the params.

When a param changes, the law often does little more than shift or stretch: with the mean of a
prior, say. Following that motion makes the param's slope quiet, and lets a cloud keep its weights
over a long step. It is the best mixture of a model's centred and non-centred forms.

Any velocity v is valid, since ``E[v · ∇e − τ div v] = 0`` for a smooth law.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import expm

from ..core.arrays import Array

_DENSE_LIMIT = 12  # dimensions; above it each coordinate stretches by itself
_PARTICLES_EACH = 8  # effective ones for each coefficient of a velocity
_RIDGE = 1e-8  # on a stretch, so that a shift is never made of a rotation about a distant point
_RANK_CUT = 1e-10  # of the largest eigenvalue; below it a coefficient repeats the others


class Motion(NamedTuple):
    """``x ↦ matrix · x + shift``, where a diagonal matrix is held as a vector."""

    matrix: np.ndarray
    shift: np.ndarray
    log_volume: float

    @staticmethod
    def translation(shift: np.ndarray) -> "Motion":
        return Motion(np.ones(len(shift)), shift, 0.0)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return (self.linear(x) + self.shift).astype(x.dtype)

    def undone(self, x: np.ndarray) -> np.ndarray:
        gaps, matrix = x - self.shift, self.matrix
        return (gaps / matrix if matrix.ndim == 1 else np.linalg.solve(matrix, gaps.T).T).astype(
            x.dtype
        )

    def linear(self, rows: np.ndarray) -> np.ndarray:
        return rows * self.matrix if self.matrix.ndim == 1 else rows @ self.matrix.T


class Velocities(NamedTuple):
    """``v_k(x) = shifts_k + stretches_k · (x − centre)`` for each of p params."""

    centre: np.ndarray  # (d,)
    shifts: np.ndarray  # (p, d)
    stretches: np.ndarray  # (p, d, d), or (p, d) for diagonal ones

    @staticmethod
    def none(params: int, dimension: int, dtype: np.dtype) -> "Velocities":
        stretch = (dimension,) * (1 + (dimension <= _DENSE_LIMIT))
        shapes = (dimension,), (params, dimension), (params, *stretch)
        return Velocities(*(np.zeros(shape, dtype) for shape in shapes))

    @property
    def dense(self) -> bool:
        return self.stretches.ndim == 3

    def at(self, x: Array) -> Any:
        """``(p, d)``, at one particle."""
        gap = x - self.centre
        return self.shifts + (self.stretches @ gap if self.dense else self.stretches * gap)

    def divergences(self) -> Any:
        return self.stretches.trace(axis1=1, axis2=2) if self.dense else self.stretches.sum(1)

    def flow(self, step: np.ndarray) -> Motion:
        """The motion that goes with that step of the params."""
        shift, stretch = step @ self.shifts, np.tensordot(step, self.stretches, 1)
        if self.dense:
            whole = expm(np.pad(np.column_stack([stretch, shift]), [(0, 1), (0, 0)]))
            matrix, shift = whole[:-1, :-1], whole[:-1, -1]
        else:
            matrix = np.exp(stretch)
            shift = shift * np.divide(np.expm1(stretch), stretch, 1 + 0 * shift, where=stretch != 0)
        motion = Motion(matrix, shift, float(step @ self.divergences()))
        return motion._replace(shift=shift + self.centre - motion.linear(self.centre))


def fitted(
    x: np.ndarray, scores: np.ndarray, weight: np.ndarray, slopes: np.ndarray
) -> tuple[Velocities, np.ndarray]:
    """The velocities that explain most of ``slopes = ∂(e / τ)/∂params``, with a row per particle.

    ``scores`` is ``∇e / τ``, and the weights sum to one. Also returns nearby weights under which
    every such motion has a mean effect of exactly zero.
    """
    (count, size), blank = x.shape, Velocities.none(slopes.shape[1], x.shape[1], x.dtype)
    centre = (weight @ x).astype(x.dtype)
    gaps, room = (x - centre).astype(float), 1 / (weight @ weight) / _PARTICLES_EACH
    if room < size:
        return blank, weight
    columns = [scores.astype(float)]
    if stretching := room >= size + blank.stretches[0].size:
        outer = (
            scores[:, :, None] * gaps[:, None] - np.eye(size) if blank.dense else scores * gaps - 1
        )
        columns.append(outer.reshape(count, -1))
    controls = np.hstack(columns)
    means = weight @ controls
    controls -= means
    covariance = (controls.T * weight) @ controls
    scale = 1 / np.sqrt(np.where(np.diag(covariance) > 0, np.diag(covariance), np.inf))
    scales = scale * scale[:, None]
    ridge = np.diag(_RIDGE * (np.arange(len(scale)) >= size))
    inverse = scales * np.linalg.pinv(covariance * scales + ridge, _RANK_CUT, hermitian=True)
    best = -(inverse @ ((controls.T * weight) @ (slopes - weight @ slopes))).T.astype(x.dtype)
    stretches = best[:, size:].reshape(blank.stretches.shape) if stretching else blank.stretches
    return Velocities(centre, best[:, :size], stretches), weight * (
        1 - controls @ (inverse @ means)
    )
