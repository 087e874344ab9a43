"""A model made ready to run: its energy, and where its particles start."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import engine, lowering, model
from .energy import Energy, Field
from .model import Call
from .program import Program, jit_quickly, stage


@dataclass(frozen=True)
class Problem:
    """What a dynamics needs to know of a model."""

    call: Call | None  # None for a bare potential
    energy: Energy
    start: Program | None  # from a key to the centre and spread of the starting points
    strategy: Callable[..., Any] | None = None  # that made ``start``
    found: np.ndarray | None = None  # points from earlier chains, to start from instead

    @staticmethod
    def from_model(
        call: Call, temperature: float, strategy: Callable[..., Any] | None
    ) -> "Problem":
        leaves = jax.tree.leaves((call.args, dict(call.kwargs)))
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            raise TypeError(
                "The model's arguments are traced, but VPSA decides from real data when to stop. "
                "Call it outside jit and vmap; it reuses its compiled code by itself."
            )
        layout, start = lowering.survey(call, strategy)
        program = lowering.lower(call, layout)
        return Problem(
            call, Energy(program, program.scalars.dtype.type(temperature), layout), start, strategy
        )

    @staticmethod
    def from_potential(
        potential_fn: Callable[[Any], Any], example: Any, temperature: float
    ) -> "Problem":
        layout, program = lowering.lower_potential(potential_fn, example)
        energy = Energy(program, program.scalars.dtype.type(temperature), layout)
        return Problem(None, energy, None).starting_at(example)

    def starting_at(self, point: Any) -> "Problem":
        """The same problem, with every particle starting at one unconstrained pytree."""
        latents = self.energy.layout.latents
        if self.call is None:
            point = dict(zip(latents.names, jax.tree.leaves(point), strict=True))
        for name, shape in latents.shapes:
            if name not in point or np.shape(point[name]) != shape:
                raise ValueError(f"init_params needs an unconstrained {name!r} of shape {shape}.")
        return self.starting_at_vector(
            np.concatenate([np.ravel(point[name]) for name in latents.names])
        )

    def starting_at_vector(self, position: np.ndarray) -> "Problem":
        """The same problem, with every particle starting at one flat position."""
        outputs = {"centre": position.astype(self.energy.dtype), "spread": np.zeros(position.size)}
        return dataclasses.replace(self, start=stage(lambda _: outputs, lowering.KEY))

    def starting_from(self, init: Callable[[jax.Array], Any]) -> "Problem":
        """The same problem, where ``init(key)`` draws a dict of constrained latents."""
        latents = self.energy.layout.latents

        def start(key: jax.Array) -> dict[str, jax.Array]:
            values = init(key)
            if self.call is None:
                point = dict(zip(latents.names, jax.tree.leaves(values), strict=True))
            else:
                point = model.unconstrain(self.call, values, dict(latents.shapes), "init")
            return {"centre": latents.pack(point), "spread": jnp.zeros(latents.size)}

        return dataclasses.replace(self, start=stage(start, lowering.KEY), strategy=init)

    @cached_property
    def population_sites(self) -> tuple[str, ...]:
        """Deterministic sites that depend on the means alone."""
        program = self.energy.program
        return tuple(
            name.removeprefix("value/")
            for name in program.outputs("value/")
            if program.reads(name, lowering.MEANS) and not program.reads(name, lowering.POSITION)
        )

    @property
    def bytes_per_draw(self) -> int:
        """The memory that a draw takes while a fit is put together."""
        program = self.energy.program
        return 2 * (
            program.size(program.outputs("value/"))
            + self.energy.dtype.itemsize * (self.energy.dimension + 3)
        )

    def on_host(self) -> "Problem":
        """The same problem with NumPy data, which any runtime can take."""
        energy, start = jax.device_get((self.energy, self.start))
        return dataclasses.replace(self, energy=energy, start=start)

    def observed(self) -> dict[str, np.ndarray]:
        """The data at each observed site."""
        energy = self.energy
        names = tuple(energy.program.outputs("observed/"))
        rows = _evaluate(
            energy, energy.empty_field(), np.zeros((1, energy.dimension), energy.dtype), names
        )
        return {
            name.removeprefix("observed/"): np.asarray(value)[0] for name, value in rows.items()
        }

    def samples(self, positions: np.ndarray, field: Field) -> dict[str, np.ndarray]:
        """Constrained latents and deterministic sites at each position."""
        return self.values("value/", positions, field, without=self.population_sites)

    def mean_fields(self, field: Field) -> dict[str, np.ndarray]:
        """Each ``mean_field`` site, and what depends on those alone."""
        means = self.energy.layout.means.unpack(self.means(field))
        if not self.population_sites:
            return means
        values = self.values(
            "value/", np.zeros((1, self.energy.dimension), self.energy.dtype), field
        )
        return means | {name: values[name][0] for name in self.population_sites}

    def means(self, field: Field) -> np.ndarray:
        """What the model's ``mean_field`` calls return, packed."""
        return np.asarray(
            _means(self.energy, field) if self.energy.layout.log_means else field.mean
        )

    def block(self, count: int = 0) -> int:
        """Particles per compiled call, when there are ``count`` to move."""
        # The block sets the size of the ensemble, which is larger for witnesses and where cheap.
        larger = self.energy.layout.interacting or self.energy.width <= 16
        return engine.block_size(self.energy.width, count, 512 if larger else 256)

    def starting_points(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Points from the init strategy, or by default dispersed widely enough to find modes."""
        if self.found is not None:
            return rng.choice(self.found, count)
        assert self.start is not None
        keys = rng.integers(2**32, size=(count if self.start.reads("centre", 0) else 1, 2))
        centre, spread = map(np.asarray, _locations(self.start, keys.astype(np.uint32)))
        noise = rng.uniform(-2, 2, (count, self.energy.dimension))
        reach = np.ones((count, 1))
        reach[1::2] = np.exp(rng.uniform(0, np.log(30), reach[1::2].shape))
        points = centre + spread * reach * noise
        if spread.any():
            points[::4] = noise[::4]  # NumPyro's default, which suits vague priors
        return points.astype(self.energy.dtype)

    def values(
        self, prefix: str, positions: np.ndarray, field: Field, without: tuple[str, ...] = ()
    ) -> dict[str, np.ndarray]:
        """The program's outputs under ``prefix`` at each position, by site name."""
        names = tuple(
            n for n in self.energy.program.outputs(prefix) if n.removeprefix(prefix) not in without
        )
        block = engine.block_size(
            self.energy.program.width(names, lowering.POSITION), len(positions)
        )
        arguments = (self.energy, field._replace(landmarks=None, weights=None))
        values = {
            name.removeprefix(prefix): self.energy.program.empty(name, len(positions))
            for name in names
        }
        blocks = engine.in_blocks(lambda x: _evaluate(*arguments, x, names), positions, 4 * block)
        for start, outputs in zip(range(0, len(positions), 4 * block), blocks, strict=True):
            for name, rows in outputs.items():
                values[name.removeprefix(prefix)][start : start + len(rows)] = rows
        return values

    def no_finite_start(self, points: np.ndarray, field: Field) -> ValueError:
        """Say why the energy or its gradient is not finite at any of the points."""
        observed = self.observed()
        terms = self.values("feature/", points, field) | self.values("energy/", points, field)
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
        supported = self.values("supported/", points, field)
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


_means = jit_quickly(Energy.means)


@jit_quickly
def _locations(start: Program, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    outputs = jax.vmap(lambda key: start(["centre", "spread"], key))(keys)
    return outputs["centre"], outputs["spread"]


@jit_quickly(static_argnums=3)
def _evaluate(energy: Energy, field: Field, x: jax.Array, names: tuple[str, ...]) -> Any:
    return jax.vmap(lambda x: energy.evaluate(names, x, field))(x)
