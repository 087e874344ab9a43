"""The default dynamics, and the path that it stores."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .. import engine
from ..arguments import require_count
from ..checks import Report
from ..energy import Energy, Field
from ..problem import Problem
from ..progress import Monitor
from .base import Replayed
from .chain import Chain
from .hmc import Hamiltonian, Tuning, Walker


@dataclass(frozen=True)
class Adaptive:
    """The default dynamics, which tunes itself and checks its own answer.

    Particles make Metropolis-adjusted moves in a frozen field, so there is no step-size
    bias, and Newton steps on batches of witnesses refine that field. It needs a
    positive temperature.

    Args:
        max_steps: Each chain's budget. A step is one move of a batch of up to
            ``max(2048, num_samples)`` particles. A chain whose checks still fail when it
            is spent raises ``ConvergenceError``.
    """

    max_steps: int = 2000

    def __post_init__(self) -> None:
        require_count("max_steps", self.max_steps)

    def paths(
        self, problem: Problem, rng: np.random.Generator, num_samples: int, monitor: Monitor
    ) -> Iterator[tuple["AdaptivePath", Report]]:
        """Yield paths, each good for ``num_samples`` draws and with an error of its own."""
        require_full_data(problem.energy, "The default dynamics")
        chain = Chain(problem, rng, monitor, self.max_steps)
        while True:
            report, state = chain.run(num_samples), chain.ensemble
            symmetric = state.energy.assume_symmetric
            yield (
                AdaptivePath(state.cloud, state.field, state.tuning, chain.moves, symmetric),
                report,
            )


def require_full_data(energy: Energy, method: str) -> None:
    """Refuse what only ``Langevin`` can do."""
    if energy.temperature <= 0:
        raise ValueError(f"{method} needs temperature > 0. Only Langevin allows 0.")
    for plate in energy.layout.subsampled:
        raise ValueError(
            f"{method} would be biased by the subsampled plate {plate!r}. Remove subsample_size, "
            "or use dynamics=Langevin(...), which draws a minibatch per step."
        )


class AdaptivePath(NamedTuple):
    """A draw starts at a random point of ``cloud`` and makes ``moves`` moves in ``field``."""

    cloud: np.ndarray
    field: Field
    tuning: Tuning
    moves: int
    symmetric: bool

    def replay(
        self, problem: Problem, rng: np.random.Generator, count: int, tick: Callable[[], None]
    ) -> Iterator[Replayed]:
        """Yield ``count`` draws, a block at a time."""
        energy = dataclasses.replace(problem.energy, assume_symmetric=bool(self.symmetric))
        transition, moves = Hamiltonian(energy, self.field, self.tuning), int(self.moves)
        block, starts = problem.block(count), Walker.at(self.cloud)
        if count > len(self.cloud):
            blocks = transition.walk(starts, np.arange(len(self.cloud)), 0, rng, block, tick)
            starts = engine.join(blocks).restarted()
        transition = transition._replace(nudge_at=np.int32(transition.steps(moves)))
        rows = rng.integers(len(self.cloud), size=count, dtype=np.int32)
        for walkers in transition.walk(starts, rows, moves, rng, block, tick):
            statistics = {
                "accept_prob": walkers.accepted / moves,
                "diverging": walkers.diverged > 0,
                "potential_energy": walkers.energy,
            }
            yield Replayed(walkers.position, statistics)
