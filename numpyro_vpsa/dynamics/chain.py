"""One chain of the default dynamics: a warm-up, then rounds of witnesses until the checks hold.

In a round, virtual particles start from the cloud, replay the path as draws would, and
testify once. They update the field and become the next cloud.
"""

import dataclasses
from collections import defaultdict
from typing import Any

import numpy as np

from .. import checks
from ..checks import Mixing, Report
from ..problem import Problem
from ..progress import Monitor
from . import failures
from .ensemble import Ensemble
from .evidence import Evidence
from .hmc import Walker
from .interaction import TRUST_RADIUS, Interaction, Proposal
from .metric import leading_axes
from .newton import MARGINAL
from .trajectory import MAX_LEAPFROGS
from .witnesses import Witnesses

_MOST_MOVES, _MOST_CUTS = 256, 6
_MOST_FLOATS = 2**23  # in the positions of one round


class _Stop(Exception):
    """The chain can get no further."""


class Chain:
    """The state of one independent witness path."""

    def __init__(
        self, problem: Problem, rng: np.random.Generator, monitor: Monitor, max_steps: int
    ) -> None:
        self.monitor, self.max_steps = monitor, max_steps
        self.ensemble = Ensemble(problem, rng, monitor.tick)
        self.interaction = Interaction(self.ensemble) if problem.energy.layout.interacting else None
        self.moves, self.cuts, self.warm, self.tails_filled = 1, 0, False, False
        self.settled = self.interaction is None  # until it is, a well may be only passing
        self.history: dict[str, list[float]] = defaultdict(list)
        self.report = Report(failure=failures.UNVERIFIED)

    def run(self, num_samples: int) -> Report:
        """Work until the path is good for ``num_samples`` draws, or the budget is spent.

        A later call renews the path from fresh witnesses, so its error is independent.
        """
        self.num_samples, self.tolerance = num_samples, checks.path_tolerance(num_samples)
        self.steps, self.witnesses, self.futile = 0.0, 0, 0
        try:
            with np.errstate(all="ignore"):
                if not self.warm:
                    self._warm_up()
                self._refine()
        except _Stop as stop:
            self._note(failure=str(stop))
        except (FloatingPointError, np.linalg.LinAlgError):
            self._note(
                failure=failures.NOT_FINITE + f" {failures.RUNAWAY}" * bool(self.interaction)
            )
        self._note(steps=round(self.steps), witnesses=self.witnesses, history=dict(self.history))
        return self.report

    def _warm_up(self) -> None:
        self.monitor.phase("finding the modes")
        if self.interaction:
            self.interaction.reset_means(self.ensemble.cloud[2::4])
        self.ensemble.descend()
        if self.interaction:
            self.monitor.phase("raising the interaction")
            self._temper(self.interaction)
        self.warm = True

    def _temper(self, interaction: Interaction) -> None:
        """Raise the interaction from nearly nothing, as fast as the cloud can follow."""
        ensemble = self.ensemble
        for _ in range(2):
            walkers = self._advance(ensemble.size, 2)
            ensemble.cloud = walkers.position
        interaction.weaken(walkers)
        least, since = np.inf, self.steps
        while True:
            self._note(failure=failures.WARM_UP.format(strength=interaction.strength))
            count = ensemble.whole_blocks(interaction.least_witnesses)
            if witnesses := interaction.summon(walkers, 2 * count):
                step = interaction.propose(witnesses, self.tolerance)
                signal = np.sqrt(max(step.size**2 - step.noise**2, 0))
                share = interaction.apply(step, step.steady_gain)
                self._record(step, share)
                if signal < 0.9 * least or share * step.size > 2 * TRUST_RADIUS:
                    least, since = signal, self.steps
                elif self.steps > since + self.max_steps / 25:
                    raise _Stop(self._exhausted(failures.RUNAWAY))
                if signal < max(TRUST_RADIUS, step.noise) and share > step.steady_gain / 2:
                    if interaction.strength == 1:
                        return
                    least = np.inf
                    interaction.strength = min(
                        1.0, interaction.strength * (3 if signal < 0.3 else 1.6)
                    )
            walkers = self._advance(*((ensemble.size, 1) if interaction.weighted else (count, 2)))

    def _advance(self, count: int, moves: int) -> Walker:
        """A warm-up round, which always retunes."""
        walked = self._call(self.ensemble.starts(count), moves)
        walkers, _ = self.ensemble.drop_stragglers(walked, moves)
        self.ensemble.retune(walkers, moves)
        return walkers

    def _refine(self) -> None:
        self.monitor.phase("refining the path")
        ensemble, interaction = self.ensemble, self.interaction
        largest = max(ensemble.size, _MOST_FLOATS // ensemble.energy.dimension)
        # The draws share the cloud's own sampling error, times what they remember of it.
        cloud_size = min(max(ensemble.size, 512, self.num_samples // 2), largest)
        count, passes, heard = ensemble.size, 0, None
        while True:
            least = interaction.least_witnesses * (1 + interaction.weighted) if interaction else 0
            count, moves = ensemble.whole_blocks(max(count, least)), self.moves
            # Where proposals testify, the particles that replay the path only have to verify it.
            verifying = interaction is not None and interaction.weighted
            walkers, failure = self._test_mixing(
                ensemble.whole_blocks(min(count, cloud_size)) if verifying else count
            )
            passes = 0 if failure else passes + 1
            if passes < 2:
                # Also after a first pass: a mode that a lone particle has found must get its share.
                ensemble.retune(walkers, moves)
            wanted: float = ensemble.size if failure else cloud_size
            if interaction is None:
                ensemble.resting = walkers
            elif witnesses := interaction.summon(walkers, count):
                heard = heard if passes or verifying else None
                heard, needed, doubt = self._update(interaction, witnesses, heard, cloud_size)
                wanted, failure = wanted if failure else max(wanted, needed), failure or doubt
            else:
                passes, heard, failure = 0, None, failures.MISSED_WELLS
            if not failure and passes >= 2 and len(ensemble.cloud) >= cloud_size:
                if not self._fill_tails():
                    return self._note(failure=None)
                passes = 1
            self._note(failure=failure or self.report.failure or failures.UNVERIFIED)
            growth = 8 if interaction else 4
            count = int(min(wanted, growth * count, largest, max(2**16, cloud_size)))

    def _fill_tails(self) -> bool:
        """Once, give heavy tails long trajectories. They fill too slowly to show as drift."""
        if self.tails_filled or self.interaction or not checks.heavy_tailed(self.ensemble.cloud):
            return False
        ensemble = self.ensemble
        self.tails_filled, ensemble.reach = True, MAX_LEAPFROGS
        for _ in range(5):
            self._advance(ensemble.size, 1)
        # A mixture lures away the very outliers that it was fitted to, so it stays frozen here.
        walkers = self._call(ensemble.starts(len(ensemble.cloud)), 48)
        ensemble.resting = ensemble.drop_stragglers(walkers, 48)[0]
        return True

    def _test_mixing(self, count: int) -> tuple[Walker, str | None]:
        """Replay the path and judge it."""
        ensemble, moves = self.ensemble, self.moves
        starts = ensemble.starts(count)
        walked = self._call(starts, moves)
        witnesses, lost = ensemble.drop_stragglers(walked, moves)
        mixing = self._compare(starts.position, walked)
        diverged = int(np.count_nonzero(walked.diverged))
        self._note(
            memory=mixing.memory,
            divergence_rate=float(diverged / count),
            acceptance_rate=float(walked.accepted.mean()) / moves,
        )
        self.history["step"].append(self.steps)
        self.history["memory"].append(mixing.memory)
        layout, columns = ensemble.energy.layout, ensemble.energy.dimension + 2
        failure, hopeless = None, False
        if not mixing.forgotten:
            failure = failures.MEMORY.format(
                where=checks.describe(mixing.slowest, columns, layout),
                memory=mixing.memory,
                moves=moves,
            )
        if mixing.drifting is not None:
            failure = failures.DRIFT.format(where=checks.describe(mixing.drifting, columns, layout))
        elif not mixing.forgotten and not lost:
            decay = float(np.log(0.8 * checks.MEMORY_LIMIT) / np.log(min(mixing.memory, 0.99)))
            hopeless = moves >= 16 and moves * decay > 2 * _MOST_MOVES
            if moves >= 4 and ensemble.tuning.leapfrogs == ensemble.reach < MAX_LEAPFROGS:
                ensemble.reach = min(2 * ensemble.reach, MAX_LEAPFROGS)
            elif not hopeless:
                self.moves = int(min(np.ceil(moves * min(decay, 2.0)), _MOST_MOVES))
        # The share that diverges within a mixing time is about the mass that is out of reach.
        if lost or diverged > 1.5e-3 * count:
            failure = failures.DIVERGENCE.format(share=max(diverged, lost) / count)
            if self.settled and mixing.drifting is None and not lost:
                self._shorten_steps()
        blurred = checks.beyond_precision(witnesses.position, witnesses.gradient, layout)
        failure = blurred or failure
        # At these limits more of the budget would change nothing.
        at_limit = hopeless or moves == _MOST_MOVES or self.cuts == _MOST_CUTS
        self.futile += bool(
            failure and (blurred or at_limit) and (blurred or mixing.drifting is None)
        )
        if self.futile > 8:
            raise _Stop(failure)
        return witnesses, failure

    def _shorten_steps(self) -> None:
        """Trajectories keep their length, or they would stop short of where they diverged."""
        if self.cuts < _MOST_CUTS:
            ensemble, self.cuts = self.ensemble, self.cuts + 1
            ensemble.step_limit = 0.6 * float(ensemble.tuning.step_size)
            ensemble.reach = min(int(np.ceil(ensemble.reach / 0.6)), MAX_LEAPFROGS)

    def _compare(self, starts: np.ndarray, walked: Walker) -> Mixing:
        """Watch each coordinate, the energy, and the widest direction."""
        rows = slice(None, None, max(1, len(starts) // 4096))
        points = [starts[rows], walked.position[rows]]
        before, after = np.split(self.ensemble.tuning.metric.whiten(np.vstack(points)), 2)
        # Each half finds the direction for the other, as one fitted to noise would seem slow.
        half = len(before) // 2
        first, second = (leading_axes((before + after)[part], 1) for part in np.s_[:half, half:])
        second *= np.sign(first.T @ second) or 1
        sides = zip(points, (before, after), (walked.first_energy, walked.energy), strict=True)
        start, end = (
            np.column_stack([x, np.vstack([y[:half] @ second, y[half:] @ first]), energy[rows]])
            for x, y, energy in sides
        )
        return checks.compare(start, end, min(len(start), len(self.ensemble.cloud)))

    def _update(
        self,
        interaction: Interaction,
        witnesses: Witnesses,
        heard: Evidence | None,
        cloud_size: int,
    ) -> tuple[Evidence, float, str | None]:
        """Average a Newton step into the field.

        Returns what the field now rests on, how many more witnesses it needs, and any doubt.
        """
        count, tolerance = len(witnesses.position), self.tolerance
        if heard:
            interaction.doubt_smoothness(witnesses)
        witnesses.keep(
            max(cloud_size, 2 * interaction.least_witnesses, interaction.counts.averaged)
        )
        step = interaction.propose(witnesses, tolerance)
        new = evidence = Evidence.of(step)
        consistent = False
        if heard and (consistent := heard.explains(step, tolerance)):
            evidence = heard.averaged(new)
        gain, error = new.worth / evidence.worth, evidence.total_error
        share = interaction.apply(step, min(gain, step.steady_gain))
        self._record(step, share)
        self.settled = consistent or step.size < 0.1
        self.witnesses += count
        self.steps += witnesses.weighted * count / 4 / max(2048, self.num_samples)
        self._note(field_error=error, stability=step.stability)
        needed = evidence.needed(tolerance)
        doubt = None
        if step.stability < MARGINAL:
            doubt = failures.UNSTABLE.format(stability=step.stability)
        elif not step.resolved:
            needed = max(needed, interaction.counts.averaged)
            doubt = failures.ROUGH.format(error=step.testimony.remainder)
        elif step.testimony.stray:
            doubt = failures.STRAY.format(name=step.testimony.stray)
        elif not consistent or share < 0.999 * gain:
            doubt = failures.INCONSISTENT.format(effect=step.effect)
        elif error > tolerance:
            doubt = failures.NOISY.format(error=error, count=self.num_samples, tolerance=tolerance)
        return evidence, max(needed, count / 2 if doubt else 0), doubt

    def _call(self, starts: Walker, moves: int) -> Walker:
        """Replay from ``starts``, and charge it to the budget."""
        if self.steps >= self.max_steps:
            raise _Stop(self._exhausted(self.report.failure))
        self.steps += moves * max(1.0, len(starts.position) / max(2048, self.num_samples))
        walkers = self.ensemble.walk(starts, moves)
        if np.median(np.abs(walkers.position).max(1)) > 1e15:
            raise _Stop(failures.IMPROPER)
        return walkers

    def _exhausted(self, failure: str | None) -> str:
        return failures.EXHAUSTED.format(failure=failure, max_steps=self.max_steps)

    def _record(self, proposal: Proposal, share: float) -> None:
        assert self.interaction is not None
        self.history["field step"].append(self.steps)
        self.history["strength"].append(self.interaction.strength)
        self.history["field change"].append(share * proposal.size)

    def _note(self, **findings: Any) -> None:
        self.report = dataclasses.replace(self.report, **findings)
