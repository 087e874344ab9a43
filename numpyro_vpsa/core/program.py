"""A Python function, traced once, as a pytree whose leaves are its data.

Whatever the function closed over becomes an argument of the compiled code. New data of
the same shape therefore reuse that code, XLA folds no large constants, and worker
threads never touch NumPyro's global handler stack.
"""

import hashlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

Name = tuple[str, str]  # of an output: its kind, and the site that it belongs to

_ALIGNMENT = 64  # bytes; JAX takes over an array so aligned without copying it
# XLA simplifies arithmetic with these, and data seldom equal them.
_KEPT_LITERALS = (0.0, 1.0, -1.0, 0.5, -0.5, 2.0, np.inf, -np.inf)

# For code that runs a few times, optimising takes longer than running.
jit_quickly = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 1})


@dataclass(frozen=True)
class _Code:
    digest: str
    outputs: tuple[Name, ...]
    jaxpr: core.Jaxpr = field(compare=False, repr=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Program:
    """A function from arrays to named arrays, of which callers evaluate what they need."""

    arrays: list[jax.Array]
    scalars: jax.Array
    code: _Code = field(metadata={"static": True})

    def __call__(self, outputs: Iterable[Name], *args: Any) -> dict[Any, jax.Array]:
        """Evaluate the named outputs."""
        names = tuple(sorted(outputs))
        jaxpr, used = _prune(self.code, names)
        count = len(used) - len(self.arrays) - len(args)
        start = len(self.arrays)
        scalars = [self.scalars[i] if used[start + i] else None for i in range(count)]
        inputs = [a for a, keep in zip([*self.arrays, *scalars, *args], used, strict=True) if keep]
        return dict(zip(names, jax.core.eval_jaxpr(jaxpr, [], *inputs), strict=True))

    def outputs(self, kind: str) -> tuple[Any, ...]:
        """The names of the outputs of a kind."""
        return tuple(name for name in self.code.outputs if name[0] == kind)

    def reads(self, output: Name, argument: int) -> bool:
        """Whether an output depends on an argument, counted from zero."""
        offset = len(self.arrays) + len(self.scalars)
        return _prune(self.code, (output,))[1][offset + argument]

    def shape(self, output: Name) -> tuple[int, ...]:
        """The shape of an output."""
        return self._type(output).shape

    def size(self, outputs: Iterable[Name]) -> int:
        """The bytes that the outputs take."""
        return sum(self._type(name).size * self._type(name).dtype.itemsize for name in outputs)

    def empty(self, output: Name, rows: int) -> np.ndarray:
        """Room for that many rows of an output."""
        shape, dtype = (rows, *self.shape(output)), np.dtype(self._type(output).dtype)
        raw = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
        return (
            raw[-raw.ctypes.data % _ALIGNMENT :][: raw.size - _ALIGNMENT].view(dtype).reshape(shape)
        )

    def same_as(self, other: "Program") -> bool:
        """Whether two programs have the same code and the same data."""
        pairs = zip(jax.tree.leaves(self), jax.tree.leaves(other), strict=False)
        return self.code == other.code and all(_bytes(a) == _bytes(b) for a, b in pairs)

    def _type(self, output: Name) -> Any:
        return self.code.jaxpr.outvars[self.code.outputs.index(output)].aval

    def width(self, outputs: Iterable[Name], argument: int) -> int:
        """The size of the largest array that the outputs derive from an argument."""
        return _width(self.code, tuple(outputs), len(self.arrays) + len(self.scalars) + argument)


def stage(function: Callable[..., dict[Any, Any]], *args: Any) -> Program:
    """Trace ``function``, which maps arrays to a flat dict of arrays."""
    # A GPU's default precision spoils Metropolis acceptance on stiff models.
    with jax.default_matmul_precision("highest"):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    dtype = jax.dtypes.canonicalize_dtype(float)
    variables, scalars = [], []

    def hoist(atom: Any) -> Any:
        aval = atom.aval
        if not isinstance(atom, core.Literal) or aval.dtype != dtype or aval.shape:
            return atom
        if float(atom.val) in _KEPT_LITERALS:
            return atom
        variables.append(core.Var(atom.aval))
        scalars.append(float(atom.val))
        return variables[-1]

    equations = [e.replace(invars=[hoist(atom) for atom in e.invars]) for e in closed.jaxpr.eqns]
    outvars = [hoist(atom) for atom in closed.jaxpr.outvars]
    invars = [*closed.jaxpr.constvars, *variables, *closed.jaxpr.invars]
    jaxpr = closed.jaxpr.replace(constvars=[], invars=invars, outvars=outvars, eqns=equations)
    code = _Code(_digest(jaxpr, {}), tuple(sorted(shapes)), jaxpr)
    # NumPy inputs are copied, since the caller may go on to change them.
    arrays = [a if isinstance(a, jax.Array) else np.array(a) for a in closed.consts]
    return Program(jax.device_put(arrays), jax.device_put(np.array(scalars, dtype)), code)


def ignoring_stop_gradient(function: Callable[[jax.Array], Any]) -> Callable[[jax.Array], Any]:
    """The same function, with derivatives that pass through ``stop_gradient``."""

    def strip(closed: Any) -> Any:
        equations = [
            e.replace(primitive=core.primitives.copy_p)
            if e.primitive is core.primitives.stop_gradient_p
            else e.replace(params=jax.tree.map(visit, e.params, is_leaf=_is_opaque))
            for e in closed.jaxpr.eqns
        ]
        return core.ClosedJaxpr(closed.jaxpr.replace(eqns=equations), closed.consts)

    def visit(param: Any) -> Any:
        return strip(param) if isinstance(param, core.ClosedJaxpr) else param

    def transparent(argument: jax.Array) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(argument)
        values = core.jaxpr_as_fun(strip(closed))(argument)
        return jax.tree.unflatten(jax.tree.structure(shapes), values)

    return transparent


def derived_from(jaxpr: core.Jaxpr, inputs: Iterable[core.Var]) -> set[core.Var]:
    """Some inputs, and every variable that may depend on them."""
    derived = set(inputs)
    for equation in jaxpr.eqns:
        if any(isinstance(v, core.Var) and v in derived for v in equation.invars):
            derived.update(equation.outvars)
    return derived


def _is_opaque(node: Any) -> bool:
    return type(node) not in (dict, tuple)


@lru_cache(maxsize=4096)
def _prune(code: _Code, outputs: tuple[Name, ...]) -> tuple[core.Jaxpr, list[bool]]:
    return dce_jaxpr(code.jaxpr, [name in outputs for name in code.outputs])


@lru_cache(maxsize=1024)
def _width(code: _Code, outputs: tuple[Name, ...], offset: int) -> int:
    jaxpr, used = _prune(code, outputs)
    derived = derived_from(jaxpr, [jaxpr.invars[sum(used[:offset])]] if used[offset] else [])
    return max((getattr(v.aval, "size", 1) for v in derived), default=1)


def _bytes(array: Any) -> bytes:
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array).tobytes()


def _digest(closed: Any, known: dict[int, str]) -> str:
    """A hash of a jaxpr's structure, with any data held inside its subfunctions.

    Printing it would take longer than tracing it did. ``known`` holds those already hashed.
    """
    if id(closed) in known:
        return known[id(closed)]
    jaxpr, numbers = getattr(closed, "jaxpr", closed), dict[core.Var, int]()

    def name(atom: Any) -> Any:
        if isinstance(atom, core.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return numbers.setdefault(atom, len(numbers))

    def describe(param: Any) -> Any:
        if hasattr(param, "eqns"):
            return _digest(param, known)
        if isinstance(param, tuple):
            return [*map(describe, param)]
        return _bytes(param) if isinstance(param, np.ndarray) else param

    lines: list[Any] = [(name(v), v.aval) for v in (*jaxpr.constvars, *jaxpr.invars)]
    for e in jaxpr.eqns:
        # A custom VJP's out_trees is a fresh closure at every trace.
        params = {key: describe(param) for key, param in e.params.items() if key != "out_trees"}
        lines.append((e.primitive, params, [*map(name, (*e.invars, *e.outvars))]))
    lines += [*map(name, jaxpr.outvars), *map(_bytes, getattr(closed, "consts", ()))]
    return known.setdefault(id(closed), hashlib.sha256(repr(lines).encode()).hexdigest())
