"""Find indices that are out of bounds, which JAX would clamp or drop without a word."""

import ast
import linecache
import re
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from .jaxprs import alone, primitives_in
from .program import Code, Program, jit_quickly, stage

_READS = ("gather", "dynamic_slice")
_WRITES = ("scatter", "scatter-add", "scatter-mul", "scatter-min", "scatter-max")
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
# For each equation that indexes, by its kind and its place in the source: how far it overshoots.
_Excess = dict[tuple[str, str], Any]


def require_indices_in_bounds(program: Program) -> None:
    """Refuse an index that the data put out of bounds, unless its source names a ``mode``."""
    if (audit := _audit(program.code)) is None:
        return
    for (kind, place), excess in jax.device_get(_evaluate(*audit, program)).items():
        if excess > 0 and _is_careless(kind, source := _expression(place)):
            raise ValueError(
                f"An index is out of bounds by {excess} at {place}: {source or 'no source'}. "
                "Labels have to run from 0 without gaps, in a subset of the units too: "
                "np.unique(labels, return_inverse=True)[1] renumbers them. If it is meant, "
                "name a mode, as in x.at[index].get(mode='clip')."
            )


@jit_quickly(static_argnums=1)
def _evaluate(audit: Program, names: tuple[Any, ...], program: Program) -> _Excess:
    return audit(names, *program.data(), *[None] * len(program.arguments))


@lru_cache(maxsize=256)
def _audit(code: Code) -> tuple[Program, tuple[Any, ...]] | None:
    """A program with the same inputs, and those of its outputs that only the data decide."""
    if not _indexes(code.jaxpr):
        return None
    avals: list[Any] = [v.aval for v in code.jaxpr.invars]
    types = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]
    audit = stage(lambda *inputs: _walk(code.jaxpr, inputs, "")[1], *types)
    free = range(len(types) - code.arity, len(types))
    names = tuple(n for n in audit.code.outputs if not any(audit.reads(n, i) for i in free))
    return (audit, names) if names else None


def _indexes(jaxpr: Any) -> bool:
    return not {*_READS, *_WRITES}.isdisjoint(primitives_in(jaxpr))


def _walk(closed: Any, inputs: Any, caller: str) -> tuple[list[Any], _Excess]:
    jaxpr, found = getattr(closed, "jaxpr", closed), _Excess()
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    values |= zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True)

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for e in jaxpr.eqns:
        name, operands = e.primitive.name, [*map(read, e.invars)]
        results, inside = None, _Excess()
        if name in (*_READS, *_WRITES) or any(map(_indexes, core.jaxprs_in_params(e.params))):
            place = source_info_util.summarize(e.source_info) or caller
            if name in _CALLS:
                results, inside = _walk(e.params[_CALLS[name]], operands, place)
            elif name == "scan":
                inside = _scan(e, operands, place)
            elif (excess := _excess(e, operands)) is not None:
                inside = {(name, place): excess}
        if results is None:
            results = alone(jaxpr, e)(*operands)
        found |= {key: jnp.maximum(found.get(key, 0), value) for key, value in inside.items()}
        values.update(zip(e.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)], found


def _scan(equation: Any, operands: list[Any], place: str) -> _Excess:
    params, body = equation.params, equation.params["jaxpr"]

    def unstacked(outside: list[Any], inside: list[Any]) -> int:
        return sum(v.aval.ndim == aval.ndim for v, aval in zip(outside, inside, strict=True))

    stop = unstacked(equation.invars, body.in_avals)
    fixed = stop - unstacked(equation.outvars, body.out_avals)
    carried = slice(fixed, stop)

    def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], _Excess]:
        results, found = _walk(body, [*operands[:fixed], *carry, *row], place)
        return results[: len(carry)], found

    rows = operands[carried.stop :]
    found = jax.lax.scan(step, operands[carried], rows, params["length"], params["reverse"])[1]
    return {key: jnp.max(values, initial=0) for key, values in found.items()}


def _excess(equation: Any, operands: list[Any]) -> jax.Array | None:
    name, params, shape = equation.primitive.name, equation.params, np.array(jnp.shape(operands[0]))
    if name == "dynamic_slice":
        starts, last = jnp.stack(operands[1:]), shape - params["slice_sizes"]
    elif name == "gather" and params["mode"] == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        axes = list(params["dimension_numbers"].start_index_map)
        starts, last = operands[1], (shape - params["slice_sizes"])[axes]
    elif name in _WRITES:
        axes = list(params["dimension_numbers"].scatter_dims_to_operand_dims)
        starts, last = operands[1], shape[axes] - 1
    else:
        return None
    starts = jnp.asarray(starts, int)
    return jnp.max(jnp.maximum(starts - last, -starts), initial=0)


def _is_careless(kind: str, source: str) -> bool:
    """JAX's own functions drop writes on purpose, so only one that is spelt out counts."""
    spelt = kind in _READS or re.search(r"\.at\[|segment_", source)
    return bool(spelt) and "mode=" not in source


def _expression(place: str) -> str:
    """The source of the expression at ``file:line:column (function)``, if there is any."""
    match = re.match(r"(.*?):(\d+):(\d+) \(", place)
    if match is None:
        return ""
    tree, spot = ast.parse("".join(linecache.getlines(match[1]))), (int(match[2]), int(match[3]))
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Call | ast.Subscript)]
    starting = [node for node in nodes if (node.lineno, node.col_offset) == spot]
    # A method that is called on a later line is placed at its own name.
    around = [
        n for n in nodes if (n.lineno, n.col_offset) < spot < (n.end_lineno, n.end_col_offset)
    ]
    return next(map(ast.unparse, [*starting, *around[::-1]]), "")
