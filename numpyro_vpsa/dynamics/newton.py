"""The Newton step for a field, from the linear response of its witnesses.

The field's parameters solve ``θ = E s(X, θ)``. Changing them by ``Δθ`` adds the *tilt*
``t(x) = R(x) · Δθ`` to ``e / τ``, which moves any mean by ``−Cov(·, t)``. With
``D = E ∂s/∂θ``, the step is therefore::

    Δθ = (I − D + Cov(s, R))⁻¹ (mean s − θ)

The covariance is kept only on the few functions of ``x`` where feedback is strong, so the
cost is linear in the size of ``θ``.
"""

from collections.abc import Callable

import numpy as np
import scipy.linalg

_WEAK_FEEDBACK = 0.3
MAX_RANK = 1024
MARGINAL = 2e-3  # eigenvalues of I + feedback below this count as zero


class Controls:
    """Stein control variates: functions of the score whose mean is known to be zero.

    Attraction multiplies the witnesses' noise. Regressing on these removes all of it for
    a Gaussian law, and much of it for any smooth one.
    """

    def __init__(self, positions: np.ndarray, scores: np.ndarray, pool: slice) -> None:
        """Take whitened, centred positions and the gradients of ``e / τ`` there."""
        self.x, self.scores = positions[pool], scores[pool].astype(float)
        count, size = self.x.shape
        self.values = np.hstack([scores, positions * scores - 1]) if count >= 16 * size else scores
        centred = self.values[pool] - self.values[pool].mean(0, dtype=float)
        # Row j gives the regression coefficient of any statistic on control j.
        self.regression = np.linalg.pinv(centred.T @ centred, 1e-12, hermitian=True) @ centred.T

    def translation(self, tilt: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split a tilt into a whitened shift of the law, and what that leaves unexplained."""
        centred = self.scores - self.scores.mean(0)
        slopes = self.regression[: self.x.shape[1]] @ tilt
        return -slopes, tilt - centred @ slopes

    def sharpen(self, basis: np.ndarray) -> np.ndarray:
        """A correction to ``basis / n`` as weights for covariances, from ``E score xᵀ = I``."""
        count, size = self.x.shape
        slopes = np.linalg.pinv(self.x.T @ self.x, 1e-12, hermitian=True) @ (self.x.T @ basis)
        gap = np.eye(size) - self.scores.T @ self.x / count
        return self.regression[:size].T @ (gap @ slopes)


class Newton:
    """The inverse of ``I − D + Cov(s, R)``, with unstable directions reversed.

    Args:
        statistics: Centred ``s`` for each witness, in the columns that vary.
        responses: Centred ``R``, likewise.
        rows: The entries of ``θ`` that the columns of ``statistics`` belong to.
        columns: The same for ``responses``.
        direct: Applies ``(I − D)⁻¹`` to the columns of a ``(size, ·)`` matrix.
        rank: A first guess at how many directions have strong feedback.
    """

    def __init__(
        self,
        statistics: np.ndarray,
        responses: np.ndarray,
        *,
        rows: np.ndarray,
        columns: np.ndarray,
        size: int,
        direct: Callable[[np.ndarray], np.ndarray],
        controls: Controls | None,
        rank: int,
        rng: np.random.Generator,
    ) -> None:
        self.responses, self.columns, self.direct = responses, columns, direct
        count, full = responses.shape

        def pushed(weights: np.ndarray) -> np.ndarray:
            change = np.zeros((size, weights.shape[1]))
            change[rows] = statistics.T @ weights
            return direct(change)

        while True:
            span = responses if full <= rank else self.tilt(pushed(rng.normal(size=(count, rank))))
            basis = scipy.linalg.qr(span, mode="economic", check_finite=False)[0] * np.sqrt(count)
            basis -= basis.mean(0)
            self.loadings = basis.T @ responses / count
            self.pushes = pushed(basis / count + (controls.sharpen(basis) if controls else 0))
            self.feedback = self.loadings @ self.pushes[columns]
            values = np.linalg.eigvals(self.feedback)
            tail = 0.0 if full <= rank else float(np.sort(np.abs(values))[3])
            if tail <= _WEAK_FEEDBACK or 8 * rank > count or rank >= MAX_RANK:
                break
            rank *= 2
        self.rank = rank
        self.complete = tail <= _WEAK_FEEDBACK
        # Directions left out take a plain step, which has to be damped if they are stiff too.
        self.damping = 1.0 if self.complete else 1 + tail
        self.stability = 1 + float(values.real.min())

    def tilt(self, step: np.ndarray) -> np.ndarray:
        """The change of ``e / τ`` at each witness, for each column of steps."""
        return self.responses @ step[self.columns]

    def solve(self, residuals: np.ndarray) -> np.ndarray:
        """The step for each column of ``mean s − θ``."""
        plain = self.direct(residuals)
        drive = self.loadings @ plain[self.columns]
        answer = np.linalg.solve(self.damping * np.eye(len(drive)) + self.feedback, drive)
        if self.stability < MARGINAL:
            # Newton's method is drawn to saddles. Stepping as if the curvature were |1 + λ| repels it.
            values, vectors = np.linalg.eig(self.feedback)
            bad = self.damping + values.real < MARGINAL
            gaps = self.damping + values[bad]
            change = (1 - self.damping / np.maximum(np.abs(gaps), 0.05)) / values[bad] - 1 / gaps
            answer += (vectors[:, bad] * change @ np.linalg.solve(vectors, drive)[bad]).real
        return (plain - self.pushes @ answer) / self.damping
