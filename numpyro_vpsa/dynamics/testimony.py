"""What a batch of witnesses says about the field, in the terms of a Newton step.

The parameters are ``θ = (m, g, c)``: the means, their reaction, and the pair field's
coefficients. Each is the population mean of a statistic: ``φ``, ``∂e/∂m``, and the
projection of ``W(·, y)``. A tether is one more parameter, whose goal falls to zero as the
interaction rises.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp

from .. import engine
from ..energy import Array, Energy, Field
from ..program import ignoring_stop_gradient, jit_quickly
from .ensemble import Ensemble
from .hmc import Walker
from .landmarks import Basis
from .witnesses import GROUPS, Witnesses, product

_COLUMNS = 32


class _Part(NamedTuple):
    """Some entries of θ: their values, group means, and statistic and response in the pool."""

    values: np.ndarray
    means: np.ndarray
    statistics: np.ndarray | None
    responses: np.ndarray | None


@jit_quickly(static_argnums=4)
def _statements(
    energy: Energy, field: Field, strength: Array, x: Array, raw: bool
) -> dict[str, Array]:
    features = jax.vmap(energy.features, (0, None))(x, field)
    said = {"feature": features if raw else energy.linear(features, field)}
    if energy.coupled:
        said["reaction"] = jax.vmap(energy.reaction, (0, None, None))(x, field, strength)
        said["response"] = jax.vmap(energy.response, (0, None))(x, field)
    return said


@jit_quickly
def _direct(energy: Energy, field: Field, strength: Array, x: Array, changes: Array) -> Any:
    """Rows of ``(I − D)⁻¹ changes`` over ``(m, g)``; also ``mean s``, and ``U`` at each ``x``.

    Means feed each other in program order and reactions in reverse, so the series for
    the inverse ends.
    """

    def statistic(theta: jax.Array) -> jax.Array:
        mean, reaction = jnp.split(theta, 2)
        at = field._replace(mean=mean, reaction=reaction)

        def one(x: jax.Array) -> jax.Array:
            features = energy.linear(energy.features(x, at), at)
            return jnp.concatenate([features, energy.reaction(x, at, strength)])

        return jax.vmap(one)(x).mean(0)

    theta = jnp.concatenate([field.mean, field.reaction])
    transparent = ignoring_stop_gradient(statistic)
    push = jax.vmap(lambda change: jax.jvp(transparent, (theta,), (change,)), out_axes=(None, 0))
    mean, total = jax.lax.fori_loop(
        0,
        2 * energy.nesting - 1,
        lambda _, state: (lambda mean, pushed: (mean, changes + pushed))(*push(state[1])),
        (theta, changes),
    )
    return total, mean, jax.vmap(energy.level, (0, None))(x, field)


def direct(
    energy: Energy, field: Field, strength: float, x: np.ndarray, changes: np.ndarray
) -> Any:
    """Run ``_direct`` on a few of the points, for up to ``_COLUMNS`` rows of changes."""
    # Without coupling, D is the Hessian of the loss and the same for every particle.
    x = x[np.linspace(0, len(x) - 1, 128 if energy.coupled else 1).astype(int)]
    return _direct(energy, field, energy.dtype.type(strength), x, changes.astype(energy.dtype))


def is_valid(energy: Energy, field: Field, x: np.ndarray) -> bool:
    """Whether the means lie where the model is defined."""
    if not field.mean.size:
        return True
    _, mean, levels = direct(energy, field, 1.0, x, np.zeros((_COLUMNS, 2 * field.mean.size)))
    return bool(np.isfinite(mean).all() and np.isfinite(levels).all())


def with_means_of(energy: Energy, field: Field, x: np.ndarray, block: int) -> Field:
    """``field`` with the plain means of the points ``x``."""
    for _ in range(energy.nesting if field.mean.size else 0):
        total, logs, count = 0.0, -np.inf, 0
        for said in _say(energy, field, 0.0, x, block, raw=True):
            features = said["feature"][(said["feature"] < np.inf).all(1)]
            total, count = total + features.sum(0, dtype=float), count + len(features)
            if energy.layout.log_means and len(features):
                logs = np.logaddexp(logs, logsumexp(features, 0))
        if count:
            field = field._replace(
                mean=np.where(energy.is_log, 1, total / count).astype(energy.dtype),
                offset=np.where(energy.is_log, logs - np.log(count), 0).astype(energy.dtype),
            )
    return field


def peaks(ensemble: Ensemble, scouts: Walker) -> tuple[np.ndarray, np.ndarray]:
    """The greatest value of each feature among the scouts, and the index of a scout near it."""
    energy, block = ensemble.energy, ensemble.block
    heights, best = np.full((2, ensemble.field.mean.size), -np.inf, energy.dtype)
    places = np.zeros(len(best), int)
    for i, said in enumerate(_say(energy, ensemble.field, 0.0, scouts.position, block, raw=True)):
        # Along a ridge of equal heights, the place of lowest energy is where a well will fill.
        merit = said["feature"] - scouts.energy[i * block : (i + 1) * block, None] / 30
        merit[~np.isfinite(merit)] = -np.inf
        places = np.where(merit.max(0) > best, i * block + merit.argmax(0), places)
        heights, best = (
            np.fmax(heights, np.fmax.reduce(said["feature"])),
            np.maximum(best, merit.max(0)),
        )
    return heights, places


class Testimony:
    """The witnesses' statistics, laid out along ``θ``.

    Attributes:
        residuals: ``mean s − θ`` by each group of witnesses.
        statistics: Centred ``s`` at each witness in the pool, for the ``rows`` of θ that vary.
        responses: Centred ``∂e/∂θ`` likewise, for the ``columns`` of θ that exert force.
        remainder: The error of the pair field's landmarks, in ``e / τ``.
        stray: The first ``log=True`` mean that the witnesses are far from confirming, if any.
    """

    def __init__(
        self, ensemble: Ensemble, strength: float, witnesses: Witnesses, basis: Basis | None
    ) -> None:
        self.energy, self.field, self.cloud = ensemble.energy, ensemble.field, ensemble.cloud
        self.strength, self.witnesses, self.basis = strength, witnesses, basis
        self.remainder = 0.0
        self.stray: str | None = None
        parts = self._means(ensemble.block) if self.field.mean.size else []
        if self.field.tether.any():
            squares = witnesses.position[witnesses.pool] ** 2 @ (self.field.tether > 0)
            goal = np.full((GROUPS, 1), 1 - strength)
            parts.append(
                _Part(self.field.tether.max(keepdims=True), goal, None, squares[:, None] / 2)
            )
        if basis is not None:
            parts.append(self._pairs(basis))
        values, means, statistics, responses = zip(*parts, strict=True)
        self.theta = np.concatenate(values, dtype=float)
        self.residuals = np.hstack(means) - self.theta
        self.rows, self.statistics = self._join(values, statistics)
        # Often both are the features, which are not copied: with much data they fill the memory.
        self.columns, self.responses = self._join(values, responses)

    def direct(self, changes: np.ndarray) -> np.ndarray:
        """Apply ``(I − D)⁻¹`` to columns of changes in ``θ``."""
        size = 2 * self.field.mean.size
        if not size:
            return changes
        blocks = engine.in_blocks(
            lambda rows: direct(self.energy, self.field, self.strength, self.cloud, rows)[0],
            changes[:size].T,
            _COLUMNS,
        )
        return np.vstack([engine.join(blocks).T, changes[size:]])

    def tilt(self, steps: np.ndarray) -> np.ndarray:
        """The change of ``e / τ`` at each witness in the pool, for each column of steps."""
        return product(self.responses, steps[self.columns]) / self.energy.temperature

    def release(self) -> None:
        """Free the pool's matrices, which ``field_after`` does not need."""
        self.statistics = self.responses = self.residuals = np.zeros((0, 0))

    def field_after(self, step: np.ndarray) -> Field:
        """The field with parameters ``θ + step``."""
        size, dtype = self.field.mean.size, self.energy.dtype
        edges = [size, 2 * size, 2 * size + self.field.tether.any()]
        mean, reaction, tether, coefficients = np.split(self.theta + step, edges)
        # A log mean stays at one unit, by a change of units that leaves g · φ as it is.
        unit = np.where(self.energy.is_log, np.maximum(mean, 0.3), 1.0)
        field = self.field._replace(
            mean=np.where(self.energy.is_log, 1.0, mean).astype(dtype),
            reaction=(reaction * unit).astype(dtype),
            offset=(self.field.offset + np.log(unit)).astype(dtype),
            tether=((self.field.tether > 0) * tether.sum(where=tether > 1e-12)).astype(dtype),
        )
        return field if self.basis is None else self.basis.build(field, coefficients, self.strength)

    def _means(self, block: int) -> list[_Part]:
        energy, field = self.energy, self.field
        groups, pool = self.witnesses.gather(
            _say(energy, field, self.strength, self.witnesses.position, block)
        )
        if not energy.coupled:
            mean = direct(
                energy, field, self.strength, self.cloud, np.zeros((_COLUMNS, 2 * field.mean.size))
            )[1]
            groups["reaction"] = np.tile(np.asarray(mean)[field.mean.size :], (GROUPS, 1))
        if (far := energy.is_log & ~(np.abs(np.log(groups["feature"].mean(0))) < 1)).any():
            self.stray = energy.layout.means.owner(int(far.argmax()))
        return [
            _Part(field.mean, groups["feature"], pool["feature"], pool.get("response")),
            _Part(field.reaction, groups["reaction"], pool.get("reaction"), pool["feature"]),
        ]

    def _pairs(self, basis: Basis) -> _Part:
        x = self.witnesses.position
        blocks = ({"W": basis.gram(x[i : i + 256], basis.probes)} for i in range(0, len(x), 256))
        groups, pool = (rows["W"] for rows in self.witnesses.gather(blocks))
        self.remainder = self.strength * basis.remainder(groups) / self.energy.temperature
        means, statistics = (
            self.strength * basis.project(rows - basis.average) for rows in (groups, pool)
        )
        return _Part(
            basis.current(self.strength), means, statistics, basis.at(x[self.witnesses.pool])
        )

    def _join(self, values: Any, blocks: Any) -> tuple[np.ndarray, np.ndarray]:
        """Join the blocks that are present, and say which entries of θ they belong to."""
        present = np.repeat(
            [block is not None for block in blocks], [len(value) for value in values]
        )
        blocks = [block for block in blocks if block is not None]
        matrix = blocks[0] if len(blocks) == 1 else np.hstack(blocks)
        matrix -= product(self.witnesses.pool_weight / len(matrix), matrix).astype(matrix.dtype)
        return np.flatnonzero(present), matrix


def _say(
    energy: Energy, field: Field, strength: float, x: np.ndarray, block: int, raw: bool = False
) -> Any:
    arguments = energy, field, energy.dtype.type(strength)
    raw = raw and bool(energy.layout.log_means)
    return engine.in_blocks(lambda rows: _statements(*arguments, rows, raw), x, block)
