"""Replace a gather from equal rows by a broadcast.

When every unit has the same latents, ``x[unit]`` looks up one value many times. XLA does not see
that, and the scatter in its derivative then takes most of the time.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .jaxprs import alone

_ELEMENTWISE = frozenset(
    "abs add convert_element_type copy div exp expm1 integer_pow log log1p logistic max min mul "  # noqa: SIM905
    "neg pow sqrt square sub tanh".split()
)


def without_idle_gathers(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function of arrays."""

    def simplified(*args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        jaxpr, level = closed.jaxpr, dict[Any, set[int]]()  # the axes that a value is level along
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        e: Any
        for e in jaxpr.eqns:
            operands, apply = [*map(read, e.invars)], alone(jaxpr, e)
            axes = [
                _units(v) | (level.get(v, set()) if isinstance(v, core.Var) else set())
                for v in e.invars
            ]
            if e.primitive.name == "gather" and axes[0]:
                results = _gathered(e, operands[0], operands[1], axes[0]) or apply(*operands)
            elif all(
                jnp.issubdtype(v.aval.dtype, jnp.integer) or v.aval.dtype == bool for v in e.invars
            ):
                with jax.ensure_compile_time_eval():  # so that indices from the data are known
                    results = apply(*operands)
            else:
                results = apply(*operands)
            values.update(zip(e.outvars, results, strict=True))
            if len(e.outvars) == 1:
                level[e.outvars[0]] = _level_axes(e, axes)
        return jax.tree.unflatten(jax.tree.structure(shapes), [*map(read, jaxpr.outvars)])

    return simplified


def _units(atom: Any) -> set[int]:
    return {axis for axis, size in enumerate(atom.aval.shape) if size == 1}


def _level_axes(e: Any, axes: list[set[int]]) -> set[int]:
    name, params, every = e.primitive.name, e.params, set(range(e.outvars[0].aval.ndim))
    if name in _ELEMENTWISE or name == "slice":
        return every.intersection(
            *(own for own, v in zip(axes, e.invars, strict=True) if v.aval.ndim)
        )
    if name == "broadcast_in_dim":
        return every - {
            new for old, new in enumerate(params["broadcast_dimensions"]) if old not in axes[0]
        }
    if name == "transpose":
        kept = list(params["permutation"])
    elif name == "squeeze":
        kept = [axis for axis in range(e.invars[0].aval.ndim) if axis not in params["dimensions"]]
    elif name == "dot_general" and not params["dimension_numbers"][1][0]:
        summed = params["dimension_numbers"][0]
        free = [
            (i, a) for i in range(2) for a in range(e.invars[i].aval.ndim) if a not in summed[i]
        ]
        return {new for new, (i, old) in enumerate(free) if old in axes[i]}
    else:
        return set()
    return {new for new, old in enumerate(kept) if old in axes[0]}


def _gathered(e: Any, operand: Any, indices: Any, level: set[int]) -> list[jax.Array] | None:
    """One lookup, if the indices differ only along axes where that changes nothing."""
    numbers, sizes = e.params["dimension_numbers"], e.params["slice_sizes"]
    if isinstance(indices, jax.core.Tracer) or numbers.operand_batching_dims or not indices.size:
        return None
    axes = list(numbers.start_index_map)
    rows = np.asarray(indices).reshape(-1, len(axes))
    inside = ((rows >= 0) & (rows <= (np.array(operand.shape) - sizes)[axes])).all()
    rows = rows * [axis not in level for axis in axes]
    if not inside or (rows != rows[0]).any():
        return None
    starts = np.zeros(operand.ndim, int)
    starts[axes] = rows[0]
    piece = jnp.squeeze(
        jax.lax.slice(operand, list(starts), list(starts + sizes)), numbers.collapsed_slice_dims
    )
    return [jax.lax.broadcast_in_dim(piece, e.outvars[0].aval.shape, numbers.offset_dims)]
