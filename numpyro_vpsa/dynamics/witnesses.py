"""A batch of weighted witnesses."""

from collections.abc import Iterable
from typing import Any

import numpy as np

GROUPS = 16


def lattice(rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    """``(size, count)`` uniform variates that fill the cube evenly within each group.

    Groups are shifted independently, so each is unbiased and their spread is still the error.
    That error falls faster than independent variates' would.
    """
    members = count // GROUPS
    # Powers of the root of xⁿ = x + 1 keep multiples apart, as the golden ratio does for n = 2.
    root = np.roots([1, *[0] * (size - 2), -1, -1]).real.max()
    strides = np.array([1 / members, *root ** -np.arange(1.0, size)])
    order = rng.permuted(np.tile(np.arange(members), (GROUPS, 1)), axis=1)
    points = (strides[:, None, None] * order + rng.random((size, GROUPS, 1))) % 1
    return points.reshape(size, count).clip(1e-9, 1 - 1e-9)


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """``a @ b`` in the precision of the larger, which may be a whole pool, as float64."""
    dtype = (a if a.size > b.size else b).dtype
    return (a.astype(dtype, copy=False) @ b.astype(dtype, copy=False)).astype(float, copy=False)


class Witnesses:
    """Particles that testify once.

    They fall into ``GROUPS`` consecutive groups, whose spread measures the error of any mean.
    Every ``stride``-th belongs to the *pool*, the sample that is kept in full.

    Args:
        position: ``(n, d)``, with n a multiple of ``GROUPS``.
        gradient: Of ``e / τ``.
        log_weight: Of each, up to a constant. Particles that replayed the path have none.
    """

    def __init__(
        self, position: np.ndarray, gradient: np.ndarray, log_weight: np.ndarray | None = None
    ) -> None:
        self.position, self.gradient, self.weighted = position, gradient, log_weight is not None
        logs = np.zeros(len(position)) if log_weight is None else log_weight - log_weight.max()
        self.log_weight = logs - np.log(np.exp(logs).mean())
        self.weight = np.exp(self.log_weight)
        self.efficiency = float(1 / np.mean(self.weight**2))
        self.keep(len(position))

    def keep(self, effective: float) -> None:
        """Size the pool to be worth at least this many equally weighted witnesses."""
        self.stride = max(1, int(len(self.position) * self.efficiency / effective))
        self.pool = slice(None, None, self.stride)
        self.pool_weight = self.weight[self.pool] / self.weight[self.pool].mean()

    def centred(self, rows: np.ndarray) -> np.ndarray:
        """Rows of the pool, less their mean."""
        return rows - self.pool_weight @ rows / len(rows)

    def spread(self, values: np.ndarray) -> float:
        """The root mean square of values, or of rows of them, over the pool."""
        return float(np.sqrt(np.mean(self.pool_weight @ values**2) / len(values)))

    def gather(self, blocks: Iterable[dict[str, np.ndarray]]) -> tuple[Any, Any]:
        """From blocks of named statistics: each group's mean, and the pool's rows."""
        sums: dict[str, np.ndarray] = {}
        pool: dict[str, np.ndarray] = {}
        start, members = 0, len(self.position) // GROUPS
        for block in blocks:
            stop = start + len(next(iter(block.values())))
            owners = np.arange(start, stop) // members
            groups = np.arange(owners[0], owners[-1] + 1)
            shares = (owners == groups[:, None]) * self.weight[start:stop] / members
            shares[shares < 1e-30] = 0  # subnormal numbers are slow
            kept = slice(-(-start // self.stride), -(-stop // self.stride))
            for name, rows in block.items():
                if not start:
                    sums[name] = np.zeros((GROUPS, rows.shape[1]))
                    pool[name] = np.empty((len(self.pool_weight), rows.shape[1]), rows.dtype)
                sums[name][groups] += shares.astype(rows.dtype) @ rows
                pool[name][kept] = rows[-start % self.stride :: self.stride]
            start = stop
        return {name: self._ratio(total) for name, total in sums.items()}, pool

    def by_group(self, rows: np.ndarray) -> np.ndarray:
        """Each group's estimate of the mean of one row per witness."""
        shares = self.weight.reshape(GROUPS, 1, -1) * GROUPS / len(rows)
        return self._ratio((shares @ rows.reshape(GROUPS, -1, rows.shape[1]))[:, 0])

    def _ratio(self, sums: np.ndarray) -> np.ndarray:
        """Divide weighted sums by their weights, to first order about the mean of all groups."""
        return sums - (self.weight.reshape(GROUPS, -1).mean(1, keepdims=True) - 1) * sums.mean(0)
