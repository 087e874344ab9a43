"""Refit a log score to other counts of its units, on the particles that a fit already has.

``simplex`` gives the law on those particles, where a unit's rate is its count times the learning
rate. The params take quasi-Newton steps from the fit's own curvature.
"""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import logsumexp, softmax

from ..core import empirical, replay
from ..core.arrays import Array
from ..core.cloud import resample
from ..core.field import Field
from ..core.program import jit_quickly
from ..core.target import Target
from ..moves.metric import fit_metric
from . import transport
from .profile import slopes
from .response import feed_forward
from .simplex import TINY, Law, optimal_law
from .state import Points
from .transport import Velocities
from .wells import climb

_PARTICLES = 2**11  # that are kept of a cloud
_FLOATS_EACH, _MOST_FLOATS = 2**23, 2**25  # in all the likelihoods: for each coordinate, and in all
_MOST_UNITS = 256  # those with the deepest wells get draws of their own
_WIDTHS = np.array([0.5, 1.0, 2.0])  # of those draws, over that of the unit's own posterior
_FIRST_WIDTHS = np.array([0.1, 0.5, 1.0])  # before a fit, no cloud holds the narrow wells
_BRIDGE_STEPS = 30  # of the fixed point that gives the cloud's normaliser
_CALIBRATION = 0.5, 2.0  # the range of the factor on a weight that cancels a motion's noise
_PARAM_STEPS, _NEAR, _STRIDE = 12, 0.1, 1.5  # the last two in standard errors


class Refit(NamedTuple):
    """A weighted cloud, and what the units' log means and the params are for it."""

    points: np.ndarray
    weights: np.ndarray  # of sum one
    field: Field
    log_means: np.ndarray
    effective: np.ndarray  # particles behind each of those
    settled: bool


class _Terms(NamedTuple):
    points: np.ndarray
    log_base: np.ndarray  # (N,)
    likelihoods: np.ndarray  # (N, M), over their peaks
    peaks: np.ndarray  # (M,)


class Reweighing(NamedTuple):
    """One chain's cloud, made ready for it."""

    target: Target
    field: Field
    rates: np.ndarray
    log_volumes: np.ndarray  # the share of space that each particle stands for
    terms: _Terms
    weights: np.ndarray
    velocities: Velocities
    slope: np.ndarray  # at the fit, which is the cloud's own noise
    covariance: np.ndarray

    @staticmethod
    def of(
        target: Target,
        field: Field,
        population: tuple[np.ndarray, np.ndarray],
        covariance: np.ndarray,
        rng: np.random.Generator,
    ) -> "Reweighing":
        target = dataclasses.replace(target, warp=None)
        rates = -field.dual.astype(float) * field.mean
        x, energies, gradients, log_volumes = _cover(target, field, rates, population, _WIDTHS, rng)
        weights = softmax(log_volumes - energies)
        velocities = Velocities.none(field.params.size, target.dimension, target.dtype)
        if field.params.size:
            own = slopes(target, field, x, weights, velocities, Points.none(target))[2]
            velocities, calibrated = transport.fitted(x, gradients, weights, own)
            ratios = np.divide(calibrated, weights, np.ones(len(x)), where=weights > 0)
            log_volumes = log_volumes + np.log(np.clip(ratios, *_CALIBRATION))
        terms = _terms(target, field, x, log_volumes)
        weights = _law(terms, rates, weights, target.temperature)[0]
        ready = Reweighing(
            target,
            field,
            rates,
            log_volumes,
            terms,
            weights,
            velocities,
            np.zeros(field.params.size),
            covariance,
        )
        return ready._replace(
            slope=ready._slope(terms, weights, ready._field(terms, weights, rates, field.params))
        )

    @staticmethod
    def before_fit(
        target: Target,
        field: Field,
        population: tuple[np.ndarray, np.ndarray],
        rng: np.random.Generator,
    ) -> "Reweighing":
        """From a cloud of the base law, whose field has no dual yet."""
        target, size = dataclasses.replace(target, warp=None), field.params.size
        duals = feed_forward(target, field, 1.0, population[0]).statistic[field.mean.size :]
        rates = -duals.astype(float) * field.mean
        x, _, _, log_volumes = _cover(target, field, rates, population, _FIRST_WIDTHS, rng)
        terms = _terms(target, field, x, log_volumes)
        velocities = Velocities.none(size, target.dimension, target.dtype)
        # Half of the weight starts with the units' posteriors, so that none is out of reach.
        base = softmax(terms.log_base)
        posteriors = base * (terms.likelihoods @ (1 / (base @ terms.likelihoods + TINY)))
        rest = (base + posteriors / len(rates)) / 2, velocities, np.zeros(size), np.eye(size)
        return Reweighing(target, field, rates, log_volumes, terms, *rest)

    def profile(self, params: np.ndarray) -> tuple[float, np.ndarray, "Reweighing"]:
        """The free energy over the learning rate and its slope; and this, with those weights."""
        level, terms, weights = self._level(params - self.field.params, self.weights)
        slope = self._slope(terms, weights, self._field(terms, weights, self.rates, params))
        return (
            level,
            (slope - self.slope) / self.target.learning_rate,
            self._replace(weights=weights),
        )

    def refit(self, counts: np.ndarray) -> Refit:
        """The optimum when each mean's unit counts so many times."""
        rates, terms, weights = self.rates * counts, self.terms, self.weights
        inverse, precision = (
            self.covariance / self.target.learning_rate,
            np.linalg.inv(self.covariance),
        )
        params, last = self.field.params.astype(float), None
        for turn in range(_PARAM_STEPS):
            weights, settled, _ = _law(terms, rates, weights, self.target.temperature)
            field = self._field(terms, weights, rates, params)
            slope = self._slope(terms, weights, field) - self.slope
            if last is not None and (bend := last[0] @ (change := slope - last[1])) > 0:
                keep = np.eye(len(slope)) - np.outer(last[0], change) / bend
                inverse = keep @ inverse @ keep.T + np.outer(last[0], last[0]) / bend
            step, first = -inverse @ slope, slope if last is None else last[2]
            size = np.sqrt(step @ precision @ step)
            if size < _NEAR or turn == _PARAM_STEPS - 1:
                break
            last = step * min(1, _STRIDE / size), slope, first
            params = params + last[0]
            terms = self._terms(params - self.field.params)
        shares = weights[:, None] * terms.likelihoods
        means = shares.sum(0) + TINY
        # The slope from a unit's absence is its own score, which gives the last step's effect.
        log_means = terms.peaks + np.log(means) + first @ step / self.target.learning_rate
        field = field._replace(params=(params + step * (size < _NEAR)).astype(self.target.dtype))
        effective = 1 / np.maximum(np.sum((shares / means) ** 2, 0), TINY)
        return Refit(
            terms.points, weights, field, log_means, effective, bool(settled and size < _STRIDE / 2)
        )

    def rises(self, steps: np.ndarray) -> Iterator[float]:
        """How far the free energy over the learning rate rises at each step of the params."""
        origin, _, weights = self._level(0 * steps[0], self.weights)
        for step in steps:
            level, _, weights = self._level(step, weights)
            yield level - origin

    def _level(self, step: np.ndarray, near: np.ndarray) -> tuple[float, _Terms, np.ndarray]:
        target, terms = self.target, self._terms(step) if step.any() else self.terms
        weights, _, value = _law(terms, self.rates, near, target.temperature)
        params = (self.field.params + step).astype(target.dtype)
        value += float(_loss(target, target.empty_field()._replace(params=params)))
        value -= self.rates @ terms.peaks + self.slope @ step
        return value / target.learning_rate, terms, weights

    def _terms(self, step: np.ndarray) -> _Terms:
        motion, params = (
            self.velocities.flow(step),
            (self.field.params + step).astype(self.target.dtype),
        )
        at = self.field._replace(params=params)
        return _terms(
            self.target, at, motion(self.terms.points), self.log_volumes + motion.log_volume
        )

    def _field(
        self, terms: _Terms, weights: np.ndarray, rates: np.ndarray, params: np.ndarray
    ) -> Field:
        offset = terms.peaks + np.log(weights @ terms.likelihoods + TINY)
        changed = {"dual": -rates, "offset": offset, "params": params}
        return self.field._replace(**{k: v.astype(self.target.dtype) for k, v in changed.items()})

    def _slope(self, terms: _Terms, weights: np.ndarray, field: Field) -> np.ndarray:
        if not field.params.size:
            return np.zeros(0)
        return slopes(
            self.target, field, terms.points, weights, self.velocities, Points.none(self.target)
        )[1]


def _cover(
    target: Target,
    field: Field,
    rates: np.ndarray,
    population: tuple[np.ndarray, np.ndarray],
    widths: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, ...]:
    """Particles, their energies and gradients, and the log of the volume that each stands for.

    With other counts, wells open where a unit alone would put them, and the fit may have no
    particle there. So the cloud is joined by draws near those places, as one importance sample.
    """
    room = min(_FLOATS_EACH * target.dimension, _MOST_FLOATS)
    count = min(_PARTICLES, room // (2 * field.mean.size))
    x, size = population[0][resample(rng, population[1], count)], target.dimension
    bare, evaluate = field._replace(dual=0 * field.dual), partial(empirical.energies, target, field)
    terms = _terms(target, field, x, np.zeros(count))
    metric = fit_metric(x, replay.join(replay.over_particles(evaluate, x, target.block()))[1])
    depths = rates * np.exp(terms.peaks - field.offset)
    units = np.argsort(-depths)[:_MOST_UNITS]
    wells = climb(
        target, bare, metric, x[terms.likelihoods[:, units].argmax(0)], units, np.ones(len(units))
    )
    means = np.repeat(wells.means, len(widths), 0)
    factors = (wells.factors[:, None] * widths[:, None, None]).reshape(-1, size, size)
    noise = rng.normal(size=(len(means), count // len(means) + 1, size))
    extra = (means[:, None] + noise @ factors.mT).reshape(-1, size).astype(x.dtype)
    points = np.vstack([x, extra])
    energies, gradients = replay.join(replay.over_particles(evaluate, points, target.block()))
    sound = np.isfinite(energies) & np.isfinite(gradients).all(1)
    points, energies, gradients = points[sound], energies[sound].astype(float), gradients[sound]
    densities = np.full(len(points), -np.inf)
    for mean, factor in zip(means, factors, strict=True):
        squares = np.sum(((points - mean) @ np.linalg.inv(factor).T) ** 2, 1)
        densities = np.logaddexp(densities, -squares / 2 - np.linalg.slogdet(factor)[1])
    densities += np.log(noise.shape[1]) - size * np.log(2 * np.pi) / 2
    log_z = -np.median(energies[:count] + densities[:count]) + np.log(count)
    for _ in range(_BRIDGE_STEPS):
        log_volumes = -np.logaddexp(densities, np.log(count) - energies - log_z)
        log_z = logsumexp(log_volumes - energies)
    return points, energies, gradients, log_volumes


def _law(terms: _Terms, rates: np.ndarray, near: np.ndarray, temperature: float) -> Law:
    law = optimal_law(terms.log_base, terms.likelihoods, rates / temperature, near)
    return law._replace(value=temperature * law.value)


def _terms(target: Target, field: Field, x: np.ndarray, log_volumes: np.ndarray) -> _Terms:
    bare = field._replace(dual=0 * field.dual)
    own, logs = replay.join(
        replay.over_particles(partial(_own_and_features, target, bare), x, target.block())
    )
    sound = np.isfinite(own) & ~np.isnan(logs).any(1)
    logs[~sound] = -np.inf
    peaks = logs.max(0)
    return _Terms(
        x,
        np.where(sound, log_volumes - own, -np.inf),
        np.exp(logs - peaks, dtype=float),
        peaks.astype(float),
    )


_loss = jit_quickly(Target.loss)


@jit_quickly
def _own_and_features(target: Target, field: Field, x: Array) -> tuple[jax.Array, jax.Array]:
    def one(x: Array) -> tuple[jax.Array, jax.Array]:
        return target.value_and_grad(x, field)[0] / target.temperature, target.features(x, field)

    return target.each(one, x)
