"""One chain's cloud of particles, and the move that is tuned to it."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.special import ndtri

from .. import engine
from ..energy import Array, Field
from ..problem import Problem
from .hmc import DESCEND, PROPOSE, SAMPLE, Hamiltonian, Tuning, Walker
from .metric import DENSE_LIMIT, fit_metric
from .mixture import JUMP_LIMIT, Components, combine, component_counts, fit_components, placeholder
from .trajectory import retuned
from .witnesses import Witnesses, lattice

_DESCENT_ROUNDS, _PATIENCE = 60, 8


class Ensemble:
    """The cloud μ₀ that virtual particles start from, their field and their tuning."""

    def __init__(
        self, problem: Problem, rng: np.random.Generator, tick: Callable[[], None]
    ) -> None:
        self.problem, self.energy, self.rng, self.tick = problem, problem.energy, rng, tick
        self.block = problem.block()
        dimension = self.energy.dimension
        least = 512 if self.energy.layout.interacting else max(self.block, 128)
        self.size = self.whole_blocks(max(least, 3 * dimension if dimension <= DENSE_LIMIT else 0))
        self.cloud = problem.starting_points(rng, self.size)
        self.field: Field = self.energy.empty_field()
        self.scouts: Components | None = None
        self.notable = self.anchors = self.cloud[:0]
        self.step_limit = np.inf
        self.reach = 3  # the most leapfrogs while jumps succeed
        # No difference in width makes up for a mode that lies this much higher in energy.
        self.margin = 25 + 5 * dimension
        unit = fit_metric(*[np.zeros((2, dimension), self.energy.dtype)] * 2)
        mixture = placeholder(dimension, self.energy.dtype) if dimension <= JUMP_LIMIT else None
        self.tuning = Tuning.of(unit, mixture, 0.75, leapfrogs=2, jumps=0, curvature=0.0)

    def whole_blocks(self, count: float) -> int:
        """Round a number of particles up to fill whole blocks."""
        unit = max(self.block, 64)
        return int(np.ceil(count / unit)) * unit

    @property
    def cloud(self) -> np.ndarray:
        """The positions of ``resting``. Setting them forgets its energies."""
        return self.resting.position

    @cloud.setter
    def cloud(self, points: np.ndarray) -> None:
        self.resting = Walker.at(points)

    def starts(self, count: int) -> Walker:
        """``count`` particles spread evenly over the cloud, with copies of one adjacent."""
        return self.resting.take(np.arange(count) * len(self.cloud) // count).restarted()

    def walk(
        self, starts: Walker, moves: int, mode: Array = SAMPLE, tuning: Tuning | None = None
    ) -> Walker:
        """Replay the current path, or one with another tuning."""
        transition = Hamiltonian(self.energy, self.field, tuning or self.tuning, mode)
        rows = np.arange(len(starts.position))
        return engine.join(transition.walk(starts, rows, moves, self.rng, self.block, self.tick))

    def descend(self) -> None:
        """Bring dispersed starting points down to the modes, each at its own pace."""
        walkers = self._finite_start()
        if self.energy.layout.interacting and (flat := np.ptp(walkers.gradient, 0) == 0).any():
            self.field = self.field._replace(tether=flat.astype(self.energy.dtype))
            walkers = self._finite_start()
        dimension, best = self.energy.dimension, np.inf
        leaders = max(self.size // 4, 2 * dimension if dimension <= DENSE_LIMIT else 0)
        for round_ in range(_DESCENT_ROUNDS):
            elite = np.argsort(walkers.energy)[:leaders]
            metric = fit_metric(walkers.position[elite], walkers.gradient[elite])
            self.tuning = self.tuning._replace(metric=metric)
            walkers = self._fall(walkers)
            energies = np.sort(walkers.energy)
            level = float(energies[leaders // 2])
            if best - level < 1 + 0.3 * np.sqrt(dimension):
                walkers = self._wait_for_laggards(walkers)
                if energies[leaders] < energies[0] + self.margin:
                    break
            elif round_ >= 14:
                # Progress is slow. By now every basin has had its chance, so help the laggards.
                walkers = self._replace(walkers, walkers.energy > level + self.margin)
            best = level
        metric = fit_metric(walkers.position, walkers.gradient)
        step_size = self.tuning.step_size * min(1.5, float(np.median(walkers.pace)))
        jumps = int(self.tuning.mixture is not None)
        self.tuning = Tuning.of(metric, None, step_size, leapfrogs=2, jumps=jumps, curvature=1.0)
        self.resting = walkers
        self._fit_mixture(self.cloud)

    def drop_stragglers(self, walkers: Walker, moves: int) -> tuple[Walker, int]:
        """Replace particles that are not finite, or stuck far above the rest in energy."""
        energies = np.where(_finite(walkers), walkers.energy, np.inf)
        lowest, quartile = np.sort(energies)[[len(energies) // 20, len(energies) // 4]]
        if not np.isfinite(quartile):
            raise FloatingPointError
        excess, unit = energies - quartile, quartile - lowest
        # A place that is both far higher and tighter than the rest is left over from the start.
        stuck = (walkers.accepted < 0.4 * moves) & (excess > 5 * unit + 15)
        lost = stuck | (excess > 10 * unit + min(self.margin, 350 + self.energy.dimension / 2))
        return self._replace(walkers, lost), int(lost.sum())

    def retune(self, walkers: Walker, moves: int) -> None:
        """Fit the metric, the trajectory and the mixture to particles that have just moved."""
        self.tuning = retuned(self.tuning, walkers, moves, self.step_limit, self.reach)
        points = [walkers.position[:: max(1, len(walkers.position) // 4096)], self.notable]
        if len(self.anchors) and self.energy.dimension <= JUMP_LIMIT:
            points.append(self._sound_anchors())
        self._fit_mixture(np.vstack(points))

    def propose(self, count: int) -> Witnesses:
        """Draws from the mixture, weighted to the law in the current field."""
        variates = lattice(self.rng, count, 1 + self.energy.dimension)
        normal, choice = (a.astype(self.energy.dtype) for a in (ndtri(variates[1:]), variates[0]))
        walkers = self.walk(Walker.at(normal.T, choice), 0, PROPOSE)
        if not (finite := _finite(walkers)).any():
            raise FloatingPointError
        kept = self._replace(walkers, ~finite)
        log_weight = np.where(finite, -walkers.first_energy.astype(float), -np.inf)
        return Witnesses(kept.position, kept.gradient, log_weight)

    def resample(self, points: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
        """Systematic resampling, which leaves copies of a point adjacent."""
        cumulative = weights.cumsum()
        marks = (np.arange(count) + self.rng.random()) / count * cumulative[-1]
        return points[np.searchsorted(cumulative, marks).clip(max=len(points) - 1)]

    def remember(self, points: np.ndarray, importance: np.ndarray) -> None:
        """Have the next mixture cover points that matter more than their mass suggests."""
        if importance.sum() > 0:
            self.notable = self.resample(points, importance, self.size // 2)

    def _sound_anchors(self) -> np.ndarray:
        """Points at the anchors, and where they come to rest in whatever wells lie there."""
        starts = self.rng.choice(self.anchors, 128)
        unused = placeholder(self.energy.dimension, self.energy.dtype)
        none = {"jumps": np.int32(0), "curvature": self.energy.dtype.type(0)}
        tuning = self.tuning._replace(mixture=unused, **none)
        rested = self.walk(Walker.at(starts, 0.2), 8, DESCEND, tuning).position
        return np.vstack([starts[:32], rested])

    def _fall(self, walkers: Walker) -> Walker:
        return self.walk(walkers.restarted(np.minimum(walkers.pace, 0.5)), 2, DESCEND)

    def _wait_for_laggards(self, walkers: Walker) -> Walker:
        """Give up on particles far above the best, but not while they may be nearing a mode."""
        walkers = Walker(*map(np.array, walkers))
        rows = np.flatnonzero(walkers.energy > walkers.energy.min() + self.margin)
        for _ in range(_PATIENCE):
            if not len(rows):
                break
            before = walkers.energy[rows] - walkers.energy.min()
            for whole, part in zip(walkers, self._fall(walkers.take(rows)), strict=True):
                whole[rows] = part
            after = walkers.energy[rows] - walkers.energy.min()
            # One that did not move at all is still looking for its pace.
            rows = rows[(after > self.margin) & ((after < 0.75 * before) | (after == before))]
        return self._replace(walkers, walkers.energy > walkers.energy.min() + self.margin)

    def _fit_mixture(self, points: np.ndarray) -> None:
        if self.energy.dimension <= JUMP_LIMIT:
            most, scouting = component_counts(self.energy.dimension)
            room = 12 + 2 * self.energy.dimension**2  # points for each component
            fit = partial(fit_components, points, self.tuning.metric)
            self.scouts = self.scouts or fit(scouting)
            current = fit(int(np.clip(len(points) // room, 2, most)))
            mixture = combine(current, self.scouts, self.energy.dtype)
            self.tuning = self.tuning._replace(mixture=mixture)

    def _finite_start(self) -> Walker:
        for _ in range(8):
            walkers = self.walk(Walker.at(self.cloud), 0)
            if (finite := _finite(walkers)).any():
                return self._replace(walkers, ~finite)._replace(pace=walkers.pace / 4)
            self.cloud = self.problem.starting_points(self.rng, self.size)
        raise self.problem.no_finite_start(self.cloud, self.field)

    def _replace(self, walkers: Walker, lost: np.ndarray) -> Walker:
        if not lost.any():
            return walkers
        rows = np.arange(len(lost))
        rows[lost] = self.rng.choice(rows[~lost], lost.sum())
        return walkers.take(rows)


def _finite(walkers: Walker) -> np.ndarray:
    return np.isfinite(walkers.energy) & np.isfinite(walkers.gradient).all(1)
