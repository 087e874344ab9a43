"""How much of an energy is rounding error, as in a sum of huge terms that nearly cancel."""

import numpy as np

from ..core.solution import Cause, Finding
from . import checks
from .state import Context, State

_POINTS = 5  # along each line: their fourth difference is nothing but noise (Moré and Wild, 2011)
_NOISE_GAIN = 70**0.5  # of that difference
_FALL = 0.15  # in energy from one point to the next, or less where the slope is gentle
_MEDIAN_SD = 0.6745  # the median size of a standard normal variate


def rounding_noise(state: State, context: Context) -> Finding | None:
    """Test the energy along short lines downhill from particles of the cloud."""
    metric = state.tuning.metric
    cloud = state.cloud.resampled(context.rng, max(state.target.block() // _POINTS, 16))
    forces = metric.force(cloud.gradient.astype(float))
    sizes = np.linalg.norm(forces, axis=1, keepdims=True)
    strides = metric.velocity(
        _FALL * forces / (sizes * np.maximum(sizes, 1) + np.finfo(float).tiny)
    )
    points = cloud.position - np.arange(_POINTS)[:, None, None] * strides
    points = points.reshape(-1, points.shape[2]).astype(state.target.dtype)
    energies = state.energies(points, context).energy.astype(float).reshape(_POINTS, -1)
    noise = np.abs(np.diff(energies, _POINTS - 1, axis=0)[0]) / _NOISE_GAIN / _MEDIAN_SD
    # Steps that are coarser than the whole line leave it flat, whatever its slope.
    coarse = (np.ptp(energies, axis=0) == 0) & (sizes[:, 0] > 0)
    last_digit = np.spacing(np.abs(energies[0]).astype(state.target.dtype))
    noise = np.where(
        coarse, np.maximum(last_digit, _POINTS * _FALL * np.minimum(sizes[:, 0], 1)), noise
    )
    typical = float(np.median(np.nan_to_num(noise, nan=0.0, posinf=0.0)))
    return Finding(Cause.ROUNDING, typical, checks.NOISE) if typical > checks.NOISE else None
