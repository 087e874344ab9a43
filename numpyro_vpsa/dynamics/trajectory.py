"""How far a move goes, judged from particles that have just made it."""

import numpy as np
from scipy.special import ndtri

from .hmc import Tuning, Walker
from .metric import fit_metric, leading_axes

MAX_LEAPFROGS = 128
_JUMPS_MIX, _JUMPS_CROSS = 0.08, 2e-3  # acceptance rates above which jumps do that much


def retuned(tuning: Tuning, walkers: Walker, moves: int, step_limit: float, reach: int) -> Tuning:
    """New settings, without a mixture. ``reach`` is the most leapfrogs while jumps succeed."""
    metric = fit_metric(walkers.position, walkers.gradient)
    # The energy error is near normal, with a standard deviation that grows as the step squared.
    rejection = np.clip(1 - walkers.accepted.mean() / moves, 1e-3, 0.999)
    success = walkers.jumped.mean() / (moves * max(tuning.jumps, 1))
    # Without jumps to free them, particles in the steepest places need more of a margin.
    wanted = 0.2 if success > _JUMPS_MIX else 0.07
    errors = ndtri((1 + np.array([wanted, rejection])) / 2)
    step_size = tuning.step_size * np.clip(np.sqrt(errors[0] / errors[1]), 0.25, 2.0)
    step_size = min(step_size, step_limit)
    # The widest direction is found in one half and measured in the other.
    first, second = np.array_split(metric.whiten(walkers.position[:2048]), 2)
    typical = max(np.mean(second**2), 1.0)
    widest = max(np.mean((second @ leading_axes(first, 1)) ** 2), typical)
    # Under this metric a direction's curvature equals its variance. A step h turns the typical
    # one by 2 atan(h √c / 2), and a trajectory should last a quarter period of the widest.
    frequency = np.sqrt(typical)
    angle = np.pi / 2 * np.sqrt(widest) * frequency
    turn = 2 * np.arctan(min(step_size * frequency / 2, 1.0))
    # Where jumps succeed they mix faster than long trajectories, so those can stay short.
    longest = min(reach if success > _JUMPS_MIX else MAX_LEAPFROGS, 2 * tuning.leapfrogs)
    leapfrogs = int(np.clip(np.ceil(angle / turn - 0.35), 1, longest))
    # Even rare jumps are worth a share of the work, since only they cross barriers.
    most = max(6 if success > _JUMPS_MIX else 1, leapfrogs // 2)
    jumps = int(np.clip(1.5 / success, 1, most)) if success > _JUMPS_CROSS else min(tuning.jumps, 1)
    step_size = min(1.1 * step_size, 2 * np.tan(min(angle / leapfrogs, np.pi / 2) / 2) / frequency)
    return Tuning.of(metric, None, step_size, leapfrogs=leapfrogs, jumps=jumps, curvature=typical)
