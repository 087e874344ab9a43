"""Choose a learning rate by leaving one unit out."""

from collections.abc import Callable

from ..core.errors import ConvergenceError
from ..results.fit import Fit

_FACTOR = 3.0  # between rates; the held-out density is flat on a finer scale than that
_RUNGS = 4  # either way from 1: beyond them the answer is the parametric model's, or the NPMLE's


def best_fit(fit_at: Callable[[float], Fit], score: Callable[[Fit], float]) -> Fit:
    """Climb a ladder of rates from 1 for as long as the score rises."""
    best = fit_at(1.0)
    if best.failure:
        return best
    highest = first = score(best)
    for direction in (-1, 1):
        for rung in range(1, 1 + _RUNGS):
            try:
                fit = fit_at(_FACTOR ** (direction * rung))
            except ConvergenceError:
                break
            if fit.failure or (value := score(fit)) <= highest:
                break
            best, highest = fit, value
        if highest > first:
            break
    return best
