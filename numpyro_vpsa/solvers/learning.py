"""Learn the params: Newton steps on the free energy, between which the law settles again."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..core.cloud import log_mean_exp
from ..core.field import Field
from ..core.solution import Cause, Finding
from . import checks, loop, tempered
from .loop import Leg, Stages
from .profile import corrected, profile, resloped, slope_error, slopes
from .refine import grown, refine
from .state import Context, Profile, State
from .update import can_follow

_ROUGH = 0.5  # standard errors from the optimum, from where a large cloud is worth its cost
# The last step, in standard errors and in sd of its tilt. What it leaves is of second order.
_LAST_STEP, _LAST_TILT = 0.15, 0.15
_LEFT = 2.0  # times the tolerance may be left of it, which noise alone reaches one time in twenty
_CHANCE = 3.0  # errors of its own, within which a step is noise
_PATIENCE = 60  # steps; each at least changes the law as far as weights can follow
_BACKTRACK, _BACKTRACKS = 0.6, 40
_OVERSHOOT = 0.5  # of the slope along a step, which may have turned by its end
_MISPREDICTION = 0.5  # of the log means after a step, as a root mean square
_RUNAWAY = 2.0  # strides from a start that was already near any minimum
_FIRST_TILT = 1.5  # sd of the largest tilt that is even tried
_DISTANT = 0.2  # of a step; if the weights can follow no more, tempering afresh is quicker
_SAME_ERROR = 0.25  # the relative gap between two clouds' standard errors that confirms them
_FIRM_ERROR = 0.05  # and within which later clouds need not measure the curvature again
_FIRM = 3.0  # sd of tilt for each standard error; beyond it a step is long only by a flat stretch
# Times a curvature: the variance of a tilt that leaves even the largest cloud a quarter off in it.
_ABSORBED = 64.0
_FLATTEST = 1e-7  # of the largest scaled curvature, below which one is only rounding
_MARGIN = 1.3  # on the size of cloud that an error calls for


class _Newton(NamedTuple):
    """A step of the params, with its size and its noise in their standard errors."""

    step: np.ndarray
    size: float
    noise: float
    tilt: float  # in sd of the law
    covariance: np.ndarray
    convex: bool  # whether the free energy curves upwards in every direction
    worst: int  # the entry that is furthest from its optimum


def finishing(state: State) -> list[Leg]:
    """The legs that end the path of a cloud at full strength."""
    if not state.field.params.size:
        return [refine]
    if not state.target.layout.interacting:
        return [_learning([refine], final=True)]
    rough = [] if state.report.covariance else [_learning([loop.temper], final=False)]
    return [*rough, _learning([loop.temper, refine], final=True)]


def finish(state: State, context: Context) -> Stages:
    """Refine a cloud, and learn its params if it has any."""
    return _in_turn(finishing(state), state, context)


def _in_turn(legs: Sequence[Leg], state: State, context: Context) -> Stages:
    for number, leg in enumerate(legs, 1):
        finding = None
        for state, finding in leg(state, context):  # noqa: B020
            if finding or number == len(legs):
                yield state, finding
        if finding:
            return


def _learning(settle: Sequence[Leg], final: bool) -> Leg:
    def leg(state: State, context: Context) -> Stages:
        goal = checks.param_tolerance(context.num_samples) if final else _ROUGH
        # An interacting model's cloud arrives tempered.
        legs, origin = settle[state.target.layout.interacting :], state.field.params
        for _ in range(_PATIENCE):
            finding = None
            for state, finding in _in_turn(legs, state, context):  # noqa: B020
                if finding:
                    yield state, _runaway(state, origin) or finding
            if finding:
                return
            context.announce("learning the params")
            last, legs = state.profile, settle
            known = resloped(last, state) if last and last.firm else profile(state, context)
            newton = _newton(known, state.target.learning_rate)
            passes = 1 if known.firm else state.field.params.size
            state = state.charged(passes, state.cloud.size, context)
            near = newton.size < max(_LAST_STEP if final else _ROUGH, _CHANCE * newton.noise)
            gap = _error_gap(state, newton)
            if lost := _absorbed(state, known, newton):
                yield state, lost
                return
            confirmed = gap < _SAME_ERROR
            # Landmarks are chosen anew, and twins have noise of their own.
            lasting = not (state.target.layout.pairs or state.twins) and newton.size < _ROUGH
            state = state._replace(profile=known._replace(firm=lasting and gap < _FIRM_ERROR))
            state = state.noted(covariance=newton.covariance.tolist())
            if near and not final:
                yield _stepped(state, known, newton, context)[0] if newton.convex else state, None
                return
            # Narrow wells make even a negligible step a large tilt, so the last may be cut short.
            part = _LAST_TILT / max(newton.tilt, _LAST_TILT)
            if near and confirmed and max(newton.noise, (1 - part) * newton.size / _LEFT) < goal:
                yield _displaced(state, known, part * newton.step, context)[0], None
                return
            site = state.target.layout.params.owner(newton.worst)
            cause = Cause.UNLEARNT if newton.convex else Cause.FLAT_PROFILE
            yield state, Finding(cause, max(newton.size, newton.noise), goal, site)
            before, (state, share) = state, _stepped(state, known, newton, context)
            firm = newton.convex and newton.tilt < _FIRM * newton.size
            if context.restarts and firm and share < _DISTANT and not final:
                params = before.field.params + _within_strides(state, newton.step)
                yield (
                    state._replace(field=state.field._replace(params=params)),
                    Finding(Cause.DISTANT),
                )
                return
            growth = max(_MARGIN * (newton.noise / goal) ** 2, 1.0 if confirmed else _MARGIN**2)
            state = _renewed(state, growth if near else 1.0, context)

    return leg


def _error_gap(state: State, newton: _Newton) -> float:
    """How far the last cloud's standard errors are from these. A few particles can spoil them.

    The error of a param at its bound grows with every step, and is left out.
    """
    if not (newton.convex and state.report.covariance):
        return np.inf
    now, before = (np.sqrt(np.diag(c)) for c in (newton.covariance, state.report.covariance))
    bounded = np.minimum(now, before) > state.target.layout.strides
    return float(np.max(np.abs(np.log(now / before)), initial=0, where=~bounded))


def _absorbed(state: State, known: Profile, newton: _Newton) -> Finding | None:
    """Test that the units' own wells leave each param a curvature that a cloud can measure.

    The curvature is the information with the law held, less the variance of the tilt. Where the
    wells can move to undo a param, those two all but cancel, and their noise is what remains.
    """
    if not (state.wells and state.report.covariance):
        return None
    # It takes two clouds to tell that from a point of inflection.
    target, errors = state.target, np.diag(np.minimum(newton.covariance, state.report.covariance))
    ratios = np.diag(known.tilts) * errors * target.temperature / target.learning_rate
    ratios *= errors < target.layout.strides**2  # a param at its bound has no curvature to measure
    if ratios.max() < _ABSORBED:
        return None
    site = target.layout.params.owner(int(ratios.argmax()))
    return Finding(Cause.ABSORBED, ratios.max(), _ABSORBED, site)


def _runaway(state: State, origin: np.ndarray) -> Finding | None:
    """A law that cannot follow a param towards its bound shows that there is no minimum."""
    strides = np.abs(state.field.params - origin) / state.target.layout.strides
    site = state.target.layout.params.owner(int(strides.argmax()))
    return Finding(Cause.FLAT_PROFILE, site=site) if strides.max() > _RUNAWAY else None


def _newton(known: Profile, learning_rate: float) -> _Newton:
    """Negative curvature is reversed, and a saddle is left by a standard error."""
    curvature, slope = known.curvature / learning_rate, known.slope / learning_rate
    if not (np.isfinite(curvature).all() and np.isfinite(slope).all()):
        raise FloatingPointError
    scale = 1 / np.sqrt(np.abs(np.diag(curvature)) + np.finfo(np.float32).tiny)
    values, vectors = np.linalg.eigh(curvature * scale * scale[:, None])
    sizes = np.maximum(np.abs(values), _FLATTEST * np.abs(values).max() + np.finfo(np.float32).tiny)
    root = (scale[:, None] * vectors / np.sqrt(sizes)).T
    whitened, concave = -root @ slope, values < sizes
    whitened = np.where(concave, np.copysign(np.maximum(np.abs(whitened), 1), whitened), whitened)
    step, covariance = root.T @ whitened, root.T @ root
    return _Newton(
        step,
        float(np.linalg.norm(whitened) / len(step) ** 0.25),
        slope_error(known, root / learning_rate),
        float(np.sqrt(max(step @ known.tilts @ step, 0))),
        covariance,
        not concave.any(),
        int(np.argmax(step**2 / np.diag(covariance))),
    )


def _renewed(state: State, growth: float, context: Context) -> State:
    count = grown(state, growth * state.cloud.size, context)
    if not state.target.layout.interacting:
        return tempered.moved(state, count, context)[0]
    state, trial = tempered.renewed(state, count, context)
    return tempered.retune(state, trial) if trial else state


def _stepped(
    state: State, known: Profile, newton: _Newton, context: Context
) -> tuple[State, float]:
    """After as much of the step as the weights can follow and the profile bears out; and the
    share that the weights alone allowed."""
    share, before = _FIRST_TILT / max(newton.tilt, _FIRST_TILT), None
    step = _within_strides(state, share * newton.step)
    logs = state.cloud.log_weight - log_mean_exp(state.cloud.log_weight)
    for _ in range(_BACKTRACKS):
        try:
            after, tilts = _displaced(state, known, step, context)
            if can_follow(logs, tilts):
                before = before or _surveyed(state, known, newton)
                slope, means = _surveyed(after, known, newton)
                turned = slope - before[0] > (1 + _OVERSHOOT) * abs(known.slope @ newton.step)
                if not turned and np.sum((means - before[1]) ** 2) <= _MISPREDICTION**2 * len(
                    means
                ):
                    return tempered.refitted(after, context), share
        except loop.NOT_FINITE:
            pass
        step, share = step * _BACKTRACK, share * (_BACKTRACK if before is None else 1)
    raise FloatingPointError


def _within_strides(state: State, step: np.ndarray) -> np.ndarray:
    return step / max(1.0, np.max(np.abs(step) / state.target.layout.strides))


def _surveyed(state: State, known: Profile, newton: _Newton) -> tuple[float, np.ndarray]:
    """The slope along the step, and the log of the ratio by which each log mean is off."""
    target, cloud = state.target, state.cloud
    residual, slope, _ = slopes(
        target,
        state.field,
        cloud.position,
        cloud.weight / cloud.size,
        known.velocities,
        known.points,
    )
    ratios = np.log1p(residual[: len(target.is_log)][target.is_log])
    return float(corrected(known, residual, slope) @ newton.step), ratios


def _displaced(
    state: State, known: Profile, step: np.ndarray, context: Context
) -> tuple[State, np.ndarray]:
    """With the params, the field and the cloud moved together; and each particle's tilt."""
    motion, optima, scouts = known.velocities.flow(step), state.optima, state.scouts
    after, tilts = tempered.reweighted(state, _predicted(state, known, step), motion, context)
    optima = optima._replace(
        means=motion(optima.means), factors=motion.linear(optima.factors.mT).mT
    )
    if scouts.size:
        scouts = after.energies(motion(scouts.position), context).weighted()
    resolution = state.resolution._replace(basis=None)  # it was fitted to the old pair energy
    return after._replace(optima=optima, scouts=scouts, resolution=resolution), tilts


def _predicted(state: State, known: Profile, step: np.ndarray) -> Field:
    """The field that the linear response expects. A log mean responds on its own scale."""
    field, is_log = state.field, state.target.is_log
    mean, dual = step @ known.changes.mean, step @ known.changes.dual
    changed = {
        "mean": field.mean + ~is_log * mean,
        "offset": field.offset + is_log * mean,
        "dual": field.dual + dual + is_log * field.dual * mean,
        "params": field.params + step,
    }
    if state.target.layout.pairs:
        changed["weights"] = known.field.weights + np.tensordot(step, known.changes.weights, 1)
        field = field._replace(
            landmarks=known.field.landmarks, widths=known.field.widths, chunks=known.field.chunks
        )
    return field._replace(**{k: np.asarray(v, state.target.dtype) for k, v in changed.items()})
