"""Data in the forms that people pass them."""

import contextlib
import copy
import dataclasses
import numbers
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np

from ..core import rounding, sharding
from ..core.arrays import is_traced
from ..core.problem import Call

T = TypeVar("T")


def snapshot(arguments: T) -> T:
    """The arguments as they are now, safe from later changes to their arrays and tables."""
    return jax.tree.map(
        lambda leaf: copy.deepcopy(leaf) if _is_table(leaf) else sharding.whole(leaf), arguments
    )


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
    A table is tried as named columns, and then as a matrix.
    """
    errors: list[Exception] = []
    for variant in _variants(call):
        try:
            return use(variant)
        except (TypeError, AttributeError, IndexError, ValueError) as error:
            errors.append(error)
    # A ValueError comes from a model that has got past its containers.
    failure = next((error for error in errors if isinstance(error, ValueError)), errors[0])
    if not isinstance(failure, ValueError) and (places := [*_holding_text(call)]):
        failure.add_note(
            f"JAX cannot index or compute with text, and there is some in {', '.join(places)}. "
            "To number labels from 0, use codes, names = pandas.factorize(labels)."
        )
    raise failure


def _holding_text(call: Call) -> Iterator[str]:
    """The arguments, and the columns of tables among them, that are sequences of strings."""
    for name, value in (dict(enumerate(call.args)) | dict(call.kwargs)).items():
        place = f"argument {name!r}"
        keys = value if type(value) is dict else getattr(value, "columns", None)
        parts = {place: value} if keys is None else {f"{place}[{k!r}]": value[k] for k in keys}
        for where, part in parts.items():
            entries = np.asarray(part).ravel() if _is_table(part) else part
            if isinstance(entries, list | np.ndarray) and any(
                isinstance(v, str) for v in entries[:1]
            ):
                yield where


def _variants(call: Call) -> Iterator[Call]:
    yield call
    seen = [call.args, dict(call.kwargs)]
    for by_name in (True, False):
        convert = partial(_converted, by_name=by_name)
        args, kwargs = tuple(map(convert, call.args)), convert(dict(call.kwargs))
        if jax.tree.map(type, [args, kwargs]) != jax.tree.map(type, seen):
            yield dataclasses.replace(call, args=args, kwargs=kwargs)
        seen = [args, kwargs]


def _converted(value: Any, by_name: bool) -> Any:
    if type(value) is dict:
        return {key: _converted(item, by_name) for key, item in value.items()}
    if by_name and hasattr(value, "columns"):
        columns = [np.asarray(_converted(value[name], by_name)) for name in value.columns]
        return np.rec.fromarrays(columns, names=[*map(str, value.columns)])
    numeric = type(value) is list and all(
        isinstance(v, numbers.Real) for v in jax.tree.leaves(value)
    )
    with contextlib.suppress(ValueError):  # text stays as it is
        return as_array(value, "") if numeric or _is_table(value) else value
    return value


def _is_table(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, jax.Array | np.generic)
