"""Predictively oriented posteriors (McLatchie et al., 2025), as a model transform."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro

from ..core.arguments import require_number
from . import misuse, mmd
from .primitives import mean_field
from .sites import Site, is_latent, is_observation, is_predicted, plates_of
from .trace import Observations, Transformed, note


def predictively_oriented(
    model: Callable[..., Any],
    score: str = "log",
    learning_rate: float | str = 1.0,
    bandwidth: float | None = None,
    unit: str | None = None,
) -> "PredictiveModel":
    """Turn an ordinary model into one whose answer Q predicts well as a mixture.

    Q minimises ``learning_rate · Σᵢ S(P_Q, yᵢ) + KL(Q ‖ prior)``, with ``P_Q = ∫ P_θ dQ(θ)``.
    Unlike a Bayesian posterior, it stays wide where the model is wrong.

    Args:
        model: A NumPyro model. A ``factor`` counts as part of its prior.
        score: ``"log"`` for ``S = −log ∫ p_θ(y) dQ``, or ``"mmd"`` for the squared maximum
            mean discrepancy between ``P_Q`` and a point mass at ``y``.
        learning_rate: The weight of the data against the prior. Under the log score, ``"loo"``
            chooses it by ``Fit.loo``.
        bandwidth: Of the MMD kernel ``exp(−|y − y′|² / (2 bandwidth²))``. By default it is
            the median distance between observations.
        unit: A plate, of which each index is one observation across all its sites. By
            default each element of an observed site's batch shape is one.
    """
    if not callable(model):
        raise TypeError(f"model must be a NumPyro model function, but is {type(model).__name__}.")
    if score not in ("log", "mmd"):
        raise ValueError(f"score must be 'log' or 'mmd', but is {score!r}.")
    if bandwidth is not None and score != "mmd":
        raise ValueError("bandwidth belongs to score='mmd'; the log score has none.")
    if unit is not None and score == "mmd":
        raise ValueError(
            "unit= needs score='log'. For the MMD, make the unit an event with to_event."
        )
    bandwidth = None if bandwidth is None else require_number("bandwidth", bandwidth)
    if isinstance(rate := require_learning_rate(learning_rate), str) and score != "log":
        raise ValueError("learning_rate='loo' needs score='log'.")
    return PredictiveModel(model, rate, score, bandwidth, unit)


def require_learning_rate(value: Any) -> float | str:
    if isinstance(value, str) and value != "loo":
        raise ValueError(f"learning_rate must be a positive number or 'loo', but is {value!r}.")
    return value if isinstance(value, str) else require_number("learning_rate", value)


@dataclass(frozen=True)
class Units:
    """Which axis of each observable site runs over the ``unit`` plate."""

    name: str | None
    sites: dict[str, tuple[int | None, int]]  # that batch axis, if any, and the event's rank

    @staticmethod
    def of(sites: dict[str, Site], latents: Collection[str], unit: str | None) -> "Units":
        observable = {
            name: (plates_of(site).get(unit or ""), site["fn"].event_dim)
            for name, site in sites.items()
            if site["type"] == "sample" and is_predicted(site) and name not in latents
        }
        return Units(unit, observable)

    def combine(self, scores: dict[str, jax.Array]) -> dict[str, jax.Array]:
        """Sum pointwise log likelihoods within each unit."""
        combined: dict[str, Any] = {}
        for name, values in scores.items():
            if (axis := self.sites[name][0]) is None:
                combined[name] = values
            else:
                rows = jnp.moveaxis(values, axis, 0)
                combined[str(self.name)] = combined.get(str(self.name), 0) + rows.reshape(
                    len(rows), -1
                ).sum(1)
        return combined

    def shuffle(
        self, draws: dict[str, np.ndarray], rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Permute the draws separately for each unit, so that each has a particle of its own."""
        shuffled, shared = dict(draws), rng.integers(2**63)
        for name, (axis, event) in self.sites.items():
            values = draws[name]
            batch = values.shape[1 : values.ndim - event]
            shape = batch if axis is None else (batch[axis],) + (1,) * (-axis - 1)
            own = rng if axis is None else np.random.default_rng(shared)
            order = own.permuted(
                np.broadcast_to(np.arange(len(values)), (*shape, len(values))), axis=-1
            )
            order = np.moveaxis(order, -1, 0).reshape(
                -1, *(1,) * (len(batch) - len(shape)), *shape, *(1,) * event
            )
            shuffled[name] = np.take_along_axis(values, order, 0)
        return shuffled


class _Observations(Observations):
    """Keep each observed site's distribution, and take its density out of the model."""

    def __enter__(self) -> "_Observations":
        self.observed: dict[str, Site] = {}
        self.latents: dict[str, Site] = {}
        super().__enter__()
        return self

    def process_message(self, msg: Site) -> None:
        super().process_message(msg)
        if msg["type"] in ("mean_field", "pairwise_energy"):
            raise ValueError(
                f"predictively_oriented takes an ordinary model, "
                f"but this has {msg['type']} {msg['name']!r}."
            )
        if is_observation(msg):
            self.observed[msg["name"]] = dict(msg)
            misuse.refuse_outer_product(msg)
            msg.update(fn=msg["fn"].mask(False), scored=msg["fn"])
        elif is_latent(msg):
            self.latents[msg["name"]] = dict(msg)


@dataclass(frozen=True)
class PredictiveModel(Transformed):
    """What ``predictively_oriented`` returns: a model built on the mean-field primitives."""

    score: str
    bandwidth: float | None
    unit: str | None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _Observations() as seen:
            result = self.model(*args, **kwargs)
        self._refuse_misuse(seen)
        if self.score == "log":
            self._add_log_score(seen.observed)
        else:
            for site in seen.observed.values():
                mmd.add_score(site, self.rate().item(), self.bandwidth)
        note(learning_rate=self.learning_rate)
        return result

    def _add_log_score(self, sites: dict[str, Site]) -> None:
        units = Units.of(sites, (), self.unit)
        scores = units.combine(
            {name: site["fn"].log_prob(site["value"]) for name, site in sites.items()}
        )
        for name, values in scores.items():
            scale = sites[name]["scale"] if name in sites else None
            density = mean_field(f"{name}_log_density", values, log=True)
            weight = self.rate() * (1.0 if scale is None else scale)
            numpyro.factor(f"{name}_score", jnp.sum(weight * density))

    def _refuse_misuse(self, seen: _Observations) -> None:
        if not seen.observed:
            raise ValueError(
                "predictively_oriented found no observed site. Give the model its data with obs=."
            )
        data_plates = {plate for site in seen.observed.values() for plate in plates_of(site)}
        if self.unit is not None and self.unit not in data_plates:
            raise ValueError(
                f"unit={self.unit!r} is not among the data plates, {sorted(data_plates)}."
            )
        for name, site in seen.latents.items():
            for plate in plates_of(site).keys() & ({self.unit} if self.unit else data_plates):
                raise ValueError(
                    f"Latent {name!r} is inside the data plate {plate!r}. "
                    "Under predictively_oriented "
                    "each observation already has a particle of its own, so move the latent out of "
                    "the plate. For missing data, use handlers.mask in place of obs_mask."
                )
        for name, site in seen.observed.items():
            if self.unit in plates_of(site) and site["scale"] is not None:
                raise ValueError(
                    f"Site {name!r} is scaled or subsampled, which unit= does not allow."
                )
