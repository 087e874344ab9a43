"""Reading and rewriting the traced form of a function."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core


def alone(jaxpr: Any, equation: Any) -> Callable[..., list[Any]]:
    """One equation of a jaxpr, as a function of its operands."""
    variables = [core.Var(atom.aval) for atom in equation.invars]
    single = jaxpr.replace(
        constvars=[],
        invars=variables,
        outvars=equation.outvars,
        eqns=[equation.replace(invars=variables)],
    )
    return lambda *arrays: jax.core.eval_jaxpr(single, [], *arrays)


def operand_types(equation: Any) -> list[jax.ShapeDtypeStruct]:
    avals = (atom.aval for atom in equation.invars)
    return [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]


def primitives_in(jaxpr: Any) -> Iterator[str]:
    """The name of every primitive, those of subfunctions included."""
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in core.jaxprs_in_params(equation.params):
            yield from primitives_in(inner)


def derived_from(jaxpr: core.Jaxpr, inputs: Iterable[core.Var]) -> set[core.Var]:
    """Some inputs, and every variable that may depend on them."""
    derived = set(inputs)
    for equation in jaxpr.eqns:
        if any(isinstance(v, core.Var) and v in derived for v in equation.invars):
            derived.update(equation.outvars)
    return derived


def transparent(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, with derivatives of either mode that see all of its dependence.

    They pass through ``stop_gradient``, and forwards through a ``custom_vjp``.
    """

    def rewritten(*args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        values = core.jaxpr_as_fun(_opened(closed))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), values)

    return rewritten


def _opened(closed: Any) -> Any:
    def visit(param: Any) -> Any:
        return _opened(param) if isinstance(param, core.ClosedJaxpr) else param

    def rewrite(e: Any) -> Any:
        if e.primitive is core.primitives.stop_gradient_p:
            return e.replace(primitive=core.primitives.copy_p)
        if e.primitive is core.primitives.custom_vjp_call_p:
            forward = jax.jit(_with_forward_rule(alone(closed.jaxpr, e)))
            (call,) = jax.make_jaxpr(forward)(*operand_types(e)).jaxpr.eqns
            if len(call.invars) == len(e.invars):
                return e.replace(primitive=call.primitive, params=call.params)
        is_opaque = lambda node: type(node) not in (dict, tuple)  # noqa: E731
        return e.replace(params=jax.tree.map(visit, e.params, is_leaf=is_opaque))

    equations = [*map(rewrite, closed.jaxpr.eqns)]
    return core.ClosedJaxpr(closed.jaxpr.replace(eqns=equations), closed.consts)


def _with_forward_rule(function: Callable[..., Any]) -> Callable[..., Any]:
    """A backward rule is linear, so its own backward derivative is the forward one."""

    def rule(primals: Any, tangents: Any) -> Any:
        values, pull = jax.vjp(function, *primals)
        return values, jax.vjp(pull, jax.tree.map(jnp.zeros_like, values))[1](tuple(tangents))[0]

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(rule)
    return wrapped
