"""What a cloud says about its field, in the terms of a Newton step.

The field's parameters are ``θ = (m, g, r, c)``: the means, their duals, the ramps, and the
pair field's coefficients. The ramps are the tether and the data's weight, whose goals are
``1 − β`` and ``β``. Each of the others is the population mean of a statistic: ``φ``, ``∂e/∂m``,
and the projection of ``W(·, y)``.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..core import replay, sharding
from ..core.arrays import Array, product
from ..core.field import Field
from ..core.jaxprs import transparent
from ..core.program import jit_quickly
from ..core.target import Target
from .groups import GROUPS, Pool
from .landmarks import TILE, Basis, gram, pair_field, sources

COLUMNS = 32  # directions that one compiled call differentiates along
SAMPLE = 128  # particles that estimate D, which needs to be right only to about a tenth
_LEAST_FALL = 0.3  # of a log mean's value in one step: a linear step could make it negative
_STRAY = np.e  # the factor on a log mean beyond which the cloud does not confirm it
_RAMP_END = 1e-6  # a ramp this near its end has arrived, but for rounding


class _Part(NamedTuple):
    """Some entries of θ: their values, group means, and statistic and response in the pool."""

    values: np.ndarray
    means: np.ndarray
    statistics: np.ndarray | None
    responses: np.ndarray | None


class Response(NamedTuple):
    """A cloud's statistics, laid out along θ."""

    target: Target
    field: Field
    beta: float
    sample: np.ndarray  # (SAMPLE, d), equally weighted particles
    basis: Basis | None
    theta: np.ndarray  # (P,)
    residuals: np.ndarray  # (GROUPS, P): mean s − θ
    rows: np.ndarray  # the entries of θ whose statistic varies between particles
    statistics: np.ndarray  # (n, rows): those statistics in the pool, centred
    columns: np.ndarray  # the entries of θ that exert force
    responses: np.ndarray  # (n, columns): ∂e/∂θ in the pool, centred
    remainder: float  # the error of the landmarks, in e / τ
    roughness: float  # the sd of what they miss of one particle's own field, likewise
    stray: str | None  # the first log mean that the cloud is far from confirming

    @property
    def ramps(self) -> slice:
        size = 2 * self.field.mean.size
        return slice(size, size + 2 * is_ramping(self.field))

    def direct(self, changes: np.ndarray) -> np.ndarray:
        """Apply ``(I − D)⁻¹`` to columns of changes in θ, where ``D = E ∂s/∂θ``."""
        if not (size := 2 * self.field.mean.size):
            return changes
        at = partial(feed_forward, self.target, self.field, self.beta, self.sample)
        blocks = replay.in_blocks(lambda rows: at(rows).changes, changes[:size].T, COLUMNS)
        return np.vstack([replay.join(blocks).T, changes[size:]])

    def tilt(self, steps: np.ndarray) -> np.ndarray:
        """The change of ``e / τ`` at each particle in the pool, for each column of steps."""
        return product(self.responses, steps[self.columns]) / self.target.temperature

    def field_after(self, step: np.ndarray) -> Field:
        """The field with parameters ``θ + step``."""
        target, field, ramps = self.target, self.field, self.ramps
        edges = [field.mean.size, ramps.start, ramps.stop]
        mean, dual, ramp, coefficients = np.split(self.theta + step, edges)
        # A log mean stays at one unit, by a change of units that leaves g · φ as it is.
        unit = np.where(target.is_log, np.maximum(mean, _LEAST_FALL), 1.0)
        changed = {
            "mean": np.where(target.is_log, 1.0, mean),
            "dual": dual * unit,
            "offset": field.offset + np.log(unit),
        }
        if ramp.size:
            tether, weight = ramp
            changed["tether"] = (field.tether > 0) * tether * (tether > _RAMP_END**2)
            changed["data_weight"] = 1.0 if weight > 1 - _RAMP_END else weight
        field = field._replace(**{k: np.asarray(v, target.dtype) for k, v in changed.items()})
        return field if self.basis is None else self.basis.build(field, coefficients, self.beta)


class Fed(NamedTuple):
    """What ``feed_forward`` gives."""

    changes: np.ndarray  # (COLUMNS, 2 M): (I − D)⁻¹ applied to each row
    statistic: np.ndarray  # (2 M,): the mean of (φ, ∂e/∂m)
    levels: np.ndarray  # U at each point
    loss: np.ndarray  # the part of U that e leaves out


def is_ramping(field: Field) -> bool:
    """Whether the field is tethered, or holds back some of the data."""
    return bool(field.tether.any() or field.data_weight < 1)


def respond(
    target: Target,
    field: Field,
    beta: float,
    position: np.ndarray,
    pool: Pool,
    sample: np.ndarray,
    basis: Basis | None,
) -> Response:
    """Evaluate the statistics of a cloud, for an interaction of strength β."""
    parts, missed, stray = [], np.zeros(2), None
    if field.mean.size or field.data_weight < 1:
        statistics = partial(_statistics, target, field, target.dtype.type(beta))
        groups, kept = pool.gather(replay.over_particles(statistics, position, target.block()))
    if field.mean.size:
        if not target.coupled:
            duals = feed_forward(target, field, beta, sample).statistic[field.mean.size :]
            groups["dual"] = np.tile(duals, (GROUPS, 1))
        ratios = groups["feature"].mean(0)
        far = target.is_log & ~((ratios > 1 / _STRAY) & (ratios < _STRAY))
        stray = target.layout.means.owner(int(far.argmax())) if far.any() else None
        parts += [
            _Part(field.mean, groups["feature"], kept["feature"], kept.get("response")),
            _Part(field.dual, groups["dual"], kept.get("dual"), kept["feature"]),
        ]
    if is_ramping(field):
        squares = pool.centred(position[pool.rows] ** 2 @ (field.tether > 0) / 2)
        data = kept["data"][:, 0] if field.data_weight < 1 else 0 * squares
        goals = [(1 - beta) * field.tether.any(), beta if field.data_weight < 1 else 1.0]
        values = np.array([field.tether.max(), field.data_weight])
        forces = np.column_stack([squares, data]).astype(target.dtype)
        parts.append(_Part(values, np.tile(goals, (GROUPS, 1)), None, forces))
    if basis is not None:
        part, missed = _pairs(target, field, beta, position, pool, basis)
        parts, missed = [*parts, part], beta * missed / target.temperature
    entries, means, statistics_of, responses_of = zip(*parts, strict=True)
    theta = np.concatenate(entries, dtype=float)
    rows, joined_statistics = _join(entries, statistics_of)
    columns, joined_responses = _join(entries, responses_of)
    return Response(
        target=target,
        field=field,
        beta=beta,
        sample=sample,
        basis=basis,
        theta=theta,
        residuals=np.hstack(means) - theta,
        rows=rows,
        statistics=joined_statistics,
        columns=columns,
        responses=joined_responses,
        remainder=float(missed[0]),
        roughness=float(missed[1] * np.sqrt(len(position) / np.mean(pool.cloud_weight**2))),
        stray=stray,
    )


def feed_forward(
    target: Target, field: Field, beta: float, x: np.ndarray, changes: np.ndarray | None = None
) -> Fed:
    """Pass changes of ``(m, g)`` through the model, at a few equally weighted points."""
    # Without coupling, D is the Hessian of the loss and the same for every particle.
    x = x[np.arange(SAMPLE if target.coupled else 1) % len(x)]
    changes = np.zeros((COLUMNS, 2 * field.mean.size)) if changes is None else changes
    real = target.dtype.type
    return Fed(*map(np.asarray, _feed_forward(target, field, real(beta), x, changes.astype(real))))


def is_valid(target: Target, field: Field, sample: np.ndarray) -> bool:
    """Whether the means lie where the model is defined."""
    if not field.mean.size:
        return True
    fed = feed_forward(target, field, 1.0, sample)
    return bool(np.isfinite(fed.statistic).all() and np.isfinite(fed.levels).all())


def _pairs(
    target: Target, field: Field, beta: float, x: np.ndarray, pool: Pool, basis: Basis
) -> tuple[_Part, np.ndarray]:
    size = TILE[0] * sharding.shards()
    blocks = (
        {"W": gram(target, field, x[i : i + size], basis.probes)} for i in range(0, len(x), size)
    )
    groups, kept = (rows["W"] for rows in pool.gather(blocks))
    energies = sources(target, field, x[pool.rows], basis.fitted, basis.widths)
    responses = pool.centred(energies @ basis.to_weights)
    current = basis.project(pair_field(target, field, basis.probes) - beta * basis.average)
    means = beta * basis.project(groups - basis.average)
    return _Part(current, means, beta * basis.project(kept), responses), basis.remainder(groups)


def _join(
    entries: tuple[np.ndarray, ...], blocks: tuple[np.ndarray | None, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Which entries of θ the blocks belong to, and one matrix of them."""
    owned = np.repeat([block is not None for block in blocks], [len(part) for part in entries])
    present = [block for block in blocks if block is not None]
    # Often the only one is the features, which are not copied: they may fill the memory.
    return np.flatnonzero(owned), present[0] if len(present) == 1 else np.hstack(present)


@jit_quickly
def _statistics(target: Target, field: Field, beta: Array, x: Array) -> dict[str, jax.Array]:
    def one(x: Array) -> dict[str, jax.Array]:
        results = {"data": target.data_energy(x, field)[None]}
        if field.mean.size:
            results["feature"] = target.linear(target.features(x, field), field)
        if field.mean.size and target.coupled:
            results |= {"dual": target.dual(x, field, beta), "response": target.response(x, field)}
        return results

    return target.each(one, x)


@jit_quickly
def _feed_forward(
    target: Target, field: Field, beta: Array, x: Array, changes: Any
) -> tuple[jax.Array, ...]:
    """Means feed each other in program order and duals in reverse, so the series for the
    inverse of ``I − D`` ends."""

    def statistic(theta: jax.Array) -> jax.Array:
        halves: Any = jnp.split(theta, 2)
        at = field._replace(mean=halves[0], dual=halves[1])

        def one(x: Array) -> jax.Array:
            features = target.linear(target.features(x, at), at)
            return jnp.concatenate([features, target.dual(x, at, beta)])

        return jax.vmap(one)(x).mean(0)

    theta = jnp.concatenate([field.mean, field.dual])
    opened = transparent(statistic)
    push = jax.vmap(lambda change: jax.jvp(opened, (theta,), (change,)), out_axes=(None, 0))
    mean, total = jax.lax.fori_loop(
        0,
        2 * target.nesting - 1,
        lambda _, state: (lambda mean, pushed: (mean, changes + pushed))(*push(state[1])),
        (theta, changes),
    )
    return total, mean, jax.vmap(target.level, (0, None))(x, field), target.loss(field)
