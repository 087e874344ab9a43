"""The default dynamics: independent tempered clouds, and the path that each stores."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count as counting
from typing import NamedTuple

import numpy as np

from ..core import replay
from ..core.arguments import Purpose, generator, require_count
from ..core.cloud import weights
from ..core.field import Field
from ..core.parallel import Workers
from ..core.problem import Problem
from ..core.solution import Cause, Chain, Finding, Minimum, Replayed, Seeds, Solution
from ..core.target import Target
from ..core.warp import Warp, unwarped
from ..moves.hmc import Hamiltonian, Tuning, Walker
from . import checks, loop, phases
from .groups import LATTICE_LIMIT
from .loop import Outcome
from .phases import Branch
from .refine import refine
from .start import first_state
from .state import Context, State

# Where only their gaps show the error. Wells show in many probes at once, and one ξ in few.
_CLOUDS_IN_WELLS, _SIMULATED_CLOUDS = 2, 4
_FAILED_MOVES = 4  # for the draws of a chain that failed, which more would not mend
_PHASE_POINTS = 1024  # kept of each other phase, which is enough to start from it


@dataclass(frozen=True)
class Adaptive:
    """The default dynamics, which tunes itself and checks its own answer.

    A weighted cloud of virtual particles starts from a normalised law, and the model is turned
    on by stages. Each stage takes a Newton step of the field, reweights the cloud, and moves it
    by Metropolis-adjusted steps, so there is no step-size bias. It needs a positive temperature.

    Args:
        max_steps: Each chain's budget. A step is one move of a batch of up to
            ``max(2048, num_samples)`` particles. A chain whose checks still fail when it
            is spent raises ``ConvergenceError``.
    """

    max_steps: int = 2000

    def __post_init__(self) -> None:
        require_count("max_steps", self.max_steps)

    def solutions(
        self, problem: Problem, seeds: Seeds, num_samples: int, workers: Workers
    ) -> Iterator[Solution]:
        """Yield solutions, each from fresh clouds and good for ``num_samples`` draws a chain."""
        require_full_data(problem.target, "The default dynamics")
        run = _Run(problem, seeds, num_samples, workers, self.max_steps)
        outcomes, others = run.solve()
        for round_ in counting(1):
            yield run.judge(outcomes)._replace(others=others)
            outcomes = run.each([_restarted(state) for state, _ in outcomes], [refine], round_)


class AdaptivePath(NamedTuple):
    """A draw starts at a point of the weighted ``cloud`` and makes ``moves`` moves in ``field``."""

    cloud: np.ndarray  # (N, d)
    log_weight: np.ndarray  # (N,)
    field: Field
    tuning: Tuning
    moves: int
    symmetric: bool
    warp: Warp | None  # with one, the cloud, the landmarks and the tuning are in its coordinates

    def population(self) -> tuple[np.ndarray, np.ndarray]:
        return unwarped(self.warp, self.cloud), weights(self.log_weight)

    def replay(
        self, problem: Problem, rng: np.random.Generator, count: int, tick: Callable[[], None]
    ) -> Iterator[Replayed]:
        """Yield ``count`` draws, a block at a time."""
        target = dataclasses.replace(problem.target, symmetric=bool(self.symmetric), warp=self.warp)
        transition, moves = Hamiltonian(target, self.field, self.tuning), int(self.moves)
        block, starts, size = target.block(count), Walker.at(self.cloud), len(self.cloud)
        if count > size:
            starts = replay.join(transition.blocks(starts, np.arange(size), 0, rng, block, tick))
        transition = transition._replace(nudge_at=transition.steps(moves))
        rows = rng.choice(size, count, p=weights(self.log_weight) / size).astype(np.int32)
        for walkers in transition.blocks(starts, rows, moves, rng, block, tick):
            energy = walkers.energy
            if self.warp is not None:
                energy = energy + np.asarray(self.warp.log_jacobian(walkers.position))
            statistics = {
                "accept_prob": walkers.accepted / moves,
                "diverging": walkers.diverged > 0,
                "potential_energy": energy,
            }
            yield Replayed(unwarped(self.warp, walkers.position), statistics)


def require_full_data(target: Target, method: str) -> None:
    """Refuse what only ``Langevin`` can do."""
    if target.temperature <= 0:
        raise ValueError(f"{method} needs temperature > 0. Only Langevin allows 0.")
    for plate in target.layout.subsampled:
        raise ValueError(
            f"{method} would be biased by the subsampled plate {plate!r}. Remove subsample_size, "
            "or use dynamics=Langevin(...), which draws a minibatch per step."
        )


class _Run(NamedTuple):
    """The clouds of one run."""

    problem: Problem
    seeds: Seeds
    num_samples: int
    workers: Workers
    max_steps: int

    def solve(self) -> tuple[list[Outcome], tuple[Minimum, ...]]:
        """A cloud for each chain and any more that judging them needs; and the other phases."""
        self.workers.monitor.phase("finding the modes")
        (first,) = self.workers.map(partial(first_state, self.problem), [self.pilot(0)])
        target, chains = first.target, len(self.seeds.chains)
        if not target.layout.interacting:
            return self.each([first] * chains, [loop.bridge, refine]), ()
        if not (attracting := phases.attracts(first)):
            if target.dimension > LATTICE_LIMIT or target.simulated:
                outcomes = self.independent(first)
            else:
                outcomes = self.branching(self.follow(first))
            attracting = any(state.attracting for state, _ in outcomes)
        if not attracting:
            return outcomes, ()
        self.workers.monitor.phase("looking for phases")
        if (points := self.problem.branch) is not None:
            points = points if target.warp is None else target.warp.inverse(points)
            points = points.astype(target.dtype)
            return self.branching(
                self.follow(phases.origin_at(first, points, points, self.pilot(1)))
            ), ()
        context_of = partial(self.pilot, 2)
        best, *rest = phases.search(first, context_of, self.max_steps, self.workers)
        return self.branching(best), tuple(_minimum(branch.state, self.pilot(3)) for branch in rest)

    def follow(self, origin: State) -> Branch:
        follow = partial(phases.follow, origin, max_steps=self.max_steps)
        return self.workers.map(follow, [self.pilot(4)])[0]

    def branching(self, pilot: Branch) -> list[Outcome]:
        """Clouds that go on from a pilot's, unless they would inherit an error from it."""
        chains = len(self.seeds.chains)
        if pilot.failure:
            return [Outcome(pilot.state, pilot.failure)] * chains
        if _needs_witnesses(pilot.state) and not pilot.state.resolution.flat:
            return self.independent(pilot.origin)
        return self.each([pilot.state] * chains, [refine])

    def independent(self, origin: State) -> list[Outcome]:
        """Clouds that share nothing but their origin."""
        legs, chains = [loop.bridge, loop.temper, refine], len(self.seeds.chains)
        outcomes = self.each([origin] * chains, legs)
        sound = not any(failure for _, failure in outcomes)
        if sound and any(_needs_witnesses(state) for state, _ in outcomes):
            least = _SIMULATED_CLOUDS if origin.target.simulated else _CLOUDS_IN_WELLS
            outcomes += self.each([origin] * (least - chains), legs, first=chains)
        return outcomes

    def each(
        self, states: list[State], legs: list[loop.Leg], round_: int = 0, first: int = 0
    ) -> list[Outcome]:
        """Drive a cloud from each state, side by side."""

        def drive(number: int) -> Outcome:
            turn, chain = divmod(first + number, len(self.seeds.chains))
            context, state = (
                self.context(self.seeds.chains[chain], Purpose.PATH, turn, round_),
                states[number],
            )
            if state.last is None:
                # A simulated score keeps one ξ for the whole chain, so that its moves stay exact.
                field = state.field._replace(batch_key=replay.new_stream(context.rng))
                state = state._replace(field=field)
            return loop.drive(state, context, legs, self.max_steps)

        return self.workers.map(drive, range(len(states)))

    def judge(self, outcomes: list[Outcome]) -> Solution:
        """Compare the clouds, and count their gaps in each chain's error."""
        states, failure, remark, shared = [state for state, _ in outcomes], None, None, 0.0
        target, tolerance = states[0].target, checks.path_tolerance(self.num_samples)
        failures = [failure for _, failure in outcomes if failure]
        if failures:
            failure = failures[0]
        else:
            rng, clouds = (
                generator(self.seeds.shared, Purpose.JUDGE),
                [state.cloud for state in states],
            )
            gaps = checks.gaps(clouds, tolerance, target.layout, rng)
            failure = gaps.finding
            if any(map(_needs_witnesses, states)):
                shared, failure = gaps.error, None
                spread = float(np.std([state.report.free_energy for state in states], ddof=1))
                if shared > checks.SHARED_ERROR:
                    cause = Cause.SIMULATION if target.simulated else Cause.DISAGREEMENT
                    site = gaps.finding and gaps.finding.site
                    failure = Finding(cause, shared, checks.SHARED_ERROR, site)
                elif spread > checks.FREE_ENERGIES * target.temperature and not target.simulated:
                    failure = Finding(Cause.FREE_ENERGIES, spread, checks.FREE_ENERGIES)
                elif shared > tolerance:
                    remark = Finding(Cause.SHARED_ERROR, shared, tolerance)
        chains = [_chain(outcome, shared, remark) for outcome in outcomes[: len(self.seeds.chains)]]
        return Solution(chains, failure=failure)

    def pilot(self, *purpose: int) -> Context:
        """For work that the chains share, which needs only the loosest tolerance."""
        return self.context(self.seeds.shared, Purpose.SEARCH, *purpose)._replace(num_samples=1)

    def context(self, words: np.ndarray, *purpose: int) -> Context:
        monitor = self.workers.monitor
        return Context(generator(words, *purpose), self.num_samples, monitor.tick, monitor.phase)


def _needs_witnesses(state: State) -> bool:
    """Whether a cloud has an error that it cannot measure by itself."""
    return state.in_wells or (state.target.simulated and state.target.layout.interacting)


def _restarted(state: State) -> State:
    return state._replace(steps=0.0)


def _minimum(state: State, context: Context) -> Minimum:
    points = state.cloud.resampled(context.rng, _PHASE_POINTS).position
    return Minimum(state.report.free_energy, state.field, unwarped(state.target.warp, points))


def _chain(outcome: Outcome, shared: float, remark: Finding | None) -> Chain:
    state, target = outcome.state, outcome.state.target
    cloud, tuning, moves = state.cloud, state.tuning, state.moves
    if state.in_wells:
        # The field has absorbed the cloud's error in the wells' masses, so draws must not leave them.
        tuning, moves = tuning._replace(leapfrogs=1, jumps=0), 1
    if outcome.failure:
        moves = min(moves, _FAILED_MOVES)
    path = AdaptivePath(
        cloud.position, cloud.log_weight, state.field, tuning, moves, target.symmetric, target.warp
    )
    error = max(state.report.field_error, shared)
    if state.resolution.flat:
        remark = remark or Finding(Cause.FLAT, state.resolution.flat)
    report = state.noted(field_error=error, steps=round(state.steps)).report
    return Chain(path, report, outcome.failure, remark)
