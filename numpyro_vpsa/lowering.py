"""From a NumPyro model to plain JAX programs.

The main program takes ``(x, m, y, m_y, batch_key)``: a particle's unconstrained position,
the means it sees, the same for a second particle, and the key of a minibatch. Its outputs:

- ``energy/<site>``: ``−log p`` of a site, summed. ``jacobian``: ``log |det|`` at ``x``.
- ``feature/<site>``: the value ``φ(x, m)`` given to a ``mean_field``.
- ``pair/<site>``: ``W(x, y)``.
- ``value/<site>``: constrained latents and deterministic sites.
- ``observed/<site>``, ``likelihood/<site>`` and ``supported/<site>``: data, their pointwise
  log density, and whether they lie in the support.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import model
from .layout import Layout, Packing
from .model import Call, Run
from .program import Program, stage

POSITION, MEANS = 0, 1
KEY = jax.ShapeDtypeStruct((2,), np.uint32)


def survey(call: Call, strategy: Callable[..., Any] | None = None) -> tuple[Layout, Program]:
    """Find a model's layout, and a program from a key to the ``centre`` and ``spread`` of μ₀."""
    layouts = []
    if strategy is not None and not isinstance(strategy, partial):
        strategy = strategy()

    def start(key: jax.Array) -> dict[str, jax.Array]:
        run = model.run_from(call, strategy, key)
        model.refuse_misuse(run)
        latents = {name: site for name, site in run.sites.items() if model.is_latent(site)}
        centres = {name: model.bijection(s).inv(s["value"]) for name, s in latents.items()}
        layouts.append(_layout(run, centres))
        spreads = {n: 0.0 if strategy else model.prior_location(s)[1] for n, s in latents.items()}
        return {
            "centre": layouts[0].latents.pack(centres),
            "spread": layouts[0].latents.pack(spreads),
        }

    program = stage(start, KEY)
    return layouts[0], program


def lower(call: Call, layout: Layout) -> Program:
    """Trace the main program."""

    def terms(
        x: jax.Array, m: jax.Array, y: jax.Array, m_y: jax.Array, batch_key: jax.Array
    ) -> dict[str, Any]:
        run_at = partial(model.run_at, call, batch_key=batch_key)
        point, means = layout.latents.unpack(x), layout.means.unpack(m)
        run = run_at(point, means, enumeration_dim=layout.enumeration_dim)
        outputs = {"jacobian": model.log_jacobian(run, point)} | site_values(run)
        for name, log_prob in run.log_probs.items():
            if name not in run.pairs:
                outputs[f"energy/{name}"] = -jnp.sum(log_prob)
            if name in run.sites and model.is_observation(run.sites[name]):
                outputs[f"likelihood/{name}"] = log_prob
        for name, site in run.sites.items():
            if model.is_observation(site):
                outputs[f"observed/{name}"] = jnp.asarray(site["value"])
                outputs[f"supported/{name}"] = model.in_support(site)
        outputs |= {f"feature/{name}": message["value"] for name, message in run.fields.items()}
        if layout.pairs:
            other = run_at(layout.latents.unpack(y), layout.means.unpack(m_y))
            for name, message in run.pairs.items():
                value = other.pairs[name]["value"]
                outputs[f"pair/{name}"] = pair_energy(run, name, message["value"], value)
                outputs[f"closure/{name}"] = pair_energy(run, name, value, value)
        return outputs

    x, m = vector(layout.latents), vector(layout.means)
    program = stage(terms, x, m, x, m, KEY)
    for name in layout.pairs:
        if program.reads(f"closure/{name}", POSITION) or program.reads(f"closure/{name}", MEANS):
            raise ValueError(
                f"The function of pairwise_energy {name!r} closes over a latent or a mean_field, "
                "so it is unclear which particle that belongs to. Pass it inside the value."
            )
    return program


def lower_potential(potential_fn: Callable[[Any], Any], example: Any) -> tuple[Layout, Program]:
    """Trace the main program of a bare potential on pytrees like ``example``."""
    leaves, structure = jax.tree.flatten(example)
    latents = Packing(tuple((f"leaf {i}", np.shape(leaf)) for i, leaf in enumerate(leaves)))
    layout = Layout(latents, Packing(()), (), (), (), None, ())

    def terms(x: jax.Array, *_: jax.Array) -> dict[str, Any]:
        point = latents.unpack(x)
        energy = potential_fn(jax.tree.unflatten(structure, list(point.values())))
        values = {f"value/{name}": value for name, value in point.items()}
        return {"energy/potential_fn": energy, "jacobian": jnp.zeros(())} | values

    x, m = vector(latents), vector(layout.means)
    return layout, stage(terms, x, m, x, m, KEY)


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
    """The ``value/`` outputs of a run."""
    return {
        f"value/{name}": jnp.asarray(site["value"])
        for name, site in run.sites.items()
        if model.is_latent(site) or site["type"] == "deterministic"
    }


def vector(packing: Packing) -> jax.ShapeDtypeStruct:
    """The type of a packed vector."""
    return jax.ShapeDtypeStruct((packing.size,), jax.dtypes.canonicalize_dtype(float))


def _layout(run: Run, point: dict[str, jax.Array]) -> Layout:
    sites = run.sites
    plates = {name: model.plates_of(site) for name, site in sites.items()}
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
        subsampled=tuple(name for name, site in sites.items() if model.is_subsampled(site)),
        enumeration_dim=-nesting - 1
        if any(map(model.is_discrete_latent, sites.values()))
        else None,
        dims=tuple(dims),
    )
