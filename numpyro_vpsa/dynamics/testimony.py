"""What a batch of witnesses says about the field, in the terms of a Newton step.

The parameters are ``θ = (m, g, c)``: the means, their reaction, and the pair field's
coefficients. Each is the population mean of a statistic: ``φ``, ``∂e/∂m``, and the
projection of ``W(·, y)``. A tether is one more parameter, whose goal falls to zero as the
interaction rises.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp

from .. import engine
from ..energy import Array, Energy, Field
from ..program import ignoring_stop_gradient, jit_quickly
from .landmarks import Basis

GROUPS = 64
_COLUMNS = 32


@jit_quickly
def _statements(energy: Energy, field: Field, strength: Array, x: Array) -> dict[str, Array]:
    said = {"feature": jax.vmap(energy.features, (0, None))(x, field)}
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
        for said in _say(energy, field, 0.0, x, block):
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


class Testimony:
    """The statistics of all witnesses by group, and of every ``stride``-th one in full."""

    def __init__(
        self,
        energy: Energy,
        field: Field,
        strength: float,
        x: np.ndarray,
        *,
        stride: int,
        block: int,
        basis: Basis | None,
    ) -> None:
        self.energy, self.field, self.strength, self.x = energy, field, strength, x
        self.stride, self.basis = stride, basis
        # For each part of θ: its value, its group means, and its statistic and response in the pool.
        parts: list[tuple[Any, Any, Any, Any]] = []
        if field.mean.size:
            groups, pool = self._gather(map(self._linear, _say(energy, field, strength, x, block)))
            if not energy.coupled:
                mean = direct(
                    energy, field, strength, x, np.zeros((_COLUMNS, 2 * field.mean.size))
                )[1]
                groups["reaction"] = np.tile(np.asarray(mean)[field.mean.size :], (GROUPS, 1))
            parts.append((field.mean, groups["feature"], pool["feature"], pool.get("response")))
            parts.append(
                (field.reaction, groups["reaction"], pool.get("reaction"), pool["feature"])
            )
        if field.tether.any():
            goal, squares = np.full((GROUPS, 1), 1 - strength), x[::stride] ** 2 @ (field.tether > 0)
            parts.append((field.tether.max(keepdims=True), goal, None, squares[:, None] / 2))
        self.remainder = 0.0
        if basis is not None:
            starts = range(0, len(x), 1024)
            groups, pool = self._gather(
                {"W": basis.gram(x[i : i + 1024], basis.probes)} for i in starts
            )
            self.remainder = strength * basis.remainder(groups["W"]) / energy.temperature
            said = [strength * basis.project(rows["W"] - basis.average) for rows in (groups, pool)]
            parts.append((basis.current(strength), *said, basis.at(x[::stride])))
        values, means, statistics, responses = zip(*parts, strict=True)
        self.theta = np.concatenate(values, dtype=float)
        self.residuals = np.hstack(means) - self.theta
        self.rows, self.statistics = _centred(values, statistics)
        self.columns, self.responses = _centred(values, responses)
        self.responses /= energy.temperature

    def direct(self, changes: np.ndarray) -> np.ndarray:
        """Apply ``(I − D)⁻¹`` to columns of changes in ``θ``."""
        size = 2 * self.field.mean.size
        if not size:
            return changes
        blocks = engine.in_blocks(
            lambda rows: direct(self.energy, self.field, self.strength, self.x, rows)[0],
            changes[:size].T,
            _COLUMNS,
        )
        return np.vstack([engine.join(blocks).T, changes[size:]])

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

    def _linear(self, said: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if not self.energy.layout.log_means:
            return said
        return said | {"feature": _in_units(self.energy, self.field, said["feature"])}

    def _gather(self, blocks: Iterable[dict[str, np.ndarray]]) -> Any:
        sums: dict[str, np.ndarray] = {}
        pool, start, members = [], 0, len(self.x) // GROUPS
        for block in blocks:
            for name, rows in block.items():
                groups, edges = np.unique(
                    (start + np.arange(len(rows))) // members, return_index=True
                )
                total = sums.setdefault(name, np.zeros((GROUPS, rows.shape[1])))
                total[groups] += np.add.reduceat(rows, edges, dtype=float) / members
            pool.append(
                {name: rows[-start % self.stride :: self.stride] for name, rows in block.items()}
            )
            start += len(rows)
        return sums, engine.join(pool)


def _in_units(energy: Energy, field: Field, features: np.ndarray) -> np.ndarray:
    return np.asarray(_linear(energy, field, features))


@jit_quickly
def _linear(energy: Energy, field: Field, features: Array) -> Array:
    return energy.linear(features, field)


def _say(energy: Energy, field: Field, strength: float, x: np.ndarray, block: int) -> Any:
    arguments = (energy, field, energy.dtype.type(strength))
    return engine.in_blocks(lambda rows: _statements(*arguments, rows), x, block)


def _centred(values: Any, blocks: Any) -> tuple[np.ndarray, np.ndarray]:
    """Join the blocks that are present, and say which entries of θ they belong to."""
    present = np.repeat([block is not None for block in blocks], [len(value) for value in values])
    matrix = np.hstack([block for block in blocks if block is not None], dtype=float)
    matrix -= matrix.mean(0)
    return np.flatnonzero(present), matrix
