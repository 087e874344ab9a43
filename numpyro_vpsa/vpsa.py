"""The entry point."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from . import sampler
from .arguments import key_words, require_count, require_key, require_memory, require_number
from .dynamics.adaptive import Adaptive
from .dynamics.base import Dynamics
from .errors import ConvergenceError, ConvergenceWarning
from .fit import Fit
from .kernel import Kernel
from .model import Call
from .problem import Problem
from .progress import Monitor


class VPSA(Kernel):
    """Virtual particle stochastic approximation: i.i.d. draws from a mean-field law.

    The model describes one particle, and the draws follow the minimiser of
    ``F(μ) + τ ∫ μ log μ``. For a model without ``mean_field`` or ``pairwise_energy``, at
    τ = 1, that is its Bayesian posterior. Call ``run``, or pass the object to
    ``numpyro.infer.MCMC``, whose own counts and progress bar then apply.

    Args:
        model: A NumPyro model.
        potential_fn: In place of a model, ``−log density`` of a pytree. It needs ``MCMC``
            and ``init_params``.
        num_samples: Draws per chain.
        num_chains: Independent witness paths, each with its own warm-up.
        temperature: τ. It divides the prior too.
        dynamics: ``Adaptive()``, ``Langevin(...)`` or ``Stein(...)``.
        init_strategy: A NumPyro init strategy. By default particles start widely
            dispersed around the prior, so that they find separate modes.
        on_failure: ``"raise"`` a ``ConvergenceError`` when the checks fail, or ``"warn"``
            and return the fit.
        progress_bar: Whether to show one.
    """

    def __init__(
        self,
        model: Callable[..., Any] | None = None,
        potential_fn: Callable[[Any], Any] | None = None,
        *,
        num_samples: int = 1000,
        num_chains: int = 4,
        temperature: float = 1.0,
        dynamics: Dynamics = Adaptive(),
        init_strategy: Callable[..., Any] | None = None,
        on_failure: str = "raise",
        progress_bar: bool = True,
    ) -> None:
        given = [function for function in (model, potential_fn) if function is not None]
        if len(given) != 1 or not callable(given[0]):
            raise ValueError("Give VPSA one function: either a model or a potential_fn.")
        if isinstance(dynamics, type) or not hasattr(dynamics, "paths"):
            raise TypeError(
                f"dynamics must be Adaptive(), Langevin(...) or Stein(), not {dynamics!r}."
            )
        if on_failure not in ("raise", "warn"):
            raise ValueError(f"on_failure must be 'raise' or 'warn', but is {on_failure!r}.")
        super().__init__(model, potential_fn, dynamics)
        self.num_samples = require_count("num_samples", num_samples)
        self.num_chains = require_count("num_chains", num_chains)
        self.temperature = require_number("temperature", temperature, allow_zero=True)
        self.init_strategy, self.on_failure, self.progress_bar = (
            init_strategy,
            on_failure,
            progress_bar,
        )

    def run(self, rng_key: jax.Array | None = None, *args: Any, **kwargs: Any) -> Fit:
        """Fit the model to ``args`` and ``kwargs``. Without a key, a fresh one is made.

        Raises:
            ConvergenceError: If the checks still fail when the budget is spent.
        """
        rng_key = require_key(rng_key)
        problem = self.prepare(args, kwargs)
        total = self.num_chains * self.num_samples
        require_memory(
            f"num_chains × num_samples = {total:,} draws", total * problem.bytes_per_draw
        )
        with Monitor(total, self.progress_bar) as monitor:
            paths, reports, draws = sampler.run_chains(
                problem,
                self.dynamics,
                key_words(rng_key),
                self.num_chains,
                self.num_samples,
                monitor,
            )
            monitor.phase("done")
        failure = sampler.verdict(problem, paths, reports) or sampler.spoilt(draws)
        fit = Fit.from_draws(problem, paths, reports, draws, rng_key, self._settings(), failure)
        self.complain(failure, fit)
        return fit

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any], start: Any = None) -> Problem:
        """Trace the model on its arguments. ``start`` is an unconstrained starting point."""
        if self._model is not None:
            call = Call(self._model, args, kwargs)
            problem = Problem.from_model(call, self.temperature, self.init_strategy)
            problem = problem if start is None else problem.starting_at(start)
        elif start is None or self._potential_fn is None:
            raise ValueError("potential_fn needs MCMC(VPSA(...)).run(key, init_params=...).")
        else:
            problem = Problem.from_potential(self._potential_fn, start, self.temperature)
        init = getattr(self.dynamics, "init", None)
        return problem if init is None else problem.starting_from(init)

    def complain(self, failure: str | None, fit: Fit | None = None) -> None:
        """Raise or warn about a failed check, as ``on_failure`` says."""
        if failure and self.on_failure == "raise":
            raise ConvergenceError(failure, fit)
        if failure:
            warnings.warn(failure, ConvergenceWarning, stacklevel=3)

    def _settings(self) -> dict[str, Any]:
        options = {
            name: value if isinstance(value, str) else np.asarray(value).tolist()
            for name, value in vars(self.dynamics).items()
            if value is not None and not callable(value)
        }
        return {"dynamics": type(self.dynamics).__name__, "temperature": self.temperature} | options
