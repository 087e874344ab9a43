"""Leave one unit out, and the bootstrap over units."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ..core.arguments import Purpose, generator, key_words
from ..core.arrays import Arrays, stack
from ..core.cloud import resample
from ..core.errors import ConvergenceError
from ..core.parallel import Workers
from ..core.progress import Monitor
from ..modelling.empirical_bayes import NO_UNIT, MixedModel
from ..modelling.scores import PredictiveModel
from ..solvers.reweigh import Refit, Reweighing
from .record import Record

T = TypeVar("T")

_DRAWS = 1000  # of each replicate's population, as in one chain of a fit
_LEAST_EFFECTIVE = 50  # particles in a replicate, which then errs by a seventh of the law's sd
_LEAST_BEHIND = 5  # particles behind a held-out density, which is then right to about half
_POOR_SHARE = 0.05  # of the replicates, which is what a 95% interval leaves out anyway


@dataclass(frozen=True, repr=False, eq=False)
class Bootstrap:
    """Fits to resampled units. The spread between them is the sampling uncertainty.

    Attributes:
        params: Each shared value, with a row for each replicate.
        samples: Draws from each replicate's population, shaped ``(replicates, draws, ...)``.
            For any feature of the population, reduce over the axis of draws.
    """

    params: Arrays
    samples: Arrays

    @property
    def standard_errors(self) -> Arrays:
        """The sd of each shared value over the replicates."""
        return {name: rows.std(0, ddof=1) for name, rows in self.params.items()}

    def __repr__(self) -> str:
        return f"Bootstrap({len(next(iter(self.samples.values())))} replicates)"


@dataclass(frozen=True)
class HeldOut:
    """Each unit's log density under the fit without it, and under the whole fit."""

    without: np.ndarray
    within: np.ndarray
    doubtful: bool


def bootstrap(fit: Record, words: np.ndarray, replicates: int) -> Bootstrap:
    """Refit to units drawn with replacement."""
    units, problem = _units(fit, "bootstrap"), fit.problem

    def replicate(number: int, refit: Callable[[np.ndarray], Refit]) -> tuple[Any, ...]:
        rng, counts = generator(words, Purpose.COMPARISON, number), np.ones(len(units))
        counts[units] = rng.multinomial(units.sum(), np.full(units.sum(), 1 / units.sum()))
        found = refit(counts)
        points = rng.permutation(found.points[resample(rng, found.weights, _DRAWS)])
        sound = found.settled and 1 / (found.weights @ found.weights) > _LEAST_EFFECTIVE
        own = fit.paths[number % len(fit.paths)].field.params
        params = problem.params_at(found.field.params - own + fit.pooled_params())
        return params, problem.samples(points, found.field), sound

    params, samples, sound = stack(_each(fit, replicate, replicates))
    if 1 - sound.mean() > _POOR_SHARE:
        raise ConvergenceError(
            f"{1 - sound.mean():.0%} of the replicates lie beyond what the fit's particles cover. "
            "Lower learning_rate, or refit the model to resampled units."
        )
    return Bootstrap(params, samples)


def held_out(fit: Record) -> HeldOut:
    """Refit without each unit in turn."""
    units = _units(fit, "loo")
    places = np.flatnonzero(units)

    def without(number: int, refit: Callable[[np.ndarray], Refit]) -> tuple[Any, ...]:
        found, place = refit(np.arange(len(units)) != places[number]), places[number]
        return found.log_means[place], found.settled and found.effective[place] > _LEAST_BEHIND

    logs, sound = stack(_each(fit, without, len(places)))
    within = np.mean([fit.problem.means(path.field) for path in fit.paths], 0)
    if not units.all():
        # Rows that no unit reaches count too, so that the total compares with other models'.
        logs, within = (v + within[~units].sum() / len(places) for v in (logs, within[units]))
    return HeldOut(logs, within, not sound.all())


def _units(fit: Record, method: str) -> np.ndarray:
    """Which entries of the means are units."""
    model, means = fit.problem.call and fit.problem.call.model, fit.problem.target.layout.means
    scored = isinstance(model, PredictiveModel) and model.score == "log"
    if not (scored or isinstance(model, MixedModel)) or fit.settings["dynamics"] != "Adaptive":
        raise ValueError(
            f"{method} needs a fit of empirical_bayes or of predictively_oriented(score='log'), "
            "with the default dynamics. For an ordinary model, use az.loo on "
            "fit.to_arviz(log_likelihood=True)."
        )
    if fit.failure:
        raise ValueError(f"{method} needs a fit that has converged.")
    return ~means.flags((NO_UNIT,))


def _each(
    fit: Record, task: Callable[[int, Callable[[np.ndarray], Refit]], T], count: int
) -> list[T]:
    """Do numbered tasks on the chains' clouds in turn, so that their errors average out."""
    size = fit.problem.target.layout.params.size

    def ready(chain: int) -> Reweighing:
        path, rng = fit.paths[chain], generator(key_words(fit.rng_key), Purpose.COMPARISON, chain)
        covariance = np.reshape(fit.checks[chain].covariance, (size, size))
        return Reweighing.of(fit.problem.target, path.field, path.population(), covariance, rng)

    with Monitor() as monitor:
        workers = Workers(monitor).here()
        clouds = workers.map(ready, range(min(len(fit.paths), count)))

        def run(number: int) -> T:
            monitor.tick()
            return task(number, clouds[number % len(clouds)].refit)

        return workers.map(run, range(count))
