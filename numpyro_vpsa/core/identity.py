"""When two traced functions are the same code, so that one compilation serves both.

Parameters of an equation are compared as JAX compares them, so a callback equals only itself.
Subfunctions are compared by their structure, and so are custom derivatives, which are traced
for the purpose. Whatever cannot be compared equals nothing, and is compiled again.
"""

import hashlib
from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .jaxprs import alone, operand_types

_ORDER = 2  # the highest derivative that a solver takes
_RULES = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
}
# JAX traces its own library functions once, so most subfunctions have been seen before.
_known: WeakKeyDictionary[Any, dict[int, Hashable]] = WeakKeyDictionary()


def identity(closed: Any, order: int = _ORDER) -> Hashable:
    """Equal for jaxprs whose values, and derivatives up to that order, are sure to be equal."""
    known = _known.setdefault(closed, {})
    if order not in known:
        known[order] = _structure(closed, order)
    return known[order]


def plain(array: Any) -> Any:
    """The raw words of a key, and any other array as it is."""
    is_key = isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else array


def _structure(closed: Any, order: int) -> Hashable:
    jaxpr, numbers = getattr(closed, "jaxpr", closed), dict[core.Var, int]()

    def name(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return numbers.setdefault(atom, len(numbers))

    lines: list[Any] = [(name(v), v.aval) for v in (*jaxpr.constvars, *jaxpr.invars)]
    for e in jaxpr.eqns:
        rules = _RULES.get(e.primitive.name, ())
        params = [(key, _param(p, order)) for key, p in e.params.items() if key not in rules]
        lines.append((e.primitive, *params, *map(name, (*e.invars, *e.outvars))))
        if rules and order:
            lines.append(_derivative(jaxpr, e, order - 1))
    return (*lines, *map(name, jaxpr.outvars), _param(tuple(getattr(closed, "consts", ())), order))


def _param(value: Any, order: int) -> Hashable:
    if hasattr(value, "eqns"):
        return identity(value, order)
    if type(value) in (tuple, list):
        return tuple(_param(item, order) for item in value)
    try:
        if isinstance(value, jax.Array) or hasattr(value, "__array_interface__"):
            array = np.asarray(plain(value))
            return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
        hash(value)
    except TypeError:
        return object()
    return value


def _derivative(jaxpr: Any, equation: Any, order: int) -> Hashable:
    """A custom rule is a Python closure, whose data show only when it is traced."""

    def pulled(*operands: Any) -> Any:
        values, pull = jax.vjp(alone(jaxpr, equation), *operands)
        return values, pull(values)

    try:
        return _structure(jax.make_jaxpr(pulled)(*operand_types(equation)), order)
    except Exception:  # a rule that no solver needs may fail in any way
        return object()
