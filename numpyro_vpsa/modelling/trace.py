"""The NumPyro adapter: runs one particle's model and reports what it said."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.distributions import Delta, Unit, biject_to, constraints
from numpyro.distributions.transforms import Transform
from numpyro.infer.util import compute_log_probs
from numpyro.primitives import _PYRO_STACK, Messenger, apply_stack

from ..core.problem import Call

Site = dict[str, Any]
Values = Mapping[str, Any]


class Population(Messenger):
    """Answer the mean-field primitives, and keep what the particle told them.

    A ``mean_field`` returns its entry in ``means``, or else the particle's own value.
    Subsampled plates and simulated scores take their noise from ``batch_key``.
    """

    def __init__(
        self,
        fn: Callable[..., Any] | None = None,
        means: Values | None = None,
        batch_key: jax.Array | None = None,
    ) -> None:
        super().__init__(fn)
        self.means, self.batch_key = means or {}, batch_key

    def __enter__(self) -> "Population":
        self.fields: dict[str, Site] = {}
        self.pairs: dict[str, Site] = {}
        self.names: set[str] = set()
        super().__enter__()
        return self

    def process_message(self, msg: Site) -> None:
        kind, name = msg["type"], msg.get("name", "")
        if kind in ("plate", "noise_key") and self.batch_key is not None:
            msg["kwargs"]["rng_key"] = jax.random.fold_in(self.batch_key, zlib.crc32(name.encode()))
        if kind == "noise_key":
            msg["stop"] = True
        if kind in ("sample", "deterministic", "mean_field"):
            if name in self.names:
                raise ValueError(f"Two sites are named {name!r}. Give each its own name.")
            self.names.add(name)
        if kind in ("mean_field", "pairwise_energy"):
            plates = [h.name for h in _PYRO_STACK if isinstance(h, numpyro.plate)]
            (self.fields if kind == "mean_field" else self.pairs)[name] = msg | {"plates": plates}
            msg.update(value=self.means.get(name, msg["value"]), answered=True, stop=True)


def noise_key(name: str) -> jax.Array:
    """A key for a site's simulations: the paper's ξ, which all particles share."""
    message = {
        "type": "noise_key",
        "name": name,
        "value": (),
        "kwargs": {"rng_key": np.zeros(2, np.uint32)},
    }
    return apply_stack(message)["kwargs"]["rng_key"]


class Run(NamedTuple):
    """One execution of a model: NumPyro's trace, and the primitives' messages."""

    sites: dict[str, Site]
    fields: dict[str, Site]
    pairs: dict[str, Site]
    log_probs: dict[str, jax.Array]


def is_latent(site: Site) -> bool:
    """Whether a site is a continuous latent."""
    return _is_free(site) and not site["fn"].support.is_discrete


def is_discrete_latent(site: Site) -> bool:
    """Whether a site is a discrete latent."""
    return _is_free(site) and site["fn"].support.is_discrete


def is_observation(site: Site) -> bool:
    """Whether a site is observed data, which a ``factor`` is not."""
    return site["type"] == "sample" and site["is_observed"] and not _is_a(site["fn"], Unit)


def is_predicted(site: Site) -> bool:
    """Whether a forward run reports a site: any sample or deterministic site but a factor."""
    return site["type"] == "deterministic" or (
        site["type"] == "sample" and not _is_a(site["fn"], Unit)
    )


def in_support(site: Site) -> jax.Array:
    """Whether all of a site's values lie in its support, where that is known."""
    support = site["fn"].support
    known = support is not None and not constraints.is_dependent(support)
    return jnp.all(support(site["value"])) if known else jnp.bool_(True)


def is_subsampled(site: Site) -> bool:
    """Whether a site is a plate that draws a minibatch."""
    return site["type"] == "plate" and site["args"][1] not in (None, site["args"][0])


def plates_of(site: Site) -> dict[str, int]:
    """The plates around a site, each with its (negative) batch dimension."""
    return {frame.name: frame.dim for frame in site.get("cond_indep_stack", ())}


def bijection(site: Site) -> Transform:
    """The map from unconstrained space onto a latent site's support."""
    if _is_a(site["fn"], Delta):
        raise ValueError(f"Site {site['name']!r} is a Delta. Use numpyro.deterministic for it.")
    try:
        return biject_to(site["fn"].support)
    except NotImplementedError:
        raise ValueError(
            f"Site {site['name']!r} has support {site['fn'].support}, which NumPyro cannot "
            "map to unconstrained space. Reparameterise it with numpyro.handlers.reparam."
        ) from None


def prior_location(site: Site) -> tuple[jax.Array, jax.Array]:
    """A centre and a spread for a latent in unconstrained space, where its prior has them."""
    fn = site["fn"]
    shape = bijection(site).inverse_shape(site["kwargs"]["sample_shape"] + fn.shape())
    centre, spread = jnp.zeros(shape), jnp.ones(shape)
    support = fn.support
    if getattr(support, "base_constraint", support) is not constraints.real:
        return centre, spread
    try:
        mean, sd = fn.mean, jnp.sqrt(fn.variance)
    except (NotImplementedError, ValueError):
        return centre, spread
    return jnp.where(jnp.isfinite(mean), mean, centre), jnp.where(jnp.isfinite(sd), sd, spread)


def run_from(call: Call, strategy: Callable[..., Any] | None, key: jax.Array) -> Run:
    """Run a lone particle with latents set by an init strategy, or at their prior's centre."""

    def centre(site: Site) -> Any:
        return bijection(site)(prior_location(site)[0]) if is_latent(site) else None

    population = Population(call)
    model = handlers.substitute(handlers.seed(population, key), substitute_fn=strategy or centre)
    with handlers.block():
        sites = handlers.trace(model).get_trace()
    return Run(sites, population.fields, population.pairs, {})


def run_at(
    call: Call,
    unconstrained: Values,
    means: Values,
    *,
    constrained: Values | None = None,
    batch_key: jax.Array | None = None,
    enumeration_dim: int | None = None,
) -> Run:
    """Run one particle at a given position and score each site, without Jacobians."""
    population = Population(call, means, batch_key)
    # As under NUTS, param sites and prng_key() see one fixed key.
    model = _placed(handlers.seed(population, 0), unconstrained, constrained or {})
    with handlers.block():
        if enumeration_dim is None:
            log_probs, sites = compute_log_probs(model, (), {}, {}, sum_log_prob=False)
        else:
            from numpyro.contrib import funsor

            enumerated = funsor.enum(funsor.config_enumerate(model), enumeration_dim)
            total, sites = funsor.log_density(enumerated, (), {}, {})
            log_probs = {"the enumerated model": total}
    return Run(sites, population.fields, population.pairs, log_probs)


def run_forward(call: Call, unconstrained: Values, means: Values, key: jax.Array) -> Run:
    """Run one particle at a given position, drawing every site that has no value."""
    population = Population(call, means)
    with handlers.block():
        sites = handlers.trace(
            _placed(handlers.seed(population, key), unconstrained, {})
        ).get_trace()
    return Run(sites, population.fields, population.pairs, {})


def run_frozen(model: Callable[..., Any], means: Values, /, *args: Any, **kwargs: Any) -> Any:
    """Call a model under other handlers, with its mean fields fixed and its pairs hidden."""
    population = Population(model, means)
    with handlers.block(hide_fn=lambda site: site.get("name") in population.pairs):
        return population(*args, **kwargs)


def fixed_supports(call: Call) -> dict[str, tuple[Any, tuple[int, ...]]]:
    """Each latent's support, or None if that is computed by the model, and its shape."""
    found = {}

    def look(key: jax.Array) -> None:
        for name, site in run_from(call, None, key).sites.items():
            if is_latent(site):
                support = site["fn"].support
                fixed = not any(
                    isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(support)
                )
                found[name] = (support if fixed else None, jnp.shape(site["value"]))

    jax.eval_shape(look, jax.ShapeDtypeStruct((2,), jnp.uint32))
    return found


def require_same_latents(run: Run, shapes: Values) -> None:
    """Refuse new arguments under which a fitted latent has another shape."""
    for name in shapes.keys() & run.sites.keys():
        site = run.sites[name]
        wanted = (
            site["kwargs"].get("sample_shape", ()) + site["fn"].shape() if site["kwargs"] else None
        )
        if wanted is not None and wanted != jnp.shape(site["value"]):
            raise ValueError(
                f"Latent {name!r} was fitted with shape {jnp.shape(site['value'])}, but has shape "
                f"{wanted} at these arguments. Keep the sizes of plates that hold latents."
            )


def log_jacobian(run: Run, unconstrained: Values) -> jax.Array:
    """``log |d value / d unconstrained|`` over the given latents.

    NumPyro's own Jacobians are factors, which ``scale`` and ``mask`` would act on.
    """
    total = jnp.zeros(())
    for name, point in unconstrained.items():
        site = run.sites[name]
        terms = bijection(site).log_abs_det_jacobian(point, site["value"])
        if name.endswith("_unobserved") and hasattr(site["fn"], "_mask"):
            # obs_mask leaves the observed entries of its latent without any density.
            events = tuple(range(jnp.ndim(site["fn"].log_prob(site["value"])), jnp.ndim(point)))
            terms = terms.sum(events[: terms.ndim - point.ndim + len(events)])
            terms = jnp.where(site["fn"]._mask, terms, -0.5 * jnp.sum(point**2, events))
        total += jnp.sum(terms)
    return total


def unconstrain(call: Call, values: Values, shapes: Values, source: str) -> dict[str, jax.Array]:
    """Map one particle's constrained latents to unconstrained space."""
    missing = [name for name in shapes if not isinstance(values, Mapping) or name not in values]
    if missing:
        raise ValueError(f"{source} must give a dict with every latent site, but lacks {missing}.")
    values = {name: jnp.asarray(values[name], dtype=float) for name in shapes}
    with handlers.block():
        sites = handlers.trace(_placed(handlers.seed(Population(call), 0), {}, values)).get_trace()
    point = {name: bijection(sites[name]).inv(value) for name, value in values.items()}
    for name, shape in shapes.items():
        if point[name].shape != shape:
            expected = sites[name]["fn"].shape()
            raise ValueError(f"{source} gives {name!r} shape {values[name].shape}, not {expected}.")
    return point


def refuse_misuse(run: Run) -> None:
    """Raise for a model whose answer would be quietly wrong."""
    latents = {name: site for name, site in run.sites.items() if is_latent(site)}
    if not latents:
        raise ValueError(
            "The model has no continuous latent site, so there is nothing to draw. "
            "Add a numpyro.sample statement without obs=."
        )
    holders = {plate: name for name, site in latents.items() for plate in plates_of(site)}
    primitives = run.fields | run.pairs
    for name, message in primitives.items():
        for plate in holders.keys() & set(message["plates"]):
            raise ValueError(
                f"{message['type']} {name!r} is called inside plate {plate!r}, which holds the "
                f"latent {holders[plate]!r}. A model describes one particle: remove the plate "
                "if it counts particles, or else call the primitive after it."
            )
    for name, site in run.sites.items():
        if is_subsampled(site) and name in holders:
            raise ValueError(
                f"Plate {name!r} is subsampled but holds the latent {holders[name]!r}. "
                "Subsample only plates of data."
            )
        if primitives and site["type"] == "param":
            raise ValueError(
                f"param site {name!r} is in an interacting model, where it would not be "
                "learnt. Pass its value as an argument, or make it a latent of each particle."
            )
        if is_discrete_latent(site) and (primitives or not site["fn"].has_enumerate_support):
            why = "beside a mean-field primitive" if primitives else "over its infinite support"
            raise ValueError(
                f"Site {name!r} is a discrete latent, which cannot be enumerated {why}. "
                "Sum it out in the model, or pass it as observed data."
            )


def _placed(model: Callable[..., Any], unconstrained: Values, constrained: Values) -> Any:
    def place(site: Site) -> Any:
        if site["type"] != "sample":
            return None
        if (name := site["name"]) not in unconstrained:
            return constrained.get(name)
        point, step = unconstrained[name], site["infer"].get("_scan_current_index")
        transform = bijection(site)
        if step is not None and point.ndim > len(transform.inverse_shape(site["fn"].shape())):
            point = point[step]
        return transform(point)

    return handlers.substitute(model, substitute_fn=place)


def _is_free(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def _is_a(fn: Any, kind: type) -> bool:
    return isinstance(fn, kind) or (hasattr(fn, "base_dist") and _is_a(fn.base_dist, kind))
