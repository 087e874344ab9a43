"""The default ``update``: a damped Newton step of the field, and what it reveals."""

import dataclasses
from typing import NamedTuple

import numpy as np

from .. import checks
from . import landmarks, testimony
from .ensemble import Ensemble
from .hmc import Walker
from .newton import MAX_RANK, Controls, Newton
from .testimony import GROUPS, Testimony

TRUST_RADIUS = 0.7  # standard deviation of the largest tilt that resampling follows well


class Proposal(NamedTuple):
    """A full Newton step. Sizes are in standard deviations of the law."""

    testimony: Testimony
    step: np.ndarray
    tilt: np.ndarray  # at each witness in the pool
    shift: np.ndarray  # the translation of the law that explains most of the tilt
    bend: np.ndarray  # the rest of the tilt
    size: float  # of the tilt
    noise: float  # the part of that size which the witnesses' noise explains
    effect: float  # the largest change that it makes to the mean of a probe
    error: float  # the largest standard error of such a change
    stability: float
    resolved: bool  # whether the rank and the landmarks sufficed


class Interaction:
    """Keeps an ensemble's field consistent with its witnesses."""

    def __init__(self, ensemble: Ensemble) -> None:
        self.ensemble = ensemble
        ensemble.energy = dataclasses.replace(ensemble.energy, assume_symmetric=True)
        ensemble.field = landmarks.empty(ensemble.energy)
        self.counts = landmarks.first_counts(ensemble.energy.dimension)
        self.strength, self.rank, self.smooth = 1.0, 32, True
        self.last_size = 0.0

    @property
    def least_witnesses(self) -> int:
        """How many a step needs, to see every direction with strong feedback."""
        energy = self.ensemble.energy
        for_pairs = self.counts.witnesses if energy.layout.pairs else 0
        return max(self.ensemble.size, 4 * self.rank, for_pairs)

    def reset_means(self, points: np.ndarray) -> None:
        ensemble = self.ensemble
        ensemble.field = testimony.with_means_of(
            ensemble.energy, ensemble.field, points, ensemble.block
        )

    def weaken(self, witnesses: Walker) -> None:
        """Set the strength so low that the interaction barely disturbs these witnesses."""
        ensemble = self.ensemble
        self.reset_means(witnesses.position)
        if not testimony.is_valid(ensemble.energy, ensemble.field, witnesses.position):
            raise ensemble.problem.no_finite_start(witnesses.position, ensemble.field)
        said = self._hear(witnesses, 1)
        force = (said.responses @ said.direct(said.residuals.T)[said.columns]).mean(1).std()
        self.strength = 0.5 / max(float(force), 0.5)

    def propose(self, witnesses: Walker, pool_size: int, tolerance: float) -> Proposal:
        """Hear the witnesses once. At least ``pool_size`` of them shape the Jacobian."""
        ensemble, count = self.ensemble, len(witnesses.position)
        stride = max(1, count // pool_size)
        said = self._hear(witnesses, stride)
        if not (np.isfinite(said.residuals).all() and np.isfinite(said.responses).all()):
            raise FloatingPointError
        controls = self._controls(witnesses, stride)
        if controls is not None:
            slopes = controls.regression @ said.statistics
            said.residuals[:, said.rows] -= _by_group(controls.values) @ slopes
        newton = Newton(
            said.statistics,
            said.responses,
            rows=said.rows,
            columns=said.columns,
            size=len(said.theta),
            direct=said.direct,
            controls=controls,
            rank=min(self.rank, len(said.statistics) // 4),
            rng=ensemble.rng,
        )
        self.rank = newton.rank if newton.complete else min(2 * newton.rank, MAX_RANK)
        resolved = newton.complete or newton.rank == MAX_RANK
        if said.remainder > self.counts.tolerance(tolerance):
            resolved = False
            if said.basis is not None and len(said.basis.averaged) == self.counts.averaged:
                self.counts = self.counts.grown()
        # Each group of witnesses gives a step of its own. Their spread is the step's error.
        steps = newton.solve(said.residuals.T)
        tilts = newton.tilt(steps)
        tests = checks.standardised(checks.probes(witnesses.position[::stride])[0])
        effects = tests.T @ tilts / len(tilts)
        tilt = tilts.mean(1)
        shift, bend = controls.translation(tilt) if controls else (np.zeros(ensemble.energy.dimension), tilt)
        return Proposal(
            testimony=said,
            step=steps.mean(1),
            tilt=tilt,
            shift=ensemble.tuning.metric.velocity(shift),
            bend=bend,
            size=float(tilt.std()),
            noise=float(np.sqrt(tilts.var(1, ddof=1).mean() / GROUPS)),
            effect=float(np.abs(effects.mean(1)).max()),
            error=float(effects.std(1, ddof=1).max() / np.sqrt(GROUPS)),
            stability=newton.stability,
            resolved=resolved,
        )

    def apply(self, proposal: Proposal, gain: float) -> float:
        """Take up to ``gain`` of the step, reweight the cloud to match, and return the share."""
        ensemble, said = self.ensemble, proposal.testimony
        tilt, shift, most = proposal.tilt, 0 * proposal.shift, np.inf
        if proposal.size > TRUST_RADIUS and proposal.bend.std() < 0.1 * proposal.size:
            # The law merely moves, so the cloud can be carried much further than reweighted.
            tilt, shift, most = proposal.bend, proposal.shift, 2 * self.last_size + TRUST_RADIUS
        reach = max(tilt.std(), np.abs(tilt).max() / 4, 1e-30)
        share = min(gain, TRUST_RADIUS / reach, most / max(proposal.size, 1e-30))
        for _ in range(20):
            field = said.field_after(share * proposal.step)
            if testimony.is_valid(ensemble.energy, field, said.x):
                ensemble.field = field
                points = said.x[:: said.stride] + (share * shift).astype(said.x.dtype)
                ensemble.resample(points, share * tilt)
                self.last_size = share * proposal.size
                return share
            share /= 2
        raise FloatingPointError

    def doubt_smoothness(self, witnesses: Walker) -> None:
        """Stop using control variates if the mean score of settled witnesses is not zero.

        That happens where the density has a wall or a step.
        """
        groups = _by_group(witnesses.gradient)
        scores = np.abs(groups.mean(0)) * np.sqrt(GROUPS)
        self.smooth &= bool((scores <= 5.5 * groups.std(0)).all())

    def _hear(self, witnesses: Walker, stride: int) -> Testimony:
        ensemble, basis = self.ensemble, None
        if ensemble.energy.layout.pairs:
            basis = landmarks.Basis(
                ensemble.energy,
                ensemble.field,
                self.counts,
                earlier=ensemble.cloud,
                metric=ensemble.tuning.metric,
                rng=ensemble.rng,
            )
            if basis.asymmetric:
                ensemble.energy = dataclasses.replace(ensemble.energy, assume_symmetric=False)
                return self._hear(witnesses, stride)
        return Testimony(
            ensemble.energy,
            ensemble.field,
            self.strength,
            witnesses.position,
            stride=stride,
            block=ensemble.block,
            basis=basis,
        )

    def _controls(self, witnesses: Walker, stride: int) -> Controls | None:
        if (
            not self.smooth
            or len(witnesses.position) // stride < 3 * self.ensemble.energy.dimension
        ):
            return None
        metric = self.ensemble.tuning.metric
        pool = slice(None, None, stride)
        return Controls(metric.whiten(witnesses.position), metric.force(witnesses.gradient), pool)


def _by_group(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(GROUPS, -1, rows.shape[1]).mean(1, dtype=float)
