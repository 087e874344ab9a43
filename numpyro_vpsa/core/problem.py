"""A model made ready to run: its target, and where its particles start."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np

from . import replay
from .arrays import KEY, Array, Arrays
from .field import Field, without_landmarks
from .program import Program, jit_quickly, stage
from .target import MEANS, POSITION, Kind, Output, Target

CENTRE, SPREAD = ("start", "centre"), ("start", "spread")  # the outputs of ``Problem.start``
_RADIUS = 2.0  # of NumPyro's default start, in unconstrained space
_REACH = 30.0  # half of the starts are spread up to this much wider, to find distant modes


@dataclass(frozen=True)
class Call:
    """A model and the arguments to call it with."""

    model: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self) -> Any:
        return self.model(*self.args, **self.kwargs)


@dataclass(frozen=True)
class Problem:
    """What a dynamics needs to know of a model."""

    call: Call | None  # None for a bare potential
    target: Target
    start: Program | None  # from a key to the centre and spread of the starting points
    strategy: Callable[..., Any] | None = None  # that made ``start``
    branch: np.ndarray | None = None  # (n, d), draws of the phase to continue from

    def starting_at(self, position: np.ndarray) -> "Problem":
        """The same problem, with every particle starting at one flat position."""
        outputs = {CENTRE: position.astype(self.target.dtype), SPREAD: np.zeros(position.size)}
        return dataclasses.replace(self, start=stage(lambda _: outputs, KEY))

    @cached_property
    def population_sites(self) -> tuple[str, ...]:
        """Deterministic sites that depend on the means alone."""
        reads = self.target.program.reads
        return tuple(
            output[1]
            for output in self.target.outputs(Kind.VALUE)
            if reads(output, MEANS) and not reads(output, POSITION)
        )

    @property
    def sample_sites(self) -> tuple[str, ...]:
        """The sites that differ from draw to draw."""
        names = (name for _, name in self.target.outputs(Kind.VALUE))
        return tuple(name for name in names if name not in self.population_sites)

    @property
    def bytes_per_draw(self) -> int:
        """The memory that a draw takes while a fit is put together."""
        target = self.target
        values = target.program.size(target.outputs(Kind.VALUE))
        return 2 * (values + target.dtype.itemsize * (target.dimension + 3))

    def on_host(self) -> "Problem":
        """The same problem with NumPy data, which any runtime can take."""
        target, start = jax.device_get((self.target, self.start))
        return dataclasses.replace(self, target=target, start=start)

    def observed(self) -> Arrays:
        """The data at each observed site."""
        outputs = self.target.outputs(Kind.OBSERVED)
        rows = _evaluate(self.target, self.target.empty_field(), self._origin(), outputs)
        return {name: np.asarray(value)[0] for (_, name), value in rows.items()}

    def samples(self, positions: np.ndarray, field: Field) -> Arrays:
        """Constrained latents and deterministic sites at each position."""
        return self.values(Kind.VALUE, positions, field, self.sample_sites)

    def mean_fields(self, field: Field) -> Arrays:
        """Each ``mean_field`` site, and what depends on those alone."""
        means = self.target.layout.means.unpack(self.means(field))
        values = self.values(Kind.VALUE, self._origin(), field, self.population_sites)
        return means | {name: rows[0] for name, rows in values.items()}

    def means(self, field: Field) -> np.ndarray:
        """What the model's ``mean_field`` calls return, packed."""
        logs = self.target.layout.log_means
        return np.asarray(_means(self.target, field) if logs else field.mean)

    def starting_points(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Points from the init strategy, or by default dispersed widely enough to find modes."""
        assert self.start is not None
        keys = rng.integers(2**32, size=(count if self.start.reads(CENTRE, 0) else 1, 2))
        centre, spread = map(np.asarray, _locations(self.start, keys.astype(np.uint32)))
        noise = rng.uniform(-_RADIUS, _RADIUS, (count, self.target.dimension))
        reach = np.ones((count, 1))
        reach[1::2] = _REACH ** rng.random(reach[1::2].shape)
        points = centre + spread * reach * noise
        if spread.any():
            points[::4] = noise[::4]  # NumPyro's default, which suits vague priors
        return points.astype(self.target.dtype)

    def values(
        self, kind: Kind, positions: np.ndarray, field: Field, sites: tuple[str, ...] | None = None
    ) -> Arrays:
        """The program's outputs of a kind at each position, by site name."""
        program = self.target.program
        outputs = tuple(o for o in program.outputs(kind) if sites is None or o[1] in sites)
        values = {output[1]: program.empty(output, len(positions)) for output in outputs}
        if not outputs:
            return values
        block = 4 * replay.block_size(program.width(outputs, POSITION), len(positions))
        means = without_landmarks(field)
        blocks = replay.in_blocks(
            lambda x: _evaluate(self.target, means, x, outputs), positions, block
        )
        for start, results in zip(range(0, len(positions), block), blocks, strict=True):
            for (_, name), rows in results.items():
                values[name][start : start + len(rows)] = rows
        return values

    def no_finite_start(self, points: np.ndarray, field: Field) -> ValueError:
        """Say why the energy or its gradient is not finite at any of the points."""
        observed = self.observed()
        terms = self.values(Kind.FEATURE, points, field) | self.values(Kind.ENERGY, points, field)
        sites = [n for n, v in terms.items() if not np.isfinite(v).reshape(len(v), -1).all(1).any()]
        suspects = [name for name in observed if name in sites] or list(observed)
        for name in suspects:
            if not np.isfinite(observed[name]).all():
                return ValueError(
                    f"The data observed at site {name!r} hold NaN or infinite values. Remove "
                    "them, or fill them with any valid value and mask them."
                )
        where = f"at site {sites[0]!r}" if sites else "in the energy or its gradient"
        if self.call is not None:
            arguments = dict(enumerate(self.call.args)) | dict(self.call.kwargs)
            for path, leaf in jax.tree.leaves_with_path(list(arguments.values())):
                array = np.asarray(leaf)
                if array.dtype.kind == "f" and not np.isfinite(array).all():
                    name = f"{list(arguments)[path[0].idx]!r}{jax.tree_util.keystr(path[1:])}"
                    return ValueError(
                        f"Model argument {name} holds NaN or infinite values, and the result is "
                        f"not finite {where}. Remove or impute them."
                    )
        supported = self.values(Kind.SUPPORTED, points, field)
        for name in suspects:
            if not supported[name].any():
                return ValueError(
                    f"The data observed at site {name!r} lie outside its support. Correct them, "
                    "or choose a distribution that allows them."
                )
        return ValueError(
            f"No finite starting point: all {len(points)} tried gave NaN or infinity {where}. "
            "Look there for NaN data or invalid parameters, or pass "
            "init_strategy=init_to_value(values=...) with a point that is valid."
        )

    def _origin(self) -> np.ndarray:
        return np.zeros((1, self.target.dimension), self.target.dtype)


_means = jit_quickly(Target.means)


@jit_quickly
def _locations(start: Program, keys: Array) -> tuple[jax.Array, jax.Array]:
    outputs = jax.vmap(lambda key: start([CENTRE, SPREAD], key))(keys)
    return outputs[CENTRE], outputs[SPREAD]


@jit_quickly(static_argnums=3)
def _evaluate(target: Target, field: Field, x: Array, outputs: tuple[Output, ...]) -> Any:
    return jax.vmap(lambda x: target.evaluate(outputs, x, field))(x)
