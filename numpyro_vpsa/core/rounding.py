"""Data that 32 bits cannot hold."""

from collections.abc import Iterable

import jax
import numpy as np

from .identity import plain
from .program import Program

_LOSS = 0.01  # of a column's sd, which is the most that rounding may move one of its values


def spoilt(values: np.ndarray) -> np.ndarray:
    """Which values JAX's present precision would wrap around, or blur into their neighbours."""
    narrow = jax.dtypes.canonicalize_dtype(values.dtype)
    if narrow == values.dtype or not values.size:
        return np.zeros(values.shape, bool)
    with np.errstate(all="ignore"):
        errors = np.abs(values.astype(narrow) - values)
        if values.dtype.kind != "f":
            return errors != 0
        spread = np.atleast_1d(values).std(0, where=np.isfinite(values))
        return (errors > _LOSS * spread) & (np.atleast_1d(values) != np.atleast_1d(values)[:1]).any(
            0
        )


def refusal(what: str, values: np.ndarray) -> ValueError:
    narrow = jax.dtypes.canonicalize_dtype(values.dtype)
    return ValueError(
        f"{what} holds values such as {values[spoilt(values)].flat[0]}, which {narrow} cannot "
        "keep. Centre and rescale them first, or call numpyro.enable_x64()."
    )


def require_kept(program: Program, arguments: Iterable[tuple[str, np.ndarray]]) -> None:
    """Refuse such values among the arguments, unless the model mends them before JAX sees them."""
    for name, values in arguments:
        if not (bad := spoilt(values)).any():
            continue
        with np.errstate(over="ignore"):
            cast = values.astype(jax.dtypes.canonicalize_dtype(values.dtype))
        for array in (np.asarray(plain(array)) for array in program.arrays):
            taken = array.dtype == cast.dtype and np.isin(array, cast).all()
            if taken and np.isin(array, cast[bad]).any():
                raise refusal(f"Model argument {name}", values)
