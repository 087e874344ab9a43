"""A Python function, traced once, as a pytree whose leaves are its data.

Whatever the function closed over becomes an argument of the compiled code. New data of
the same shape therefore reuse that code, XLA folds no large constants, and worker
threads never touch NumPyro's global handler stack.
"""

import math
import secrets
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from .context import exact_products
from .identity import identity
from .jaxprs import derived_from, primitives_in
from .sharding import whole

Name = tuple[str, str]  # of an output: its kind, and the site that it belongs to

_ALIGNMENT = 64  # bytes; JAX takes over an array so aligned without copying it
# XLA simplifies arithmetic with these, and data seldom equal them.
_KEPT_LITERALS = (0.0, 1.0, -1.0, 0.5, -0.5, 2.0, np.inf, -np.inf)

# Higher levels take a quarter longer to compile, for code that is at most 5% faster.
QUICKLY = {"xla_backend_optimization_level": 1}
jit_quickly = partial(jax.jit, compiler_options=QUICKLY)


@dataclass(frozen=True, eq=False, repr=False)
class Code:
    """A jaxpr whose inputs are data and then ``arity`` arguments. Equal code is one object."""

    jaxpr: core.Jaxpr
    outputs: tuple[Name, ...]
    arity: int
    token: bytes = field(default_factory=secrets.token_bytes)  # stands for it in a digest


@dataclass(frozen=True)
class _Candidate:
    identity: Hashable
    code: Code = field(compare=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Program:
    """A function from arrays to named arrays, of which callers evaluate what they need."""

    arrays: list[jax.Array]
    scalars: jax.Array
    code: Code = field(metadata={"static": True})

    def __call__(self, outputs: Iterable[Name], *args: Any) -> dict[Any, jax.Array]:
        """Evaluate the named outputs."""
        names = tuple(sorted(outputs))
        jaxpr, used = _prune(self.code, names)
        start = len(self.arrays)
        scalars = [self.scalars[i] if used[start + i] else None for i in range(len(self.scalars))]
        inputs = [a for a, keep in zip([*self.arrays, *scalars, *args], used, strict=True) if keep]
        return dict(zip(names, jax.core.eval_jaxpr(jaxpr, [], *inputs), strict=True))

    @property
    def arguments(self) -> list[Any]:
        """The types of the arguments."""
        return [v.aval for v in self.code.jaxpr.invars[-self.code.arity :]]

    def data(self) -> list[Any]:
        """The code's inputs that come before the arguments."""
        return [*self.arrays, *self.scalars]

    def outputs(self, kind: str) -> tuple[Any, ...]:
        """The names of the outputs of a kind."""
        return tuple(name for name in self.code.outputs if name[0] == kind)

    def pruned(self, outputs: Iterable[Name]) -> core.Jaxpr:
        """The equations that those outputs need."""
        return _prune(self.code, tuple(outputs))[0]

    def reads(self, output: Name, argument: int) -> bool:
        """Whether an output depends on an argument, counted from zero."""
        return self.uses(output, len(self.arrays) + len(self.scalars) + argument)

    def uses(self, output: Name, place: int) -> bool:
        """Whether it depends on an input of the code, where the arrays come first."""
        return _prune(self.code, (output,))[1][place]

    @property
    def adaptive(self) -> bool:
        """Whether it has a loop whose length is not known beforehand."""
        return _adaptive(self.code)

    def shape(self, output: Name) -> tuple[int, ...]:
        """The shape of an output."""
        return self._type(output).shape

    def rows(self, output: Name, *leading: int) -> jax.ShapeDtypeStruct:
        """The type of an output with those axes before it."""
        return jax.ShapeDtypeStruct((*leading, *self.shape(output)), self._type(output).dtype)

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

    def _type(self, output: Name) -> Any:
        return self.code.jaxpr.outvars[self.code.outputs.index(output)].aval

    def width(self, outputs: Iterable[Name], argument: int) -> int:
        """The size of the largest array that the outputs derive from an argument."""
        return _width(self.code, tuple(outputs), len(self.arrays) + len(self.scalars) + argument)


def stage(function: Callable[..., dict[Any, Any]], *args: Any) -> Program:
    """Trace ``function``, which maps arrays to a flat dict of arrays."""
    with exact_products():
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    if any(jax.typeof(a).sharding.mesh.explicit_axes for a in closed.consts):
        raise ValueError(
            "The model uses an array with explicit sharding, which it closes over or gets inside "
            "jit. Pass it as an argument outside jit, or give its mesh axes of the type Auto."
        )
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
    code = Code(jaxpr, tuple(sorted(shapes)), len(args))
    code = _first(_Candidate((identity(jaxpr), code.outputs, code.arity), code))
    # NumPy inputs are copied, since the caller may go on to change them.
    arrays = [whole(a) if isinstance(a, jax.Array) else np.array(a) for a in closed.consts]
    with jax.ensure_compile_time_eval():
        return Program(jax.device_put(arrays), jax.device_put(np.array(scalars, dtype)), code)


@lru_cache(maxsize=512)
def _first(candidate: _Candidate) -> Code:
    """The first code that was seen with this identity, which may already be compiled."""
    return candidate.code


@lru_cache(maxsize=4096)
def _prune(code: Code, outputs: tuple[Name, ...]) -> tuple[core.Jaxpr, list[bool]]:
    return dce_jaxpr(code.jaxpr, [name in outputs for name in code.outputs])


@lru_cache(maxsize=1024)
def _width(code: Code, outputs: tuple[Name, ...], offset: int) -> int:
    jaxpr, used = _prune(code, outputs)
    derived = derived_from(jaxpr, [jaxpr.invars[sum(used[:offset])]] if used[offset] else [])
    return max((getattr(v.aval, "size", 1) for v in derived), default=1)


@lru_cache(maxsize=512)
def _adaptive(code: Code) -> bool:
    return "while" in primitives_in(code.jaxpr)
