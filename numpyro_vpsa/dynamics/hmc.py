"""The default move: mixture jumps and a Hamiltonian trajectory, all Metropolis-adjusted."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import engine
from ..energy import Array, Energy, Field
from .metric import Metric
from .mixture import Mixture

_DIVERGENCE = 1000.0
# DESCEND lets each particle adapt its own pace. PROPOSE starts it at a draw from the mixture,
# whose normal and uniform variates it brings as its position and its pace.
SAMPLE, DESCEND, PROPOSE = np.arange(3, dtype=np.int32)


class Tuning(NamedTuple):
    """The settings of a move."""

    metric: Metric
    mixture: Mixture | None
    step_size: Array
    leapfrogs: Array
    jumps: Array  # before each trajectory; 0 without a mixture
    curvature: Array  # of the whitened Gaussian that the integrator solves exactly

    @staticmethod
    def of(
        metric: Metric,
        mixture: Mixture | None,
        step_size: float,
        *,
        leapfrogs: int,
        jumps: int,
        curvature: float,
    ) -> "Tuning":
        """Settings with fixed types, so that changing them needs no compilation."""
        real, count = metric.scale.dtype.type, np.int32
        return Tuning(
            metric, mixture, real(step_size), count(leapfrogs), count(jumps), real(curvature)
        )


class Walker(NamedTuple):
    """A particle, with its energy ``e / τ`` and its tallies so far."""

    position: Array
    gradient: Array
    energy: Array
    first_energy: Array  # of a proposal, minus its log importance weight
    pace: Array  # multiplies the step size; 1 except during the descent
    accepted: Array
    jumped: Array
    diverged: Array

    @staticmethod
    def at(position: np.ndarray, pace: Array = 1.0) -> "Walker":
        """Particles whose energy is not yet known."""
        zeros = np.zeros(len(position), position.dtype)
        gradient = np.zeros(position.shape, position.dtype)
        return Walker(position, gradient, zeros + np.nan, zeros, zeros + pace, *[zeros] * 3)

    def take(self, rows: Any) -> "Walker":
        return Walker(*(leaf[rows] for leaf in self))

    def restarted(self, pace: Array = 1.0) -> "Walker":
        """The same particles without their tallies."""
        known = {"gradient": self.gradient, "energy": self.energy, "first_energy": self.energy}
        return Walker.at(self.position, pace)._replace(**known)


class Hamiltonian(NamedTuple):
    """A transition that leaves ``exp(−e / τ)`` invariant, in its ``SAMPLE`` mode.

    Step 0 evaluates the energy, if it is not known. Each move is then some jumps and a
    trajectory. All three share one leapfrog loop, so that the model is compiled once.

    With curvature c, a leapfrog of step h drifts by ``h / (1 + c h² / 4)``. That is still
    reversible and keeps volume, and on a Gaussian of that curvature it is an exact rotation.
    So the step is limited by how far the law is from Gaussian, and not by its dimension.
    """

    energy: Energy
    field: Field
    tuning: Tuning
    mode: Array = SAMPLE
    # A tiny step that is all but sure to be accepted, so that no two draws can be equal.
    nudge_at: Array = np.int32(-1)

    def steps(self, moves: int) -> int:
        """The number of engine steps in so many moves."""
        return 1 + moves * (1 + int(self.tuning.jumps)) + int(self.nudge_at > 0)

    def walk(
        self,
        starts: Walker,
        rows: np.ndarray,
        moves: int,
        rng: np.random.Generator,
        block: int,
        tick: Callable[[], None],
    ) -> Iterator[Walker]:
        """Yield, a block at a time, a particle from each of those rows of ``starts``."""
        steps, work = self.steps(moves), int(self.tuning.leapfrogs) * max(self.energy.width, 2048)
        blocks = engine.replay(
            jax.device_put(self) if len(rows) > 16 * block else self,
            lambda indices: starts.take(rows[indices]),
            engine.new_stream(rng),
            len(rows),
            stops=engine.checkpoints(steps, max(1, 2**20 // work)),  # no call lasts long
            block=block,
            tick=tick,
            skip=int(not np.isnan(starts.energy).any()),
        )
        return (walkers for _, stop, walkers in blocks if stop == steps)

    def noise_size(self, particle: Walker) -> int:
        return particle.position.size + 2

    def move(self, step: jax.Array, noise: jax.Array, particle: Walker) -> Walker:
        metric, mixture, step_size, leapfrogs, jumps, curvature = self.tuning
        normal, choice, threshold = engine.gaussian(noise[2:]), noise[0], noise[1]
        start, log_q, flying = particle.position, jnp.zeros(2), step > 0
        nudging = step == self.nudge_at
        jumping = (step % (1 + jumps) > 0) & ~nudging
        flying &= ~jumping & ~nudging
        if mixture is not None:
            given = self.mode == PROPOSE
            variates = jnp.where(given, start, normal), jnp.where(given, particle.pace, choice)
            start, log_q = jax.lax.cond(
                jumping | given,
                lambda: mixture.propose(particle.position, *variates),
                lambda: (particle.position, jnp.zeros(2)),
            )
        # A random step size breaks resonances, and lets a particle in a tight spot leave.
        h = jnp.where(
            flying, step_size * particle.pace * (0.6 + 0.8 * choice), nudging * step_size / 30
        )

        def leapfrog(_: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            position, momentum = state[:2]
            position += h / (1 + curvature * h**2 / 4) * metric.velocity(momentum)
            energy, gradient = self.energy.value_and_grad(position, self.field)
            energy, gradient = energy * coldness, gradient * coldness
            return position, momentum - h * metric.force(gradient), energy, gradient

        coldness = 1 / self.energy.temperature
        momentum = normal - h / 2 * metric.force(particle.gradient)
        position, momentum, energy, gradient = jax.lax.fori_loop(
            0,
            jnp.where(flying, leapfrogs, 1),
            leapfrog,
            (start, momentum, particle.energy, particle.gradient),
        )
        momentum += h / 2 * metric.force(gradient)
        kinetic = jnp.sum((momentum - normal) * (momentum + normal)) / 2
        error = energy - particle.energy + kinetic
        chance = jnp.where(
            jnp.isfinite(error), jnp.exp(jnp.minimum(0, log_q[0] - log_q[1] - error)), 0.0
        )
        accept = (threshold < chance) | (step == 0)
        # A calm trajectory that ends where the density is zero has only met a wall.
        diverged = ~(jnp.where(energy == jnp.inf, kinetic, error) < _DIVERGENCE)
        growth = jnp.where(flying & (self.mode == DESCEND), jnp.where(accept, 1.6, 0.25), 1.0)
        return Walker(
            position=jnp.where(accept, position, particle.position),
            gradient=jnp.where(accept, gradient, particle.gradient),
            energy=jnp.where(accept, energy, particle.energy),
            first_energy=jnp.where(step == 0, energy + log_q[1], particle.first_energy),
            pace=particle.pace * growth,
            accepted=particle.accepted + flying * chance,
            jumped=particle.jumped + jumping * chance,
            diverged=particle.diverged + (flying & diverged),
        )
