"""A change of coordinates that turns polynomial tails into exponential ones."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import Array


class Warp(NamedTuple):
    """``x = centre + scale · sinh(u)`` where ``scale > 0``, and ``x = u`` elsewhere."""

    centre: np.ndarray  # (d,)
    scale: np.ndarray  # (d,)

    def __call__(self, u: Array) -> jax.Array:
        heavy = self.scale > 0
        return jnp.where(heavy, self.centre + self.scale * jnp.sinh(heavy * u), u)

    def log_jacobian(self, u: Array) -> jax.Array:
        """``log |dx / du|`` of each particle."""
        heavy = self.scale > 0
        slopes = jnp.log(jnp.where(heavy, self.scale, 1.0) / 2) + jnp.logaddexp(u, -u)
        return jnp.sum(heavy * slopes, -1)

    def inverse(self, x: np.ndarray) -> np.ndarray:
        heavy = self.scale > 0
        u = np.arcsinh((x - self.centre) / np.where(heavy, self.scale, 1))
        return np.where(heavy, u, x).astype(self.scale.dtype)


def warped(warp: Warp | None, x: np.ndarray) -> np.ndarray:
    """Rows of positions in the warp's coordinates."""
    return x if warp is None else warp.inverse(x)


def unwarped(warp: Warp | None, u: np.ndarray) -> np.ndarray:
    """Rows of positions in the model's own unconstrained coordinates."""
    return u if warp is None else np.asarray(warp(u))
