"""Algorithm 1 for a general McKean–Vlasov equation, without a NumPyro model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from ..core.arguments import (
    Purpose,
    generator,
    key_words,
    require_count,
    require_key,
    require_memory,
    require_number,
)
from ..core.arrays import KEY, Tree, vector
from ..core.errors import ConvergenceError
from ..core.layout import Packing
from ..core.program import Program, stage
from ..core.replay import block_size
from ..solvers import euler
from ..solvers.euler import Euler, Streams

_OUT = "simulate", "out"  # the one output of each program here


@dataclass(frozen=True, repr=False, eq=False)
class Simulation:
    """The law of a McKean–Vlasov equation along one witness path.

    Attributes:
        times: The ``save_at`` times, shaped ``(k,)``.
        snapshots: The particles at those times: a pytree with leading axes ``(k, n)``.
        samples: The particles at the end: a pytree with leading axis ``n``.
        path: Each step's witnesses, as a pytree with leading axes ``(T, num_witnesses)``.
    """

    times: np.ndarray
    snapshots: Tree
    samples: Tree
    path: Tree
    _replay: Callable[[np.ndarray, int], tuple[Tree, Tree]]

    def replay(self, rng_key: jax.Array, num_samples: int) -> "Simulation":
        """New particles along the same path, i.i.d. given it, in ``O(nT)`` work."""
        draws = self._replay(key_words(require_key(rng_key)), num_samples)
        return Simulation(self.times, *draws, self.path, self._replay)


def simulate(
    rng_key: jax.Array,
    drift: Callable[[Any, Tree, Tree, Any], Tree],
    init: Callable[[jax.Array], Tree],
    *,
    sigma: Any,
    step_size: float,
    num_steps: int,
    num_samples: int = 1000,
    num_witnesses: int = 1,
    xi: Callable[[jax.Array], Any] | None = None,
    save_at: Sequence[float] | None = None,
) -> Simulation:
    """Simulate ``dX = E Ĝ(t, X, Y, ξ) dt + σ dB``, where Y is an independent copy of X.

    Args:
        rng_key: A JAX key.
        drift: ``Ĝ(t, x, y, xi)``, an unbiased estimate of the drift on particle ``x`` from
            one witness ``y``. It returns a pytree like ``x``, and need not be a gradient.
        init: A function from a key to one particle, a pytree of arrays drawn from μ₀.
        sigma: σ: a number, or a pytree like a particle for each leaf's own.
        step_size: η.
        num_steps: T.
        num_samples: How many particles to return.
        num_witnesses: How many witnesses each step averages ``drift`` over.
        xi: A function from a key to one draw of ξ from ν, made once per step and shared by
            all particles. Without it ``drift`` gets None.
        save_at: Times to record, multiples of ``step_size``. By default, the end.

    Raises:
        ConvergenceError: If the particles become NaN or infinite.
    """
    words, eta = key_words(require_key(rng_key)), require_number("step_size", step_size)
    num_steps, witnesses = (
        require_count("num_steps", num_steps),
        require_count("num_witnesses", num_witnesses),
    )
    require_count("num_samples", num_samples)
    steps = euler.steps_at([eta * num_steps] if save_at is None else save_at, eta, num_steps)
    example = jax.eval_shape(init, KEY)
    leaves, structure = jax.tree.flatten(example)
    packing = Packing(tuple((str(i), leaf.shape) for i, leaf in enumerate(leaves)))
    require_memory(f"A path of {num_steps:,} steps", 8.0 * num_steps * witnesses * packing.size)

    def unpack(x: Any) -> Tree:
        return jax.tree.unflatten(structure, list(packing.unpack(x).values()))

    def pack(tree: Tree, source: str) -> jax.Array:
        if (shapes := jax.tree.map(jnp.shape, tree)) != jax.tree.map(lambda s: s.shape, example):
            raise ValueError(
                f"{source} must return a pytree shaped like a particle, but gave {shapes}."
            )
        return ravel_pytree(tree)[0].astype(float)

    def estimate(t: jax.Array, x: jax.Array, y: jax.Array, key: jax.Array) -> dict[Any, jax.Array]:
        return {_OUT: pack(drift(t, unpack(x), unpack(y), xi(key) if xi else None), "drift")}

    x = vector(packing.size)
    velocity = stage(estimate, jax.ShapeDtypeStruct((), x.dtype), x, x, KEY)
    law = Partial(_start, stage(lambda key: {_OUT: pack(init(key), "init")}, KEY))
    schedule = euler.schedule(np.full(num_steps, eta), x.dtype)
    blank = Euler(
        Partial(_drift, velocity), None, *schedule, _noise_levels(sigma, example, x.dtype)
    )
    width = witnesses * velocity.width([_OUT], 1)
    streams = Streams.new(generator(words, Purpose.PATH))
    transition = euler.record_path(
        blank,
        Partial(_testify),
        law,
        streams,
        witnesses=witnesses,
        block=block_size(width),
        tick=_idle,
    )

    def replay(words: np.ndarray, count: int) -> tuple[Tree, Tree]:
        count = require_count("num_samples", count)
        require_memory(
            f"num_samples={count:,}",
            2.0 * count * (len(steps) + 1) * packing.size * x.dtype.itemsize,
        )
        streams, block = (
            Streams.new(generator(words, Purpose.DRAWS)),
            block_size(width, count),
        )
        blocks = euler.follow(
            transition, law, streams, count, [*steps, num_steps], block=block, tick=_idle
        )
        rows = np.concatenate(list(blocks), 1)
        if not np.isfinite(rows).all():
            raise ConvergenceError(
                "The particles became NaN or infinite. Lower step_size, or check drift and init."
            )
        return jax.device_put((unpack(rows[:-1]), unpack(rows[-1])))

    return Simulation(
        steps * eta, *replay(words, num_samples), unpack(transition.records[0]), replay
    )


def _noise_levels(sigma: Any, example: Tree, dtype: np.dtype) -> np.ndarray:
    """σ for each entry of a flat particle."""
    try:
        levels = jax.tree.leaves(jax.tree.broadcast(sigma, example))
        pairs = zip(levels, jax.tree.leaves(example), strict=True)
        flat = np.concatenate([np.broadcast_to(level, leaf.shape).ravel() for level, leaf in pairs])
    except ValueError as error:
        raise ValueError(
            f"sigma must be a number or a pytree like a particle, but is {sigma!r}."
        ) from error
    if not (np.isfinite(flat) & (flat >= 0)).all():
        raise ValueError(f"sigma must be finite and ≥ 0, but is {sigma!r}.")
    return flat.astype(dtype)


def _drift(velocity: Program, t: jax.Array, x: jax.Array, record: Any) -> jax.Array:
    witnesses, key = record
    return jax.vmap(lambda y: velocity([_OUT], t, x, y, key)[_OUT])(witnesses).mean(0)


def _start(init: Program, key: jax.Array) -> jax.Array:
    return init([_OUT], key)[_OUT]


def _testify(witnesses: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    return witnesses, key


def _idle() -> None:
    """This runs in the calling thread, which an interrupt reaches by itself."""
