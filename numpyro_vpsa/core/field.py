"""The field: all that a particle knows of the population."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import Array

_CORE_REACH = 0.5  # of its width, which is how far beyond a landmark its neighbours' fit holds


class Field(NamedTuple):
    """M means with their duals, and the landmarks that stand for pair energies.

    A ``log=True`` mean is held in linear units of ``exp(offset)``, so that a cloud
    estimates it without bias and nothing underflows. A landmark acts through the model's own
    pair energy, or through ``soft_core`` if the field has widths.
    """

    mean: np.ndarray  # (M,)
    dual: np.ndarray  # (M,), g = E ∂e/∂m
    offset: np.ndarray  # (M,)
    landmarks: np.ndarray  # (chunks, chunk size, d)
    weights: np.ndarray  # (chunks, chunk size)
    widths: np.ndarray  # like the landmarks, or empty
    chunks: Any  # (), how many are in use, which needs no compilation; None for a fixed single one
    # The next two are 0 and 1 in an answer. They differ only along the tempering path.
    tether: np.ndarray  # (d,), holds the coordinates that only the interaction confines
    data_weight: np.ndarray  # (), on every site but the latents' own densities
    batch_key: np.ndarray  # (2,), the minibatch or simulation ξ
    params: np.ndarray  # (p,), unconstrained, which all particles share


def without_landmarks(field: Field) -> Field:
    """For compiled calls that ignore the landmarks, so that their number compiles nothing."""
    return field._replace(
        landmarks=field.landmarks[:0, :0],
        weights=field.weights[:0, :0],
        widths=field.widths[:0, :0, :0],
    )


def soft_core(x: Array, centre: Array, width: Array) -> jax.Array:
    """``log(1 + |(x − centre) / width|²)``, along the last axis."""
    return jnp.log1p(jnp.sum(((x - centre) / width) ** 2, -1))


def core_box(centres: Any, widths: Any) -> tuple[Any, Any]:
    """The corners of the box beyond which a sum of soft cores is held level.

    No probe has tested the sum out there, and its logarithms could dig a well.
    """
    reach, size = widths * _CORE_REACH, centres.shape[-1]
    return (centres - reach).reshape(-1, size).min(0), (centres + reach).reshape(-1, size).max(0)
