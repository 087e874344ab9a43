"""The paper's dynamics for a NumPyro model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from .. import checks, engine
from ..arguments import require_count, require_memory, require_number
from ..checks import Report
from ..energy import Array, Energy, Field
from ..problem import Problem
from ..program import Program, jit_quickly
from ..progress import Monitor
from . import euler
from .base import Replayed
from .empirical import empirical_field, field_of
from .euler import Euler, Streams

AUDIT_SIZE = 1024  # virtual particles that follow the whole path, for the checks and the last field


@dataclass(frozen=True)
class Langevin:
    """Algorithm 1 as printed: ``x ← x − η ∇e(x; witnesses) + √(2τη) z`` in unconstrained space.

    It simulates just what is asked, so its draws carry the bias of the step size and the
    noise of their witnesses. It reports the checks, and raises only on non-finite values.
    The work is ``O(nT + T²)`` for n draws and T steps. The temperature may be 0.

    Args:
        step_size: η.
        num_steps: T.
        num_witnesses: Virtual particles that testify at each step. One is refused where it
            would bias the drift; the bias of more falls as ``1 / num_witnesses``.
        init: A function from a key to a dict of one particle's constrained latents, which
            draws μ₀. By default ``init_strategy`` does.
        save_at: Times, multiples of ``step_size``, to record for ``fit.get_snapshots``.
    """

    step_size: float
    num_steps: int
    num_witnesses: int = 1
    init: Callable[[jax.Array], dict[str, Any]] | None = None
    save_at: Sequence[float] | None = None

    def __post_init__(self) -> None:
        require_number("step_size", self.step_size)
        require_count("num_steps", self.num_steps)
        require_count("num_witnesses", self.num_witnesses)
        euler.steps_at(self.save_at, self.step_size, self.num_steps)

    def paths(
        self, problem: Problem, rng: np.random.Generator, num_samples: int, monitor: Monitor
    ) -> Iterator[tuple["LangevinPath", Report]]:
        """Yield independent paths, which do not depend on ``num_samples``."""
        energy, init = problem.energy, initial_law(problem)
        record = 3 * energy.layout.means.size + self.num_witnesses * energy.dimension + 4
        require_memory(f"A path of {self.num_steps} steps", self.num_steps * record * 8.0)
        self._refuse_bad_start(
            problem, np.asarray(euler.starting_points(init, engine.new_stream(rng), np.arange(64)))
        )
        step_sizes = np.full(self.num_steps, float(self.step_size))
        saved = euler.steps_at(self.save_at, self.step_size, self.num_steps)
        while True:
            monitor.phase("recording the path")
            transition = euler.record_path(
                _transition(energy, None, step_sizes),
                Partial(empirical_field, energy),
                init,
                Streams.new(rng),
                witnesses=self.num_witnesses if energy.layout.interacting else 1,
                block=problem.block(),
                tick=monitor.tick,
            )
            cloud, field, report = audit(problem, transition, init, rng, monitor)
            yield (
                LangevinPath(cloud, field, jax.device_get(transition.records), step_sizes, saved),
                report,
            )

    def _refuse_bad_start(self, problem: Problem, points: np.ndarray) -> None:
        energy = problem.energy
        field, finite, curved = jax.device_get(_inspect(energy, points))
        if not finite:
            raise problem.no_finite_start(points, field)
        if self.num_witnesses == 1 and (curved or energy.nesting > 1):
            raise ValueError(
                f"One witness gives a biased drift here, since the energy is not quadratic in "
                f"mean_field {', '.join(map(repr, energy.layout.means.names))} or nests it. "
                "Use Langevin(num_witnesses=64) or more, or the default dynamics."
            )


class LangevinPath(NamedTuple):
    """The field that each step's witnesses gave."""

    cloud: np.ndarray
    field: Field
    records: Field  # with a leading axis of steps
    step_sizes: np.ndarray
    saved_steps: np.ndarray

    @property
    def saved_fields(self) -> list[Field]:
        last = len(self.step_sizes) - 1
        return [
            Field(*(rows[min(step, last)] for rows in self.records)) for step in self.saved_steps
        ]

    def replay(
        self, problem: Problem, rng: np.random.Generator, count: int, tick: Callable[[], None]
    ) -> Iterator[Replayed]:
        """Yield ``count`` draws, a block at a time."""
        transition = _transition(problem.energy, self.records, self.step_sizes)
        return replay_draws(
            problem, transition, initial_law(problem), self.saved_steps, rng, count, tick
        )


def initial_law(problem: Problem) -> Partial:
    """μ₀, as a function from a key to an unconstrained position."""
    if problem.start is None:
        raise ValueError(
            "This fit started from an init function, which a file cannot hold. "
            "Give it again with fit.starting_from(init) before drawing more."
        )
    return Partial(_draw_start, problem.start)


def replay_draws(
    problem: Problem,
    transition: Euler,
    init: Partial,
    saved_steps: np.ndarray,
    rng: np.random.Generator,
    count: int,
    tick: Callable[[], None],
) -> Iterator[Replayed]:
    """Draws at the end of an Euler path, with their positions at the saved steps."""
    steps, block = [*saved_steps, len(transition.times)], problem.block(count)
    transition = jax.device_put(transition)
    for rows in euler.replay(
        transition, init, Streams.new(rng), count, steps, block=block, tick=tick
    ):
        yield Replayed(
            rows[-1], {"snapshots": rows[:-1].swapaxes(0, 1)} if len(saved_steps) else {}
        )


def audit(
    problem: Problem, transition: Euler, init: Partial, rng: np.random.Generator, monitor: Monitor
) -> tuple[np.ndarray, Field, Report]:
    """Follow virtual particles along a finished path: their last cloud, its field, the checks."""
    total, block = len(transition.times), problem.block()
    steps = [0, 3 * total // 4, total]
    blocks = euler.replay(
        transition, init, Streams.new(rng), AUDIT_SIZE, steps, block=block, tick=monitor.tick
    )
    start, late, cloud = np.concatenate(list(blocks), 1)
    field = field_of(problem.energy, cloud, block)
    if not np.isfinite(cloud).all():
        failure = (
            "The particles became NaN or infinite. Lower step_size, or use the default dynamics."
        )
        return cloud, field, Report(failure, field_error=np.nan, steps=total)
    with np.errstate(all="ignore"):
        mixing, drifting = (
            checks.compare(start, cloud, len(cloud)),
            checks.compare(late, cloud, len(cloud)).drifting,
        )
    remark = None
    if not mixing.forgotten and transition.sigma is not None:
        remark = "Particles remember their start, so this law may not be the stationary one."
    elif drifting is not None:
        remark = "The law was still moving in the last quarter of the path."
    return (
        cloud,
        field,
        Report(memory=mixing.memory, field_error=np.nan, steps=total, remark=remark),
    )


def _transition(energy: Energy, records: Field | None, step_sizes: np.ndarray) -> Euler:
    sigma = np.full(energy.dimension, np.sqrt(2 * energy.temperature), energy.dtype)
    return Euler(Partial(_drift, energy), records, *euler.schedule(step_sizes, energy.dtype), sigma)


def _drift(energy: Energy, _: Array, x: Array, field: Field) -> jax.Array:
    return -energy.value_and_grad(x, field)[1]


def _draw_start(start: Program, key: Array) -> jax.Array:
    where = start(["centre", "spread"], key)
    noise = jax.random.normal(jax.random.fold_in(key, 2**31), where["spread"].shape)
    return where["centre"] + where["spread"] * noise


@jit_quickly
def _inspect(energy: Energy, points: jax.Array) -> tuple[Field, jax.Array, jax.Array]:
    """The points' field, whether any has a finite energy, and whether one witness is biased.

    One witness is unbiased just if the drift under two is the mean of the drifts under each.
    """
    field = empirical_field(energy, points)
    finite = jnp.isfinite(jax.vmap(energy.level, (0, None))(points, field)).any()
    if not field.mean.size:
        return field, finite, jnp.bool_(False)

    def drift(x: jax.Array, witnesses: jax.Array) -> jax.Array:
        return _drift(energy, 0.0, x, empirical_field(energy, witnesses))

    x, y, z = points[:21], points[21:42], points[42:63]
    sets = jnp.stack([jnp.stack(pair, 1) for pair in ((y, y), (z, z), (y, z))])
    first, second, both = jax.vmap(jax.vmap(drift), (None, 0))(x, sets)
    gap = jnp.abs(both - (first + second) / 2).max(1)
    noise = 1e-4 * (jnp.abs(first) + jnp.abs(second)).max(1)
    return field, finite, jnp.mean(~(gap <= noise)) > 0.2
