"""From a NumPyro model to a problem in plain JAX. ``Kind`` lists its program's outputs."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.arrays import KEY, vector
from ..core.layout import Layout, Packing
from ..core.problem import CENTRE, SPREAD, Call, Problem
from ..core.program import Program, stage
from ..core.target import JACOBIAN, MEANS, POSITION, Kind, Target
from . import trace
from .trace import Run


def from_model(call: Call, temperature: float, strategy: Callable[..., Any] | None) -> Problem:
    """Trace a model on its arguments."""
    leaves = jax.tree.leaves((call.args, dict(call.kwargs)))
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise TypeError(
            "The model's arguments are traced, but VPSA decides from real data when to stop. "
            "Call it outside jit and vmap; it reuses its compiled code by itself."
        )
    layout, start = survey(call, strategy)
    return Problem(call, _target(_lower(call, layout), temperature, layout), start, strategy)


def from_potential(potential_fn: Callable[[Any], Any], example: Any, temperature: float) -> Problem:
    """Trace a bare potential on pytrees like ``example``, which is also the start."""
    leaves, structure = jax.tree.flatten(example)
    latents = Packing(tuple((f"leaf {i}", np.shape(leaf)) for i, leaf in enumerate(leaves)))
    layout = Layout(latents, Packing(()), (), (), (), None, ())

    def terms(x: jax.Array, *_: jax.Array) -> dict[Any, Any]:
        point = latents.unpack(x)
        energy = potential_fn(jax.tree.unflatten(structure, list(point.values())))
        values = {(Kind.VALUE, name): value for name, value in point.items()}
        return {(Kind.ENERGY, "potential_fn"): energy, JACOBIAN: jnp.zeros(())} | values

    problem = Problem(None, _target(_stage_terms(terms, layout), temperature, layout), None)
    return starting_at(problem, example)


def starting_at(problem: Problem, point: Any) -> Problem:
    """The same problem, with every particle starting at one unconstrained pytree."""
    latents = problem.target.layout.latents
    if problem.call is None:
        point = dict(zip(latents.names, jax.tree.leaves(point), strict=True))
    for name, shape in latents.shapes:
        if name not in point or np.shape(point[name]) != shape:
            raise ValueError(f"init_params needs an unconstrained {name!r} of shape {shape}.")
    return problem.starting_at(np.concatenate([np.ravel(point[name]) for name in latents.names]))


def starting_from(problem: Problem, init: Callable[[jax.Array], Any]) -> Problem:
    """The same problem, where ``init(key)`` draws a dict of constrained latents."""
    latents = problem.target.layout.latents

    def start(key: jax.Array) -> dict[Any, jax.Array]:
        values = init(key)
        if problem.call is None:
            point = dict(zip(latents.names, jax.tree.leaves(values), strict=True))
        else:
            point = trace.unconstrain(problem.call, values, dict(latents.shapes), "init")
        return {CENTRE: latents.pack(point), SPREAD: jnp.zeros(latents.size)}

    return dataclasses.replace(problem, start=stage(start, KEY), strategy=init)


def unconstrained(problem: Problem, samples: Mapping[str, Any], source: str) -> np.ndarray:
    """Pack constrained draws into rows of positions. Any outside the support are not finite."""
    latents, call = problem.target.layout.latents, problem.call
    assert call is not None
    values = {name: np.asarray(samples[name], float) for name in latents.names if name in samples}
    counts = {value.shape[:1] for value in values.values()}
    if len(counts) > 1 or counts & {(), (0,)}:
        raise ValueError(
            f"{source} must give every latent site the same, positive number of draws."
        )

    for name, rows in values.items():
        if rows.shape[1:] != (shape := problem.target.program.shape((Kind.VALUE, name))):
            raise ValueError(f"{source} gives {name!r} shape {rows.shape[1:]}, not {shape}.")

    def one(values: dict[str, jax.Array]) -> jax.Array:
        return latents.pack(trace.unconstrain(call, values, dict(latents.shapes), source))

    return np.asarray(jax.jit(jax.vmap(one))(values) if values else one({}))


def survey(call: Call, strategy: Callable[..., Any] | None = None) -> tuple[Layout, Program]:
    """Find a model's layout, and a program from a key to the ``centre`` and ``spread`` of μ₀."""
    layouts = []
    if strategy is not None and not isinstance(strategy, partial):
        strategy = strategy()

    def start(key: jax.Array) -> dict[Any, jax.Array]:
        run = trace.run_from(call, strategy, key)
        trace.refuse_misuse(run)
        latents = {name: site for name, site in run.sites.items() if trace.is_latent(site)}
        centres = {name: trace.bijection(s).inv(s["value"]) for name, s in latents.items()}
        layouts.append(_layout(run, centres))
        spreads = {n: 0.0 if strategy else trace.prior_location(s)[1] for n, s in latents.items()}
        return {
            CENTRE: layouts[0].latents.pack(centres),
            SPREAD: layouts[0].latents.pack(spreads),
        }

    program = stage(start, KEY)
    return layouts[0], program


def _lower(call: Call, layout: Layout) -> Program:
    """Trace the main program."""

    def terms(
        x: jax.Array, m: jax.Array, y: jax.Array, m_y: jax.Array, batch_key: jax.Array
    ) -> dict[Any, Any]:
        run_at = partial(trace.run_at, call, batch_key=batch_key)
        point, means = layout.latents.unpack(x), layout.means.unpack(m)
        run = run_at(point, means, enumeration_dim=layout.enumeration_dim)
        outputs = {JACOBIAN: trace.log_jacobian(run, point)}
        outputs |= {(Kind.VALUE, name): value for name, value in site_values(run).items()}
        for name, log_prob in run.log_probs.items():
            if name not in run.pairs:
                outputs[Kind.ENERGY, name] = -jnp.sum(log_prob)
            if name in run.sites and trace.is_observation(run.sites[name]):
                outputs[Kind.LIKELIHOOD, name] = log_prob
        for name, site in run.sites.items():
            if trace.is_observation(site):
                outputs[Kind.OBSERVED, name] = jnp.asarray(site["value"])
                outputs[Kind.SUPPORTED, name] = trace.in_support(site)
        outputs |= {(Kind.FEATURE, name): message["value"] for name, message in run.fields.items()}
        if layout.pairs:
            other = run_at(layout.latents.unpack(y), layout.means.unpack(m_y))
            for name, message in run.pairs.items():
                value = other.pairs[name]["value"]
                outputs[Kind.PAIR, name] = pair_energy(run, name, message["value"], value)
                outputs[Kind.CLOSURE, name] = pair_energy(run, name, value, value)
        return outputs

    program = _stage_terms(terms, layout)
    for name in layout.pairs:
        if any(program.reads((Kind.CLOSURE, name), argument) for argument in (POSITION, MEANS)):
            raise ValueError(
                f"The function of pairwise_energy {name!r} closes over a latent or a mean_field, "
                "so it is unclear which particle that belongs to. Pass it inside the value."
            )
    return program


def pair_energy(run: Run, name: str, a: Any, b: Any) -> jax.Array:
    """``W(a, b)`` of one site, with the weight that handlers gave it."""
    energy = run.pairs[name]["energy"](a, b)
    if jnp.shape(energy) != ():
        raise ValueError(
            f"The function of pairwise_energy {name!r} returned shape {jnp.shape(energy)}, "
            "but an energy is a scalar. Sum over its axes."
        )
    return jnp.sum(run.log_probs[name]) * energy


def site_values(run: Run) -> dict[str, jax.Array]:
    """The constrained latents and deterministic sites of a run."""
    return {
        name: jnp.asarray(site["value"])
        for name, site in run.sites.items()
        if trace.is_latent(site) or site["type"] == "deterministic"
    }


def _stage_terms(terms: Callable[..., dict[Any, Any]], layout: Layout) -> Program:
    x, m = vector(layout.latents.size), vector(layout.means.size)
    return stage(terms, x, m, x, m, KEY)


def _target(program: Program, temperature: float, layout: Layout) -> Target:
    return Target(program, program.scalars.dtype.type(temperature), layout)


def _layout(run: Run, point: dict[str, jax.Array]) -> Layout:
    sites = run.sites
    plates = {name: trace.plates_of(site) for name, site in sites.items()}
    nesting = -min((dim for site in plates.values() for dim in site.values()), default=0)
    dims = []
    for name, site in sites.items():
        if plates[name] and "value" in site and site["type"] in ("sample", "deterministic"):
            batch = jnp.ndim(site["value"]) - (site["fn"].event_dim if "fn" in site else 0)
            by_dim = {dim: plate for plate, dim in plates[name].items()}
            dims.append((name, tuple(by_dim.get(dim) for dim in range(-batch, 0))))
    return Layout(
        latents=Packing(tuple((name, jnp.shape(value)) for name, value in point.items())),
        means=Packing(tuple((name, m["value"].shape) for name, m in run.fields.items())),
        log_means=tuple(name for name, message in run.fields.items() if message["log"]),
        pairs=tuple(run.pairs),
        subsampled=tuple(name for name, site in sites.items() if trace.is_subsampled(site)),
        enumeration_dim=-nesting - 1
        if any(map(trace.is_discrete_latent, sites.values()))
        else None,
        dims=tuple(dims),
    )
