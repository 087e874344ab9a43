"""What a dynamics is asked for, and what it gives back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import numpy as np

from .arrays import Arrays
from .field import Field
from .parallel import Workers
from .problem import Problem


class Cause(Enum):
    """What a check found. ``results.messages`` puts each into words."""

    # Failures
    ABSORBED = auto()
    AMPLIFIED = auto()
    COLLAPSE = auto()
    DISAGREEMENT = auto()
    DISCREPANCY = auto()
    DIVERGENCE = auto()
    DRIFT = auto()
    FLAT_PROFILE = auto()
    FREE_ENERGIES = auto()
    IMPROPER = auto()
    INCONSISTENT = auto()
    LOST_MODE = auto()
    MEMORY = auto()
    NO_MINIMUM = auto()
    NOISY = auto()
    NOT_FINITE = auto()
    OVERFLOW = auto()
    PRECISION = auto()
    ROUGH = auto()
    ROUNDING = auto()
    SATURATED = auto()
    SIMULATION = auto()
    STALLED = auto()
    STRAY = auto()
    UNFINISHED = auto()
    UNLEARNT = auto()
    UNSTABLE = auto()
    WALL = auto()
    WRONG_LAW = auto()
    DISTANT = auto()  # only between the run's own attempts
    # Remarks
    FLAT = auto()
    MOVING = auto()
    REMEMBERED = auto()
    SHARED_ERROR = auto()
    WITNESS_NOISE = auto()


class Finding(NamedTuple):
    """A check that did not hold: the value that it measured, against its limit."""

    cause: Cause
    value: float = np.nan
    limit: float = np.nan
    site: str | None = None  # None for several at once
    budget: int | None = None  # ``max_steps``, if the work stopped because that was spent


@dataclass(frozen=True)
class Report:
    """What one chain's checks found. A check that does not apply is NaN."""

    failure: str | None = None  # the cause and a remedy
    remark: str | None = None  # something to know about an answer that stands
    memory: float = np.nan  # largest correlation between a particle's start and its end
    divergence_rate: float = np.nan
    acceptance_rate: float = np.nan
    field_error: float = 0.0  # standard error in a mean that all the chain's draws share, in sd
    stability: float = np.nan  # least eigenvalue of I + feedback; negative on a saddle
    free_energy: float = np.nan
    free_energy_error: float = np.nan
    # Of the unconstrained params, row by row, from the profile of the free energy.
    covariance: list[list[float]] = field(default_factory=list)
    witnesses: int = 0  # particles in the cloud that set the field
    steps: int = 0  # of the budget
    history: dict[str, list[float]] = field(default_factory=dict)  # of the solver's own work
    curves: dict[str, list[Any]] = field(default_factory=dict)  # of the law, at the saved times


class Replayed(NamedTuple):
    """Unconstrained draws ``(n, d)``, and named statistics with one row for each."""

    positions: np.ndarray
    statistics: Arrays


class Path(Protocol):
    """What a chain stores: a named tuple of arrays, given which draws are i.i.d."""

    @property
    def field(self) -> Field:
        """The field at the path's end."""

    def population(self) -> tuple[np.ndarray, np.ndarray]:
        """The last virtual particles ``(N, d)``, and their weights, of mean one."""

    def effort(self) -> tuple[int, float]:
        """The gradients that a draw takes, and the size of its last step."""

    def replay(
        self, problem: Problem, rng: np.random.Generator, count: int, tick: Callable[[], None]
    ) -> Iterator[Replayed]:
        """Yield ``count`` draws, a block at a time."""


class Chain(NamedTuple):
    """One path, with its checks."""

    path: Path
    report: Report
    failure: Finding | None = None
    remark: Finding | None = None


class Minimum(NamedTuple):
    """A local minimum of the free energy."""

    free_energy: float
    field: Field
    points: np.ndarray  # (n, d), equally weighted


class Solution(NamedTuple):
    """Chains in the lowest minimum found, and the other minima, lowest first."""

    chains: list[Chain]
    others: tuple[Minimum, ...] = ()
    failure: Finding | None = None  # of the chains together


class Dynamics(Protocol):
    """A way to make paths."""

    def solve(
        self, problem: Problem, seeds: "Seeds", num_samples: int, workers: Workers
    ) -> Solution:
        """A path for each chain, which suits ``num_samples`` draws."""


class Seeds(NamedTuple):
    """Entropy for the work that the chains share, and for each of them."""

    shared: np.ndarray
    chains: np.ndarray  # one row for each
