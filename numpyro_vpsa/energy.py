"""The potential that one particle feels in a frozen field, in plain JAX.

With ``x`` unconstrained, means ``m``, their reaction ``g`` and landmarks ``z``::

    e(x) = U(x, m) + g · φ(x, m) + Σⱼ aⱼ W(x, zⱼ) − τ log |det J(x)|

The particle's law in that field is proportional to ``exp(−e / τ)``.
"""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .layout import Layout
from .lowering import MEANS, POSITION
from .program import Program, ignoring_stop_gradient

Array = Any  # NumPy between compiled calls, JAX inside them
_LOG_CAP = 15.0


class Field(NamedTuple):
    """All that a particle knows of the population.

    A ``log=True`` mean is held in linear units of ``exp(offset)``, so that witnesses
    estimate it without bias and nothing underflows.
    """

    mean: Array  # (M,)
    reaction: Array  # (M,)
    offset: Array  # (M,)
    landmarks: Array  # (chunks, chunk size, d)
    weights: Array  # (chunks, chunk size)
    chunks: Array  # how many are in use; changing it needs no compilation
    tether: Array  # (d,), holds coordinates that only the interaction confines, during warm-up
    batch_key: Array  # (2,), the minibatch ξ


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Energy:
    """A model's energy. Methods take one particle; callers vectorise them."""

    program: Program
    temperature: Array
    layout: Layout = dataclasses.field(metadata={"static": True})
    # Halves the cost of pairs. The default dynamics checks it on witnesses as it goes.
    assume_symmetric: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def dimension(self) -> int:
        return self.layout.latents.size

    @property
    def dtype(self) -> np.dtype:
        return self.program.scalars.dtype

    @property
    def is_log(self) -> np.ndarray:
        return self.layout.means.flags(self.layout.log_means)

    @property
    def coupled(self) -> bool:
        """Whether ``e`` depends on the means other than through their reaction."""
        names = [*self._own_sites(), *self._named("feature/"), *self._named("pair/")]
        return any(self.program.reads(name, MEANS) for name in names)

    @property
    def nesting(self) -> int:
        """An upper bound on the length of any chain of means that feed each other."""
        return 1 + sum(self.program.reads(name, MEANS) for name in self._named("feature/"))

    @property
    def width(self) -> int:
        """The largest array in one particle's energy, as a measure of its cost."""
        return self.program.width([*self._named("energy/"), *self._named("feature/")], POSITION)

    def empty_field(self, chunks: int = 1, chunk_size: int = 1) -> Field:
        """A field that exerts no force."""
        zeros = np.zeros(self.layout.means.size, self.dtype)
        shape = (chunks, chunk_size) if self.layout.pairs else (1, 0)
        landmarks = np.zeros((*shape, self.dimension), self.dtype)
        weights, key = np.zeros(shape, self.dtype), np.zeros(2, np.uint32)
        tether = np.zeros(self.dimension, self.dtype)
        return Field(
            zeros + self.is_log, zeros, zeros, landmarks, weights, np.int32(0), tether, key
        )

    def means(self, field: Field) -> jax.Array:
        """What the model's ``mean_field`` calls return, packed."""
        if not self.layout.log_means:
            return field.mean
        logs = field.offset + jnp.log(jnp.where(self.is_log, field.mean, 1.0))
        return jnp.where(self.is_log, logs, field.mean)

    def evaluate(
        self, names: Iterable[str], x: Array, field: Field, y: Array | None = None
    ) -> dict[str, jax.Array]:
        """Outputs of the main program. The reaction reaches ``m`` through ``x`` alone."""
        m = self.means(field)
        return self.program(names, x, m, y, jax.lax.stop_gradient(m), field.batch_key)

    def features(self, x: Array, field: Field) -> jax.Array:
        """``φ(x, m)`` as the model gave it, shaped ``(M,)``."""
        return self._packed(self.evaluate(self._named("feature/"), x, field))

    def pair(self, x: Array, y: Array, field: Field) -> jax.Array:
        """The symmetric part of ``W(x, y)``, summed over sites."""
        orders = [(x, y)] if self.assume_symmetric else [(x, y), (y, x)]
        m, names = self.means(field), self._named("pair/")
        means = [(m, jax.lax.stop_gradient(m)), (jax.lax.stop_gradient(m), m)]
        terms = [
            term
            for (a, b), (m_a, m_b) in zip(orders, means, strict=False)
            for term in self.program(names, a, m_a, b, m_b, field.batch_key).values()
        ]
        return sum(terms[1:], terms[0]) / len(orders)

    def level(self, x: Array, field: Field) -> jax.Array:
        """``U(x, m)`` in full, with the terms that exert no force."""
        return _total(self.evaluate(self._named("energy/"), x, field), "energy/")

    def value_and_grad(self, x: Array, field: Field) -> tuple[jax.Array, jax.Array]:
        """``e(x)``, up to a constant, and its gradient."""
        return self._derive(x, lambda point: (point, field), self._own_sites(), 1.0)

    def reaction(self, x: Array, field: Field, strength: Array = 1.0) -> jax.Array:
        """``∂e/∂m``, whose population mean is ``g``. ``strength`` scales the part from ``U``."""
        sites = self._named("energy/")
        return self._derive(field.mean, lambda m: (x, field._replace(mean=m)), sites, strength)[1]

    def response(self, x: Array, field: Field) -> jax.Array:
        """How ``e(x)`` really changes with ``m``, which ``stop_gradient`` hides from ``g``."""
        sites = self._own_sites()
        return self._derive(
            field.mean, lambda m: (x, field._replace(mean=m)), sites, 1.0, ignoring_stop_gradient
        )[1]

    def linear(self, features: Array, field: Field) -> jax.Array:
        """Features in the units of ``field.mean``."""
        if not self.layout.log_means:
            return features
        # Far above its mean a feature grows linearly, so that a poor field digs no deep well.
        logs = jnp.where(self.is_log, features - field.offset, 0.0)
        capped = jnp.minimum(logs, _LOG_CAP)
        return jnp.where(self.is_log, jnp.exp(capped) * (1 + logs - capped), features)

    def _derive(
        self,
        argument: Array,
        place: Callable[[Array], tuple[Array, Field]],
        sites: list[str],
        strength: Array,
        wrap: Callable[[Any], Any] = lambda function: function,
    ) -> tuple[jax.Array, jax.Array]:
        """Differentiate ``e`` with respect to the part of ``(x, field)`` that ``place`` sets."""
        field = place(argument)[1]

        def one_body(argument: Array) -> jax.Array:
            x, field = place(argument)
            outputs = self.evaluate([*sites, *self._named("feature/"), "jacobian"], x, field)
            value = strength * _total(outputs, "energy/") - self.temperature * outputs["jacobian"]
            if self.layout.interacting:
                value += jnp.sum(field.tether * x**2) / 2
            if self.layout.means.size:
                value += jnp.sum(field.reaction * self.linear(self._packed(outputs), field))
            return value

        def add_chunk(chunk: Array, total: Any) -> Any:
            def pairs(argument: Array) -> jax.Array:
                x, field = place(argument)
                energies = jax.vmap(lambda z: self.pair(x, z, field))(field.landmarks[chunk])
                return jnp.sum(field.weights[chunk] * energies)

            return jax.tree.map(jnp.add, total, jax.value_and_grad(wrap(pairs))(argument))

        total = jax.value_and_grad(wrap(one_body))(argument)
        if not self.layout.pairs:
            return total
        return jax.lax.fori_loop(0, field.chunks, add_chunk, total)

    def _named(self, prefix: str) -> list[str]:
        return self.program.outputs(prefix)

    def _own_sites(self) -> list[str]:
        """A loss of the means alone is a large constant that would drown float32 differences."""
        sites = self._named("energy/")
        return [s for s in sites if not self.layout.means.size or self.program.reads(s, POSITION)]

    def _packed(self, outputs: dict[str, jax.Array]) -> jax.Array:
        return self.layout.means.pack({n: outputs[f"feature/{n}"] for n in self.layout.means.names})


def _total(outputs: dict[str, jax.Array], prefix: str) -> jax.Array:
    return sum((v for name, v in outputs.items() if name.startswith(prefix)), jnp.zeros(()))
