"""Vectorise a function of one particle, with the particles along the last axis throughout.

``jax.vmap`` moves them to the first axis, which leaves a model's own short axes innermost,
where a CPU cannot fill its vector lanes. Keeping them last makes gradients up to ten times
faster. JAX's own batching rules still do the work, one equation at a time, except for a few
that would bring the particles to the front.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.extend import core, random

from . import machine
from .jaxprs import alone, derived_from, equations_in, failing_as_nan, primitives_in

# These go to the first axis unless all their operands are alike, so they are made alike.
_ELEMENTWISE = frozenset(
    "add add_any and atan2 clamp div eq ge gt le lt max min mul ne or pow select_n sub".split()  # noqa: SIM905
)
_SHORT = 12  # terms of a sum that is written out, so that it fuses with its neighbours
_LONG = 64  # an axis of data. XLA sums an array without one as well, and compiles it sooner
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
# A library's own primitives may take the particles' axis away, as in an adaptive solver's loop.
_JAX_OWN = frozenset(
    value.name
    for module in (core.primitives, random, jax.lax, jax.lax.linalg)
    for value in vars(module).values()
    if isinstance(value, core.Primitive)
) | {"geqrf", "platform_index", "random_unwrap", "random_wrap"}


class _Value(NamedTuple):
    array: Any
    varies: bool  # whether it has the particles' axis


def across(function: Callable[..., Any], *args: Any) -> Any:
    """What ``jax.vmap(function, -1, -1)(*args)`` gives. The result cannot be differentiated."""
    leaves = jax.tree.leaves(args)
    one = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[:-1], leaf.dtype), args)
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*one)
    if _is_foreign(closed):
        tests = (e.params["cond_jaxpr"] for e in equations_in(closed.jaxpr) if _is_while(e))
        return _mapped(failing_as_nan(function), -1, any(map(_is_foreign, tests)))(*args)
    count = leaves[0].shape[-1]
    results = _evaluate(closed, [_Value(leaf, True) for leaf in leaves], count)
    # Fused into a transpose or a product that follows, the work would leave the lanes.
    arrays = jax.lax.optimization_barrier([_spread(value, count) for value in results])
    return jax.tree.unflatten(jax.tree.structure(shapes), arrays)


def by_row(function: Callable[..., Any], *rows: Any) -> Any:
    """``across``, for arguments and results that have a row for each particle."""
    results = across(function, *jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), rows))
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), results)


def _mapped(function: Callable[..., Any], axes: Any, adaptive: bool) -> Callable[..., Any]:
    """``vmap``. An adaptive loop would hold every lane for as long as the slowest particle takes,
    which for a wild proposal is a hundred times the usual. So on a CPU those go one at a time."""
    in_turn = adaptive and machine.on_cpu()
    return jax.vmap(sequential_vmap(function) if in_turn else function, axes, -1)


def _is_while(equation: Any) -> bool:
    return equation.primitive.name == "while"


def _is_foreign(closed: Any) -> bool:
    return not _JAX_OWN.issuperset(primitives_in(closed.jaxpr))


def _evaluate(closed: Any, inputs: Sequence[_Value], count: int) -> list[_Value]:
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    values |= {v: _Value(c, False) for v, c in zip(jaxpr.constvars, closed.consts, strict=True)}

    def read(atom: Any) -> _Value:
        return _Value(atom.val, False) if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = _apply(jaxpr, equation, list(map(read, equation.invars)), count)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(jaxpr: Any, equation: Any, inputs: list[_Value], count: int) -> list[_Value]:
    name, params = equation.primitive.name, equation.params
    varies = any(value.varies for value in inputs)
    if varies and name in _CALLS:
        return _evaluate(params[_CALLS[name]], inputs, count)
    if varies and name in _ELEMENTWISE:
        shape = (*equation.outvars[0].aval.shape, count)
        operands = [
            jnp.broadcast_to(jnp.asarray(array, atom.aval.dtype)[..., *[None] * (not own)], shape)
            for (array, own), atom in zip(inputs, equation.invars, strict=True)
        ]
        return [_Value(equation.primitive.bind(*operands, **params), True)]
    if varies and name in _RULES and (array := _RULES[name](equation, inputs, count)) is not None:
        return [_Value(array, True)]
    if varies and name == "cond" and not inputs[0].varies:
        branches = [
            lambda b=branch: [_spread(v, count) for v in _evaluate(b, inputs[1:], count)]
            for branch in params["branches"]
        ]
        return [_Value(array, True) for array in jax.lax.switch(inputs[0].array, branches)]
    if varies and name == "while" and (results := _loop(params, inputs, count)):
        return results
    function = alone(jaxpr, equation)
    if varies:
        adaptive = any(map(_is_while, equations_in(jaxpr.replace(eqns=[equation]))))
        if name == "scan" and not adaptive and (results := _scan(equation, inputs, count)):
            return results
        function = _mapped(function, tuple(-1 if v.varies else None for v in inputs), adaptive)
    return [_Value(array, varies) for array in function(*(value.array for value in inputs))]


def _reshaped(equation: Any, inputs: list[_Value], count: int) -> Any:
    plain = equation.params["dimensions"] is None or equation.primitive.name == "squeeze"
    return inputs[0].array.reshape(*equation.outvars[0].aval.shape, count) if plain else None


def _broadcast(equation: Any, inputs: list[_Value], count: int) -> Any:
    shape, axes = equation.params["shape"], equation.params["broadcast_dimensions"]
    return jax.lax.broadcast_in_dim(inputs[0].array, (*shape, count), (*axes, len(shape)))


def _joined(equation: Any, inputs: list[_Value], count: int) -> Any:
    return jax.lax.concatenate([_spread(v, count) for v in inputs], equation.params["dimension"])


def _summed(equation: Any, inputs: list[_Value], count: int) -> Any:
    """XLA gives a sum to a library, along with whatever feeds it, and that can be far slower."""
    if max(equation.invars[0].aval.shape, default=0) < _LONG:
        return None
    array = inputs[0].array
    for axis in sorted(equation.params["axes"], reverse=True):
        if 0 < array.shape[axis] <= _SHORT:
            array = reduce(jax.lax.add, jnp.unstack(array, axis=axis))
        else:
            array = jax.lax.optimization_barrier(array).sum(axis, array.dtype)
    return array


def _multiplied(equation: Any, inputs: list[_Value], count: int) -> Any:
    """With shared data on the left, XLA transposes those and not the particles' large array."""
    (own, shared), params = inputs, equation.params
    summed, batched = params["dimension_numbers"]
    if shared.varies or batched[0]:
        return None
    swapped = params | {"dimension_numbers": (summed[::-1], batched)}
    product = equation.primitive.bind(shared.array, own.array, **swapped)
    free = equation.invars[1].aval.ndim - len(summed[1])
    return jnp.moveaxis(product, range(free), range(-1 - free, -1))


def _gathered(equation: Any, inputs: list[_Value], count: int) -> Any:
    """Indices that all particles share pick whole rows of lanes."""
    (operand, indices), params = inputs, equation.params
    if indices.varies:
        return None
    numbers, last = params["dimension_numbers"], equation.outvars[0].aval.ndim
    changed = {
        "dimension_numbers": numbers._replace(offset_dims=(*numbers.offset_dims, last)),
        "slice_sizes": (*params["slice_sizes"], count),
    }
    return equation.primitive.bind(operand.array, indices.array, **params | changed)


def _scattered(equation: Any, inputs: list[_Value], count: int) -> Any:
    (operand, indices, updates), params = inputs, equation.params
    if indices.varies:
        return None
    numbers, last = params["dimension_numbers"], equation.invars[2].aval.ndim
    numbers = numbers._replace(update_window_dims=(*numbers.update_window_dims, last))
    operands = _spread(operand, count), indices.array, _spread(updates, count)
    return equation.primitive.bind(*operands, **params | {"dimension_numbers": numbers})


# A rule that returns None leaves the equation to JAX's own.
_RULES = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _joined,
    "dot_general": _multiplied,
    "gather": _gathered,
    "reduce_sum": _summed,
    "reshape": _reshaped,
    "scatter-add": _scattered,
    "squeeze": _reshaped,
}


def _loop(params: Any, inputs: list[_Value], count: int) -> list[_Value] | None:
    """A ``while`` loop, unless its length differs between particles."""
    test, body = params["cond_jaxpr"], params["body_jaxpr"]
    split = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    for_test, for_body, carry = inputs[: split[0]], inputs[slice(*split)], inputs[split[1] :]
    carry = _settled(body, for_body, carry, [], count)
    if _reached(test.jaxpr, [*for_test, *carry])[0]:
        return None
    flags = [value.varies for value in carry]

    def goes_on(arrays: Sequence[Any]) -> Any:
        return _evaluate(test, [*for_test, *map(_Value, arrays, flags)], count)[0].array

    def step(arrays: Sequence[Any]) -> list[Any]:
        results = _evaluate(body, [*for_body, *map(_Value, arrays, flags)], count)
        return _arrays(results, flags, count)

    return [*map(_Value, jax.lax.while_loop(goes_on, step, [v.array for v in carry]), flags)]


def _scan(equation: Any, inputs: list[_Value], count: int) -> list[_Value] | None:
    """A ``scan``, unless JAX passes some value around its body."""
    params, body = equation.params, equation.params["jaxpr"]
    outer, inner = (equation.invars, equation.outvars), (body.jaxpr.invars, body.jaxpr.outvars)
    if [*map(len, outer)] != [*map(len, inner)]:
        return None
    # What is not scanned over has the same rank inside as outside, and comes first.
    end, size = (
        sum(a.aval.ndim == b.aval.ndim for a, b in zip(*sides, strict=True))
        for sides in zip(outer, inner, strict=True)
    )
    shared, rows = inputs[: end - size], inputs[end:]
    carry = _settled(body, shared, inputs[end - size : end], rows, count)
    given = [value.varies for value in carry + rows]
    made = given[:size] + _reached(body.jaxpr, shared + carry + rows)[size:]

    def step(arrays: Sequence[Any], row: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        results = _evaluate(body, [*shared, *map(_Value, [*arrays, *row], given)], count)
        arrays = _arrays(results, made, count)
        return arrays[:size], arrays[size:]

    start, xs = ([value.array for value in values] for values in (carry, rows))
    last, stacked = jax.lax.scan(
        step, start, xs, params["length"], params["reverse"], params["unroll"]
    )
    return [*map(_Value, last + stacked, made)]


def _settled(
    body: Any, before: list[_Value], carry: list[_Value], after: list[_Value], count: int
) -> list[_Value]:
    """A loop's carry, with the particles' axis wherever some turn gives it that."""
    flags = _reached(body.jaxpr, before + carry + after)
    flags = [flag or value.varies for flag, value in zip(flags, carry, strict=False)]
    if flags == [value.varies for value in carry]:
        return carry
    return _settled(body, before, [*map(_Value, _arrays(carry, flags, count), flags)], after, count)


def _arrays(values: list[_Value], flags: list[bool], count: int) -> list[Any]:
    pairs = zip(values, flags, strict=True)
    return [_spread(value, count) if flag else value.array for value, flag in pairs]


def _reached(jaxpr: Any, inputs: Sequence[_Value]) -> list[bool]:
    """Which outputs may differ between particles."""
    reached = derived_from(jaxpr, compress(jaxpr.invars, (value.varies for value in inputs)))
    return [isinstance(v, core.Var) and v in reached for v in jaxpr.outvars]


def _spread(value: _Value, count: int) -> Any:
    if value.varies:
        return value.array
    return jnp.broadcast_to(jnp.asarray(value.array)[..., None], (*jnp.shape(value.array), count))
