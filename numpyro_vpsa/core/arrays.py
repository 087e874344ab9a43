"""The types of arrays, and the abstract arguments that programs are traced on."""

from typing import Any, TypeAlias

import jax
import numpy as np

# Records hold NumPy arrays between compiled calls, and JAX arrays inside them.
Array: TypeAlias = np.ndarray | jax.Array
Arrays: TypeAlias = dict[str, np.ndarray]
Tree: TypeAlias = Any  # any pytree of arrays

KEY = jax.ShapeDtypeStruct((2,), np.uint32)


def vector(size: int) -> jax.ShapeDtypeStruct:
    """The type of a real vector, in JAX's current precision."""
    return jax.ShapeDtypeStruct((size,), jax.dtypes.canonicalize_dtype(float))


def stack(trees: list[Tree]) -> Tree:
    """One pytree, with a new leading axis."""
    return jax.tree.map(lambda *rows: np.stack(rows), *trees)


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """``a @ b`` in the precision of the larger, which may fill the memory, as float64."""
    dtype = (a if a.size > b.size else b).dtype
    return (a.astype(dtype, copy=False) @ b.astype(dtype, copy=False)).astype(float, copy=False)


def is_traced(arrays: Tree) -> bool:
    """Whether any of them is known only to ``jit``, ``vmap`` or ``grad``."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arrays))
