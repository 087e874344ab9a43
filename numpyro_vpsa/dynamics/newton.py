"""The Newton step for a field, from the linear response of its witnesses.

The field's parameters solve ``θ = E s(X, θ)``. Changing them by ``Δθ`` adds the *tilt*
``t(x) = R(x) · Δθ`` to ``e / τ``, which moves any mean by ``−Cov(·, t)``. With
``D = E ∂s/∂θ``, the step is therefore::

    Δθ = (I − D + Cov(s, R))⁻¹ (mean s − θ)

The covariance is kept only on the few functions of ``x`` where feedback is strong, so the
cost is linear in the size of ``θ``.
"""

import numpy as np
import scipy.linalg

from .metric import Metric
from .testimony import Testimony
from .witnesses import Witnesses, product

_WEAK_FEEDBACK = 0.3
MAX_RANK = 1024
MARGINAL = 2e-3  # eigenvalues of I + feedback below this count as zero


class Controls:
    """Stein control variates: functions of the score whose mean is known to be zero.

    Attraction multiplies the witnesses' noise. Regressing on these removes all of it for
    a Gaussian law, and much of it for any smooth one.
    """

    def __init__(self, witnesses: Witnesses, metric: Metric) -> None:
        x, scores = (
            metric.whiten(witnesses.position),
            metric.force(witnesses.gradient).astype(float),
        )
        x -= witnesses.weight @ x / len(x)
        self.witnesses, self.x, self.scores = witnesses, x[witnesses.pool], scores[witnesses.pool]
        count, size = self.x.shape
        self.values = np.hstack([scores, x * scores - 1]) if count >= 16 * size else scores
        # Row j gives the regression coefficient of any statistic on control j.
        self.regression = self._regression(witnesses.centred(self.values[witnesses.pool]))

    def explain(self, statistics: np.ndarray) -> np.ndarray:
        """The part of each group's mean of the statistics that the controls account for."""
        return self.witnesses.by_group(self.values) @ product(self.regression, statistics)

    def translation(self, tilt: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split a tilt into a whitened shift of the law, and what that leaves unexplained."""
        slopes = self.regression[: self.x.shape[1]] @ tilt
        return -slopes, tilt - self.witnesses.centred(self.scores) @ slopes

    def sharpen(self, weighted: np.ndarray) -> np.ndarray:
        """A correction, from ``E score xᵀ = I``, to the weights that give covariances."""
        size, x = self.x.shape[1], self.x.T * self.witnesses.pool_weight / len(self.x)
        slopes = np.linalg.pinv(x @ self.x, 1e-12, hermitian=True) @ (self.x.T @ weighted)
        return self.regression[:size].T @ ((np.eye(size) - (x @ self.scores).T) @ slopes)

    def _regression(self, centred: np.ndarray) -> np.ndarray:
        weighted = centred.T * self.witnesses.pool_weight
        return np.linalg.pinv(weighted @ centred, 1e-12, hermitian=True) @ weighted


class Newton:
    """The inverse of ``I − D + Cov(s, R)``, with unstable directions reversed.

    ``rank`` is a first guess at how many directions have strong feedback.
    """

    def __init__(
        self, said: Testimony, controls: Controls | None, rank: int, rng: np.random.Generator
    ) -> None:
        self.columns, self.direct = said.columns, said.direct
        count, full = said.responses.shape
        root = np.sqrt(said.witnesses.pool_weight / count)[:, None]

        def pushed(weights: np.ndarray) -> np.ndarray:
            change = np.zeros((len(said.theta), weights.shape[1]))
            change[said.rows] = product(weights.T, said.statistics).T
            return self.direct(change)

        while True:
            span = said.responses
            if full > rank:
                span = said.tilt(pushed(root * rng.standard_normal((count, rank))))
            self.basis = scipy.linalg.qr(root * span, mode="economic", check_finite=False)[0]
            weighted = root * self.basis
            self.loadings = product(weighted.T, said.responses) / said.energy.temperature
            self.pushes = pushed(weighted)
            self.feedback = self.loadings @ self.pushes[self.columns]
            values = np.linalg.eigvalsh(self.feedback + self.feedback.T) / 2
            tail = 0.0 if full <= rank else float(np.sort(np.abs(values))[3])
            if tail <= _WEAK_FEEDBACK or 8 * rank > count or rank >= MAX_RANK:
                break
            rank *= 2
        if values[0] < -_WEAK_FEEDBACK:
            # With attraction 1 + λ can be small, so it has to be known more exactly.
            if controls:
                self.pushes += pushed(controls.sharpen(weighted))
                self.feedback = self.loadings @ self.pushes[self.columns]
            values = np.linalg.eigvals(self.feedback)
        self.rank = rank
        self.complete = tail <= _WEAK_FEEDBACK
        # Directions left out take a plain step, which has to be damped if they are stiff too.
        self.damping = 1.0 if self.complete else 1 + tail
        self.stability = 1 + min(float(values.real.min()), 0.0)

    def leverage(self) -> np.ndarray:
        """Each witness's share of the variance, summed over the directions with strong feedback."""
        axes, sizes, _ = np.linalg.svd(self.feedback)
        return (self.basis @ axes) ** 2 @ (sizes / (1 + sizes)) ** 2

    def solve(self, residuals: np.ndarray) -> np.ndarray:
        """The step for each column of ``mean s − θ``."""
        plain = self.direct(residuals)
        drive = self.loadings @ plain[self.columns]
        answer = np.linalg.solve(self.damping * np.eye(len(drive)) + self.feedback, drive)
        if self.stability < MARGINAL:
            # Newton's method is drawn to saddles. A curvature of |1 + λ| repels it.
            values, vectors = np.linalg.eig(self.feedback)
            bad = self.damping + values.real < MARGINAL
            gaps = self.damping + values[bad]
            change = (1 - self.damping / np.maximum(np.abs(gaps), 0.05)) / values[bad] - 1 / gaps
            answer += (vectors[:, bad] * change @ np.linalg.solve(vectors, drive)[bad]).real
        return (plain - self.pushes @ answer) / self.damping
