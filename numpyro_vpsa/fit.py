"""The result of a run."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from . import arviz_adapter, plotting, prediction, sampler, storage, tables
from .arguments import generator, key_words, require_count, require_key, require_memory
from .checks import Report
from .dynamics.base import Path, Replayed
from .model import Call
from .problem import Problem

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, repr=False, eq=False)
class Fit:
    """Draws, and the witness paths that can replay more of them.

    A chain is one independent witness path, and its draws are i.i.d. given that path. In an
    interacting model their spread is the population's, not an uncertainty.

    Attributes:
        rng_key: The key of the run, which reproduces it.
        checks: What each chain's checks found.
        failure: Why the draws cannot be trusted, or None.
        settings: The dynamics and its settings.
    """

    problem: Problem
    paths: list[Path]
    checks: list[Report]
    positions: np.ndarray  # unconstrained, (chains, draws, d)
    samples: Arrays
    statistics: Arrays
    rng_key: jax.Array
    settings: dict[str, Any]
    failure: str | None

    @staticmethod
    def from_draws(
        problem: Problem,
        paths: list[Path],
        checks: list[Report],
        draws: list[Replayed],
        rng_key: jax.Array,
        settings: dict[str, Any],
        failure: str | None,
    ) -> "Fit":
        samples = _stack(
            [problem.samples(d.positions, p.field) for d, p in zip(draws, paths, strict=True)]
        )
        positions, statistics = _stack(draws)
        return Fit(
            problem, paths, checks, positions, samples, statistics, rng_key, settings, failure
        )

    @property
    def interacting(self) -> bool:
        """Whether the draws are a population of particles, and not a posterior."""
        return self.problem.energy.layout.interacting

    @property
    def mean_fields(self) -> dict[str, jax.Array]:
        """Each ``mean_field`` site, and sites that depend on those alone, with a row per chain."""
        return jax.device_put(_stack([self.problem.mean_fields(path.field) for path in self.paths]))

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
        names = self.problem.energy.layout.latents.names
        chains = [
            _stack(
                [
                    self.problem.samples(at, field)
                    for at, field in zip(rows.swapaxes(0, 1), path.saved_fields, strict=True)  # type: ignore[attr-defined]
                ]
            )  # type: ignore[attr-defined]
            for rows, path in zip(self.statistics["snapshots"], self.paths, strict=True)
        ]
        values = _stack(chains)
        return jax.device_put(
            {n: _grouped(values[n].swapaxes(0, 1), group_by_chain, 1) for n in names}
        )

    def summary(self, prob: float = 0.9, exclude_deterministic: bool = False) -> dict[str, Arrays]:
        """NumPyro's summary of each site, plus ``mcse``: the mean's error, paths included."""
        latents = self.problem.energy.layout.latents.names
        samples = {
            n: v for n, v in self.samples.items() if n in latents or not exclude_deterministic
        }
        return tables.summarise(samples, self.checks, prob)

    def print_summary(self, prob: float = 0.9, exclude_deterministic: bool = True) -> None:
        """Print the summary and the checks."""
        print(f"{self!r}\n\n{tables.format_summary(self.summary(prob, exclude_deterministic))}\n")
        print(tables.format_checks(self.checks, self.failure))

    def plot_diagnostics(self) -> Any:
        """Plot the warm-up and each path's field settling. Returns the Matplotlib figure."""
        return plotting.diagnostics(self)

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
        return arviz_adapter.convert(self, coords, dims, log_likelihood)

    def sample(self, rng_key: jax.Array, num_samples: int) -> dict[str, jax.Array]:
        """Replay that many new draws in all from the stored paths, chain after chain.

        The same key gives the same draws. They share the paths' error, which was sized
        for the run's own ``num_samples``.
        """
        words, total = key_words(require_key(rng_key)), require_count("num_samples", num_samples)
        require_memory(f"num_samples={total:,} draws", total * self.problem.bytes_per_draw)
        return jax.device_put(
            sampler.resample(self.problem, self.paths, words, total), may_alias=True
        )

    def predict(self, rng_key: jax.Array, *args: Any, **kwargs: Any) -> dict[str, jax.Array]:
        """Run the model at new arguments once per draw, as ``Predictive`` does.

        Returns every observable and deterministic site. Mean fields are recomputed at the
        new arguments over each chain's population, and returned too.
        """
        rng = generator(key_words(require_key(rng_key)), sampler.PREDICTIONS)
        return jax.device_put(prediction.predict(self, rng, args, kwargs))

    def log_predictive_density(self, *args: Any, **kwargs: Any) -> dict[str, jax.Array]:
        """``log E p(yᵢ | x)`` for each held-out observation, by observed site."""
        return jax.device_put(prediction.log_predictive_density(self, args, kwargs))

    def unit_posteriors(self, prob: float = 0.9) -> dict[str, Arrays]:
        """Each unit's own posterior, ``p(θ | yᵢ) ∝ p(yᵢ | θ) Q(θ)``, under the log score.

        Returns, for each latent, its ``mean``, ``sd``, and central interval ``lower`` to
        ``upper``. The leading axes run over the units.
        """
        return prediction.unit_posteriors(self, prob)

    def starting_from(self, init: Callable[[jax.Array], dict[str, Any]]) -> "Fit":
        """This fit with the ``init`` function of its dynamics, which a file does not hold."""
        return dataclasses.replace(self, problem=self.problem.starting_from(init))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the draws and the paths to one ``.npz`` file, atomically."""
        storage.write(self, path)

    def __repr__(self) -> str:
        chains, draws = self.positions.shape[:2]
        kind = (
            "population of an interacting model"
            if self.interacting
            else "posterior of an ordinary model"
        )
        status = ", NOT CONVERGED" if self.failure else ""
        dynamics = self.settings["dynamics"]
        return f"Fit({kind}: {chains} chains of {draws} draws, {dynamics} dynamics{status})"


def load(
    path: str | os.PathLike[str], model: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Fit:
    """Open a saved fit, given the model and the arguments that it was fitted to.

    Raises:
        ValueError: If the file is damaged or newer than this release, or if the model or
            its data differ from those that were saved.
    """
    return Fit(**storage.read(path, Call(model, args, kwargs)))


def _stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *rows: np.stack(rows), *trees)


def _grouped(values: np.ndarray, by_chain: bool, axis: int) -> np.ndarray:
    """Merge the chain axis with the draw axis after it, unless asked to keep it."""
    shape = values.shape
    return (
        values
        if by_chain
        else values.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
    )
