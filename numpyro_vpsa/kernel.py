"""The ``MCMCKernel`` protocol, served from the same chains as ``VPSA.run``.

``MCMC`` never says how many draws it wants. So a chain's draws come in segments, each from
a path renewed by fresh witnesses: the paths' errors then average out as fast as the draws'.
The state buffers a few draws, and a host callback refills it.
"""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib.xla_client import make_cpu_client
from numpyro.infer.mcmc import MCMCKernel

from . import lowering, model, sampler
from .arguments import generator, require_key
from .checks import Report
from .dynamics.base import Dynamics, Path
from .model import Call
from .parallel import side_by_side
from .problem import Problem
from .progress import Monitor

SEGMENT = 1024
_MEANS = "_mean_fields"  # rides in z, which is all that postprocessing is given
_KEPT_CHAINS = 64


class Buffer(NamedTuple):
    """Draws that are waiting, and what they were drawn for."""

    rows: Any  # (size, d + 3): a position, then accept_prob, diverging and potential_energy
    means: Any
    key: Any
    checksum: Any


class VPSAState(NamedTuple):
    """The state of a chain under ``MCMC``. The last four fields suit ``extra_fields``."""

    i: Any
    rng_key: Any
    warmup_left: Any
    position: Any  # of the next draw in the chain
    origin: Any  # the key words that set the chain's paths
    buffer: Buffer
    z: Any = None
    accept_prob: Any = None
    diverging: Any = None
    potential_energy: Any = None
    mean_fields: Any = None


class _Supply:
    """One chain's draws by position, as a function of its origin and the draws' key."""

    def __init__(
        self, problem: Problem, dynamics: Dynamics, origin: np.ndarray, monitor: Monitor
    ) -> None:
        self.problem, self.monitor = problem, monitor
        self.paths = dynamics.paths(problem, generator(origin, sampler.PATH), SEGMENT, monitor)
        self.segment, self.drawn_for = 0, b""
        self.path, self.report = next(self.paths)

    def rows(self, segment: int, key: np.ndarray) -> tuple[np.ndarray, str | None]:
        """A segment's draws, and any failure met on the way to them."""
        failure = None
        while self.segment < segment:
            self.path, self.report = next(self.paths)
            self.segment, self.drawn_for, failure = (
                self.segment + 1,
                b"",
                failure or self.report.failure,
            )
        if self.drawn_for != key.tobytes():
            rng = generator(key, sampler.DRAWS, segment)
            draws = sampler.draw(self.problem, self.path, rng, SEGMENT, self.monitor)
            absent = {"accept_prob": 1.0, "diverging": 0.0, "potential_energy": np.nan}
            columns = [
                draws.statistics.get(name, np.full(SEGMENT, v)) for name, v in absent.items()
            ]
            self.table = np.column_stack([draws.positions, *columns]).astype(draws.positions.dtype)
            self.drawn_for, failure = key.tobytes(), failure or sampler.spoilt([draws])
        return self.table, failure


class Kernel(MCMCKernel):
    """The part of ``VPSA`` that ``MCMC`` talks to."""

    sample_field = "z"
    default_fields = ("z", "diverging")

    def __init__(
        self,
        model: Callable[..., Any] | None,
        potential_fn: Callable[[Any], Any] | None,
        dynamics: Dynamics,
    ) -> None:
        self._model, self._potential_fn, self.dynamics = model, potential_fn, dynamics
        self._last_means: dict[str, np.ndarray] | None = None
        self._forget()

    @abstractmethod
    def prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], start: Any = None
    ) -> Problem: ...

    @abstractmethod
    def complain(self, failure: str | None) -> None: ...

    @property
    def model(self) -> Callable[..., Any] | None:
        """The model, with its mean fields frozen so that ArviZ can run it."""
        if self._model is None or self._last_means is None:
            return self._model
        return partial(model.run_frozen, self._model, self._last_means)

    def init(
        self,
        rng_key: jax.Array,
        num_warmup: int,
        init_params: Any = None,
        model_args: tuple[Any, ...] = (),
        model_kwargs: dict[str, Any] | None = None,
    ) -> VPSAState:
        """Make each chain's first path."""
        words = jax.random.key_data(rng_key)
        require_key(rng_key[0] if words.ndim > 1 else rng_key)
        self._set_problem(model_args, model_kwargs or {}, init_params, words.ndim - 1)
        start = self._flatten(init_params, words.shape[:-1])
        if isinstance(words, jax.core.Tracer):
            rows, means = self._call_host(self._begin, words, start)
        else:
            rows, means = self._begin(np.asarray(words), np.asarray(start))
        count = np.zeros(words.shape[:-1], np.int32)
        checksum = np.full(count.shape, np.nan, rows.dtype)
        buffer = Buffer(rows, means, words, checksum)
        state = VPSAState(count, rng_key, count + num_warmup, count, words, buffer)
        return jax.device_put(self._showing(state, rows[..., 0, :]))

    def sample(
        self, state: VPSAState, model_args: tuple[Any, ...], model_kwargs: dict[str, Any]
    ) -> VPSAState:
        """Hand out the next draw. Warm-up iterations show witnesses, and cost nothing."""
        size, warm = state.buffer.rows.shape[-2], state.warmup_left == 0
        key, checksum = jax.random.key_data(state.rng_key), _checksum((model_args, model_kwargs))
        # Buffered draws are stale once the key or the data have changed.
        stale = (key != state.buffer.key).any(-1) | (checksum != state.buffer.checksum)
        position = jnp.where(warm & stale, -(-state.position // size) * size, state.position)

        def refill(carry: tuple[Any, Buffer]) -> tuple[Any, Buffer]:
            # The call reads the carry, or XLA would hoist it out of the loop.
            rows, means = self._call_host(self._refill, state.origin, key, position * carry[0])
            return False, Buffer(rows, means, key, jnp.full(position.shape, checksum, rows.dtype))

        # Under vmap a cond would call the host at every draw, where a loop does not.
        empty = jnp.any(warm & (position % size == 0))
        buffer = jax.lax.while_loop(lambda carry: carry[0], refill, (empty, state.buffer))[1]
        index = jnp.where(warm, position, state.i) % size
        state = state._replace(
            i=state.i + 1,
            warmup_left=state.warmup_left - ~warm,
            position=position + warm,
            buffer=buffer,
        )
        return self._showing(
            state, jnp.take_along_axis(buffer.rows, index[..., None, None], -2)[..., 0, :]
        )

    def postprocess_fn(
        self, model_args: tuple[Any, ...], model_kwargs: dict[str, Any]
    ) -> Callable[[Any], Any]:
        """A function from ``z`` to constrained latents and deterministic sites."""
        if self._model is None:
            return lambda z: z
        problem = self._problem or self.prepare(model_args, model_kwargs)
        call, layout = Call(self._model, model_args, model_kwargs), problem.energy.layout

        def constrain(z: dict[str, jax.Array]) -> dict[str, jax.Array]:
            means = layout.means.unpack(z.get(_MEANS)) if layout.means.size else {}
            run = model.run_at(call, z, means, enumeration_dim=layout.enumeration_dim)
            values = {
                name.removeprefix("value/"): v for name, v in lowering.site_values(run).items()
            }
            return {name: v for name, v in values.items() if name not in problem.population_sites}

        return constrain

    def get_diagnostics_str(self, state: VPSAState) -> str:
        return "independent draws"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {
            "_problem": None,
            "_supplies": OrderedDict(),
            "_finished": [],
            "_structure": None,
        }

    def _forget(self) -> None:
        self._problem: Problem | None = None
        self._supplies: OrderedDict[bytes, _Supply] = OrderedDict()
        self._finished: list[tuple[Path, Report]] = []

    def _set_problem(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], start: Any, batch: int
    ) -> None:
        if isinstance(start, dict):
            start = {name: value for name, value in start.items() if name != _MEANS}
        example = jax.tree.map(lambda leaf: np.zeros(jnp.shape(leaf)[batch:]), start)
        self._structure = jax.tree.structure(example)
        with jax.core.eval_context():
            problem = self.prepare(args, kwargs, example).on_host()
        if self._problem is None or not problem.energy.program.same_as(
            self._problem.energy.program
        ):
            self._forget()
        self._problem = problem

    def _flatten(self, start: Any, batch: tuple[int, ...]) -> Any:
        assert self._problem is not None
        if start is None:
            return np.zeros((*batch, 0), np.float32)
        names = self._problem.energy.layout.latents.names
        leaves = jax.tree.leaves(start) if self._model is None else [start[name] for name in names]
        return jnp.concatenate(
            [jnp.reshape(leaf, (*batch, -1)) for leaf in leaves], -1, dtype=float
        )

    def _showing(self, state: VPSAState, row: Any) -> VPSAState:
        assert self._problem is not None
        layout = self._problem.energy.layout
        z = layout.latents.unpack(row[..., :-3])
        if self._model is None:
            z = jax.tree.unflatten(self._structure, list(z.values()))
        elif layout.means.size:
            z[_MEANS] = state.buffer.means
        return state._replace(
            z=z,
            accept_prob=row[..., -3],
            diverging=row[..., -2] > 0,
            potential_energy=row[..., -1],
            mean_fields=layout.means.unpack(state.buffer.means),
        )

    def _call_host(self, function: Callable[..., Any], origin: Any, *args: Any) -> Any:
        assert self._problem is not None
        energy, batch, x64 = self._problem.energy, origin.shape[:-1], jax.config.jax_enable_x64
        shapes = (
            jax.ShapeDtypeStruct((*batch, self._buffer_size, energy.dimension + 3), energy.dtype),
            jax.ShapeDtypeStruct((*batch, energy.layout.means.size), energy.dtype),
        )

        def host(*args: Any) -> Any:
            with jax.enable_x64(x64):
                return function(*map(np.asarray, args))

        return jax.pure_callback(host, shapes, origin, *args, vmap_method="broadcast_all")

    @property
    def _buffer_size(self) -> int:
        """MCMC's progress bar copies the state at every draw, so it has to stay small."""
        assert self._problem is not None
        return int(
            np.clip(2 ** (16 - np.ceil(np.log2(self._problem.energy.dimension + 3))), 32, SEGMENT)
        )

    def _each_chain(self, task: Callable[[Any], Any], batch: tuple[int, ...]) -> Any:
        """Run ``task(index)``, which gives rows, a supply and a failure, for each chain."""
        indices = list(np.ndindex(batch))
        results = side_by_side(lambda i: task(indices[i]), range(len(indices)), _own_devices())
        rows, supplies, failures = zip(*results, strict=True)
        self.complain(next(filter(None, failures), None))
        means = np.stack([supply.problem.means(supply.path.field) for supply in supplies])
        layout = supplies[0].problem.energy.layout
        self._last_means = layout.means.unpack(means[0]) if layout.interacting else None
        return np.stack(rows).reshape(*batch, *rows[0].shape), means.reshape(*batch, means.shape[1])

    def _begin(self, origins: np.ndarray, starts: np.ndarray) -> Any:
        def begin(index: Any) -> Any:
            supply = self._new_supply(origins[index], starts[index], monitor)
            cloud = np.resize(supply.path.cloud, (self._buffer_size, supply.path.cloud.shape[1]))
            self._finished = [*self._finished[-7:], (supply.path, supply.report)]
            return np.pad(cloud, [(0, 0), (0, 3)]), supply, supply.report.failure

        with Monitor() as monitor:
            result = self._each_chain(begin, origins.shape[:-1])
        # MCMC may start chains one at a time, so each is compared with those before it.
        converged = [(path, report) for path, report in self._finished if not report.failure]
        assert self._problem is not None
        self.complain(
            sampler.verdict(self._problem, *map(list, zip(*converged, strict=True)))
            if converged
            else None
        )
        return result

    def _refill(self, origins: np.ndarray, keys: np.ndarray, positions: np.ndarray) -> Any:
        def refill(index: Any) -> Any:
            segment, offset = divmod(int(positions[index]), SEGMENT)
            supply, failure = self._supplies.get(origins[index].tobytes()), None
            if supply is None or supply.segment > segment:
                supply = self._new_supply(origins[index], np.zeros(0), Monitor())
                failure = supply.report.failure
            table, later = supply.rows(segment, keys[index])
            return table[offset : offset + self._buffer_size], supply, failure or later

        return self._each_chain(refill, origins.shape[:-1])

    def _new_supply(self, origin: np.ndarray, start: np.ndarray, monitor: Monitor) -> _Supply:
        assert self._problem is not None
        problem = self._problem.starting_at_vector(start) if start.size else self._problem
        supply = self._supplies[origin.tobytes()] = _Supply(problem, self.dynamics, origin, monitor)
        if len(self._supplies) > _KEPT_CHAINS:
            self._supplies.popitem(last=False)
        return supply


@cache
def _own_devices() -> list[Any]:
    """A CPU runtime for the chains alone.

    A callback holds one of the main runtime's threads, so work that it sent there could
    wait for ever.
    """
    client: Any = make_cpu_client(asynchronous=False, num_devices=1)
    return client.devices()


def _checksum(arguments: Any) -> Any:
    """A number that changes when the model's data do."""
    total: Any = 0.0
    for leaf in jax.tree.leaves(arguments):
        xp = jnp if isinstance(leaf, jax.core.Tracer) else np
        if hasattr(leaf, "dtype") and jax.dtypes.issubdtype(
            getattr(leaf.dtype, "type", object), jax.dtypes.prng_key
        ):
            continue
        values = xp.asarray(leaf).ravel()
        if values.dtype.kind in "fiub":
            total += xp.sum(
                xp.nan_to_num(values * 1.0, posinf=0, neginf=0) * (1 + xp.arange(values.size) % 7)
            )
    return jnp.asarray(total, dtype=float)
