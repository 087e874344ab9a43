"""The default move: independence jumps and a Hamiltonian trajectory, all Metropolis-adjusted."""

from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..core import machine, replay
from ..core.cloud import Cloud
from ..core.field import Field
from ..core.target import Target
from .conditional import Conditional
from .jumps import Mixture, Reference
from .metric import Metric

DIVERGENCE = 1000.0  # the energy error that NumPyro's NUTS also calls a divergence
_JITTER = 0.4  # steps vary by this share either way, which breaks resonances
# This share of steps is cut by up to that factor, so that a particle can enter and leave a neck.
_SHORT_SHARE, _SHORTEST = 0.1, 20.0
_NUDGE = 1 / 30  # of the step size: all but sure to be accepted
_SPEED_UP, _SLOW_DOWN = 1.6, 0.25  # of a pace; it settles where three steps in four succeed
_IN_TURN = 16  # particles in a block that moves one at a time, where padding costs in full
_WORK_PER_CALL, _LEAST_WIDTH = 2**20, 2048  # leapfrogs × width, so that Ctrl-C is seen promptly

_once = jax.lax.optimization_barrier  # or XLA computes a value again in each loop that reads it


class Mode(IntEnum):
    """What a walk is for."""

    SAMPLE = 0
    DESCEND = 1  # each particle adapts its own pace
    MINIMISE = 2  # likewise, with no momentum noise
    PROPOSE = 3  # start at a draw from the reference, with variates given as position and pace


class Tuning(NamedTuple):
    """The settings of a move. Their types are fixed, so changing them compiles nothing."""

    metric: Metric
    reference: Reference
    step_size: float
    leapfrogs: int
    jumps: int  # before each trajectory
    curvature: float  # of the whitened Gaussian that the integrator solves exactly


class Walker(NamedTuple):
    """Particles in motion, with their tallies so far. A row for each."""

    position: np.ndarray
    gradient: np.ndarray
    energy: np.ndarray  # e / τ; NaN until it is known
    log_reference: np.ndarray
    pace: np.ndarray  # multiplies the step size
    accepted: np.ndarray
    jumped: np.ndarray
    worst_error: np.ndarray  # in the energy of a trajectory

    @staticmethod
    def at(position: np.ndarray, pace: np.ndarray | float = 1.0) -> "Walker":
        """Particles whose energy is not yet known."""
        zeros = np.zeros(len(position), position.dtype)
        pace = (zeros + pace).astype(position.dtype)
        return Walker(position, np.zeros_like(position), zeros + np.nan, zeros, pace, *[zeros] * 3)

    @staticmethod
    def of(cloud: "Cloud | Walker", pace: np.ndarray | float = 1.0) -> "Walker":
        """Particles whose energy is known, in the field where they will walk."""
        return Walker.at(cloud.position, pace)._replace(
            gradient=cloud.gradient, energy=cloud.energy
        )

    @property
    def finite(self) -> np.ndarray:
        return np.isfinite(self.energy) & np.isfinite(self.gradient).all(1)

    @property
    def log_ratio(self) -> np.ndarray:
        """``log target / q``."""
        return -self.energy.astype(float) - self.log_reference

    def take(self, rows: Any) -> "Walker":
        return Walker(*(leaf[rows] for leaf in self))

    def weighted(self, log_weight: np.ndarray | float = 0.0) -> Cloud:
        """As a cloud. A particle that is not finite becomes a weightless copy of one that is."""
        finite = self.finite & np.isfinite(log_weight)
        if not finite.any():
            raise FloatingPointError
        kept = (
            self
            if finite.all()
            else self.take(np.where(finite, range(len(finite)), finite.argmax()))
        )
        return Cloud(*kept[:3], np.where(finite, log_weight, -np.inf).astype(float))


class Hamiltonian(NamedTuple):
    """A transition that leaves ``q^blend · exp(−e / τ)^(1 − blend)`` invariant, when sampling.

    Here q is the tuning's reference. Step 0 evaluates the energy. Each move is then some jumps
    and a trajectory. All share one leapfrog loop, so that the model is compiled once.

    With curvature c, a leapfrog of step h drifts by ``h / (1 + c h² / 4)``. That is still
    reversible and keeps volume, and on a Gaussian of that curvature it is an exact rotation.
    So the step is limited by how far the law is from Gaussian, and not by its dimension.
    """

    target: Target
    field: Field
    tuning: Tuning
    mode: int = Mode.SAMPLE
    blend: float = 0.0
    nudge_at: int = -1  # the step of a last, tiny move, so that no two draws can be equal
    known: bool = False  # whether step 0 may keep the energies and gradients that it is given

    @property
    def reference(self) -> Reference | Conditional:
        """q, given any quenched values."""
        reference, given = self.tuning.reference, self.target.layout.disorder.size
        if not given:
            return reference
        assert isinstance(reference, Mixture)
        return Conditional(reference, given)

    def steps(self, moves: int) -> int:
        """The number of steps in so many moves."""
        return 1 + moves * (1 + int(self.tuning.jumps))

    def walk(
        self,
        starts: Walker,
        moves: int,
        rng: np.random.Generator,
        tick: Callable[[], None],
    ) -> Walker:
        """The particles after so many moves."""
        rows = np.arange(len(starts.position))
        return replay.join(self.blocks(starts, rows, moves, rng, self.target.block(), tick))

    def blocks(
        self,
        starts: Walker,
        rows: np.ndarray,
        moves: int,
        rng: np.random.Generator,
        block: int,
        tick: Callable[[], None],
    ) -> Iterator[Walker]:
        """Yield, a block at a time, a particle from each of those rows of ``starts``."""
        steps = self.steps(moves) + (self.nudge_at > 0)
        work = self.tuning.leapfrogs * max(self.target.width, _LEAST_WIDTH)
        if self.target.program.adaptive and machine.on_cpu():
            block = min(block, _IN_TURN)
        blocks = replay.replay(
            self._typed(known=not np.isnan(starts.energy).any()),
            lambda indices: starts.take(rows[indices]),
            replay.new_stream(rng),
            len(rows),
            steps=[steps],
            every=max(1, _WORK_PER_CALL // work),
            block=block,
            tick=tick,
        )
        return (walkers for (walkers,) in blocks)

    def noise_size(self, particle: Walker) -> int:
        return particle.position.size + 3

    def move(self, step: jax.Array, noise: jax.Array, particle: Walker) -> Walker:
        choice, threshold, shortness = noise[:3]
        normal = _once(replay.gaussian(noise[3:]) * (self.mode != Mode.MINIMISE))
        nudging, given = step == self.nudge_at, self.mode == Mode.PROPOSE
        jumping = (step % (1 + self.tuning.jumps) > 0) & ~nudging
        flying = (step > 0) & ~jumping & ~nudging
        variates = (
            jnp.where(given | ~self.target.layout.moving, particle.position, normal),
            jnp.where(given, particle.pace, choice),
        )
        start = jax.lax.cond(
            jumping | given,
            lambda: self.reference.draw(*variates),
            lambda: particle.position,
        )
        size = 1 + _JITTER * (2 * choice - 1)
        size *= _SHORTEST ** jnp.minimum(shortness / _SHORT_SHARE - 1, 0)
        h = self.tuning.step_size * jnp.where(flying, particle.pace * size, nudging * _NUDGE)
        h = _once(h)
        end, kinetic = self._integrate(
            particle._replace(position=start),
            normal,
            h,
            jnp.where(flying, self.tuning.leapfrogs, 1),
            self.known & (step == 0),
        )
        error = (1 - self.blend) * (end.energy - particle.energy) + kinetic
        error += (jumping - self.blend) * (end.log_reference - particle.log_reference)
        usable = jnp.isfinite(error) & jnp.isfinite(end.gradient).all()
        chance = jnp.where(usable, jnp.exp(jnp.minimum(0, -error)), 0.0)
        descended = usable & (end.energy < particle.energy)
        accept = jnp.where(self.mode == Mode.MINIMISE, descended, threshold < chance) | (step == 0)
        chance, accept = _once((chance, accept))
        # A calm trajectory that ends where the density is zero has only met a wall.
        blame = jnp.nan_to_num(jnp.where(end.energy == jnp.inf, kinetic, error), nan=jnp.inf)
        adapting = flying & (self.mode != Mode.SAMPLE)
        pace = jnp.where(adapting, jnp.where(accept, _SPEED_UP, _SLOW_DOWN), 1.0)
        tallies = (
            particle.pace * pace,
            particle.accepted + flying * chance,
            particle.jumped + jumping * chance,
            jnp.maximum(particle.worst_error, jnp.where(flying, blame, 0)),
        )
        kept = (jnp.where(accept, new, old) for new, old in zip(end[:4], particle, strict=False))
        return Walker._make([*kept, *tallies])

    def _integrate(
        self, start: Walker, normal: jax.Array, h: jax.Array, count: jax.Array, known: jax.Array
    ) -> tuple[Walker, jax.Array]:
        """The end of ``count`` leapfrogs from momentum ``normal``, and the kinetic gain."""
        metric, blend = self.tuning.metric, self.blend
        referring = (self.tuning.jumps > 0) | (self.mode == Mode.PROPOSE)

        def model(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            energy, gradient = self.target.value_and_grad(x, self.field)
            return energy / self.target.temperature, gradient / self.target.temperature

        def referred(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            log_q, pull = jax.vjp(self.reference.log_density, x)
            return log_q, jax.lax.cond(
                blend > 0, lambda: pull(jnp.ones_like(log_q))[0], lambda: jnp.zeros_like(x)
            )

        def leapfrog(i: jax.Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
            x, momentum = state[:2]
            x += (
                h
                / (1 + self.tuning.curvature * h**2 / 4)
                * self.target.free(metric.velocity(momentum))
            )
            energy, gradient = jax.lax.cond(known, lambda: (state[3], state[2]), lambda: model(x))
            log_q, score = jax.lax.cond(
                (blend > 0) | (referring & (i == count - 1)),
                lambda: referred(x),
                lambda: (jnp.zeros(()), jnp.zeros_like(x)),
            )
            score = self.target.free(score)
            gradient = jnp.where(blend > 0, (1 - blend) * gradient - blend * score, gradient)
            return x, momentum - h * metric.force(gradient), gradient, energy, log_q

        momentum = normal - h / 2 * metric.force(start.gradient)
        x, momentum, gradient, energy, log_q = jax.lax.fori_loop(
            0, count, leapfrog, (start.position, momentum, *start[1:4])
        )
        momentum += h / 2 * metric.force(gradient)
        kinetic = jnp.sum((momentum - normal) * (momentum + normal)) / 2
        return Walker(x, gradient, energy, log_q, *start[4:]), kinetic

    def _typed(self, known: bool) -> "Hamiltonian":
        real, tuning = self.target.dtype.type, self.tuning
        counts: Any = np.array([tuning.leapfrogs, tuning.jumps, self.mode, self.nudge_at], np.int32)
        tuning = tuning._replace(
            step_size=real(tuning.step_size),
            leapfrogs=counts[0],
            jumps=counts[1],
            curvature=real(tuning.curvature),
        )
        return Hamiltonian(
            self.target, self.field, tuning, counts[2], real(self.blend), counts[3], known
        )
