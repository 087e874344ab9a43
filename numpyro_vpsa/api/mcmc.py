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

from ..core.arguments import Purpose, generator, require_key
from ..core.cloud import Cloud
from ..core.parallel import Workers
from ..core.problem import Call, Problem
from ..core.progress import Monitor
from ..core.solution import Chain, Dynamics, Seeds, Solution
from ..modelling import lowering, trace
from ..results import draws, messages
from ..solvers import checks

SEGMENT = 1024  # draws from one path, which is about what a default run takes from it
_MEANS = "_mean_fields"  # rides in z, which is all that postprocessing is given
_STATISTICS = {"accept_prob": 1.0, "diverging": 0.0, "potential_energy": np.nan}  # if absent
_KEPT_SUPPLIES, _COMPARED_CHAINS = 64, 8  # which bound the kernel's memory
_BUFFER_FLOATS, _LEAST_BUFFER = 2**16, 32  # MCMC's progress bar copies the state at every draw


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
    """The draws of chains that started together, as a function of their origins and keys."""

    def __init__(
        self,
        problem: Problem,
        dynamics: Dynamics,
        origins: np.ndarray,
        starts: np.ndarray,
        workers: Workers,
    ) -> None:
        self.problem, self.workers = problem, workers
        # MCMC may start chains one at a time, and they have to break a tie between phases alike.
        shared = 0 * origins[0] if problem.target.layout.interacting else origins[0]
        groups = [(problem, origins)]
        if starts.size:
            groups = [
                (problem.starting_at(x), o[None]) for x, o in zip(starts, origins, strict=True)
            ]
        self.sources = [
            dynamics.solutions(p, Seeds(shared, o), SEGMENT, workers) for p, o in groups
        ]
        self.segment, self.drawn_for = -1, b""
        self.failure = self._renew()

    def rows(self, segment: int, keys: np.ndarray) -> tuple[np.ndarray, str | None]:
        """Each chain's draws in a segment, and any failure met on the way to them."""
        failures = [self._renew() for _ in range(self.segment, segment)]
        if self.drawn_for != keys.tobytes():

            def draw(job: tuple[Chain, np.ndarray]) -> draws.Replayed:
                rng = generator(job[1], Purpose.DRAWS, segment)
                return draws.draw(self.problem, job[0].path, rng, SEGMENT, self.workers.monitor)

            drawn = self.workers.map(draw, list(zip(self.chains, keys, strict=True)))
            self.table, self.drawn_for = np.stack([*map(_table, drawn)]), keys.tobytes()
            failures.append(draws.spoilt(drawn))
        return self.table, next(filter(None, failures), None)

    def _renew(self) -> str | None:
        solutions: list[Solution] = [next(source) for source in self.sources]
        self.chains = [chain for solution in solutions for chain in solution.chains]
        self.segment, self.drawn_for = self.segment + 1, b""
        return next(filter(None, map(messages.verdict, solutions)), None)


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
        self, args: tuple[Any, ...], kwargs: dict[str, Any], point: Any = None
    ) -> Problem: ...

    @abstractmethod
    def complain(self, failure: str | None) -> None: ...

    @property
    def model(self) -> Callable[..., Any] | None:
        """The model, with its mean fields frozen so that ArviZ can run it."""
        if self._model is None or self._last_means is None:
            return self._model
        return partial(trace.run_frozen, self._model, self._last_means)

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
        call, layout = Call(self._model, model_args, model_kwargs), problem.target.layout

        def constrain(z: dict[str, jax.Array]) -> dict[str, jax.Array]:
            means = layout.means.unpack(z.get(_MEANS)) if layout.means.size else {}
            run = trace.run_at(call, z, means, enumeration_dim=layout.enumeration_dim)
            values = lowering.site_values(run)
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
        self._finished: list[Cloud] = []

    def _set_problem(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], start: Any, batch: int
    ) -> None:
        if isinstance(start, dict):
            start = {name: value for name, value in start.items() if name != _MEANS}
        example = jax.tree.map(lambda leaf: np.zeros(jnp.shape(leaf)[batch:]), start)
        self._structure = jax.tree.structure(example)
        with jax.core.eval_context():
            problem = self.prepare(args, kwargs, example).on_host()
        if self._problem is None or not problem.target.program.same_as(
            self._problem.target.program
        ):
            self._forget()
        self._problem = problem

    def _flatten(self, start: Any, batch: tuple[int, ...]) -> Any:
        assert self._problem is not None
        if start is None:
            return np.zeros((*batch, 0), np.float32)
        names = self._problem.target.layout.latents.names
        leaves = jax.tree.leaves(start) if self._model is None else [start[name] for name in names]
        return jnp.concatenate(
            [jnp.reshape(leaf, (*batch, -1)) for leaf in leaves], -1, dtype=float
        )

    def _showing(self, state: VPSAState, row: Any) -> VPSAState:
        assert self._problem is not None
        layout = self._problem.target.layout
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
        target, batch, x64 = self._problem.target, origin.shape[:-1], jax.config.jax_enable_x64
        shapes = (
            jax.ShapeDtypeStruct((*batch, self._buffer_size, target.dimension + 3), target.dtype),
            jax.ShapeDtypeStruct((*batch, target.layout.means.size), target.dtype),
        )

        def host(*args: Any) -> Any:
            with jax.enable_x64(x64), jax.default_device(_own_devices()[0]):
                return function(*map(np.asarray, args))

        return jax.pure_callback(host, shapes, origin, *args, vmap_method="broadcast_all")

    @property
    def _buffer_size(self) -> int:
        assert self._problem is not None
        columns = 2 ** np.ceil(np.log2(self._problem.target.dimension + len(_STATISTICS)))
        return int(np.clip(_BUFFER_FLOATS / columns, _LEAST_BUFFER, SEGMENT))

    def _begin(self, origins: np.ndarray, starts: np.ndarray) -> Any:
        flat = origins.reshape(-1, origins.shape[-1])
        with Monitor() as monitor:
            supply = self._new_supply(flat, starts.reshape(len(flat), starts.shape[-1]), monitor)
        self.complain(supply.failure)
        populations = [chain.path.population() for chain in supply.chains]
        if not supply.failure and not np.isnan(error := supply.chains[0].report.field_error):
            # MCMC may start chains one at a time, so each is compared with those before it.
            clouds = [
                Cloud(x, x, np.nan * w, np.log(w + np.finfo(float).tiny)) for x, w in populations
            ]
            self._finished = [*self._finished, *clouds][-_COMPARED_CHAINS:]
            allowed, rng = (
                max(error, checks.path_tolerance(SEGMENT)),
                generator(flat[0], Purpose.JUDGE),
            )
            gaps = checks.gaps(self._finished, allowed, supply.problem.target.layout, rng)
            self.complain(messages.explain(gaps.finding))
        rows = np.stack([np.resize(x, (self._buffer_size, x.shape[1])) for x, _ in populations])
        return self._reply(supply, np.pad(rows, [(0, 0), (0, 0), (0, len(_STATISTICS))]), origins)

    def _refill(self, origins: np.ndarray, keys: np.ndarray, positions: np.ndarray) -> Any:
        flat = origins.reshape(-1, origins.shape[-1])
        segment, offset = divmod(int(positions.max()), SEGMENT)
        supply = self._supplies.get(flat.tobytes())
        if supply is None or supply.segment > segment:
            supply = self._new_supply(flat, np.zeros(0), Monitor())
            self.complain(supply.failure)
        table, failure = supply.rows(segment, keys.reshape(flat.shape))
        self.complain(failure)
        return self._reply(supply, table[:, offset : offset + self._buffer_size], origins)

    def _reply(self, supply: _Supply, rows: np.ndarray, origins: np.ndarray) -> Any:
        """A buffer's rows and means, with the batch shape of the chains' origins."""
        batch, layout = origins.shape[:-1], supply.problem.target.layout
        means = np.stack([supply.problem.means(chain.path.field) for chain in supply.chains])
        self._last_means = layout.means.unpack(means[0]) if layout.interacting else None
        return rows.reshape(*batch, *rows.shape[1:]), means.reshape(*batch, means.shape[1])

    def _new_supply(self, origins: np.ndarray, starts: np.ndarray, monitor: Monitor) -> _Supply:
        assert self._problem is not None
        workers = Workers(monitor, _own_devices())
        supply = _Supply(self._problem, self.dynamics, origins, starts, workers)
        self._supplies[origins.tobytes()] = supply
        if len(self._supplies) > _KEPT_SUPPLIES:
            self._supplies.popitem(last=False)
        return supply


def _table(drawn: draws.Replayed) -> np.ndarray:
    columns = [drawn.statistics.get(name, np.full(SEGMENT, v)) for name, v in _STATISTICS.items()]
    return np.column_stack([drawn.positions, *columns]).astype(drawn.positions.dtype)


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
