"""The units of a fit of ``empirical_bayes``: their posteriors, and the model around them."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp, softmax

from ..core import replay
from ..core.arguments import require_memory
from ..core.arrays import KEY, Arrays, vector
from ..core.cloud import resample
from ..core.errors import ConvergenceError
from ..core.field import Field
from ..core.layout import Population
from ..core.parallel import Workers
from ..core.problem import Call, Problem, require_sound_data
from ..core.program import Program, jit_quickly, stage
from ..core.progress import Monitor
from ..core.solution import Seeds
from ..core.target import Kind
from ..modelling import data, lowering, sites, trace
from ..modelling.empirical_bayes import MixedModel, decentred
from ..solvers.adaptive import Adaptive
from . import draws, messages
from .record import Record

_MOST_FLOATS = 2**25  # in one chain's likelihoods of all the units
_COVERED = 200  # effective particles over all chains, which put a unit's mean within 0.07 sd
_SUFFIXES = ("_decentered", "_base")  # of the latents that a non-centred form adds


class Posteriors(NamedTuple):
    """Each unit's draws ``(chains, draws, units, d)``, and its log density under the population."""

    positions: np.ndarray
    log_density: np.ndarray


def is_mixed(fit: Record) -> bool:
    return fit.problem.call is not None and isinstance(fit.problem.call.model, MixedModel)


def posteriors(
    fit: Record,
    rng: np.random.Generator,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    count: int,
) -> Posteriors:
    """Reweight the population by each unit's likelihood. Without arguments, the fitted units'.

    A new unit that too few particles cover is sampled as a model of its own.
    """
    population, problem = _population(fit), fit.problem
    if new := bool(args or kwargs):
        problem = _scored(fit, args, kwargs)
    name, units = f"{population.plate}_log_density", problem.target.layout.population.size  # type: ignore[union-attr]
    require_memory(
        f"Draws of {units:,} units",
        16.0 * len(fit.paths) * count * units * problem.target.dimension,
    )
    chains, densities, effective = [], [], np.zeros(units)
    for path in fit.paths:
        x, weights = path.population()
        if len(x) * units > _MOST_FLOATS:
            x, weights = (
                x[resample(rng, weights, _MOST_FLOATS // units)],
                np.ones(_MOST_FLOATS // units),
            )
        field = problem.target.empty_field()._replace(params=path.field.params)
        logs = problem.values(Kind.FEATURE, x, field, (name,))[name].T.astype(float)
        with np.errstate(divide="ignore"):
            logs = np.where(np.isnan(logs), -np.inf, logs) + np.log(weights / weights.sum())
        if not np.isfinite(logs.max(1)).all():
            raise ValueError(
                f"Unit {np.isfinite(logs.max(1)).argmin()} has no finite likelihood. Check its "
                "data for NaN, and for values outside the support."
            )
        shares, lift = softmax(logs, 1), np.arange(units)[:, None]
        rows = np.searchsorted((shares.cumsum(1) + lift).ravel(), lift + rng.random((units, count)))
        chains.append(x[np.clip(rows - lift * len(x), 0, len(x) - 1).T])
        densities.append(logsumexp(logs, 1))
        effective += 1 / np.sum(shares**2, 1)
    found = Posteriors(np.stack(chains), logsumexp(densities, 0) - np.log(len(densities)))
    for unit in np.flatnonzero(new & (effective < _COVERED)):
        points, found.log_density[unit] = _alone(fit, problem, name, int(unit), rng, count)
        found.positions[:, :, unit] = points
    return found


def unit_draws(
    fit: Record, rng: np.random.Generator, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Arrays:
    """Every latent and deterministic site of the original model."""
    positions = posteriors(fit, rng, args, kwargs, fit.positions.shape[1]).positions
    call = fit.problem.call
    assert call is not None
    arguments = (args, kwargs) if args or kwargs else (call.args, call.kwargs)
    whole = _Whole(fit, *arguments)
    return whole.sites(positions, rng, [n for n in whole.names if n not in whole.observed])


def predict(
    fit: Record,
    rng: np.random.Generator,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    redraw: bool,
) -> Arrays:
    """The original model's sites for new units, each drawn from the population."""
    whole, (_, count, _) = _Whole(fit, args, kwargs, redraw), fit.positions.shape
    positions = np.stack([x[rng.integers(count, size=(count, whole.count))] for x in fit.positions])
    return whole.sites(positions, rng, whole.names)


def base_law(fit: Record, rng: np.random.Generator) -> Arrays:
    """Draws of one unit's latents from its prior, at the fitted shared values."""
    call, layout = fit.problem.call, fit.problem.target.layout
    assert call is not None

    def one(key: jax.Array) -> dict[str, jax.Array]:
        params = layout.params.unpack(fit.pooled_params())
        run = trace.run_forward(call, params, {}, key, constrained={}, free=layout.latents.names)
        return {name: run.sites[name]["value"] for name in fit.samples}

    keys = rng.integers(2**32, size=(fit.positions[..., 0].size, 2), dtype=np.uint32)
    return jax.device_get(jit_quickly(jax.vmap(one))(keys))


def unit_axes(fit: Record) -> dict[str, int]:
    """The axis of the units in each site of the original model that the population has."""
    return dict(_population(fit).axes)


def _population(fit: Record) -> Population:
    population = fit.problem.target.layout.population
    if population is None or not is_mixed(fit):
        raise ValueError(
            "This needs a fit of empirical_bayes(model, unit). Put any handlers around the model, "
            "inside that call."
        )
    return population


def _scored(fit: Record, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Problem:
    """The fitted model of one unit, with the likelihoods of other units."""
    assert fit.problem.call is not None
    model = dataclasses.replace(fit.problem.call.model, decentred=_population(fit).decentred)  # type: ignore[type-var]
    problem = lowering.from_model(trace.capture(model, args, kwargs), 1.0, None).checked()
    ours, theirs = fit.problem.target.layout, problem.target.layout
    if (ours.latents, ours.params) != (theirs.latents, theirs.params):
        raise ValueError(
            f"At these arguments a unit has latents {dict(theirs.latents.shapes)} and shares "
            f"{dict(theirs.params.shapes)}, but the fit has {dict(ours.latents.shapes)} and "
            f"{dict(ours.params.shapes)}. Pass the new units' observations."
        )
    return problem


def _alone(
    fit: Record, scored: Problem, name: str, unit: int, rng: np.random.Generator, count: int
) -> tuple[np.ndarray, float]:
    """Draws from the population's density times one unit's likelihood, and the log normaliser."""
    target, field, chains = fit.problem.target, fit.paths[0].field, len(fit.paths)
    at, chosen = scored.target.empty_field()._replace(params=field.params), np.array([unit])

    def potential(x: jax.Array) -> jax.Array:
        likelihoods = scored.target.evaluate([(Kind.FEATURE, name)], x, at)[Kind.FEATURE, name]
        return target.value_and_grad(x, field)[0] / target.temperature - likelihoods[chosen][0]

    problem = lowering.from_potential(potential, np.zeros(target.dimension), 1.0)
    problem = problem.starting_around(fit.positions.mean((0, 1)), fit.positions.std((0, 1)))
    words = rng.integers(2**32, size=(1 + chains, 2))
    with Monitor() as monitor:
        solution = Adaptive().solve(
            problem, Seeds(words[0], words[1:]), count, Workers(monitor).here()
        )
        if failure := messages.verdict(solution):
            raise ConvergenceError(f"The posterior of unit {unit} failed. {failure}")
        drawn = [draws.draw(problem, chain.path, rng, count, monitor) for chain in solution.chains]
    log_z = -np.mean([chain.report.free_energy for chain in solution.chains])
    return np.stack([chain.positions for chain in drawn]), log_z - _log_z(fit, field)


def _log_z(fit: Record, field: Field) -> float:
    """Of the first chain's field, from ``F = loss − g · m − τ log Z``."""
    target = fit.problem.target
    loss = float(target.loss(field)) - field.dual.astype(float) @ field.mean
    return (loss - fit.free_energy[0]) / target.temperature


class _Whole:
    """The original model, with a particle for each unit and the fitted shared values."""

    def __init__(
        self, fit: Record, args: tuple[Any, ...], kwargs: Mapping[str, Any], redraw: bool = False
    ) -> None:
        self.fit, self.redraw, population = fit, redraw, _population(fit)
        model = decentred(fit.problem.call.model.model, population.decentred)  # type: ignore[union-attr]
        call = trace.capture(model, args, kwargs)
        self.program = data.as_given_or_as_arrays(self._staged, call)
        require_sound_data(self.program, call)
        added = {
            n + suffix for names in population.decentred for n in names for suffix in _SUFFIXES
        }
        self.names = [name for _, name in self.program.outputs(Kind.VALUE) if name not in added]

    def sites(self, positions: np.ndarray, rng: np.random.Generator, names: list[str]) -> Arrays:
        """Those sites at each draw of the units, with the chains joined."""
        outputs = tuple((Kind.VALUE, name) for name in names)
        require_memory(
            "The sites of all the units",
            2.0 * positions[..., 0, 0].size * self.program.size(outputs),
        )
        block, chains = replay.block_size(self.program.width(outputs, 0)), list[Any]()
        for x, path in zip(positions, self.fit.paths, strict=True):
            keys = rng.integers(2**32, size=(len(x), 2), dtype=np.uint32)
            run = partial(_run, self.program, outputs, path.field.params)
            chains += replay.in_blocks(run, (x, keys), block)
        return {name: rows for (_, name), rows in replay.join(chains).items()}

    def _staged(self, call: Call) -> Program:
        layout, population = self.fit.problem.target.layout, _population(self.fit)

        def discover(key: jax.Array) -> None:
            seen = trace.run_from(call, None, key).sites
            self.count = seen[population.plate]["args"][0]
            self.observed = {name for name, site in seen.items() if sites.is_observation(site)}

        def outputs(x: jax.Array, key: jax.Array, params: jax.Array) -> dict[Any, jax.Array]:
            axes = dict(population.axes)
            point = {n: jnp.moveaxis(v, 0, axes[n]) for n, v in layout.latents.unpack(x).items()}
            point |= layout.params.unpack(params)
            run = trace.run_forward(
                call, point, {}, key, constrained={}, free=point.keys(), redraw=self.redraw
            )
            shown = (n for n, site in run.sites.items() if sites.is_predicted(site) or n in point)
            return {(Kind.VALUE, name): jnp.asarray(run.sites[name]["value"]) for name in shown}

        jax.eval_shape(discover, KEY)
        x = jax.ShapeDtypeStruct((self.count, layout.latents.size), vector(0).dtype)
        return stage(outputs, x, KEY, vector(layout.params.size))


@jit_quickly(static_argnums=1)
def _run(program: Program, outputs: tuple[Any, ...], params: Any, rows: Any) -> Any:
    return jax.vmap(lambda x, key: program(outputs, x, key, params))(*rows)
