"""Judge independent clouds together, by their laws and their free energies."""

from typing import NamedTuple

import numpy as np

from ..core.solution import Cause, Finding
from . import checks
from .state import State

# The least clouds where only their gaps show the error. Wells show it in many probes at once,
# and a simulation in few.
_CLOUDS_IN_WELLS, _SIMULATED_CLOUDS = 2, 4


class Verdict(NamedTuple):
    """What the gaps between clouds show."""

    error: float = 0.0  # that each has, in sd, and cannot measure by itself
    failure: Finding | None = None
    remark: Finding | None = None


def clouds_needed(state: State) -> int:
    """How many independent clouds it takes to measure this one's error."""
    if state.target.layout.interacting and state.target.simulated:
        return _SIMULATED_CLOUDS
    return _CLOUDS_IN_WELLS if state.in_wells else 1


def judge(states: list[State], tolerance: float, rng: np.random.Generator) -> Verdict:
    """Compare clouds that have each passed their own checks."""
    target = states[0].target
    gaps = checks.gaps([state.cloud for state in states], tolerance, target.layout, rng)
    if len(states) == 1 or max(map(clouds_needed, states)) == 1:
        return Verdict(failure=gaps.finding)
    if gaps.error > checks.SHARED_ERROR:
        cause = Cause.SIMULATION if target.simulated else Cause.DISAGREEMENT
        site = gaps.finding.site if gaps.finding else None
        return Verdict(gaps.error, Finding(cause, gaps.error, checks.SHARED_ERROR, site))
    # A simulation moves the free energy by far more than it moves the law.
    spread = np.std([state.report.free_energy for state in states], ddof=1) / target.temperature
    if spread > checks.FREE_ENERGIES and not target.simulated:
        return Verdict(gaps.error, Finding(Cause.FREE_ENERGIES, spread, checks.FREE_ENERGIES))
    if gaps.error > checks.NOTICEABLE * tolerance:
        return Verdict(gaps.error, remark=Finding(Cause.SHARED_ERROR, gaps.error, tolerance))
    return Verdict(gaps.error)
