"""Run a fitted model at new arguments."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from scipy.special import logsumexp, softmax

from . import engine, lowering, model
from .arguments import require_memory
from .dynamics.metric import leading_axes
from .layout import Packing
from .model import Call
from .predictive import PredictiveModel, Units
from .program import Program, jit_quickly, stage
from .tables import require_probability

if TYPE_CHECKING:
    from .fit import Fit

Arrays = dict[str, np.ndarray]
_CALIBRATION_FLOATS = 2**25


class _Forward:
    """The model at new arguments, with the fitted latents given and other sites drawn."""

    def __init__(
        self, fit: "Fit", args: tuple[Any, ...], kwargs: dict[str, Any], scoring: bool = False
    ) -> None:
        assert fit.problem.call is not None
        self.fit, fitted = fit, fit.problem.call.model
        self.transform = fitted if isinstance(fitted, PredictiveModel) else None
        call = Call(self.transform.model if self.transform else fitted, args, kwargs)
        latents = fit.problem.energy.layout.latents

        def discover(x: jax.Array, key: jax.Array) -> None:
            run = model.run_forward(call, latents.unpack(x), {}, key)
            self.means = Packing(tuple((name, m["value"].shape) for name, m in run.fields.items()))
            self.is_log = self.means.flags(tuple(n for n, m in run.fields.items() if m["log"]))
            self.units = Units.of(
                run.sites, latents.names, self.transform.unit if self.transform else None
            )
            model.require_same_latents(run, dict(latents.shapes))
            for name, site in run.sites.items():
                if scoring and model.is_latent(site) and name not in latents.names:
                    raise ValueError(
                        f"Site {name!r} has no data to score. Pass the held-out observations."
                    )

        def outputs(x: jax.Array, m: jax.Array, key: jax.Array) -> dict[str, Any]:
            run = model.run_forward(call, latents.unpack(x), self.means.unpack(m), key)
            results = {"features": self.means.pack({n: m["value"] for n, m in run.fields.items()})}
            scores = {
                n: s["fn"].log_prob(s["value"])
                for n, s in run.sites.items()
                if model.is_observation(s)
            }
            results |= {f"likelihood/{name}": v for name, v in self.units.combine(scores).items()}
            for name, site in run.sites.items():
                if name not in latents.names and model.is_predicted(site):
                    results[f"site/{name}"] = jax.numpy.asarray(site["value"])
            return results

        jax.eval_shape(discover, lowering.vector(latents), lowering.KEY)
        self.program = stage(
            outputs, lowering.vector(latents), lowering.vector(self.means), lowering.KEY
        )

    def blocks(self, prefix: str, x: np.ndarray, means: np.ndarray, stream: np.ndarray) -> Any:
        """Yield the outputs under ``prefix`` for blocks of positions."""
        names = tuple(self.program.outputs(prefix))
        block = engine.block_size(self.program.width(names, 0))
        rows = (x, np.arange(len(x), dtype=np.uint32))
        for results in engine.in_blocks(
            lambda r: _run(self.program, *r, means, stream, names), rows, block
        ):
            yield {name.removeprefix(prefix): value for name, value in results.items()}

    def chains(self) -> Any:
        """Yield each chain's draws and its means at the new arguments."""
        for positions, path in zip(self.fit.positions, self.fit.paths, strict=True):
            means = np.zeros(self.means.size, positions.dtype)
            if self.means.size:
                population = np.concatenate([positions[:16384], path.cloud])
                weights = _calibration(self.fit, population, path.field)
                for _ in range(self.fit.problem.energy.nesting):
                    means = self._average(population, weights, means)
            yield positions, means

    def _average(
        self, population: np.ndarray, weights: np.ndarray, means: np.ndarray
    ) -> np.ndarray:
        linear, logs, start = 0.0, -np.inf, 0
        for block in self.blocks("features", population, means, np.zeros(2, np.uint32)):
            features = block[""]
            linear += weights[start : start + len(features)] @ np.where(self.is_log, 0, features)
            logs = np.logaddexp(logs, logsumexp(features, 0)) if self.is_log.any() else logs
            start += len(features)
        return np.where(self.is_log, logs - np.log(start), linear).astype(means.dtype)


def predict(
    fit: "Fit", rng: np.random.Generator, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arrays:
    """One forward run per draw."""
    forward, chains = _Forward(fit, args, kwargs), []
    count = fit.positions.shape[0] * fit.positions.shape[1]
    size = forward.program.size(forward.program.outputs("site/")) + 4 * forward.means.size
    require_memory(f"Predictions for {count:,} draws", 2 * count * size)
    for positions, means in forward.chains():
        sites = engine.join(forward.blocks("site/", positions, means, engine.new_stream(rng)))
        if forward.transform:
            sites = forward.units.shuffle(sites, rng)
        repeated = np.broadcast_to(means, (len(positions), means.size))
        chains.append(sites | forward.means.unpack(repeated))
    return engine.join(chains)


def log_predictive_density(fit: "Fit", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arrays:
    """The log of each observation's likelihood, averaged over all draws."""
    _require_pointwise(fit)
    forward, count = _Forward(fit, args, kwargs, scoring=True), 0
    totals: Arrays = {}
    if not forward.program.outputs("likelihood/"):
        raise ValueError("The model observes nothing at these arguments. Pass the held-out data.")
    for positions, means in forward.chains():
        count += len(positions)
        for block in forward.blocks("likelihood/", positions, means, np.zeros(2, np.uint32)):
            totals = {
                n: np.logaddexp(totals.get(n, -np.inf), logsumexp(v, 0)) for n, v in block.items()
            }
    for name, total in totals.items():
        if np.isnan(total).any():
            raise ValueError(
                f"The log density of site {name!r} is NaN. Check the held-out data for NaN."
            )
    return {name: total - np.float32(np.log(count)) for name, total in totals.items()}


def pointwise_log_likelihood(fit: "Fit") -> Arrays:
    """The log likelihood of the fitted data, shaped ``(chains, draws, ...)``."""
    _require_pointwise(fit)
    problem = fit.problem
    if fit.interacting or problem.energy.layout.subsampled:
        raise ValueError(
            "log_likelihood needs an ordinary model without subsampling. A population's draws are "
            "no posterior, so loo does not apply: use fit.log_predictive_density on held-out data."
        )
    size = problem.energy.program.size(problem.energy.program.outputs("likelihood/"))
    shape = fit.positions.shape[:2]
    require_memory("The pointwise log likelihood", shape[0] * shape[1] * size)
    values = problem.values(
        "likelihood/", fit.positions.reshape(-1, fit.positions.shape[2]), fit.paths[0].field
    )
    return {name: rows.reshape(*shape, *rows.shape[1:]) for name, rows in values.items()}


def unit_posteriors(fit: "Fit", prob: float) -> dict[str, Arrays]:
    """Reweight the draws by each unit's likelihood."""
    require_probability(prob)
    call = fit.problem.call
    if call is None or not isinstance(call.model, PredictiveModel) or call.model.score != "log":
        raise ValueError(
            "unit_posteriors needs a fit of predictively_oriented(model, score='log')."
        )
    forward = _Forward(fit, call.args, dict(call.kwargs), scoring=True)
    if len(groups := forward.program.outputs("likelihood/")) != 1:
        names = [name.removeprefix("likelihood/") for name in groups]
        raise ValueError(f"Sites {names} make separate units. Join them with unit='plate name'.")
    positions = fit.positions.reshape(-1, fit.positions.shape[2])
    empty = np.zeros(0, positions.dtype)
    (scores,) = engine.join(
        forward.blocks("likelihood/", positions, empty, np.zeros(2, np.uint32))
    ).values()
    units, scores = scores.shape[1:], scores.reshape(len(positions), -1)
    results = {}
    for name in fit.problem.energy.layout.latents.names:
        shape = fit.samples[name].shape[2:]
        values = fit.samples[name].reshape(len(positions), -1).astype(float)
        parts = [
            _weighted(values, softmax(scores[:, i : i + 1024].astype(float), 0), prob)
            for i in range(0, scores.shape[1], 1024)
        ]
        results[name] = {
            key: rows.reshape(units + shape) for key, rows in engine.join(parts).items()
        }
    return results


def _require_pointwise(fit: "Fit") -> None:
    if fit.problem.energy.layout.enumeration_dim is not None:
        raise ValueError(
            "A model with enumerated sites has no pointwise likelihood. Sum those sites out "
            "in the model, with MixtureSameFamily for instance."
        )


def _weighted(values: np.ndarray, weights: np.ndarray, prob: float) -> Arrays:
    """Summaries ``(units, k)`` of values ``(draws, k)`` under weights ``(draws, units)``."""
    centred = values - values.mean(0)
    shift = weights.T @ centred
    bounds = []
    for column in values.T:
        order = np.argsort(column)
        cumulative = weights[order].cumsum(0)
        bounds.append(
            [column[order[(cumulative >= (1 + side * prob) / 2).argmax(0)]] for side in (-1, 1)]
        )
    lower, upper = np.moveaxis(np.array(bounds), 0, -1)
    sd = np.sqrt(np.maximum(weights.T @ centred**2 - shift**2, 0))
    return {"mean": values.mean(0) + shift, "sd": sd, "lower": lower, "upper": upper}


def _calibration(fit: "Fit", population: np.ndarray, field: Any) -> np.ndarray:
    """Weights under which the population reproduces the fitted means.

    The field knows those far better than a plain average of the draws does, and means at
    new inputs are correlated with them.
    """
    problem, count = fit.problem, len(population)
    energy, weights = problem.energy, np.full(count, 1 / count)
    usable = np.flatnonzero(~energy.is_log)
    if not usable.size or energy.layout.subsampled or np.isnan(fit.checks[0].field_error):
        return weights
    usable = usable[:: 1 + count * usable.size // _CALIBRATION_FLOATS]

    def features(rows: np.ndarray) -> np.ndarray:
        values = problem.values("feature/", rows, field)
        return np.hstack([values[n].reshape(len(rows), -1) for n in energy.layout.means.names])[
            :, usable
        ]

    gaps = np.vstack(
        [features(population[i : i + 1024]) for i in range(0, count, 1024)]
    ) - field.mean[usable].astype(float)
    gaps /= np.maximum(gaps.std(0), 1e-30)
    gaps = gaps[:, gaps.std(0) > 0.5]
    if gaps.shape[1] > (rank := min(128, count // 16)):
        gaps = gaps @ leading_axes(gaps - gaps.mean(0), rank)
    return weights - np.linalg.lstsq((gaps - gaps.mean(0)).T, gaps.mean(0), rcond=1e-2)[0]


@jit_quickly(static_argnums=5)
def _run(
    program: Program, x: Any, indices: Any, means: Any, stream: Any, names: tuple[str, ...]
) -> Any:
    return jax.vmap(lambda x, i: program(names, x, means, jax.random.fold_in(stream, i)))(
        x, indices
    )
