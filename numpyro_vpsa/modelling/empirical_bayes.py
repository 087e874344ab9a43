"""A hierarchical model with a free population law, as a model transform."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer.reparam import LocScaleReparam, TransformReparam
from numpyro.util import identity

from ..core.layout import Population
from ..core.problem import Call
from . import sites, trace
from .grouping import NOBODY, Grouping, grouping
from .primitives import mean_field
from .scores import require_learning_rate
from .sites import Site

NO_UNIT = "_no_unit_log_density"  # the mean for rows that no unit's latents reach
_DECENTRINGS = 3  # a transform, then a location and a scale, then a look at the result


def empirical_bayes(
    model: Callable[..., Any], unit: str, learning_rate: float | str = 1.0
) -> "MixedModel":
    """Free the population law of a hierarchical model from the form that its prior gives it.

    The latents in the plate ``unit`` become the particle x, and every other latent θ is shared.
    With λ the learning rate, the population Q and θ minimise::

        λ · [−Σᵢ log ∫ p(yᵢ | x, θ) dQ(x) − log p(θ)] + KL(Q ‖ p(x | θ))

    Args:
        model: A NumPyro model. Its rows may come in any order, and each has to depend on the
            latents of one unit at most.
        unit: The name of the plate of the units.
        learning_rate: λ. A small one gives the parametric mixed model, and a large one the
            nonparametric maximum likelihood estimate. ``"loo"`` chooses it by ``Fit.loo``.
    """
    if not callable(model):
        raise TypeError(f"model must be a NumPyro model function, but is {type(model).__name__}.")
    if not isinstance(unit, str):
        raise TypeError(f"unit must be the name of a plate, but is {unit!r}.")
    return MixedModel(model, require_learning_rate(learning_rate), unit)


@dataclass(frozen=True)
class MixedModel(trace.Transformed):
    """What ``empirical_bayes`` returns: a model of one unit, built on ``mean_field``."""

    unit: str
    # Sites whose prior differs between units, and so moves into the likelihood. A fit fixes them.
    decentred: tuple[tuple[str, ...], ...] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        rate, (rounds, groups) = self.rate(), self._grouping(args, kwargs)
        with (seen := _OneUnit(groups, self.unit)):
            decentred(self.model, rounds)(*args, **kwargs)
        for name, site in seen.shared.items():
            numpyro.factor(f"{name}_prior", jnp.sum(rate * jnp.sum(_log_prob(site))))
        rows = {name: _log_prob(site) for name, site in seen.observed.items()}
        totals = sum(_by_unit(rows[n], owners, groups.size) for n, owners in groups.owners.items())
        score = jnp.sum(mean_field(f"{self.unit}_log_density", totals, log=True))
        if strays := [
            rows[n].ravel()[np.flatnonzero(o == NOBODY)]
            for n, o in groups.owners.items()
            if (o == NOBODY).any()
        ]:
            score += mean_field(NO_UNIT, jnp.concatenate(strays).sum(), log=True)
        numpyro.factor(f"{self.unit}_score", jnp.sum(rate * score))
        axes = tuple(groups.axes.items())
        trace.note(
            learning_rate=self.learning_rate,
            population=Population(self.unit, groups.size, axes, rounds),
        )

    def _grouping(self, args: tuple[Any, ...], kwargs: Any) -> tuple[Any, Grouping]:
        rounds = self.decentred or ()
        for _ in range(_DECENTRINGS):
            groups = grouping(Call(decentred(self.model, rounds), args, kwargs), self.unit)
            if not groups.unalike:
                return rounds, groups
            if self.decentred is not None:
                break
            rounds += (groups.unalike,)
        raise _unalike(groups.unalike[0])


def decentred(model: Callable[..., Any], rounds: tuple[tuple[str, ...], ...]) -> Callable[..., Any]:
    """The model with those sites in their non-centred form, a round at a time."""

    def reparam(names: tuple[str, ...], site: Site) -> Any:
        if site["name"] not in names:
            return None
        base = sites.unmasked(site["fn"])[0]
        if isinstance(base, dist.TransformedDistribution):
            return TransformReparam()
        if {"loc", "scale"} <= base.arg_constraints.keys() and not sites.is_bounded(site):
            return LocScaleReparam(
                0, [p for p in base.arg_constraints if p not in ("loc", "scale")]
            )
        if isinstance(base, dist.MultivariateNormal):
            return _whiten
        raise _unalike(site["name"])

    for names in rounds:
        model = handlers.reparam(model, lambda site, names=names: reparam(names, site))
    return model


def _whiten(name: str, fn: Any, _: Any) -> tuple[None, jax.Array]:
    base = sites.unmasked(fn)[0]
    noise = numpyro.sample(
        f"{name}_decentered", dist.Normal().expand(fn.shape()).to_event(fn.event_dim)
    )
    return None, base.loc + (base.scale_tril @ noise[..., None])[..., 0]


def _unalike(name: str) -> ValueError:
    return ValueError(
        f"The prior of {name!r} differs between units, so they have no one population law. "
        "Draw it from the same prior for all, and apply the covariates after it."
    )


class _OneUnit(trace.Observations):
    """Give every unit the latents of one particle, and make params of the other latents."""

    def __init__(self, groups: Grouping, unit: str) -> None:
        super().__init__()
        self.groups, self.unit = groups, unit
        self.shared: dict[str, Site] = {}
        self.observed: dict[str, Site] = {}
        self.whole: dict[str, Any] = {}

    def process_message(self, msg: Site) -> None:
        super().process_message(msg)
        name, axes = msg.get("name", ""), self.groups.axes
        if msg["type"] == "sample" and msg["is_observed"]:
            self.observed[name] = dict(msg)
            msg.update(fn=msg["fn"].mask(False), scored=msg["fn"])
        elif msg["type"] == "sample" and name in axes:
            self.whole[name] = msg["fn"].shape()
            msg.update(fn=_FirstUnit(msg["fn"], axes[name]), cond_indep_stack=self._frames(msg))
        elif msg["type"] == "sample":
            self.shared[name] = dict(msg)
            first = sites.bijection(msg)(sites.prior_location(msg)[0])
            msg.update(
                type="param", fn=identity, args=(first,), kwargs={"constraint": msg["fn"].support}
            )
        elif msg["type"] == "deterministic" and name in axes:
            self.whole[name] = msg["value"]
            msg.update(
                value=jnp.take(msg["value"], 0, axes[name]), cond_indep_stack=self._frames(msg)
            )
        elif msg["type"] == "deterministic":
            msg["stop"] = name in self.groups.hidden

    def postprocess_message(self, msg: Site) -> None:
        """The handlers outside have seen one unit by now, and the model gets them all."""
        name = msg.get("name", "")
        if msg["type"] == "param" and name in self.shared:
            self.shared[name]["value"] = msg["value"]
        elif msg["type"] == "sample" and name in self.whole:
            alone = jnp.expand_dims(msg["value"], self.groups.axes[name])
            msg["value"] = jnp.broadcast_to(alone, self.whole[name])
        elif msg["type"] == "deterministic" and name in self.whole:
            msg["value"] = self.whole[name]

    def _frames(self, msg: Site) -> list[Any]:
        """The other plates, as they lie once the axis of the units is gone."""
        gone = sites.plates_of(msg).get(self.unit, -np.inf)
        frames = (frame for frame in msg["cond_indep_stack"] if frame.name != self.unit)
        return [frame._replace(dim=frame.dim + (frame.dim < gone)) for frame in frames]


class _FirstUnit(dist.Distribution):
    """The law of one of several units that are alike, which lie along ``axis``."""

    pytree_data_fields = ("units",)
    pytree_aux_fields = ("axis",)

    def __init__(self, units: dist.Distribution, axis: int) -> None:
        self.units, self.axis = units, axis
        batch = units.batch_shape[:axis] + units.batch_shape[axis + 1 :]
        super().__init__(batch, units.event_shape, validate_args=False)

    @property
    def support(self) -> Any:  # type: ignore[override]
        return jax.tree.map(
            lambda bound: self._first(bound) if jnp.ndim(bound) else bound, self.units.support
        )

    @property
    def mean(self) -> jax.Array:
        return self._first(self.units.mean)

    @property
    def variance(self) -> jax.Array:
        return self._first(self.units.variance)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return jnp.take(self.units.sample(key, sample_shape), 0, len(sample_shape) + self.axis)

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        terms = self.units.log_prob(jnp.expand_dims(value, self.axis))
        return jax.lax.index_in_dim(
            jnp.broadcast_to(terms, self.units.batch_shape), 0, self.axis, False
        )

    def _first(self, values: Any) -> jax.Array:
        return jax.lax.index_in_dim(
            jnp.broadcast_to(values, self.units.shape()), 0, self.axis, False
        )


def _log_prob(site: Site) -> jax.Array:
    terms = site["fn"].log_prob(site["value"])
    return terms if site["scale"] is None else site["scale"] * terms


def _by_unit(rows: jax.Array, owners: np.ndarray, count: int) -> jax.Array:
    """Each unit's sum. Balanced data in order need no scatter, which is several times slower."""
    flat, units = owners.ravel(), np.arange(count)
    if flat.size % count == 0 and (units == flat.reshape(count, -1).T).all():
        return rows.reshape(count, -1).sum(1)
    if flat.size % count == 0 and (flat.reshape(-1, count) == units).all():
        return rows.reshape(-1, count).sum(0)
    return jnp.zeros(count + 1).at[np.where(flat == NOBODY, count, flat)].add(rows.ravel())[:count]
