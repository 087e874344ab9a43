"""Reading and rewriting the traced form of a function."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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


def equations_in(jaxpr: Any) -> Iterator[Any]:
    """Every equation, those of subfunctions included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations_in(inner)


def primitives_in(jaxpr: Any) -> Iterator[str]:
    return (equation.primitive.name for equation in equations_in(jaxpr))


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

    def rule(jaxpr: Any, e: Any) -> Any:
        if e.primitive is core.primitives.stop_gradient_p:
            return e.replace(primitive=core.primitives.copy_p)
        if e.primitive is core.primitives.custom_vjp_call_p:
            return _calling(_with_forward_rule(alone(jaxpr, e)), e)
        return None

    return _rewritten(function, rule)


def failing_as_nan(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, where a failed assertion of Equinox's gives NaN and does not raise.

    That is how Diffrax says that it ran out of steps. At a wild proposal it is only a reason
    to reject that proposal.
    """

    def rule(_: Any, e: Any) -> Any:
        if e.params.get("name") != "branched_error_if_impl":
            return None
        inner = e.params["jaxpr"]
        tests = [t for t in inner.jaxpr.eqns if t.primitive.name == "unvmap_any"]
        places = [i for i, v in enumerate(inner.jaxpr.invars) for t in tests if v is t.invars[0]]
        if len(places) != 1 or not any(_is_real(v.aval) for v in e.outvars):
            return None

        def poisoned(*operands: Any) -> list[Any]:
            failed, passing = operands[places[0]], list(operands)
            passing[places[0]] = np.zeros(failed.shape, bool)
            results = core.jaxpr_as_fun(inner)(*passing)
            return [jnp.where(failed.any(), jnp.nan, r) if _is_real(r) else r for r in results]

        return _calling(poisoned, e)

    return _rewritten(function, rule)


def _rewritten(function: Callable[..., Any], rule: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """With each equation, however deep, replaced by ``rule(jaxpr, equation)`` if that is any."""

    def visit(param: Any) -> Any:
        if isinstance(param, core.ClosedJaxpr):
            jaxpr = param.jaxpr.replace(eqns=[rewrite(param.jaxpr, e) for e in param.jaxpr.eqns])
            return core.ClosedJaxpr(jaxpr, param.consts)
        if isinstance(param, core.Jaxpr):
            return param.replace(eqns=[rewrite(param, e) for e in param.eqns])
        return tuple(map(visit, param)) if type(param) is tuple else param

    def rewrite(jaxpr: Any, e: Any) -> Any:
        return rule(jaxpr, e) or e.replace(params={k: visit(p) for k, p in e.params.items()})

    def rewritten(*args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        values = core.jaxpr_as_fun(visit(closed))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), values)

    return rewritten


def _calling(function: Callable[..., Any], equation: Any) -> Any:
    """The equation, with its results computed by that function of its operands."""
    (call,) = jax.make_jaxpr(jax.jit(function))(*operand_types(equation)).jaxpr.eqns
    return equation.replace(primitive=call.primitive, params=call.params)


def _is_real(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)


def _with_forward_rule(function: Callable[..., Any]) -> Callable[..., Any]:
    """A backward rule is linear, so its own backward derivative is the forward one."""

    def rule(primals: Any, tangents: Any) -> Any:
        values, pull = jax.vjp(function, *primals)
        return values, jax.vjp(pull, jax.tree.map(jnp.zeros_like, values))[1](tuple(tangents))[0]

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(rule)
    return wrapped
