"""The result of a run."""

import dataclasses
import functools
import io
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

import jax
import numpy as np

from ..core import context
from ..core.arguments import (
    Purpose,
    generator,
    key_words,
    require_count,
    require_key,
    require_memory,
)
from ..core.arrays import Array, Arrays, stack
from ..core.problem import Call
from ..core.target import Kind
from ..modelling import lowering, trace
from . import arviz, draws, plots, predict, resampling, storage, summary, units
from .record import Record
from .resampling import Bootstrap

_PHASE_DRAWS = 4096  # of a fit's own phase, which is enough to start from it

P = ParamSpec("P")
T = TypeVar("T")
Method = Callable[Concatenate["Fit", P], T]


def _as_fitted(method: Method[P, T]) -> Method[P, T]:
    """Compute in the fit's own precision, whatever JAX's is now."""

    @functools.wraps(method)
    @context.own()
    def wrapped(fit: "Fit", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with jax.enable_x64(fit.problem.target.dtype == np.float64), jax.core.eval_context():
            return method(fit, *args, **kwargs)

    return wrapped


def _on_device(method: Method[P, Any]) -> Method[P, Any]:
    """Likewise, and return JAX arrays."""
    return functools.wraps(method)(
        lambda *args, **kwargs: _put(_as_fitted(method)(*args, **kwargs))
    )


def _put(arrays: Any) -> Any:
    """An array that JAX's present precision would round stays in NumPy."""

    def put(array: Any) -> Any:
        whole = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
        return jax.device_put(array, may_alias=True) if whole else array

    return jax.tree.map(put, arrays)


@dataclass(frozen=True, repr=False, eq=False)
class Phase:
    """A local minimum of the free energy. Give it to ``VPSA(start=...)`` to draw from it.

    Attributes:
        free_energy: Its value there.
        mean_fields: As ``Fit.mean_fields``, without the axis of chains.
        samples: A thousand or more draws of each latent, to tell phases apart by.
        params: As ``Fit.params``.
    """

    free_energy: float
    mean_fields: dict[str, jax.Array]
    samples: dict[str, jax.Array]
    params: dict[str, jax.Array] = dataclasses.field(default_factory=dict)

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
    @_on_device
    def mean_fields(self) -> dict[str, jax.Array]:
        """Each ``mean_field`` site, and sites that depend on those alone, with a row per chain."""
        return stack([self.problem.mean_fields(path.field) for path in self.paths])

    @property
    @_on_device
    def params(self) -> Mapping[str, Array]:
        """Each ``numpyro.param`` that was learnt, on its own scale. All particles share it."""
        return self.shared_values()

    @property
    @_on_device
    def standard_errors(self) -> Mapping[str, Array]:
        """The sampling errors of ``params``, from the profile of the free energy."""
        return self.shared_errors()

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
        return [Phase(float(value), *_put(arrays)) for value, *arrays in self._minima()]

    @_as_fitted
    def _minima(self) -> list[tuple[Any, ...]]:
        problem, names = self.problem, self.problem.target.layout.latents.names
        means = {name: np.mean(np.asarray(rows), 0) for name, rows in self.mean_fields.items()}
        stride = -(-self.positions[..., 0].size // _PHASE_DRAWS)
        own = {name: grouped(self.samples[name], False, 0)[::stride] for name in names}
        phases: list[tuple[Any, ...]] = [
            (self.free_energy.mean(), means, own, self.shared_values())
        ]
        for value, field, points in self.others:
            samples = problem.values(Kind.VALUE, points, field, tuple(names))
            phases.append(
                (value, problem.mean_fields(field), samples, problem.params_at(field.params))
            )
        return phases

    @_on_device
    def get_samples(self, group_by_chain: bool = False) -> dict[str, jax.Array]:
        """Constrained latent and deterministic sites, shaped as ``MCMC`` shapes them."""
        return {name: grouped(v, group_by_chain, 0) for name, v in self.samples.items()}

    @_on_device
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
        return {n: grouped(values[n].swapaxes(0, 1), group_by_chain, 1) for n in names}

    @property
    def history(self) -> Arrays:
        """Curves at the dynamics' ``save_at`` times, each shaped ``(chains, times, ...)``.

        They are the ``time``, the ``energy`` F, the mean fields, and whatever was in ``record``.
        """
        if not self.checks[0].curves:
            raise ValueError("This fit has no history. Ask for one with Langevin(save_at=[...]).")
        names = self.checks[0].curves
        return {name: np.array([report.curves[name] for report in self.checks]) for name in names}

    def plot_history(self, max_panels: int = 12) -> Any:
        """Plot each curve's mean over the chains, within two of its standard errors."""
        return plots.history(self.history, require_count("max_panels", max_panels))

    def summary(self, prob: float = 0.9, exclude_deterministic: bool = False) -> dict[str, Arrays]:
        """NumPyro's summary of each site, plus ``mcse``: the mean's error, paths included."""
        latents = self.problem.target.layout.latents.names
        samples = {
            n: v for n, v in self.samples.items() if n in latents or not exclude_deterministic
        }
        return summary.summarise(samples, self.checks, prob, self.problem.target.layout.population)

    @_as_fitted
    def print_summary(self, prob: float = 0.9, exclude_deterministic: bool = True) -> None:
        """Print the summary and the checks."""
        whole = exclude_deterministic and not self.problem.target.layout.population
        print(f"{self!r}\n\n{summary.format_sites(self, self.summary(prob, whole))}\n")
        print(summary.format_checks(self))

    def plot_diagnostics(self) -> Any:
        """Plot each chain's tempering path and checks. Returns the Matplotlib figure."""
        return plots.diagnostics(self)

    @_as_fitted
    def to_arviz(
        self,
        *,
        coords: dict[str, Any] | None = None,
        dims: dict[str, list[str]] | None = None,
        log_likelihood: bool = False,
        posterior_predictive: bool = False,
    ) -> Any:
        """Convert to the installed ArviZ's container. Plates name the dimensions.

        Args:
            coords: Labels for each dimension.
            dims: Dimension names for each site, in place of its plates.
            log_likelihood: Whether to add the pointwise log likelihood, which ``az.loo`` needs.
            posterior_predictive: Whether to add a new draw of the data for each draw, which
                ArviZ's predictive plots need.
        """
        return arviz.convert(self, coords, dims, log_likelihood, posterior_predictive)

    @_on_device
    def sample(self, rng_key: jax.Array, num_samples: int) -> Mapping[str, Array]:
        """Replay that many new draws in all from the stored paths, chain after chain.

        The same key gives the same draws. They share the paths' error, which was sized
        for the run's own ``num_samples``.
        """
        words, total = key_words(require_key(rng_key)), require_count("num_samples", num_samples)
        require_memory(f"num_samples={total:,} draws", total * self.problem.bytes_per_draw)
        return draws.resample(self.problem, self.paths, words, total)

    @_on_device
    def predict(self, rng_key: jax.Array, *args: Any, **kwargs: Any) -> Mapping[str, Array]:
        """Run the model at new arguments once per draw, as ``Predictive`` does.

        Returns every observable and deterministic site. Mean fields are recomputed at the
        new arguments over each chain's population, and returned too. Under ``empirical_bayes``
        every unit is a new one from the population; ``unit_draws`` follows particular units.
        """
        rng = generator(key_words(require_key(rng_key)), Purpose.PREDICTIONS)
        return predict.predict(self, rng, args, kwargs)

    @_on_device
    def log_predictive_density(self, *args: Any, **kwargs: Any) -> Mapping[str, Array]:
        """``log E p(yᵢ | x)`` for each held-out observation or unit, by site or plate."""
        return predict.log_predictive_density(self, args, kwargs)

    @_as_fitted
    def unit_posteriors(self, prob: float = 0.9) -> dict[str, Arrays]:
        """Each unit's own posterior, ``p(x | yᵢ) ∝ p(yᵢ | x) Q(x)``, under the log score.

        Returns, for each latent and deterministic site, its ``mean``, ``sd``, and central
        interval ``lower`` to ``upper``. The leading axes run over the units.
        """
        return predict.unit_posteriors(self, prob)

    @_on_device
    def unit_draws(self, rng_key: jax.Array, *args: Any, **kwargs: Any) -> Mapping[str, Array]:
        """Under ``empirical_bayes``, draws of the original model's sites, ready for ``Predictive``.

        Each unit is drawn from its own posterior, and the shared sites are at their estimates.
        With arguments, the units are those that they describe; without, the fitted ones.
        """
        rng = generator(key_words(require_key(rng_key)), Purpose.PREDICTIONS)
        return units.unit_draws(self, rng, args, kwargs)

    @_as_fitted
    def loo(self) -> Any:
        """Each unit's log density under the fit without it, as ArviZ's ``ELPDData``.

        ``az.compare`` takes a dict of these. It needs ``empirical_bayes``, or the log score of
        ``predictively_oriented``. Its ``warning`` says that few particles cover some unit.
        """
        return arviz.elpd(resampling.held_out(self), self.positions[..., 0].size)

    @_as_fitted
    def bootstrap(self, rng_key: jax.Array, num_replicates: int = 200) -> Bootstrap:
        """Refit to units drawn with replacement, for the sampling uncertainty of anything."""
        words = key_words(require_key(rng_key))
        return resampling.bootstrap(self, words, require_count("num_replicates", num_replicates))

    @_as_fitted
    def plot_population(self, max_panels: int = 12) -> Any:
        """Under ``empirical_bayes``, plot the population, its base law and the units' estimates."""
        means = {name: site["mean"] for name, site in self.unit_posteriors().items()}
        base = units.base_law(self, generator(key_words(self.rng_key), Purpose.COMPARISON))
        return plots.population(
            self.get_samples(), base, means, require_count("max_panels", max_panels)
        )

    @property
    def learning_rate(self) -> float:
        """The weight on the data that the fit used, which ``learning_rate="loo"`` has chosen."""
        return float(self.settings.get("learning_rate", self.problem.target.learning_rate))

    @_as_fitted
    def starting_from(self, init: Any) -> "Fit":
        """This fit with the ``init`` of its dynamics, which a file does not hold."""
        return dataclasses.replace(self, problem=lowering.starting_from(self.problem, init))

    @_as_fitted
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the draws and the paths to one ``.npz`` file, atomically."""
        storage.write(self, path)

    @_as_fitted
    def __reduce__(self) -> tuple[Any, ...]:
        """Traced code does not pickle. So a fit travels as its file does, with its model."""
        problem = self.problem
        storage.dump(self, file := io.BytesIO())
        return _restored, (
            file.getvalue(),
            problem.call,
            problem.init or problem.strategy,
            bool(problem.init),
        )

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


@context.own()
def load(
    path: str | os.PathLike[str], model: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Fit:
    """Open a saved fit, given the model and the arguments that it was fitted to.

    Raises:
        ValueError: If the file is damaged or newer than this release, or if the model or
            its data differ from those that were saved.
    """
    with open(path, "rb") as file:
        return Fit(**storage.read(file, str(path), trace.capture(model, args, kwargs)))


def _restored(content: bytes, call: Call, strategy: Any, is_init: bool) -> Fit:
    fit = Fit(
        **storage.read(io.BytesIO(content), "The pickled fit", call, None if is_init else strategy)
    )
    return fit.starting_from(strategy) if is_init else fit


def grouped(values: Any, by_chain: bool, axis: int) -> Any:
    """Merge the chain axis with the draw axis after it, unless asked to keep it."""
    shape = values.shape
    return (
        values
        if by_chain
        else values.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
    )
