"""The result of a run."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..core.arguments import (
    Purpose,
    generator,
    key_words,
    require_count,
    require_key,
    require_memory,
)
from ..core.arrays import Arrays, stack
from ..core.problem import Call
from ..modelling import lowering
from . import arviz, draws, plots, predict, storage, summary
from .record import Record

_PHASE_DRAWS = 4096  # of a fit's own phase, which is enough to start from it


@dataclass(frozen=True, repr=False, eq=False)
class Phase:
    """A local minimum of the free energy. Give it to ``VPSA(start=...)`` to draw from it.

    Attributes:
        free_energy: Its value there.
        mean_fields: As ``Fit.mean_fields``, without the axis of chains.
        samples: A thousand or more draws of each latent, to tell phases apart by.
    """

    free_energy: float
    mean_fields: dict[str, jax.Array]
    samples: dict[str, jax.Array]

    def __repr__(self) -> str:
        return f"Phase(free energy {self.free_energy:.6g})"


class Fit(Record):
    """Draws, and the paths that can replay more of them.

    A chain is one independent cloud of virtual particles with its field, and its draws are i.i.d.
    given those. In an interacting model their spread is the population's, not an uncertainty.

    Attributes:
        rng_key: The key of the run, which reproduces it.
        checks: What each chain's checks found.
        failure: Why the draws cannot be trusted, or None.
        settings: The dynamics and its settings.
    """

    @property
    def interacting(self) -> bool:
        """Whether the draws are a population of particles, and not a posterior."""
        return self.problem.target.layout.interacting

    @property
    def mean_fields(self) -> dict[str, jax.Array]:
        """Each ``mean_field`` site, and sites that depend on those alone, with a row per chain."""
        return jax.device_put(stack([self.problem.mean_fields(path.field) for path in self.paths]))

    @property
    def free_energy(self) -> np.ndarray:
        """``F(μ) + τ ∫ μ log μ``, with the densities as the model writes them, by chain.

        It is NaN for ``Langevin`` and ``Stein``, and for a chain that did not converge.
        """
        return self.free_energies

    @property
    def log_evidence(self) -> np.ndarray:
        """The log marginal likelihood of an ordinary model, by chain. It needs proper priors."""
        if not self.has_evidence:
            raise ValueError(
                "log_evidence needs an ordinary model at temperature 1. Use fit.free_energy."
            )
        return -self.free_energy

    @property
    def phases(self) -> list[Phase]:
        """The distinct minima of the free energy that were found, lowest first.

        The draws are from the first. With ``start``, only that branch is followed.
        """
        problem, names = self.problem, self.problem.target.layout.latents.names
        means = {name: rows.mean(0) for name, rows in self.mean_fields.items()}
        stride = -(-self.positions[..., 0].size // _PHASE_DRAWS)
        own = {name: _grouped(self.samples[name], False, 0)[::stride] for name in names}
        phases: list[tuple[Any, ...]] = [(self.free_energy.mean(), means, own)]
        for value, field, points in self.others:
            samples = problem.samples(points, field)
            phases.append((value, problem.mean_fields(field), {n: samples[n] for n in names}))
        return [Phase(float(value), *jax.device_put(arrays)) for value, *arrays in phases]

    def get_samples(self, group_by_chain: bool = False) -> dict[str, jax.Array]:
        """Constrained latent and deterministic sites, shaped as ``MCMC`` shapes them."""
        return jax.device_put(
            {name: _grouped(v, group_by_chain, 0) for name, v in self.samples.items()}
        )

    def get_snapshots(self, group_by_chain: bool = False) -> dict[str, jax.Array]:
        """The latents at the dynamics' ``save_at`` times, which make the leading axis."""
        if "snapshots" not in self.statistics:
            raise ValueError(
                "This fit has no snapshots. Ask for them with Langevin(save_at=[...])."
            )
        names = self.problem.target.layout.latents.names
        chains = [
            stack(
                [
                    self.problem.samples(at, field)
                    for at, field in zip(rows.swapaxes(0, 1), path.saved_fields, strict=True)  # type: ignore[attr-defined]
                ]
            )  # type: ignore[attr-defined]
            for rows, path in zip(self.statistics["snapshots"], self.paths, strict=True)
        ]
        values = stack(chains)
        return jax.device_put(
            {n: _grouped(values[n].swapaxes(0, 1), group_by_chain, 1) for n in names}
        )

    def summary(self, prob: float = 0.9, exclude_deterministic: bool = False) -> dict[str, Arrays]:
        """NumPyro's summary of each site, plus ``mcse``: the mean's error, paths included."""
        latents = self.problem.target.layout.latents.names
        samples = {
            n: v for n, v in self.samples.items() if n in latents or not exclude_deterministic
        }
        return summary.summarise(samples, self.checks, prob)

    def print_summary(self, prob: float = 0.9, exclude_deterministic: bool = True) -> None:
        """Print the summary and the checks."""
        print(f"{self!r}\n\n{summary.format_summary(self.summary(prob, exclude_deterministic))}\n")
        print(summary.format_checks(self))

    def plot_diagnostics(self) -> Any:
        """Plot each chain's tempering path and checks. Returns the Matplotlib figure."""
        return plots.diagnostics(self)

    def to_arviz(
        self,
        *,
        coords: dict[str, Any] | None = None,
        dims: dict[str, list[str]] | None = None,
        log_likelihood: bool = False,
    ) -> Any:
        """Convert to the installed ArviZ's container. Plates name the dimensions.

        Args:
            coords: Labels for each dimension.
            dims: Dimension names for each site, in place of its plates.
            log_likelihood: Whether to add the pointwise log likelihood, which ``az.loo`` needs.
        """
        return arviz.convert(self, coords, dims, log_likelihood)

    def sample(self, rng_key: jax.Array, num_samples: int) -> dict[str, jax.Array]:
        """Replay that many new draws in all from the stored paths, chain after chain.

        The same key gives the same draws. They share the paths' error, which was sized
        for the run's own ``num_samples``.
        """
        words, total = key_words(require_key(rng_key)), require_count("num_samples", num_samples)
        require_memory(f"num_samples={total:,} draws", total * self.problem.bytes_per_draw)
        return jax.device_put(
            draws.resample(self.problem, self.paths, words, total), may_alias=True
        )

    def predict(self, rng_key: jax.Array, *args: Any, **kwargs: Any) -> dict[str, jax.Array]:
        """Run the model at new arguments once per draw, as ``Predictive`` does.

        Returns every observable and deterministic site. Mean fields are recomputed at the
        new arguments over each chain's population, and returned too.
        """
        rng = generator(key_words(require_key(rng_key)), Purpose.PREDICTIONS)
        return jax.device_put(predict.predict(self, rng, args, kwargs))

    def log_predictive_density(self, *args: Any, **kwargs: Any) -> dict[str, jax.Array]:
        """``log E p(yᵢ | x)`` for each held-out observation, by observed site."""
        return jax.device_put(predict.log_predictive_density(self, args, kwargs))

    def unit_posteriors(self, prob: float = 0.9) -> dict[str, Arrays]:
        """Each unit's own posterior, ``p(θ | yᵢ) ∝ p(yᵢ | θ) Q(θ)``, under the log score.

        Returns, for each latent, its ``mean``, ``sd``, and central interval ``lower`` to
        ``upper``. The leading axes run over the units.
        """
        return predict.unit_posteriors(self, prob)

    def starting_from(self, init: Callable[[jax.Array], dict[str, Any]]) -> "Fit":
        """This fit with the ``init`` function of its dynamics, which a file does not hold."""
        return dataclasses.replace(self, problem=lowering.starting_from(self.problem, init))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the draws and the paths to one ``.npz`` file, atomically."""
        storage.write(self, path)

    def __repr__(self) -> str:
        chains, count = self.positions.shape[:2]
        kind = (
            "population of an interacting model"
            if self.interacting
            else "posterior of an ordinary model"
        )
        status = ", NOT CONVERGED" if self.failure else ""
        dynamics = self.settings["dynamics"]
        return f"Fit({kind}: {chains} chains of {count} draws, {dynamics} dynamics{status})"


def load(
    path: str | os.PathLike[str], model: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Fit:
    """Open a saved fit, given the model and the arguments that it was fitted to.

    Raises:
        ValueError: If the file is damaged or newer than this release, or if the model or
            its data differ from those that were saved.
    """
    return Fit(**storage.read(path, Call(model, args, kwargs)))


def _grouped(values: np.ndarray, by_chain: bool, axis: int) -> np.ndarray:
    """Merge the chain axis with the draw axis after it, unless asked to keep it."""
    shape = values.shape
    return (
        values
        if by_chain
        else values.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
    )
