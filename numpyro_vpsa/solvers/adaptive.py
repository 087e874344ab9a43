"""The default dynamics: independent tempered clouds, and the path that each stores."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..core import replay
from ..core.arguments import Purpose, generator, require_count
from ..core.cloud import Cloud, weights
from ..core.field import Field
from ..core.parallel import Workers
from ..core.problem import Problem
from ..core.solution import Cause, Chain, Finding, Minimum, Replayed, Seeds, Solution
from ..core.target import Target
from ..core.warp import Warp, unwarped, warped
from ..moves.hmc import DIVERGENCE, Hamiltonian, Tuning, Walker
from ..moves.tuning import within_reach
from . import checks, disorder, loop, phases
from .bumps import survey
from .first_params import learning_start
from .groups import LATTICE_LIMIT
from .learning import finish
from .loop import Outcome
from .phases import Branch
from .roundoff import rounding_noise
from .start import blank_state, cloud_size, first_state
from .state import Context, State
from .verdict import Verdict, clouds_needed, judge

_FAILED_MOVES = 4  # for the draws of a chain that failed, which more would not mend
_RESTARTS = 5  # each is a whole Newton step of the params, or passes a bump
# These take particles to where any energy is noisy, so there the noise is only a symptom.
_CAUSES_OF_ROUNDING = Cause.IMPROPER, Cause.NO_MINIMUM, Cause.COLLAPSE, Cause.PRECISION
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

    def solve(self, problem: Problem, seeds: Seeds, num_samples: int, workers: Workers) -> Solution:
        """A cloud for each chain, which is good for ``num_samples`` draws."""
        require_full_data(problem.target, "The default dynamics", learning=True)
        run = _Run(
            problem,
            seeds,
            num_samples,
            workers,
            self.max_steps,
            _RESTARTS * (problem.branch is None),
        )
        try:
            outcomes, others = run.restarting()
        except loop.NOT_FINITE:
            return run.solution(run.unstarted())
        return run.solution(run.rounded(outcomes))._replace(others=others)


class AdaptivePath(NamedTuple):
    """A draw starts at a point of the weighted ``cloud`` and makes ``moves`` moves in ``field``.

    With quenched values it draws those, and starts from the tuning's reference given them.
    """

    cloud: np.ndarray  # (N, d)
    log_weight: np.ndarray  # (N,)
    field: Field
    tuning: Tuning
    moves: int
    symmetric: bool
    warp: Warp | None  # with one, the cloud, the landmarks and the tuning are in its coordinates

    def population(self) -> tuple[np.ndarray, np.ndarray]:
        return unwarped(self.warp, self.cloud), weights(self.log_weight)

    def effort(self) -> tuple[int, float]:
        tuning = self.tuning
        return int(self.moves * (tuning.leapfrogs + tuning.jumps)), float(tuning.step_size)

    def replay(
        self,
        problem: Problem,
        rng: np.random.Generator,
        count: int,
        tick: Callable[[], None],
        copies: int = 1,
    ) -> Iterator[Replayed]:
        """Yield ``count`` draws in blocks. So many ``copies`` share each quenched value."""
        target = dataclasses.replace(problem.target, symmetric=bool(self.symmetric), warp=self.warp)
        transition, moves = Hamiltonian(target, self.field, self.tuning), int(self.moves)
        block, starts, size = target.block(count), Walker.at(self.cloud), len(self.cloud)
        if target.layout.quenched:
            given = disorder.values(target, count, rng, copies)
            starts, rows = disorder.launched(transition, given, rng, tick), np.arange(count)
        else:
            if count > size:
                starts = replay.join(
                    transition.blocks(starts, np.arange(size), 0, rng, block, tick)
                )
            rows = rng.choice(size, count, p=weights(self.log_weight) / size).astype(np.int32)
        transition = transition._replace(nudge_at=transition.steps(moves))
        for walkers in transition.blocks(starts, rows, moves, rng, block, tick):
            energy = walkers.energy
            if self.warp is not None:
                energy = energy + self.warp.log_jacobian(walkers.position)
            diverging = walkers.worst_error > DIVERGENCE
            if target.layout.weighted and diverging.any():
                diverging &= ~within_reach(self.tuning, walkers, moves)
            statistics = {
                "accept_prob": walkers.accepted / moves,
                "diverging": diverging,
                "potential_energy": energy,
            }
            yield Replayed(unwarped(self.warp, walkers.position), statistics)


def require_no_params(target: Target, method: str) -> None:
    for name in target.layout.params.names:
        raise ValueError(
            f"{method} cannot learn the param {name!r}. Use the default dynamics, or fix it "
            "by passing its value as an argument."
        )


def require_full_data(target: Target, method: str, learning: bool = False) -> None:
    """Refuse what only ``Langevin`` can do, and unless ``learning``, params."""
    if not learning:
        require_no_params(target, method)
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
    restarts: int

    def restarting(
        self, params: np.ndarray | None = None
    ) -> tuple[list[Outcome], tuple[Minimum, ...]]:
        """Solve, and again from other params if their optimum is far off or beyond a bump."""
        (outcomes, others), layout = self.solve(params), self.problem.target.layout
        again = self._replace(restarts=self.restarts - 1).restarting
        for state, failure in outcomes:
            if failure and failure.cause is Cause.DISTANT:
                return again(state.field.params)
        if not (layout.population and layout.params.size) or any(f for _, f in outcomes):
            return outcomes, others
        (found,) = self.workers.here().map(partial(survey, outcomes[0].state), [self.pilot(6)])
        if found.better is not None and self.restarts:
            return again(found.better)
        factors = np.outer(found.widening, found.widening)
        states = (s.noted(covariance=(factors * s.report.covariance).tolist()) for s, _ in outcomes)
        return [Outcome(state, None) for state in states], others

    def solve(self, params: np.ndarray | None = None) -> tuple[list[Outcome], tuple[Minimum, ...]]:
        """A cloud for each chain and any more that judging them needs; and the other phases."""
        self.workers.monitor.phase("finding the modes")
        (first,) = self.workers.here().map(
            partial(_first_state, self.problem, params), [self.pilot(0)]
        )
        target = first.target
        if not target.layout.interacting:
            return self.ordinary(first), ()
        (attracting,) = self.workers.here().map(phases.attracts, [first])
        if not attracting:
            if target.dimension > LATTICE_LIMIT or target.simulated:
                outcomes = self.independent(first)
            else:
                outcomes = self.branching(self.follow(first))
            attracting = any(state.attracting for state, _ in outcomes)
        if not attracting:
            return outcomes, ()
        self.workers.monitor.phase("looking for phases")
        if self.problem.branch is not None:
            points = warped(target.warp, self.problem.branch)
            origin = partial(phases.origin_at, first, points, points)
            (state,) = self.workers.here().map(origin, [self.pilot(1)])
            return self.branching(self.follow(state)), ()
        context_of = partial(self.pilot, 2)
        best, *rest = phases.search(first, context_of, self.max_steps, self.workers.here())
        return self.branching(best), tuple(_minimum(branch.state, self.pilot(3)) for branch in rest)

    def unstarted(self) -> list[Outcome]:
        """The starting points, as the failure of a search that did not stay finite."""
        state = blank_state(self.problem.target, self.problem.target.empty_field())
        points = self.problem.starting_points(self.pilot(0).rng, cloud_size(state))
        cloud = Cloud(points, 0 * points, *np.zeros((2, len(points))))
        return [Outcome(state._replace(cloud=cloud), Finding(Cause.NOT_FINITE))] * len(
            self.seeds.chains
        )

    def ordinary(self, first: State) -> list[Outcome]:
        """Clouds without a field. A neck that one of them has met, all have to be able to enter."""
        outcomes = self.each([first] * len(self.seeds.chains), [loop.bridge, finish])
        wary = [state for state, _ in outcomes if state.limits.in_neck]
        if not wary or any(failure for _, failure in outcomes):
            return outcomes
        least = min(wary, key=lambda state: state.limits.cuts)
        settings: dict[str, Any] = {
            "limits": least.limits,
            "tuning": least.tuning,
            "moves": least.moves,
        }
        unwary = [state._replace(**settings) for state, _ in outcomes if not state.limits.in_neck]
        again = iter(self.each(unwary, [finish], round_=1))
        return [outcome if outcome.state.limits.in_neck else next(again) for outcome in outcomes]

    def follow(self, origin: State) -> Branch:
        follow = partial(phases.follow, origin, max_steps=self.max_steps)
        return self.workers.here().map(follow, [self.pilot(4)])[0]

    def branching(self, pilot: Branch) -> list[Outcome]:
        """Clouds that go on from a pilot's, unless they would inherit an error from it."""
        chains = len(self.seeds.chains)
        if pilot.failure:
            return [Outcome(pilot.state, pilot.failure)] * chains
        if clouds_needed(pilot.state) > 1 and not pilot.state.resolution.flat:
            return self.independent(pilot.origin)
        return self.each([pilot.state] * chains, [finish])

    def independent(self, origin: State) -> list[Outcome]:
        """Clouds that share nothing but their origin."""
        legs, chains = [loop.bridge, loop.temper, finish], len(self.seeds.chains)
        outcomes = self.each([origin] * chains, legs)
        if not any(failure for _, failure in outcomes):
            missing = max(clouds_needed(state) for state, _ in outcomes) - chains
            outcomes += self.each([origin] * missing, legs, first=chains)
        return outcomes

    def each(
        self, states: list[State], legs: Sequence[loop.Leg], round_: int = 0, first: int = 0
    ) -> list[Outcome]:
        """Drive a cloud from each state, side by side. None starts after one has failed."""
        failed: list[tuple[Any, Finding]] = []

        def drive(number: int) -> tuple[Any, Finding | None]:
            if failed:
                return failed[0]
            turn, chain = divmod(first + number, len(self.seeds.chains))
            context = self.context(self.seeds.chains[chain], Purpose.PATH, turn, round_)
            state = states[number]
            if state.last is None:
                # A simulated score keeps one ξ for the whole chain, so that its moves stay exact.
                field = state.field._replace(batch_key=replay.new_stream(context.rng))
                state = state._replace(field=field)
            state, failure = loop.drive(state, context, legs, self.max_steps)
            failed.extend([(state[1:], failure)] if failure else [])
            return state[1:], failure  # without the target, whose code cannot leave a process

        results = zip(states, self.workers.map(drive, range(len(states))), strict=True)
        return [Outcome(State(old.target, *rest), failure) for old, (rest, failure) in results]

    def rounded(self, outcomes: list[Outcome]) -> list[Outcome]:
        """With rounding as the failure, if it is coarse enough to be the cause of any other."""
        state, failure = outcomes[0]
        if failure and failure.cause in _CAUSES_OF_ROUNDING:
            return outcomes
        (noisy,) = self.workers.here().map(partial(rounding_noise, state), [self.pilot(5)])
        if noisy and failure and failure.cause is Cause.STRAY:
            noisy = Finding(Cause.COLLAPSE)  # log means have dug wells too narrow to resolve
        return [Outcome(state, noisy or failure) for state, failure in outcomes]

    def solution(self, outcomes: list[Outcome]) -> Solution:
        """Compare the clouds, and count their gaps in each chain's error."""
        failure = next((failure for _, failure in outcomes if failure), None)
        verdict = Verdict(failure=failure)
        if not failure:
            tolerance = checks.path_tolerance(self.num_samples)
            rng = generator(self.seeds.shared, Purpose.JUDGE)
            verdict = judge([state for state, _ in outcomes], tolerance, rng)
        chains = [_chain(outcome, verdict) for outcome in outcomes[: len(self.seeds.chains)]]
        return Solution(chains, failure=verdict.failure)

    def pilot(self, *purpose: int) -> Context:
        """For work that the chains share, which needs only the loosest tolerance."""
        return self.context(self.seeds.shared, Purpose.SEARCH, *purpose)._replace(num_samples=1)

    def context(self, words: np.ndarray, *purpose: int) -> Context:
        monitor = self.workers.monitor
        return Context(
            generator(words, *purpose), self.num_samples, monitor.tick, monitor.phase, self.restarts
        )


def _first_state(problem: Problem, params: np.ndarray | None, context: Context) -> State:
    if params is not None:
        return first_state(problem.with_params(params.astype(problem.target.dtype)), context)
    return (learning_start if problem.target.params.size else first_state)(problem, context)


def _minimum(state: State, context: Context) -> Minimum:
    points = state.cloud.resampled(context.rng, _PHASE_POINTS).position
    return Minimum(state.report.free_energy, state.field, unwarped(state.target.warp, points))


def _chain(outcome: Outcome, verdict: Verdict) -> Chain:
    state, target = outcome.state, outcome.state.target
    cloud, tuning, moves = state.cloud, state.tuning, state.moves * (1 + state.twins)
    if state.in_wells:
        # The field has absorbed the cloud's error in the wells' masses, so draws stay in them.
        tuning, moves = tuning._replace(leapfrogs=1, jumps=0), 1
    if outcome.failure:
        moves = min(moves, _FAILED_MOVES)
    path = AdaptivePath(
        cloud.position, cloud.log_weight, state.field, tuning, moves, target.symmetric, target.warp
    )
    error, remark = max(state.report.field_error, verdict.error), verdict.remark
    if state.resolution.flat:
        remark = remark or Finding(Cause.FLAT, state.resolution.flat)
    report = state.noted(field_error=error, steps=round(state.steps)).report
    return Chain(path, report, outcome.failure, remark)
