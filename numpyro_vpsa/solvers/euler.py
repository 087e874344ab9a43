"""Algorithm 1 of Tankala, Nagaraj and Raj (2025), for any drift estimator.

Each step is ``x ← x + η Ĝ(t, x, record) + σ √η z``, where the record of step ``k`` is the
testimony of a virtual particle that has followed the first ``k`` steps.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from ..core import replay
from ..core.arrays import Array, Tree
from ..core.program import jit_quickly

_STEPS_PER_CALL = 512  # so that Ctrl-C is seen promptly


class Euler(NamedTuple):
    """A transition on flat positions."""

    drift: Partial  # (t, x, record) → velocity
    records: Tree  # one row per step
    times: Array  # (T,), at the start of each step
    step_sizes: Array  # (T,)
    sigma: Array | None  # (d,); None for a deterministic flow

    def noise_size(self, particle: Array) -> int:
        return 0 if self.sigma is None else particle.size

    def move(self, step: jax.Array, noise: jax.Array, particle: jax.Array) -> jax.Array:
        record, eta = jax.tree.map(lambda rows: rows[step], self.records), self.step_sizes[step]
        particle += eta * self.drift(self.times[step], particle, record)
        if self.sigma is None:
            return particle
        return particle + self.sigma * jnp.sqrt(eta) * replay.gaussian(noise)


class Streams(NamedTuple):
    """The random streams of a set of particles: their starts, their steps, and ξ."""

    start: np.ndarray
    noise: np.ndarray
    xi: np.ndarray

    @staticmethod
    def new(rng: np.random.Generator) -> "Streams":
        return Streams(*(replay.new_stream(rng) for _ in range(3)))


def schedule(step_sizes: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The ``times`` and ``step_sizes`` of a transition."""
    return (np.cumsum(step_sizes) - step_sizes).astype(dtype), step_sizes.astype(dtype)


def steps_at(save_at: Sequence[float] | None, step_size: float, num_steps: int) -> np.ndarray:
    """The step counts at the given times."""
    times = np.atleast_1d(np.asarray(() if save_at is None else save_at, float))
    steps = np.round(times / step_size)
    valid = (
        (np.abs(times / step_size - steps) < 1e-3 + 1e-6 * steps)
        & (steps >= 0)
        & (steps <= num_steps)
    )
    if times.ndim > 1 or not valid.all():
        raise ValueError(
            f"save_at takes times that are multiples of step_size={step_size:g} from 0 to "
            f"{step_size * num_steps:g}, but has {times[~valid].tolist() or times.tolist()}."
        )
    return steps.astype(int)


def record_path(
    blank: Euler,
    testify: Partial,
    init: Partial,
    streams: Streams,
    *,
    witnesses: int,
    block: int,
    tick: Callable[[], None],
) -> Euler:
    """Fill in the records, where ``testify(positions, key)`` makes one from a step's witnesses.

    The virtual particles of a stretch of steps replay the path so far, then testify in turn.
    That visits the triangle of T²/2 moves, and holds only one stretch in memory.
    """
    steps, stretch = len(blank.times), max(1, block // witnesses)
    size = stretch * witnesses
    example = starting_points(init, streams.start, np.arange(size))[:witnesses]
    shapes = jax.eval_shape(testify, example, streams.xi)
    records = jax.tree.map(lambda s: np.zeros((steps, *s.shape), s.dtype), shapes)
    transition = jax.device_put(blank._replace(records=records))
    for begin in range(0, steps, stretch):
        first, span = (
            begin * witnesses,
            np.uint32([begin * witnesses, begin, min(begin + stretch, steps)]),
        )
        ((pool,),) = follow(
            transition, init, streams, size, [begin], block=size, tick=tick, first=first
        )
        records = _testify_in_turn(
            transition, testify, pool.reshape(stretch, witnesses, -1), streams, span
        )
        transition = transition._replace(records=records)
    return transition


def follow(
    transition: Euler,
    init: Partial,
    streams: Streams,
    count: int,
    steps: Sequence[int],
    *,
    block: int,
    tick: Callable[[], None],
    first: int = 0,
) -> Iterator[np.ndarray]:
    """Yield, block by block, positions ``(len(steps), block, d)`` after those many steps."""
    stops = sorted({*replay.checkpoints(max(steps), _STEPS_PER_CALL), *map(int, steps)})
    blocks = replay.replay(
        transition,
        lambda rows: starting_points(init, streams.start, rows),
        streams.noise,
        count,
        stops=stops,
        block=block,
        tick=tick,
        first=first,
    )
    seen = {}
    for _, stop, positions in blocks:
        if stop in steps:
            seen[stop] = positions
        if stop == stops[-1]:
            yield np.stack([seen[step] for step in steps])


@jit_quickly
def starting_points(init: Partial, stream: Array, indices: Array) -> jax.Array:
    """Draws of μ₀ by index, where ``init(key)`` makes one."""
    return jax.vmap(lambda index: init(jax.random.fold_in(stream, index)))(indices)


@jax.jit
def _testify_in_turn(
    transition: Euler, testify: Partial, pool: jax.Array, streams: Streams, span: jax.Array
) -> Tree:
    first, begin, end = span[0], span[1].astype(jnp.int32), span[2].astype(jnp.int32)

    def turn(step: jax.Array, state: Any) -> Any:
        records, pool = state
        record = testify(pool[step - begin], jax.random.fold_in(streams.xi, step))
        records = jax.tree.map(lambda rows, row: rows.at[step].set(row), records, record)
        flat = pool.reshape(-1, pool.shape[-1]).T
        moved = replay.move_all(
            transition._replace(records=records), flat, streams.noise, first, step
        )
        return records, moved.T.reshape(pool.shape)

    return jax.lax.fori_loop(begin, end, turn, (transition.records, pool))[0]
