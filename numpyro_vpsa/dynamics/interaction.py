"""The default ``update``: a damped Newton step of the field, and what it reveals."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..engine import new_stream
from . import landmarks, testimony
from .ensemble import Ensemble
from .hmc import Walker
from .newton import MAX_RANK, Controls, Newton
from .testimony import Testimony
from .witnesses import GROUPS, Witnesses

TRUST_RADIUS = 0.7  # standard deviation of the largest tilt that resampling follows well
_PEAK = 2.0  # the most that a step may add to a witness's log weight, above the average
_HEADROOM = 7.0  # how far a log feature may at first rise above its mean
_WEIGHTED_LIMIT = 4  # dimensions in which jump proposals make good witnesses
_COLLAPSE = 0.03  # efficiency below which their weights say too little


class Proposal(NamedTuple):
    """A full Newton step. Sizes are in standard deviations of the law."""

    testimony: Testimony
    step: np.ndarray
    tilt: np.ndarray  # at each witness in the pool
    shift: np.ndarray  # the translation of the law that explains most of the tilt
    bend: np.ndarray  # the rest of the tilt
    leverage: np.ndarray | None  # each weighted one's say in the stiff directions
    size: float  # of the tilt
    noise: float  # the part of that size which the witnesses' noise explains
    effect: float  # the largest change that it makes to the mean of a probe
    error: float  # the largest standard error of such a change
    stability: float
    resolved: bool  # whether the rank and the landmarks sufficed

    @property
    def steady_gain(self) -> float:
        """The largest share of the step whose noise leaves the law about where it was."""
        return min(1.0, TRUST_RADIUS / 2 / max(self.noise, 1e-30))


class Interaction:
    """Keeps an ensemble's field consistent with its witnesses.

    In a few dimensions the witnesses are the virtual particles' jump proposals, with their
    importance weights. Those cost one evaluation each, never lag behind the field, and see
    a well that a step would dig before any particle has fallen into it.
    """

    def __init__(self, ensemble: Ensemble) -> None:
        self.ensemble = ensemble
        ensemble.energy = dataclasses.replace(ensemble.energy, assume_symmetric=True)
        # A simulated score keeps one ξ for the whole chain, so that its moves stay exact.
        ensemble.field = landmarks.empty(ensemble.energy)._replace(
            batch_key=new_stream(ensemble.rng)
        )
        self.counts = landmarks.first_counts(ensemble.energy.dimension)
        self.strength, self.rank, self.smooth = 1.0, 32, True
        self.weighted, self.collapses = ensemble.energy.dimension <= _WEIGHTED_LIMIT, 0
        self.controlled = True  # whether control variates helped at the last step
        self.last: tuple[Proposal, float] | None = None

    @property
    def least_witnesses(self) -> int:
        """How many a step needs, to see every direction with strong feedback."""
        for_pairs = self.counts.witnesses if self.ensemble.energy.layout.pairs else 0
        return max(self.ensemble.size, 4 * self.rank, for_pairs)

    def reset_means(self, points: np.ndarray) -> None:
        """Set the means to those of the points."""
        ensemble = self.ensemble
        ensemble.field = testimony.with_means_of(
            ensemble.energy, ensemble.field, points, ensemble.block
        )

    def weaken(self, walkers: Walker) -> None:
        """Set the strength so low that the interaction barely disturbs these particles."""
        ensemble = self.ensemble
        self.reset_means(walkers.position)
        if not testimony.is_valid(ensemble.energy, ensemble.field, walkers.position):
            raise ensemble.problem.no_finite_start(walkers.position, ensemble.field)
        if ensemble.energy.layout.log_means:
            self._anchor_outliers()
        said = self._hear(Witnesses(walkers.position, walkers.gradient))
        force = said.tilt(said.direct(said.residuals.T)).mean(1).std()
        self.strength = 0.5 / max(float(force), 0.5)

    def summon(self, walkers: Walker, count: int) -> Witnesses | None:
        """The next witnesses: ``count`` proposals, or else the particles that just moved.

        If the proposals' weights collapse, the last step dug a well that the mixture did
        not know. Most of that step is undone, the well is noted, and there are none.
        """
        if not self.weighted:
            return Witnesses(walkers.position, walkers.gradient)
        witnesses = self.ensemble.propose(count)
        if witnesses.efficiency >= _COLLAPSE:
            self.collapses = 0
            return witnesses
        self.collapses += 1
        self.weighted = self.collapses < 10
        if self.last is not None and self.collapses <= 4:
            self.apply(self.last[0], self.last[1] / 3)
        self.ensemble.remember(witnesses.position, np.sqrt(witnesses.weight))
        return None

    def propose(self, witnesses: Witnesses, tolerance: float) -> Proposal:
        """Hear the witnesses once."""
        ensemble, said = self.ensemble, self._hear(witnesses)
        if not (np.isfinite(said.residuals).all() and np.isfinite(said.responses.sum())):
            raise FloatingPointError
        controls = None
        promising = (
            self.controlled or self.strength == 1 or (self.last and self.last[0].stability < 0.7)
        )
        if self.smooth and promising and len(said.statistics) >= 3 * ensemble.energy.dimension:
            controls = Controls(witnesses, ensemble.tuning.metric)
        newton = Newton(said, controls, min(self.rank, len(said.statistics) // 4), ensemble.rng)
        self.rank = newton.rank if newton.complete else min(2 * newton.rank, MAX_RANK)
        rough = said.remainder > self.counts.tolerance(tolerance)
        if rough and said.basis is not None and len(said.basis.averaged) == self.counts.averaged:
            self.counts = self.counts.grown()
        self.controlled, steps, tilt, scatter = _quietest(newton, said, controls)
        probes = witnesses.centred(
            checks.probes(witnesses.position[witnesses.pool], ensemble.cloud)[0]
        )
        weighted = probes.T * witnesses.pool_weight / len(probes)
        weighted /= np.sqrt(np.sum(weighted * probes.T, 1, keepdims=True)) + 1e-6
        shift, bend = (
            controls.translation(tilt) if controls else (np.zeros(ensemble.energy.dimension), tilt)
        )
        said.release()
        return Proposal(
            testimony=said,
            step=steps.mean(1),
            tilt=tilt,
            shift=ensemble.tuning.metric.velocity(shift),
            bend=bend,
            leverage=newton.leverage() if witnesses.weighted else None,
            size=witnesses.spread(tilt),
            noise=witnesses.spread(scatter),
            effect=float(np.abs(weighted @ tilt).max()),
            error=float(np.sqrt(np.mean((weighted @ scatter) ** 2, 1).max())),
            stability=newton.stability,
            resolved=(newton.complete or newton.rank == MAX_RANK) and not rough,
        )

    def apply(self, proposal: Proposal, gain: float) -> float:
        """Take up to ``gain`` of the step, reweight the cloud to match, and return the share."""
        ensemble, said, witnesses = self.ensemble, proposal.testimony, proposal.testimony.witnesses
        tilt, shift, most = proposal.tilt, 0 * proposal.shift, np.inf
        if proposal.size > TRUST_RADIUS and witnesses.spread(proposal.bend) < 0.1 * proposal.size:
            # The law merely moves, so the cloud can be carried much further than reweighted.
            before = self.last[1] * self.last[0].size if self.last else 0.0
            tilt, shift, most = proposal.bend, proposal.shift, 2 * before + TRUST_RADIUS
        logs = witnesses.log_weight[witnesses.pool]
        excess = max(
            witnesses.spread(tilt) / TRUST_RADIUS, np.max(-tilt / (_PEAK - np.minimum(logs, 0)))
        )
        share = gain / max(1.0, gain * excess, gain * proposal.size / most)
        for _ in range(20):
            field = said.field_after(share * proposal.step)
            if testimony.is_valid(ensemble.energy, field, ensemble.cloud):
                break
            share /= 2
        else:
            raise FloatingPointError
        points = witnesses.position[witnesses.pool] + (share * shift).astype(ensemble.energy.dtype)
        logs = logs - share * tilt
        weights = np.exp(logs - logs.max())
        ensemble.field, ensemble.cloud = field, ensemble.resample(points, weights, len(points))
        if proposal.leverage is not None:
            ensemble.remember(points, proposal.leverage * np.exp(np.minimum(-share * tilt, 30)))
        self.last = (proposal, share)
        return share

    def doubt_smoothness(self, witnesses: Witnesses) -> None:
        """Stop using control variates if the mean score of settled witnesses is not zero.

        That happens where the density has a wall or a step.
        """
        groups = witnesses.by_group(witnesses.gradient)
        self.smooth &= bool((np.abs(groups.mean(0)) * np.sqrt(GROUPS) <= 5.5 * groups.std(0)).all())

    def _anchor_outliers(self) -> None:
        """Find log means whose feature peaks far above what the cloud has seen of it.

        An outlier's likelihood does. Its well is made shallow to begin with, and its peak
        becomes an anchor, so that proposals watch the well as it deepens.
        """
        ensemble, field = self.ensemble, self.ensemble.field
        scouts = ensemble.walk(Walker.at(ensemble.problem.starting_points(ensemble.rng, 4096)), 0)
        heights, places = testimony.peaks(ensemble, scouts)
        far = ensemble.energy.is_log & (heights > field.offset + _HEADROOM)
        ensemble.field = field._replace(offset=np.where(far, heights - _HEADROOM, field.offset))
        ensemble.anchors = scouts.position[np.unique(places[far])]

    def _hear(self, witnesses: Witnesses) -> Testimony:
        ensemble, basis = self.ensemble, None
        if ensemble.energy.layout.pairs:
            basis = landmarks.Basis(
                ensemble.energy,
                ensemble.field,
                self.counts,
                ensemble.cloud,
                ensemble.tuning.metric,
                ensemble.rng,
            )
            if basis.asymmetric:
                ensemble.energy = dataclasses.replace(ensemble.energy, assume_symmetric=False)
                return self._hear(witnesses)
        return Testimony(ensemble, self.strength, witnesses, basis)


def _quietest(newton: Newton, said: Testimony, controls: Controls | None) -> tuple[Any, ...]:
    """Whether controls helped; each group's step; their mean's tilt; replicates of its error."""
    options = [said.residuals]
    if controls is not None:
        options.append(said.residuals.copy())
        options[1][:, said.rows] -= controls.explain(said.statistics)
    results = []
    for steps in np.hsplit(newton.solve(np.vstack(options).T), len(options)):
        tilts = said.tilt(steps)
        tilt = tilts.mean(1)
        results.append((steps, tilt, (tilts - tilt[:, None]) / np.sqrt(GROUPS - 1)))
    # Controls that explain little only react to the cloud's lag, and set the field oscillating.
    plain, controlled = (said.witnesses.spread(results[i][2]) for i in (0, -1))
    helped = controlled < 0.7 * plain
    return helped, *results[helped]
