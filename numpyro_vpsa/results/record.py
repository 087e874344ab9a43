"""What a fit holds, which is all that predicting, plotting and saving need of it."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..core.arrays import Arrays
from ..core.problem import Problem
from ..core.solution import Minimum, Path, Report


@dataclass(frozen=True, repr=False, eq=False)
class Record:
    """The draws of a run, and the paths that they came from."""

    problem: Problem
    paths: list[Path]
    checks: list[Report]
    others: tuple[Minimum, ...]  # the minima that the draws are not from
    positions: np.ndarray  # unconstrained, (chains, draws, d)
    samples: Arrays
    statistics: Arrays
    rng_key: jax.Array
    settings: dict[str, Any]
    failure: str | None

    @property
    def free_energy(self) -> np.ndarray:
        """``F(μ) + τ ∫ μ log μ``, with the densities as the model writes them, by chain.

        It is NaN for ``Langevin`` and ``Stein``, and for a chain that did not converge.
        """
        return np.array([report.free_energy for report in self.checks])

    @property
    def has_evidence(self) -> bool:
        return self.problem.has_evidence

    def shared_values(self) -> Arrays:
        """The learnt params on their own scales, at the mean of the chains' estimates."""
        return self.problem.params_at(self.pooled_params())

    def shared_errors(self) -> Arrays:
        """Their standard errors, by the delta method."""
        centre = self.pooled_params()
        known = [
            check.covariance for check in self.checks if check.covariance and not check.failure
        ]
        covariance = np.mean(known, 0) if known else np.full((len(centre),) * 2, np.nan)
        return self.problem.param_errors(centre, covariance)

    def pooled_params(self) -> np.ndarray:
        """The mean of the chains' unconstrained params."""
        return np.mean([path.field.params for path in self.paths], 0)

    def pooled_free_energy(self) -> tuple[float, float]:
        """The chains' mean, and its error: by their own estimates or their gaps, if larger."""
        values = self.free_energy
        own = np.mean([report.free_energy_error**2 for report in self.checks])
        between = values.var(ddof=1) if len(values) > 1 else 0.0
        return float(values.mean()), float(np.sqrt(np.maximum(own, between) / len(values)))
