"""A pair energy's field, ``E W(x, Y)``, as a weighted sum over landmarks.

A few fitted landmarks are the whole field where ``W`` is of low rank. Otherwise they
correct a plain average over many. The fit is least squares at a set of probe points.

Where ``W`` is singular at contact, the field of a smooth law is still smooth, and no sum of
``W``'s own spikes is like it. Each landmark then carries a soft core in their place.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from scipy.spatial import KDTree

from ..core import replay, sharding
from ..core.arrays import Tree
from ..core.cloud import Cloud
from ..core.field import Field, core_box, soft_core, without_landmarks
from ..core.target import MEANS, PARAMS, Kind, Target
from ..moves.jumps import spread_out
from ..moves.metric import Metric

CHUNK = 32  # landmarks in one turn of the compiled loop over them
TILE = 256, 128  # one shape for every pair matrix, so that it compiles once
_USUAL_FITTED, _MOST_FITTED = 256, 512  # the cost of a stage grows as their square
_LEAST_AVERAGED, _MOST_AVERAGED = 1024, 16384  # fewer are noise; more make every gradient slow
_CAPACITIES = (0, 2048, _MOST_AVERAGED)  # room for averaged landmarks; each size compiles once
_PROBES_EACH = 3  # for each fitted landmark, which keeps least squares from overfitting
# Half of the landmarks are chosen by distance, so that the field holds in the tails. The
# candidates' weights are flattened by that power, to reach beyond the law's own edge.
_CANDIDATES, _FLATTENING = 2048, 0.2
_JITTER = 0.01  # of a well's width: W or its gradient may be singular where two points meet
_RANK_CUT = 1e-9  # of the largest eigenvalue; below it, weights amplify a pair matrix's rounding
_SINGULAR_SHARE = 0.01  # of pairs; rounding makes far fewer meet
_SYMMETRY = 1e-4  # the relative gap between W(x, y) and W(y, x) that rounding can explain
# Multiples of the path's tolerance that the landmarks may miss. What hundreds of them leave
# is spread over as many directions, of which any one mean feels little.
_FEW_SLACK, SLACK = 2, 16
_NOISE_CREDIT = 0.8  # of the estimated noise is taken off the remainder, to err on the safe side
_CORE_LIMIT = 4  # dimensions; in more, particles seldom come close and soft cores cannot fill space
_CONTACT = 0.05  # W's change within a hundredth of a width, over its change from there outwards
_NEIGHBOURS = 12  # a soft core reaches that far, so that their sum has no ripples


class Counts(NamedTuple):
    """How many landmarks have fitted weights, and how many have equal ones."""

    fitted: int
    averaged: int = 0

    @staticmethod
    def first(dimension: int) -> "Counts":
        """Enough for a quadratic energy, which needs more landmarks than dimensions."""
        return Counts(int(np.clip(2 ** np.ceil(np.log2(dimension + 2)), CHUNK, _USUAL_FITTED)))

    @property
    def probes(self) -> int:
        return max(TILE[1], _PROBES_EACH * self.fitted)

    @property
    def particles(self) -> int:
        """The smallest cloud that can support them."""
        return max(self.probes, self.averaged)

    def refined(self, remainder: float, roughness: float, path_tolerance: float) -> "Counts":
        """More landmarks if these miss too much of the field, and if more would help.

        What they miss lies in about ``(roughness / remainder)²`` directions. More fitted landmarks
        capture a few. An average of A leaves ``roughness / √A``, so it helps with up to A.
        """
        if self.fitted < _USUAL_FITTED:
            doublings = sum(remainder > slack * path_tolerance for slack in (_FEW_SLACK, SLACK))
            return Counts(min(self.fitted << int(doublings), _USUAL_FITTED))
        if remainder <= SLACK * path_tolerance / (1 if self.averaged else 2):
            return self
        averaged = int(np.clip(2 * self.averaged, _LEAST_AVERAGED, _MOST_AVERAGED))
        directions = (roughness / remainder) ** 2
        few = self.fitted < _MOST_FITTED and directions < self.fitted / 2
        if directions < averaged and not few:
            return Counts(self.fitted, averaged)
        return Counts(_MOST_FITTED, self.averaged)


class Basis(NamedTuple):
    """Landmarks, and k functions on them that are orthonormal over the probes."""

    fitted: np.ndarray  # (L, d)
    averaged: np.ndarray  # (A, d)
    probes: np.ndarray  # (P, d)
    to_weights: np.ndarray  # (L, k)
    functions: np.ndarray  # (P, k)
    average: np.ndarray  # (P,), the field of the averaged landmarks
    widths: np.ndarray | None  # (L, d), of soft cores

    def project(self, values: np.ndarray) -> np.ndarray:
        """Coefficients for rows of values at the probes."""
        return values @ self.functions / len(self.probes)

    def remainder(self, groups: np.ndarray) -> np.ndarray:
        """What the landmarks miss of ``E W(x, Y)``, and its noise, from the means by group."""
        missed = groups - self.average
        missed -= missed.mean(1, keepdims=True) + self.project(missed) @ self.functions.T
        noise = missed.var(0, ddof=1).mean() / len(groups)
        signal = max(np.mean(missed.mean(0) ** 2) - _NOISE_CREDIT * noise, 0)
        return np.sqrt([signal / (1 - self.functions.shape[1] / len(self.probes)), noise])

    def build(self, field: Field, coefficients: np.ndarray, beta: float) -> Field:
        """``field`` with these landmarks in place of its own."""
        equal = np.full(len(self.averaged), beta / max(len(self.averaged), 1))
        weights = np.r_[self.to_weights @ coefficients, equal]
        return with_landmarks(field, np.vstack([self.fitted, self.averaged]), weights, self.widths)


def new_basis(
    target: Target,
    field: Field,
    counts: Counts,
    cloud: Cloud,
    metric: Metric,
    rng: np.random.Generator,
    singular: bool,
) -> Basis:
    """Fresh landmarks and probes, near particles of the cloud."""

    near = partial(jittered, metric=metric, rng=rng)

    def some(count: int) -> np.ndarray:
        return cloud.resampled(rng, count).position

    flattened = cloud._replace(log_weight=_FLATTENING * cloud.log_weight)
    candidates = flattened.resampled(rng, _CANDIDATES).position
    chosen = spread_out(metric.whiten(candidates), counts.fitted // 2)
    fitted = near(np.vstack([candidates[chosen], some(counts.fitted - len(chosen))]))
    averaged = near(some(counts.averaged)) if counts.averaged else fitted[:0]
    # Probing at the landmarks too keeps a fitted weight from raising an unseen spike, and
    # probing where there is little mass keeps it from digging a well there.
    probes = near(
        np.vstack([fitted, some(counts.fitted), candidates[: counts.probes - 2 * counts.fitted]])
    )
    widths = _widths(fitted) if singular else None
    columns = sources(target, field, probes, fitted, widths).astype(float)
    columns -= columns.mean(0)
    values, vectors = np.linalg.eigh(columns.T @ columns / len(columns))
    values += np.finfo(float).tiny ** 0.25  # W may vanish altogether
    keep = values > _RANK_CUT * values[-1]
    to_weights = vectors[:, keep] / np.sqrt(values[keep])
    average = np.zeros(len(probes))
    if counts.averaged:
        average = gram(target, field, probes, averaged).mean(1, float)
    return Basis(fitted, averaged, probes, to_weights, columns @ to_weights, average, widths)


def _widths(points: np.ndarray) -> np.ndarray:
    scale = points.std(0) + np.finfo(np.float32).eps
    distances = KDTree(points / scale).query(points / scale, [_NEIGHBOURS])[0]
    return (np.maximum(distances, _JITTER) * scale).astype(points.dtype)


def jittered(points: np.ndarray, metric: Metric, rng: np.random.Generator) -> np.ndarray:
    """Points very near these, but not on them."""
    return (points + metric.velocity(_JITTER * rng.normal(size=points.shape))).astype(points.dtype)


def with_landmarks(
    field: Field, points: np.ndarray, weights: np.ndarray, widths: np.ndarray | None = None
) -> Field:
    """``field`` with these landmarks, in arrays of one of a few fixed shapes."""
    room = next(n for n in _MOST_FITTED + np.array(_CAPACITIES) if n >= len(points))
    dtype, rows = field.weights.dtype, np.arange(room).reshape(-1, CHUNK)
    return field._replace(
        landmarks=points[rows % len(points)].astype(dtype),
        weights=np.where(rows < len(points), weights[rows % len(points)], 0).astype(dtype),
        widths=field.widths[:0, :0, :0] if widths is None else widths[rows % len(points)],
        chunks=np.asarray(-(-len(points) // CHUNK) * weights.any(), np.int32),
    )


def pair_field(target: Target, field: Field, x: np.ndarray) -> np.ndarray:
    """``Σⱼ aⱼ W(xᵢ, zⱼ)``, the part of ``e`` that comes from the field's landmarks."""
    if not (chunks := int(field.chunks)):
        return np.zeros(len(x))
    landmarks = field.landmarks[:chunks].reshape(-1, x.shape[1])
    widths = field.widths[:chunks].reshape(landmarks.shape) if field.widths.size else None
    return sources(target, field, x, landmarks, widths) @ field.weights[:chunks].ravel().astype(
        float
    )


def sources(
    target: Target, field: Field, x: np.ndarray, landmarks: np.ndarray, widths: np.ndarray | None
) -> np.ndarray:
    """The energy of each landmark at each point, as a column."""
    if widths is None:
        return gram(target, field, x, landmarks)
    return _tiled(_core_tile, np.clip(x, *core_box(landmarks, widths)), (landmarks, widths))


def is_singular(target: Target, field: Field, points: np.ndarray) -> bool:
    """Whether ``W`` has a spike at contact, which soft cores can stand for."""
    reads = target.program.reads
    shared = any(reads(pair, a) for pair in target.outputs(Kind.PAIR) for a in (MEANS, PARAMS))
    if shared or target.dimension > _CORE_LIMIT:
        return False
    x, y = points[: TILE[0]], points[-TILE[1] :]
    near = (x[: TILE[1]] + share * (y - x[: TILE[1]]) for share in (_JITTER**2, _JITTER, 1))
    energies = [np.diag(_tile(target, without_landmarks(field), x, z)) for z in near]
    inner, outer = np.median(np.nan_to_num(np.abs(np.diff(energies, axis=0)), nan=np.inf), 1)
    return bool(inner > _CONTACT * outer)


def is_symmetric(target: Target, field: Field, points: np.ndarray) -> bool:
    """Whether a target that takes ``W`` as symmetric is right to, on pairs of these points."""
    x, y = np.array_split(points, 2)
    forth, back = gram(target, field, x, y), gram(target, field, y, x).T
    return np.allclose(forth, back, _SYMMETRY, _SYMMETRY * np.median(np.abs(forth)))


def gram(
    target: Target, field: Field, x: np.ndarray, y: np.ndarray, typical: bool = True
) -> np.ndarray:
    """``W(xᵢ, yⱼ)``. Points that are not ``typical`` of a law may often meet, as at a bound."""
    values = _tiled(partial(_tile, target, without_landmarks(field)), x, y)
    if np.isfinite(values.sum()):
        return values
    if typical and np.mean(~np.isfinite(values)) > _SINGULAR_SHARE:
        raise ValueError(
            f"pairwise_energy {' or '.join(map(repr, target.layout.pairs))} is NaN or infinite for "
            "many pairs of particles. Check its data, and soften any hard core."
        )
    return np.nan_to_num(values, nan=0, posinf=0, neginf=0)


def _tiled(tile: Callable[[Tree, Tree], jax.Array], x: np.ndarray, y: Tree) -> np.ndarray:
    def strip(rows: np.ndarray) -> np.ndarray:
        def beside(columns: Tree) -> np.ndarray:
            return sharding.sharded(lambda rows: tile(rows, columns), rows)

        return replay.join(replay.in_blocks(beside, y, TILE[1])).T

    return replay.join(replay.in_blocks(strip, x, TILE[0] * sharding.shards()))


@jax.jit
def _core_tile(x: jax.Array, cores: Tree) -> jax.Array:
    return jax.vmap(soft_core, (None, 0, 0))(x, *cores)


@jax.jit
def _tile(target: Target, field: Field, x: jax.Array, y: jax.Array) -> jax.Array:
    return jax.vmap(lambda b: jax.vmap(lambda a: target.pair(a, b, field))(x))(y)
