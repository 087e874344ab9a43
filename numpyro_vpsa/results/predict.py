"""Run a fitted model at new arguments."""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy.special import logsumexp, softmax

from ..core import replay
from ..core.arguments import Purpose, generator, key_words, require_memory
from ..core.arrays import KEY, Arrays, stack, vector
from ..core.empirical import features_in_blocks
from ..core.field import Field
from ..core.layout import Packing
from ..core.problem import Call, require_sound_data
from ..core.program import Program, jit_quickly, stage
from ..core.target import Kind
from ..modelling import data, misuse, sites, trace
from ..modelling.scores import PredictiveModel, Units
from . import units
from .record import Record
from .summary import require_probability

_FEATURES = Kind.FEATURE, ""  # all of them, packed
_NO_STREAM = np.zeros(2, np.uint32)
_CALIBRATED_MEANS, _PARTICLES_EACH = 128, 16  # more means than these would fit noise
_CALIBRATION_CUT = 1e-4  # of the largest variance among them, likewise
_UNITS_AT_ONCE = 1024  # which bounds the memory of their weights


class _Forward:
    """The model at new arguments, with the fitted latents and params given and other sites drawn.

    With ``scoring`` nothing may be left to draw, and with ``redraw`` the data are drawn too.
    """

    def __init__(
        self,
        fit: Record,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        scoring: bool = False,
        redraw: bool = False,
    ) -> None:
        assert fit.problem.call is not None
        self.fit, self.scoring, self.redraw = fit, scoring, redraw
        call = trace.capture(
            fit.problem.call.model, args, kwargs, periodic=fit.problem.call.periodic
        )
        self.transform = call.model if isinstance(call.model, PredictiveModel) else None
        if self.transform:
            call = dataclasses.replace(call, model=self.transform.model)
        self.program = data.as_given_or_as_arrays(self._staged, call)
        require_sound_data(self.program, call)

    def _staged(self, call: Call) -> Program:
        problem, layout = self.fit.problem, self.fit.problem.target.layout
        latents, params = layout.latents, layout.params
        names = [name for _, name in problem.target.outputs(Kind.PARAM) if name not in params.names]
        run_forward = partial(
            trace.run_forward,
            call,
            constrained=problem.constants(Kind.PARAM, self.fit.paths[0].field, tuple(names)),
            free={*latents.names, *layout.enumerated},
            redraw=self.redraw,
        )

        def discover(x: jax.Array, key: jax.Array, shared: jax.Array) -> None:
            run = run_forward(latents.unpack(x) | params.unpack(shared), {}, key)
            self.means = Packing(tuple((name, m["value"].shape) for name, m in run.fields.items()))
            self.is_log = self.means.flags(tuple(n for n, m in run.fields.items() if m["log"]))
            self.units = Units.of(
                run.sites, latents.names, self.transform.unit if self.transform else None
            )
            misuse.require_same_latents(run, dict(latents.shapes))
            for name, site in run.sites.items():
                if self.scoring and sites.is_latent(site) and name not in latents.names:
                    raise ValueError(
                        f"Site {name!r} has no data to score. Pass the held-out observations."
                    )
                if sites.is_observation(site):
                    misuse.refuse_outer_product(site)

        def outputs(x: Any, m: Any, key: Any, shared: Any) -> dict[Any, Any]:
            run = run_forward(latents.unpack(x) | params.unpack(shared), self.means.unpack(m), key)
            results = {_FEATURES: self.means.pack({n: m["value"] for n, m in run.fields.items()})}
            scores = {
                n: s["fn"].log_prob(s["value"])
                for n, s in run.sites.items()
                if sites.is_observation(s)
            }
            results |= {
                (Kind.LIKELIHOOD, name): v for name, v in self.units.combine(scores).items()
            }
            for name, site in run.sites.items():
                if name not in latents.names and sites.is_predicted(site):
                    results[Kind.VALUE, name] = jax.numpy.asarray(site["value"])
            return results

        x, shared = vector(latents.size), vector(params.size)
        jax.eval_shape(discover, x, KEY, shared)
        return stage(outputs, x, vector(self.means.size), KEY, shared)

    def blocks(
        self, kind: Kind, x: np.ndarray, field: Field, stream: np.ndarray = _NO_STREAM
    ) -> Iterator[Arrays]:
        """Yield the outputs of a kind for blocks of positions."""
        names = self.program.outputs(kind)
        block = replay.block_size(self.program.width(names, 0))
        rows = (x, np.arange(len(x), dtype=np.uint32))
        for results in replay.in_blocks(
            lambda r: _run(self.program, *r, field.mean, field.params, stream, names), rows, block
        ):
            yield {name: value for (_, name), value in results.items()}

    def chains(self) -> Iterator[tuple[np.ndarray, Field]]:
        """Yield each chain's draws, and its field with the means at the new arguments."""
        for positions, path in zip(self.fit.positions, self.fit.paths, strict=True):
            field = path.field._replace(mean=np.zeros(self.means.size, positions.dtype))
            if self.means.size:
                population, weights = path.population()
                weights = _calibrated(self.fit, population, weights / len(weights), path.field)
                for _ in range(self.fit.problem.target.nesting):
                    field = field._replace(mean=self._average(population, weights, field))
            yield positions, field

    def _average(self, population: np.ndarray, weights: np.ndarray, field: Field) -> np.ndarray:
        linear, logs, start = 0.0, -np.inf, 0
        for block in self.blocks(Kind.FEATURE, population, field):
            features = block[""]
            shares = weights[start : start + len(features)]
            linear += shares @ np.where(self.is_log, 0, features)
            if self.is_log.any():
                logs = np.logaddexp(logs, logsumexp(features, 0, np.maximum(shares, 0)[:, None]))
            start += len(features)
        return np.where(self.is_log, logs, linear).astype(field.mean.dtype)


def predict(
    fit: Record,
    rng: np.random.Generator,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    redraw: bool = False,
) -> Arrays:
    """One forward run per draw."""
    if units.is_mixed(fit):
        return units.predict(fit, rng, args, kwargs, redraw)
    forward, chains = _Forward(fit, args, kwargs, redraw=redraw), []
    count = fit.positions.shape[0] * fit.positions.shape[1]
    size = forward.program.size(forward.program.outputs(Kind.VALUE)) + 4 * forward.means.size
    require_memory(f"Predictions for {count:,} draws", 2 * count * size)
    for positions, field in forward.chains():
        drawn = replay.join(forward.blocks(Kind.VALUE, positions, field, replay.new_stream(rng)))
        if forward.transform:
            drawn = forward.units.shuffle(drawn, rng)
        repeated = np.broadcast_to(field.mean, (len(positions), field.mean.size))
        chains.append(drawn | forward.means.unpack(repeated))
    return replay.join(chains)


def replicated_data(fit: Record, rng: np.random.Generator) -> Arrays:
    """A new draw of the fitted data for each draw, shaped ``(chains, draws, ...)``."""
    call, observed = (
        fit.problem.call,
        [name for _, name in fit.problem.target.outputs(Kind.OBSERVED)],
    )
    assert call is not None
    drawn = predict(fit, rng, call.args, call.kwargs, redraw=True)
    return {n: drawn[n].reshape(*fit.positions.shape[:2], *drawn[n].shape[1:]) for n in observed}


def log_predictive_density(fit: Record, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arrays:
    """The log of each observation's likelihood, averaged over all draws."""
    if population := fit.problem.target.layout.population:
        rng = generator(key_words(fit.rng_key), Purpose.PREDICTIONS)
        found = units.posteriors(fit, rng, args, kwargs, 1).log_density
        return {population.plate: found.astype(fit.positions.dtype)}
    _require_pointwise(fit)
    forward, count = _Forward(fit, args, kwargs, scoring=True), 0
    totals: Arrays = {}
    if not forward.program.outputs(Kind.LIKELIHOOD):
        raise ValueError("The model observes nothing at these arguments. Pass the held-out data.")
    for positions, field in forward.chains():
        count += len(positions)
        for block in forward.blocks(Kind.LIKELIHOOD, positions, field):
            totals = {
                n: np.logaddexp(totals.get(n, -np.inf), logsumexp(v, 0)) for n, v in block.items()
            }
    for name, total in totals.items():
        if np.isnan(total).any():
            raise ValueError(
                f"The log density of site {name!r} is NaN. Check the held-out data for NaN."
            )
    return {name: total - np.float32(np.log(count)) for name, total in totals.items()}


def pointwise_log_likelihood(fit: Record) -> Arrays:
    """The log likelihood of the fitted data, shaped ``(chains, draws, ...)``."""
    _require_pointwise(fit)
    problem = fit.problem
    if problem.target.layout.interacting or problem.target.layout.subsampled:
        raise ValueError(
            "log_likelihood needs an ordinary model without subsampling. A population's draws are "
            "no posterior, so az.loo does not apply. Use fit.log_predictive_density on held-out "
            "data, or fit.loo() for a mixed model."
        )
    size = problem.target.program.size(problem.target.program.outputs(Kind.LIKELIHOOD))
    shape = fit.positions.shape[:2]
    require_memory("The pointwise log likelihood", shape[0] * shape[1] * size)
    chains = zip(fit.positions, fit.paths, strict=True)
    return stack([problem.values(Kind.LIKELIHOOD, x, path.field) for x, path in chains])


def unit_posteriors(fit: Record, prob: float) -> dict[str, Arrays]:
    """Reweight the draws by each unit's likelihood."""
    require_probability(prob)
    if units.is_mixed(fit):
        return _mixed_posteriors(fit, prob)
    call = fit.problem.call
    if call is None or not isinstance(call.model, PredictiveModel) or call.model.score != "log":
        raise ValueError(
            "unit_posteriors needs a fit of empirical_bayes or predictively_oriented(score='log')."
        )
    forward = _Forward(fit, call.args, dict(call.kwargs), scoring=True)
    if len(groups := forward.program.outputs(Kind.LIKELIHOOD)) != 1:
        names = [name for _, name in groups]
        raise ValueError(f"Sites {names} make separate units. Join them with unit='plate name'.")
    positions = fit.positions.reshape(-1, fit.positions.shape[2])
    field = next(forward.chains())[1]
    (scores,) = replay.join(forward.blocks(Kind.LIKELIHOOD, positions, field)).values()
    shape, scores = scores.shape[1:], scores.reshape(len(positions), -1)
    layout, results = fit.problem.target.layout, {}
    plates = {site.site: {frame[0] for frame in site.frames} for site in layout.plates}
    data_plates = set().union(
        *(plates.get(name, ()) for name in forward.units.sites if name in fit.problem.observed())
    )
    for name, values in fit.samples.items():
        event, values = values.shape[2:], values.reshape(len(positions), -1).astype(float)
        if own := name not in layout.latents.names and bool(plates.get(name, set()) & data_plates):
            # It has an entry for each unit, of which a unit's posterior needs only its own.
            if event[: len(shape)] != shape:
                continue
            event, values = event[len(shape) :], values.reshape(*scores.shape, -1)
        parts = [
            _weighted(
                values[:, i] if own else values,
                softmax(scores[:, i : i + step].astype(float), 0),
                prob,
            )
            for step in [1 if own else _UNITS_AT_ONCE]
            for i in range(0, scores.shape[1], step)
        ]
        results[name] = {
            key: rows.reshape(shape + event) for key, rows in replay.join(parts).items()
        }
    return results


def _mixed_posteriors(fit: Record, prob: float) -> dict[str, Arrays]:
    drawn = units.unit_draws(fit, generator(key_words(fit.rng_key), Purpose.PREDICTIONS), (), {})
    axes, results = units.unit_axes(fit), {}
    for name in [name for name in drawn if name not in fit.problem.target.layout.params.names]:
        rows = drawn[name].astype(float)
        rows = np.moveaxis(rows, 1 + axes[name], 1) if name in axes else rows
        lower, upper = np.quantile(rows, [(1 - prob) / 2, (1 + prob) / 2], 0)
        results[name] = {"mean": rows.mean(0), "sd": rows.std(0), "lower": lower, "upper": upper}
    return results


def _require_pointwise(fit: Record) -> None:
    if fit.problem.target.layout.enumerated:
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


def _calibrated(fit: Record, points: np.ndarray, weights: np.ndarray, field: Field) -> np.ndarray:
    """Nearby weights, of sum one, under which the points reproduce the fitted means.

    The field can know those far better than its cloud does, and means at new inputs are
    correlated with them.
    """
    target, count = fit.problem.target, len(points)
    usable = np.flatnonzero(~target.is_log)
    if not usable.size or target.layout.subsampled or np.isnan(fit.checks[0].field_error):
        return weights
    usable = usable[:: -(-usable.size // min(_CALIBRATED_MEANS, count // _PARTICLES_EACH + 1))]
    gaps = np.vstack([rows[:, usable] for rows in features_in_blocks(target, field, points)])
    gaps = gaps - field.mean[usable].astype(float)
    missed = weights @ gaps
    centred = gaps - missed
    covariance = (centred.T * weights) @ centred
    scale = 1 / np.sqrt(np.where(np.diag(covariance) > 0, np.diag(covariance), np.inf))
    inverse = np.linalg.pinv(covariance * scale * scale[:, None], _CALIBRATION_CUT, hermitian=True)
    return weights * (1 - centred @ (scale * (inverse @ (scale * missed))))


@jit_quickly(static_argnums=6)
def _run(
    program: Program,
    x: Any,
    indices: Any,
    means: Any,
    params: Any,
    stream: Any,
    names: tuple[Any, ...],
) -> Any:
    return jax.vmap(lambda x, i: program(names, x, means, jax.random.fold_in(stream, i), params))(
        x, indices
    )
