"""Stein control variates: functions of the score whose mean is known to be zero.

Attraction multiplies a cloud's noise. Regressing on these removes all of it for a Gaussian
law, and much of it for any smooth one.
"""

from typing import NamedTuple

import numpy as np

from ..core.arrays import product
from ..core.cloud import Cloud
from ..moves.metric import Metric
from .groups import Pool, standard_error

PARTICLES_EACH = 3  # for each coordinate; fewer cannot fit the scores' coefficients
_PARTICLES_FOR_SQUARES = 16  # likewise, to add the controls that explain second moments
_RANK_CUT = 1e-12  # of the largest eigenvalue; below it a control repeats the others
_WALL = 5.5  # standard errors of a mean score, which a smooth density exceeds about 1 in 10⁵


class Controls(NamedTuple):
    """The whitened positions and scores of a pool, and a regression on k controls."""

    pool: Pool
    x: np.ndarray  # (n, d), centred
    scores: np.ndarray  # (n, d), of the energy
    groups: np.ndarray  # (GROUPS, k): each group's mean of the controls
    regression: np.ndarray  # (k, n): row j gives any statistic's coefficient on control j

    @staticmethod
    def of(cloud: Cloud, pool: Pool, metric: Metric) -> "Controls":
        x, scores = metric.whiten(cloud.position), metric.force(cloud.gradient.astype(float))
        x -= pool.cloud_weight @ x / len(x)
        enough = len(pool.weight) >= _PARTICLES_FOR_SQUARES * x.shape[1]
        values = np.hstack([scores, x * scores - 1]) if enough else scores
        centred = pool.centred(values[pool.rows])
        weighted = centred.T * pool.weight
        regression = np.linalg.pinv(weighted @ centred, _RANK_CUT, hermitian=True) @ weighted
        return Controls(pool, x[pool.rows], scores[pool.rows], pool.by_group(values), regression)

    @property
    def biased(self) -> bool:
        """Whether the mean score is not zero. In a settled cloud that shows a wall or a step."""
        scores = self.groups[:, : self.x.shape[1]].T
        return bool((np.abs(scores.mean(1)) > _WALL * standard_error(scores)).any())

    def explain(self, statistics: np.ndarray) -> np.ndarray:
        """The part of each group's mean of the statistics that the controls account for."""
        return self.groups @ product(self.regression, statistics)

    def translation(self, tilt: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split a tilt into a whitened shift of the law, and what that leaves unexplained."""
        slopes = self.regression[: self.x.shape[1]] @ tilt
        return -slopes, tilt - self.pool.centred(self.scores) @ slopes

    def sharpen(self, weighted: np.ndarray) -> np.ndarray:
        """A correction, from ``E score xᵀ = I``, to the weights that give covariances."""
        size, x = self.x.shape[1], self.x.T * self.pool.weight
        slopes = np.linalg.pinv(x @ self.x, _RANK_CUT, hermitian=True) @ (self.x.T @ weighted)
        return self.regression[:size].T @ ((np.eye(size) - (x @ self.scores).T) @ slopes)
