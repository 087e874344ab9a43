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
    def free_energies(self) -> np.ndarray:
        return np.array([report.free_energy for report in self.checks])

    @property
    def has_evidence(self) -> bool:
        """Whether the free energy is minus a log marginal likelihood."""
        target = self.problem.target
        return not target.layout.interacting and bool(target.temperature == 1)

    def pooled_free_energy(self) -> tuple[float, float]:
        """The chains' mean, and its error: by their own estimates or their gaps, if larger."""
        values = self.free_energies
        own = np.mean([report.free_energy_error**2 for report in self.checks])
        between = values.var(ddof=1) if len(values) > 1 else 0.0
        return float(values.mean()), float(np.sqrt(np.maximum(own, between) / len(values)))
