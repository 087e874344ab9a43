"""A pair energy's field, ``E W(x, Y)``, as a weighted sum over landmarks.

A few fitted landmarks are the whole field where ``W`` is of low rank. Otherwise they
correct a plain average over many. The fit is least squares at a set of probe points.
"""

from itertools import cycle, islice
from typing import NamedTuple

import jax
import numpy as np

from .. import engine
from ..energy import Energy, Field
from .metric import Metric
from .mixture import spread_out

CHUNK = 32
_TILE = 256
_MOST_FITTED, _MOST_AVERAGED = 256, 16384


class Counts(NamedTuple):
    """How many landmarks have fitted weights, and how many have equal ones."""

    fitted: int
    averaged: int = 0

    @property
    def witnesses(self) -> int:
        """The least number of witnesses that can support them."""
        return 4 * self.fitted

    def tolerance(self, path_tolerance: float) -> float:
        """The root-mean-square error allowed in ``e / τ``.

        What an average leaves is noise spread over hundreds of directions, of which
        any one mean feels little.
        """
        return path_tolerance * (16 if self.averaged else 2)

    def grown(self) -> "Counts":
        if self.fitted < _MOST_FITTED:
            return Counts(2 * self.fitted)
        return Counts(self.fitted, min(max(1024, 2 * self.averaged), _MOST_AVERAGED))


def first_counts(dimension: int) -> Counts:
    """Enough for a quadratic energy, which needs more landmarks than dimensions."""
    return Counts(int(min(_MOST_FITTED, max(CHUNK, 2 ** np.ceil(np.log2(dimension + 2))))))


@jax.jit
def _tile(energy: Energy, field: Field, x: jax.Array, y: jax.Array) -> jax.Array:
    return jax.vmap(lambda a: jax.vmap(lambda b: energy.pair(a, b, field))(y))(x)


def gram(energy: Energy, field: Field, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """``W(xᵢ, yⱼ)``, in tiles of one shape so that it compiles once."""
    field = field._replace(landmarks=None, weights=None)

    def strip(rows: np.ndarray) -> np.ndarray:
        tiles = engine.in_blocks(lambda z: np.asarray(_tile(energy, field, rows, z)).T, y, _TILE)
        return engine.join(tiles).T

    values = engine.join(engine.in_blocks(strip, x, _TILE))
    if np.isfinite(values.sum()):
        return values
    # A singular W is infinite where rounding makes two points meet, which is rare.
    if np.mean(~np.isfinite(values)) > 0.01:
        raise ValueError(
            f"pairwise_energy {' or '.join(map(repr, energy.layout.pairs))} is NaN or infinite for "
            "many pairs of particles. Check its data, and soften any hard core."
        )
    return np.nan_to_num(values, nan=0, posinf=0, neginf=0)


class Basis:
    """Fresh landmarks, and functions on them that are orthonormal over the probes.

    Both come from ``earlier`` particles, so that no witness is paired with itself.
    """

    def __init__(
        self,
        energy: Energy,
        field: Field,
        counts: Counts,
        earlier: np.ndarray,
        metric: Metric,
        rng: np.random.Generator,
    ) -> None:
        def jittered(points: np.ndarray) -> np.ndarray:
            # W or its gradient may be singular where two points coincide.
            shift = metric.velocity(0.01 * rng.normal(size=points.shape))
            return (points + shift).astype(points.dtype)

        shuffled = cycle(rng.permutation(len(earlier)))

        def some(count: int) -> np.ndarray:
            return earlier[list(islice(shuffled, count))]

        self.energy, self.field = energy, field
        extremes = earlier[spread_out(metric.whiten(earlier), min(counts.fitted // 2, 64))]
        self.fitted = jittered(np.vstack([extremes, some(counts.fitted - len(extremes))]))
        self.averaged = jittered(some(min(counts.averaged, len(earlier)) // CHUNK * CHUNK))
        # Probing at the landmarks too keeps a fitted weight from raising an unseen spike.
        others = some(max(_TILE, counts.witnesses) - counts.fitted)
        self.probes = jittered(np.vstack([self.fitted, others]))
        raw = self.gram(self.probes, self.fitted)
        columns = raw - raw.mean(0, dtype=float)
        self.asymmetric = energy.assume_symmetric and not np.allclose(
            raw[:_TILE].T, self.gram(self.fitted, self.probes[:_TILE]), 1e-4, 1e-4 * columns.std()
        )
        values, vectors = np.linalg.eigh(columns.T @ columns / len(columns))
        values += 1e-60  # W may vanish altogether
        keep = values > 1e-10 * values[-1]
        self.to_weights = vectors[:, keep] / np.sqrt(values[keep])
        self.functions = columns @ self.to_weights
        self.average = self._felt(
            self.averaged, np.full(len(self.averaged), 1 / max(1, len(self.averaged)))
        )

    def gram(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return gram(self.energy, self.field, x, y)

    def at(self, points: np.ndarray) -> np.ndarray:
        """The basis functions at other points."""
        return self.gram(points, self.fitted) @ self.to_weights

    def project(self, values: np.ndarray) -> np.ndarray:
        """Coefficients for rows of values at the probes."""
        return values @ self.functions / len(self.probes)

    def current(self, strength: float) -> np.ndarray:
        """The coefficients of the field that the witnesses felt."""
        chunks = int(self.field.chunks)
        landmarks = self.field.landmarks[:chunks].reshape(-1, self.probes.shape[1])
        felt = self._felt(landmarks, self.field.weights[:chunks].ravel())
        return self.project(felt - strength * self.average)

    def remainder(self, groups: np.ndarray) -> float:
        """How much of ``E W(x, Y)`` the landmarks miss, from its estimate by each group."""
        missed = groups - self.average
        missed -= missed.mean(1, keepdims=True) + self.project(missed) @ self.functions.T
        signal = np.mean(missed.mean(0) ** 2) - 0.8 * missed.var(0, ddof=1).mean() / len(groups)
        return float(np.sqrt(max(signal, 0) / (1 - self.functions.shape[1] / len(self.probes))))

    def build(self, field: Field, coefficients: np.ndarray, strength: float) -> Field:
        """``field`` with these landmarks in place of its own."""
        count = len(self.averaged)
        weights = np.concatenate(
            [self.to_weights @ coefficients, np.full(count, strength / max(count, 1))]
        )
        capacity = _MOST_FITTED + (0 if not count else 2048 if count <= 2048 else _MOST_AVERAGED)
        room = self.energy.empty_field(capacity // CHUNK, CHUNK)
        room.landmarks.reshape(capacity, -1)[: len(weights)] = np.vstack(
            [self.fitted, self.averaged]
        )
        room.weights.reshape(-1)[: len(weights)] = weights
        chunks = np.int32(len(weights) // CHUNK)
        return field._replace(landmarks=room.landmarks, weights=room.weights, chunks=chunks)

    def _felt(self, landmarks: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if not len(landmarks):
            return np.zeros(len(self.probes))
        return self.gram(self.probes, landmarks) @ weights.astype(float)


def empty(energy: Energy) -> Field:
    """A field without force, shaped like those that ``Basis.build`` makes."""
    return energy.empty_field(_MOST_FITTED // CHUNK, CHUNK)
