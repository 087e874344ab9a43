"""What the sampler asks of a dynamics."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from ..checks import Report
from ..energy import Field
from ..problem import Problem
from ..progress import Monitor


class Replayed(NamedTuple):
    """Unconstrained draws ``(n, d)``, and named statistics with one row for each."""

    positions: np.ndarray
    statistics: dict[str, np.ndarray]


class Path(Protocol):
    """A stored witness path: a named tuple of arrays, from which draws are i.i.d."""

    @property
    def cloud(self) -> np.ndarray:
        """Virtual particles at the path's end, for comparing chains."""

    @property
    def field(self) -> Field:
        """The field at the path's end."""

    def replay(
        self, problem: Problem, rng: np.random.Generator, count: int, tick: Callable[[], None]
    ) -> Iterator[Replayed]:
        """Yield ``count`` draws, a block at a time."""


class Dynamics(Protocol):
    """A way to make witness paths."""

    def paths(
        self, problem: Problem, rng: np.random.Generator, num_samples: int, monitor: Monitor
    ) -> Iterator[tuple[Path, Report]]:
        """Yield one chain's paths without end, each meant for ``num_samples`` draws."""
