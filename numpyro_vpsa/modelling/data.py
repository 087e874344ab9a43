"""Data in the forms that people pass them."""

import copy
import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from ..core import rounding
from ..core.arrays import is_traced
from ..core.problem import Call

T = TypeVar("T")


def snapshot(arguments: T) -> T:
    """The arguments as they are now, safe from later changes to their arrays and tables."""
    return jax.tree.map(lambda leaf: copy.deepcopy(leaf) if _is_table(leaf) else leaf, arguments)


def as_array(values: Any, what: str) -> Any:
    """An array of numbers from a list, a column or a table. Missing entries become NaN."""
    if isinstance(values, np.ma.MaskedArray):
        return values.astype(float).filled(np.nan) if values.mask.any() else values.data
    if isinstance(values, list | tuple) and is_traced(values):
        return jax.numpy.asarray(values)
    if not (isinstance(values, list | tuple | range) or _is_table(values)):
        return values
    try:
        array = np.asarray(values)
        if array.dtype == object:
            array = np.array(array.tolist())
        if array.dtype.kind not in "biufO":
            raise TypeError(f"their type is {array.dtype}")
        return array.astype(float) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} must be an array of numbers ({error}).") from None


def observation(values: Any, what: str) -> Any:
    """Observed data as an array, which JAX's precision has to be able to hold."""
    values = as_array(values, f"{what}: its data")
    if not isinstance(values, jax.Array) and rounding.spoilt(np.asarray(values)).any():
        raise rounding.refusal(what, np.asarray(values))
    return values


def as_given_or_as_arrays(use: Callable[[Call], T], call: Call) -> T:
    """Use a call, with its lists and columns as arrays if the model cannot take them as they are.

    Converting them always would break a model that joins lists, or reads ``column.values``.
    """
    try:
        return use(call)
    except (TypeError, AttributeError, ValueError):
        given = dict(enumerate(call.args)) | dict(call.kwargs)
        arrays: dict[Any, Any] = {name: _converted(value, name) for name, value in given.items()}
        if all(arrays[name] is value for name, value in given.items()):
            raise
    args = tuple(arrays.pop(place) for place in range(len(call.args)))
    return use(dataclasses.replace(call, args=args, kwargs=arrays))


def _converted(value: Any, name: Any) -> Any:
    if type(value) is dict:
        return {key: _converted(item, key) for key, item in value.items()}
    numeric = type(value) is list and all(
        isinstance(v, numbers.Real) for v in jax.tree.leaves(value)
    )
    convertible = numeric or (_is_table(value) and type(value) is not np.ndarray)
    return as_array(value, f"Model argument {name!r}") if convertible else value


def _is_table(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, jax.Array | np.generic)
