"""The paper's dynamics for a NumPyro model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from ..core import replay
from ..core.arguments import Purpose, generator, require_count, require_memory
from ..core.arrays import Array, Arrays
from ..core.empirical import empirical_field, features_in_blocks, field_of
from ..core.field import Field
from ..core.parallel import Workers
from ..core.problem import CENTRE, SPREAD, Problem
from ..core.program import Program, jit_quickly
from ..core.progress import Monitor
from ..core.solution import Cause, Chain, Finding, Replayed, Report, Seeds, Solution
from ..core.target import Kind, Target
from . import checks, euler, history
from .adaptive import require_no_params
from .euler import Euler, Streams

Init = Callable[[jax.Array], Mapping[str, Any]] | Mapping[str, Any]

AUDIT_SIZE = 1024  # virtual particles that follow the whole path, for the checks and the last field
_LEAST_POOL = 256  # that serves in their place
_TRIPLES = 21  # of starting points, at which the drift is tested for bias
_ROUNDING = 1e-4  # of the drift, within which it counts as linear in the witnesses
_CURVED_SHARE = 0.2  # of the triples; a kink or an overflow upsets fewer


@dataclass(frozen=True)
class Langevin:
    """The published algorithm: ``x ← x − η ∇e(x; witnesses) + √(2τη) z`` in unconstrained space.

    It is Algorithm 1 of Tankala, Nagaraj and Raj (2025). It simulates just what is asked, so its
    draws carry the bias of the step size and the noise of their witnesses. It reports the checks,
    and raises only on non-finite values or where a particle meets zero density. Angles move on
    the circle.
    For n draws and T steps the work is ``O(nT + T²)``, or ``O((n + pool) T)``. The temperature
    may be 0.

    Args:
        step_size: η: a number, one for each step, or a function of the step's index.
        num_steps: T.
        num_witnesses: Virtual particles that testify at each step. One is refused where it
            would bias the drift; the bias of more falls as ``1 / num_witnesses``.
        init: A function from a key to a dict of one particle's constrained latents, which
            draws μ₀, or a dict of arrays of particles to draw from. By default
            ``init_strategy`` does.
        save_at: Times, multiples of ``step_size``, to record for ``fit.history`` and
            ``fit.get_snapshots``. Under a schedule, the nearest steps are taken.
        pool: This many virtual particles take turns as the witnesses, in place of fresh ones.
            That adds a bias of order ``1 / pool``.
        record: Functions of a dict of one particle's sites, whose means join ``fit.history``.
        snapshots: Whether to keep every draw's position at the ``save_at`` times.
    """

    step_size: euler.StepSize
    num_steps: int
    num_witnesses: int = 1
    init: Init | None = None
    save_at: Sequence[float] | None = None
    pool: int | None = None
    record: history.Functions | None = None
    snapshots: bool = True

    def __post_init__(self) -> None:
        euler.require_pool(self.pool, require_count("num_witnesses", self.num_witnesses))
        require_memory(
            f"A path of {self.num_steps} steps", 8.0 * require_count("num_steps", self.num_steps)
        )
        euler.steps_at(self.save_at, euler.step_sizes(self.step_size, self.num_steps))
        history.require_functions(self.record, self.save_at)

    def solve(self, problem: Problem, seeds: Seeds, num_samples: int, workers: Workers) -> Solution:
        """Independent paths, which do not depend on ``num_samples``."""
        target = problem.target
        require_no_params(target, "Langevin")
        record = 3 * target.layout.means.size + (1 + self.num_witnesses) * target.dimension + 4
        require_memory(f"A path of {self.num_steps} steps", self.num_steps * record * 8.0)
        return independent_paths(partial(self._chain, problem, workers.monitor), seeds, workers)

    def _chain(self, problem: Problem, monitor: Monitor, rng: np.random.Generator) -> Chain:
        target, init = problem.target, initial_law(problem)
        points = euler.starting_points(init, replay.new_stream(rng), np.arange(3 * _TRIPLES))
        self._refuse_bad_start(problem, points)
        step_sizes = euler.step_sizes(self.step_size, self.num_steps)
        monitor.phase("recording the path")
        saved = euler.steps_at(self.save_at, step_sizes)
        record = partial(
            euler.record_path,
            _transition(target, None, step_sizes),
            Partial(empirical_field, target),
            init,
            Streams.new(rng),
            witnesses=self.num_witnesses if target.layout.interacting else 1,
            pool=self.pool,
            block=target.block(),
            tick=monitor.tick,
        )
        watch = history.Watch(saved, self.record or {})
        transition, cloud, field, report, failure, remark = audit(
            problem, record, self.num_steps, init, watch, rng, monitor
        )
        saved = saved if self.snapshots else saved[:0]
        records = jax.device_get(transition.records)
        return Chain(
            LangevinPath(cloud, field, records, step_sizes, saved), report, failure, remark
        )

    def _refuse_bad_start(self, problem: Problem, points: np.ndarray) -> None:
        target = problem.target
        field = field_of(target, points)
        finite = np.isfinite(sum(problem.values(Kind.ENERGY, points, field).values(), np.zeros(1)))
        if field.mean.size:
            features = replay.join(features_in_blocks(target, field, points))
            finite = finite & (features < np.inf).all(1)
        if not finite.any():
            raise problem.no_finite_start(points, field)
        alone = self.num_witnesses == 1 and field.mean.size
        if alone and (target.nesting > 1 or _is_curved(target, points)):
            raise ValueError(
                f"One witness gives a biased drift here, since the energy is not quadratic in "
                f"mean_field {', '.join(map(repr, target.layout.means.names))} or nests it. "
                "Use Langevin(num_witnesses=64) or more, or the default dynamics."
            )


class LangevinPath(NamedTuple):
    """The field that each step's witnesses gave."""

    cloud: np.ndarray
    field: Field
    records: Field  # with a leading axis of steps
    step_sizes: np.ndarray
    saved_steps: np.ndarray

    def population(self) -> tuple[np.ndarray, np.ndarray]:
        return self.cloud, np.ones(len(self.cloud))

    def effort(self) -> tuple[int, float]:
        return len(self.step_sizes), float(self.step_sizes[-1])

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
        transition = _transition(problem.target, self.records, self.step_sizes)
        return replay_draws(
            problem, transition, initial_law(problem), self.saved_steps, rng, count, tick
        )


def independent_paths(
    make: Callable[[np.random.Generator], Chain], seeds: Seeds, workers: Workers
) -> Solution:
    """A solution whose chains share nothing."""
    chains = workers.map(make, [generator(w, Purpose.PATH, 0) for w in seeds.chains])
    if any(chain.failure for chain in chains):
        return Solution(chains)
    noisy = checks.witness_noise([chain.path.population()[0] for chain in chains])
    return Solution([chain._replace(remark=noisy or chain.remark) for chain in chains])


def initial_law(problem: Problem) -> Partial:
    """μ₀, as a function from a key to an unconstrained position."""
    if problem.start is None:
        raise ValueError(
            "This fit started from an init function, which a file cannot hold. "
            "Give it again with fit.starting_from(init) before drawing more."
        )
    return Partial(_draw_start, problem.start, problem.target.params)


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
    steps, block = [*saved_steps, len(transition.times)], problem.target.block(count)
    transition = jax.device_put(transition)
    for rows in euler.follow(
        transition, init, Streams.new(rng), count, steps, block=block, tick=tick
    ):
        yield Replayed(
            rows[-1], {"snapshots": rows[:-1].swapaxes(0, 1)} if len(saved_steps) else {}
        )


def audit(
    problem: Problem,
    record: Callable[..., tuple[Euler, np.ndarray | None]],
    total: int,
    init: Partial,
    watch: history.Watch,
    rng: np.random.Generator,
    monitor: Monitor,
) -> tuple[Euler, np.ndarray, Field, Report, Finding | None, Finding | None]:
    """Record a path of ``total`` steps, and watch virtual particles along it.

    Returns it with their last cloud, its field, and the report, failure and remark of the chain.
    They are the pool if that is large, since the interaction has corrected its means.
    """
    steps = [total * quarter // 4 for quarter in range(5)]
    watched = [*steps, *watch.steps.tolist()]
    transition, seen = record(watched=watched)
    if seen is None or seen.shape[1] < _LEAST_POOL:
        block, streams = problem.target.block(), Streams.new(rng)
        blocks = euler.follow(
            transition, init, streams, AUDIT_SIZE, watched, block=block, tick=monitor.tick
        )
        seen = np.concatenate(list(blocks), 1)
    clouds, saved = np.split(seen, [len(steps)])
    angles = problem.target.layout.latents.flags(problem.target.layout.angles)
    start, *_, late, cloud = np.where(angles, (clouds + np.pi) % (2 * np.pi) - np.pi, clouds)
    field = field_of(problem.target, cloud)
    report = Report(field_error=np.nan, steps=total)
    if not np.isfinite(cloud).all():
        return transition, cloud, field, report, Finding(Cause.OVERFLOW), None
    if walled := wall(problem.values(Kind.ENERGY, np.concatenate(clouds), field)):
        return transition, cloud, field, report, walled, None
    times = np.r_[0, np.asarray(transition.step_sizes, float).cumsum()][watch.steps]
    report = replace(report, curves=history.curves(problem, times, saved, watch.functions))
    whole, ending = (
        checks.mixing(x, cloud, len(cloud), problem.target.layout) for x in (start, late)
    )
    remark = Finding(Cause.MOVING) if ending.drift else None
    memory = np.nan if problem.target.layout.quenched else whole.memory
    if whole.remembered and transition.sigma is not None and not np.isnan(memory):
        remark = Finding(Cause.REMEMBERED)
    return transition, cloud, field, replace(report, memory=memory), None, remark


def wall(energies: Arrays) -> Finding | None:
    """Test that no site's energy is infinite or NaN at any particle."""
    walls = (name for name, values in energies.items() if not (values < np.inf).all())
    return next((Finding(Cause.WALL, site=name) for name in walls), None)


def _transition(target: Target, records: Field | None, step_sizes: np.ndarray) -> Euler:
    sigma = (np.sqrt(2 * target.temperature) * target.layout.moving).astype(target.dtype)
    return Euler(
        Partial(_drift, target),
        records,
        *euler.schedule(step_sizes, target.dtype),
        euler.constant(sigma),
    )


def _drift(target: Target, _: Array | float, x: Array, field: Field) -> jax.Array:
    return -target.value_and_grad(x, field._replace(chunks=None))[1]


def _draw_start(start: Program, params: Array, key: Array) -> jax.Array:
    where = start([CENTRE, SPREAD], key, params)
    noise = jax.random.normal(jax.random.fold_in(key, 2**31), where[SPREAD].shape)
    return where[CENTRE] + where[SPREAD] * noise


@jit_quickly
def _is_curved(target: Target, points: jax.Array) -> jax.Array:
    """One witness is unbiased just if the drift under two is the mean of the drifts under each."""

    def drift(x: jax.Array, witnesses: jax.Array) -> jax.Array:
        return _drift(target, 0.0, x, empirical_field(target, witnesses))

    x, y, z = jnp.split(points, 3)
    sets = jnp.stack([jnp.stack(pair, 1) for pair in ((y, y), (z, z), (y, z))])
    first, second, both = jax.vmap(jax.vmap(drift), (None, 0))(x, sets)
    gap = jnp.abs(both - (first + second) / 2).max(1)
    noise = _ROUNDING * (jnp.abs(first) + jnp.abs(second)).max(1)
    return jnp.mean(~(gap <= noise)) > _CURVED_SHARE
