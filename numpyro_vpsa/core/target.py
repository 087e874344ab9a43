"""The potential that one particle feels in a frozen field, in plain JAX.

With ``x`` unconstrained, means ``m``, their dual ``g`` and landmarks ``z``::

    e(x) = U(x, m) + g · φ(x, m) + Σⱼ aⱼ W(x, zⱼ) − τ log |det J(x)|

The particle's law in that field is ``exp(−e / τ) / Z``.
"""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import Array
from .field import Field, core_box, soft_core
from .jaxprs import transparent
from .lanes import by_row
from .layout import Layout
from .program import Program
from .replay import block_size
from .warp import Warp

POSITION, MEANS, BATCH_KEY, PARAMS = 0, 1, 4, 5  # places among the program's arguments
# This far above its mean a log feature grows linearly, so that a poor field digs no deep well.
_LOG_CAP = 15.0
_TRANSPOSITION = 2  # the cost of transposing an array, in passes over it
_CHEAP = 16  # entries in a particle's largest array, below which a call costs more than its work


class Kind(StrEnum):
    """What the program computes for a site. Its outputs are named ``(kind, site)``.

    The program takes ``(x, m, y, m_y, batch_key, params)``: a particle's unconstrained position,
    the means it sees, the same for a second particle, the key of a minibatch, and the
    unconstrained params that are learnt.
    """

    ENERGY = "energy"  # −log p, summed
    JACOBIAN = "jacobian"  # log |det| at x, over all latents
    FEATURE = "feature"  # the value φ(x, m) given to a mean_field
    PAIR = "pair"  # W(x, y)
    REVERSED = "reversed"  # W(y, x)
    CLOSURE = "closure"  # W(y, y), which must not depend on x
    QUENCHED = "quenched"  # a draw of a quenched value, by the batch key
    DISORDER = "disorder"  # all of those, as the first entries of a position
    VALUE = "value"  # a constrained latent or a deterministic site
    RESOLVED = "resolved"  # whether a bounded latent's value still tells its position
    PARAM = "param"  # the value of a param site, learnt or not
    OBSERVED = "observed"  # the data
    LIKELIHOOD = "likelihood"  # their pointwise log density, before any scale
    PRESENT = "present"  # which of them no mask leaves out
    SUPPORTED = "supported"  # whether they lie in the support


Output = tuple[Kind, str]
JACOBIAN: Output = (Kind.JACOBIAN, "")
DISORDER: Output = (Kind.DISORDER, "")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Target:
    """A model's energy at a temperature. Methods take one particle; callers vectorise them."""

    program: Program
    temperature: float
    params: np.ndarray  # where the learnt params start
    learning_rate: float  # the weight on the data, which the params' errors leave out
    layout: Layout = dataclasses.field(metadata={"static": True})
    # Halves the cost of pairs. The default dynamics sets it once it has checked it.
    symmetric: bool = dataclasses.field(default=False, metadata={"static": True})
    warp: Warp | None = None  # with one, every position here is in its coordinates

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
        """Whether ``e`` depends on the means other than through their dual."""
        return any(self.program.reads(output, MEANS) for output in self._forces())

    @property
    def simulated(self) -> bool:
        """Whether ``e`` depends on the field's ``batch_key``."""
        return any(self.program.reads(output, BATCH_KEY) for output in self._forces())

    @property
    def has_own_data(self) -> bool:
        """Whether ``field.data_weight`` has anything to multiply."""
        return any(map(self._is_data, self._own_sites()))

    @property
    def nesting(self) -> int:
        """An upper bound on the length of any chain of means that feed each other."""
        return 1 + sum(self.program.reads(name, MEANS) for name in self.outputs(Kind.FEATURE))

    @property
    def width(self) -> int:
        """The largest array in one particle's energy, as a measure of its cost."""
        outputs = [*self.outputs(Kind.ENERGY), *self.outputs(Kind.FEATURE)]
        return self.program.width(outputs, POSITION)

    def block(self, count: int = 0) -> int:
        """Particles per compiled call, when there are ``count`` to move."""
        # A block is also the least cloud, and an ordinary model needs only a small one.
        small = not self.layout.interacting and self.width > _CHEAP
        return block_size(self.width, count, small)

    def each(self, function: Callable[[Array], Any], points: Array) -> Any:
        """A function that evaluates the features, at each row. It cannot be differentiated."""
        # The lanes' results have to be transposed, which pays only after several times the work.
        if self.width > _TRANSPOSITION * self.layout.means.size:
            return by_row(function, points)
        return jax.vmap(function)(points)

    def outputs(self, kind: Kind) -> tuple[Output, ...]:
        return self.program.outputs(kind)

    def empty_field(self, chunks: int = 1, chunk_size: int = 1) -> Field:
        """A field that exerts no force."""
        zeros = np.zeros(self.layout.means.size, self.dtype)
        shape = (chunks, chunk_size) if self.layout.pairs else (1, 0)
        return Field(
            mean=zeros + self.is_log,
            dual=zeros,
            offset=zeros,
            landmarks=np.zeros((*shape, self.dimension), self.dtype),
            weights=np.zeros(shape, self.dtype),
            widths=np.zeros((0, 0, 0), self.dtype),
            chunks=np.zeros((), np.int32),
            tether=np.zeros(self.dimension, self.dtype),
            data_weight=np.ones((), self.dtype),
            batch_key=np.zeros(2, np.uint32),
            params=self.params,
        )

    def means(self, field: Field) -> Array:
        """What the model's ``mean_field`` calls return, packed."""
        if not self.layout.log_means:
            return field.mean
        logs = field.offset + jnp.log(jnp.where(self.is_log, field.mean, 1.0))
        return jnp.where(self.is_log, logs, field.mean)

    def evaluate(self, outputs: Iterable[Output], x: Array, field: Field) -> dict[Any, jax.Array]:
        """Outputs of the program that concern one particle."""
        m = self.means(field)
        return self.program(
            outputs, self._unwarped(x), m, None, None, field.batch_key, field.params
        )

    def quenched_values(self, key: Array) -> dict[str, jax.Array]:
        """A draw of each quenched site."""
        drawn = self.program(self.outputs(Kind.QUENCHED), None, None, None, None, key, None)
        return {name: value for (_, name), value in drawn.items()}

    def requenched(self, x: Array, key: Array) -> Array:
        """A position with its quenched entries drawn afresh."""
        if not self.layout.quenched:
            return x
        drawn = self.program([DISORDER], None, None, None, None, key, None)[DISORDER]
        return jnp.concatenate([drawn, x[len(drawn) :]])

    def features(self, x: Array, field: Field) -> jax.Array:
        """``φ(x, m)`` as the model gave it, shaped ``(M,)``."""
        return self._packed(self.evaluate(self.outputs(Kind.FEATURE), x, field))

    def pair(self, x: Array, y: Array, field: Field) -> jax.Array:
        """The symmetric part of ``W(x, y)``, summed over sites. Its dual comes through x alone."""
        return _total(self._with(y, self._pair_sites(), x, field).values()) / (2 - self.symmetric)

    def level(self, x: Array, field: Field) -> jax.Array:
        """``U(x, m)`` in full, with the terms that exert no force."""
        return _total(self.evaluate(self.outputs(Kind.ENERGY), x, field).values())

    def loss(self, field: Field) -> jax.Array:
        """The terms of ``U`` that depend on the means alone, which ``e`` leaves out."""
        outputs = set(self.outputs(Kind.ENERGY)) - set(self._own_sites())
        return _total(self.evaluate(outputs, jnp.zeros(self.dimension), field).values())

    def data_energy(self, x: Array, field: Field) -> jax.Array:
        """The part of ``e`` that ``field.data_weight`` multiplies."""
        return _total(self.evaluate(filter(self._is_data, self._own_sites()), x, field).values())

    def value_and_grad(self, x: Array, field: Field) -> tuple[jax.Array, jax.Array]:
        """``e(x)`` and its gradient, which is zero in the quenched entries."""
        value, gradient = self._derive(x, lambda point: (point, field), self._own_sites())
        return value, self.free(gradient)

    def free(self, vector: Array) -> Any:
        """A velocity or a force, without its quenched entries."""
        return jnp.where(self.layout.moving, vector, 0) if self.layout.quenched else vector

    def dual(self, x: Array, field: Field, beta: Array | float = 1.0) -> jax.Array:
        """``∂e/∂m``, whose population mean is ``g``. ``beta`` scales the part from ``U``."""
        sites = self.outputs(Kind.ENERGY)
        return self._derive(field.mean, lambda m: (x, field._replace(mean=m)), sites, beta)[1]

    def response(self, x: Array, field: Field) -> jax.Array:
        """How ``e(x)`` really changes with ``m``, which ``stop_gradient`` hides from ``g``."""
        return self._derive(
            field.mean,
            lambda m: (x, field._replace(mean=m)),
            self._own_sites(),
            wrap=transparent,
        )[1]

    def gradients(self, x: Array, field: Field) -> tuple[jax.Array, jax.Array, jax.Array]:
        """``e`` and ``∇e``; and ``∂e/∂params``, with the terms of ``U`` that exert no force."""
        both: Any = x, field.params
        place = lambda both: (both[0], field._replace(params=both[1]))  # noqa: E731
        value, (gradient, slope) = self._derive(both, place, self._own_sites())
        slope += jax.grad(lambda params: self.loss(field._replace(params=params)))(field.params)
        return value, self.free(gradient), slope

    def pair_field(self, x: Array, field: Field) -> jax.Array:
        """``Σⱼ aⱼ W(x, zⱼ)``."""
        add = lambda chunk, total: total + self._chunk(x, field, chunk)  # noqa: E731
        return jax.lax.fori_loop(0, field.chunks, add, jnp.zeros(()))

    def linear(self, features: jax.Array, field: Field) -> jax.Array:
        """Features in the units of ``field.mean``."""
        if not self.layout.log_means:
            return features
        logs = jnp.where(self.is_log, features - field.offset, 0.0)
        capped = jnp.minimum(logs, _LOG_CAP)
        return jnp.where(self.is_log, jnp.exp(capped) * (1 + logs - capped), features)

    def _derive(
        self,
        argument: Array,
        place: Callable[[Any], tuple[Array, Field]],
        sites: tuple[Output, ...],
        beta: Array | float | None = None,
        wrap: Callable[[Any], Any] = lambda function: function,
    ) -> tuple[jax.Array, jax.Array]:
        """Differentiate ``e`` with respect to the part of ``(x, field)`` that ``place`` sets."""
        field = place(argument)[1]
        fused = field.chunks is None and bool(self.layout.pairs)

        def one_body(argument: Array) -> jax.Array:
            x, field = place(argument)
            names = [*sites, *self.outputs(Kind.FEATURE), JACOBIAN]
            outputs, pairs = (
                self._beside(names, x, field) if fused else (self.evaluate(names, x, field), 0)
            )
            prior = _total(outputs[site] for site in sites if not self._is_data(site))
            data = _total(outputs[site] for site in sites if self._is_data(site))
            value = prior + field.data_weight * data if beta is None else beta * (prior + data)
            value -= self.temperature * outputs[JACOBIAN]
            if self.warp is not None:
                value -= self.temperature * self.warp.log_jacobian(x)
            if self.layout.interacting:
                value += jnp.sum(field.tether * x**2) / 2
            if self.layout.means.size:
                value += jnp.sum(field.dual * self.linear(self._packed(outputs), field))
            return value + pairs

        def add_chunk(chunk: jax.Array, total: Any) -> Any:
            def pairs(argument: Array) -> jax.Array:
                return self._chunk(*place(argument), chunk)

            return jax.tree.map(jnp.add, total, jax.value_and_grad(wrap(pairs))(argument))

        total = jax.value_and_grad(wrap(one_body))(argument)
        if fused or not self.layout.pairs:
            return total
        return jax.lax.fori_loop(0, field.chunks, add_chunk, total)

    def _chunk(self, x: Array, field: Field, chunk: jax.Array) -> jax.Array:
        if field.widths.size:
            x = jnp.clip(x, *core_box(field.landmarks, field.widths))
            energies = soft_core(x, field.landmarks[chunk], field.widths[chunk])
        else:
            energies = jax.vmap(lambda z: self.pair(x, z, field))(field.landmarks[chunk])
        return jnp.sum(field.weights[chunk] * energies)

    def _beside(self, names: list[Output], x: Array, field: Field) -> tuple[Any, jax.Array]:
        """Those outputs and the field of one chunk, from a single run of the model at x."""
        sites = self._pair_sites()
        axes = dict.fromkeys(names) | dict.fromkeys(sites, 0)
        run = jax.vmap(lambda y: self._with(y, axes, x, field), out_axes=axes)
        outputs = run(field.landmarks[0])
        energies = _total(outputs[site] for site in sites) / (2 - self.symmetric)
        return outputs, jnp.sum(field.weights[0] * energies)

    def _with(self, y: Array, outputs: Iterable[Output], x: Array, field: Field) -> Any:
        x, y, m = self._unwarped(x), self._unwarped(y), self.means(field)
        fixed = jax.lax.stop_gradient(m)
        return self.program(outputs, x, m, y, fixed, field.batch_key, field.params)

    def _pair_sites(self) -> tuple[Output, ...]:
        return self.outputs(Kind.PAIR) + self.outputs(Kind.REVERSED) * (not self.symmetric)

    def _unwarped(self, x: Array) -> Array:
        return x if self.warp is None else self.warp(x)

    def _is_data(self, site: Output) -> bool:
        return self.layout.interacting and site[1] not in self.layout.latents.names

    def _own_sites(self) -> tuple[Output, ...]:
        """A loss of the means alone is a large constant that would drown float32 differences."""
        sites, means = self.outputs(Kind.ENERGY), self.layout.means.size
        return tuple(site for site in sites if not means or self.program.reads(site, POSITION))

    def _forces(self) -> list[Output]:
        return [*self._own_sites(), *self.outputs(Kind.FEATURE), *self.outputs(Kind.PAIR)]

    def _packed(self, outputs: dict[Any, jax.Array]) -> jax.Array:
        means = self.layout.means
        return means.pack({name: outputs[Kind.FEATURE, name] for name in means.names})


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    return sum(terms, jnp.zeros(()))
