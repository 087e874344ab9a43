"""The field: all that a particle knows of the population."""

from typing import NamedTuple

import numpy as np


class Field(NamedTuple):
    """M means with their duals, and the landmarks that stand for pair energies.

    A ``log=True`` mean is held in linear units of ``exp(offset)``, so that a cloud
    estimates it without bias and nothing underflows.
    """

    mean: np.ndarray  # (M,)
    dual: np.ndarray  # (M,), g = E ∂e/∂m
    offset: np.ndarray  # (M,)
    landmarks: np.ndarray  # (chunks, chunk size, d)
    weights: np.ndarray  # (chunks, chunk size)
    chunks: np.ndarray  # (), how many are in use; changing it needs no compilation
    # The next two are 0 and 1 in an answer. They differ only along the tempering path.
    tether: np.ndarray  # (d,), holds the coordinates that only the interaction confines
    data_weight: np.ndarray  # (), on every site but the latents' own densities
    batch_key: np.ndarray  # (2,), the minibatch or simulation ξ
    params: np.ndarray  # (p,), unconstrained, which all particles share


def without_landmarks(field: Field) -> Field:
    """For compiled calls that ignore the landmarks, so that their number compiles nothing."""
    return field._replace(landmarks=field.landmarks[:0, :0], weights=field.weights[:0, :0])
