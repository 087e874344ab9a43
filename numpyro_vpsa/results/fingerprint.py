"""Whether a model and its data are those that a saved fit was made from.

It compares what the model computes. Unlike its traced code, that outlasts library upgrades.
"""

import hashlib
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Arrays
from ..core.field import Field
from ..core.problem import Call, Problem
from ..core.target import Kind
from ..solvers.landmarks import gram
from .record import Record

_FEW, _MANY = 4, 1024  # draws at which large outputs are compared, and small ones
_SHIFT = 0.1  # keeps two paired draws apart
# Computed values differ in their last digits between machines and versions, and data do not.
_DATA_TOLERANCE, _VALUE_TOLERANCE = 1e-6, 1e-3
_BLAME = {"observed": -2, Kind.LIKELIHOOD: -1}  # the order in which changes are reported
_LOG_DENSITIES = (Kind.ENERGY, "energies", Kind.LIKELIHOOD)  # whose zero is no natural scale


class Saved(NamedTuple):
    """What a file says of its model."""

    structure: dict[str, Any]
    arguments: str
    values: Arrays
    unrecorded: list[str]  # kinds of value that its format did not hold


def structure(problem: Problem) -> dict[str, Any]:
    layout = problem.target.layout
    packed = (*layout.latents.shapes, *layout.means.shapes, *layout.params.shapes)
    return {"shapes": [[name, list(shape)] for name, shape in packed], "pairs": list(layout.pairs)}


def of_arguments(call: Call) -> str:
    """A digest of the numbers among the arguments, whatever their container, type or order."""
    with np.errstate(over="ignore"):
        numbers = [array.astype(np.float32).ravel() for _, array in call.arrays()]
    values = np.sort(np.concatenate([np.zeros(0, np.float32), *numbers])) + np.float32(0)
    return hashlib.sha256(values[~np.isnan(values)].astype("<f4").tobytes()).hexdigest()


def of_model(problem: Problem, positions: np.ndarray, field: Field) -> Arrays:
    """What the model computes at the first chain's draws, apart from the samples themselves."""
    target, few = problem.target, positions[0, :_FEW]
    kinds = (Kind.ENERGY, Kind.LIKELIHOOD, Kind.FEATURE)
    values = problem.evaluate([o for kind in kinds for o in target.outputs(kind)], few, field)
    groups = {
        "observed": problem.observed(),
        "energies": problem.values(Kind.ENERGY, positions[0, :_MANY], field),
        "population": problem.constants(Kind.VALUE, field, problem.population_sites),
    }
    found = {f"{kind}/{name}": rows for (kind, name), rows in values.items()}
    found |= {f"{kind}/{name}": v for kind, group in groups.items() for name, v in group.items()}
    for name in target.layout.pairs[:1]:
        found[f"pair/{name}"] = gram(target, field, few, positions[-1, -_FEW:] + _SHIFT)
    return found


def require_match(name: str, saved: Saved, fit: Record) -> None:
    """Raise unless the fit's problem is the one that was saved."""
    problem, field = fit.problem, fit.paths[0].field
    assert problem.call is not None
    if (shapes := structure(problem)) != saved.structure:
        raise ValueError(
            f"{name} was saved from a different model or data of another shape. Its sites were "
            f"{saved.structure}, and these are {shapes}. Pass the model as VPSA got it, with any "
            "transform such as empirical_bayes."
        )
    if of_arguments(problem.call) != saved.arguments:
        raise ValueError(
            f"{name} was saved with different data: the model's arguments have changed."
        )
    samples = problem.samples(fit.positions[0, :_MANY], field)
    before = saved.values | {f"value/{site}": v[0, :_MANY] for site, v in fit.samples.items()}
    found = of_model(problem, fit.positions, field) | {f"value/{s}": v for s, v in samples.items()}
    expected = {key for key in found if key.split("/")[0] not in saved.unrecorded}
    # The user's own sites come before those that a transform derives from them.
    for key in sorted(before.keys() | expected, key=lambda k: (_BLAME.get(k.split("/")[0], 0), k)):
        kind, site = key.split("/", 1)
        if key not in before or key not in found or not _agree(kind, before[key], found[key]):
            cause = (
                "different data" if kind == "observed" else "a different model or different data"
            )
            sites = " or ".join(
                map(repr, problem.target.layout.pairs if kind == "pair" else [site])
            )
            raise ValueError(f"{name} was saved with {cause}: site {sites} has changed.")


def _agree(kind: str, saved: np.ndarray, found: np.ndarray) -> bool:
    if saved.shape != found.shape:
        return False
    if kind == "observed":
        return np.allclose(saved, found, _DATA_TOLERANCE, 0, equal_nan=True)
    sizes = np.abs(saved.astype(complex))
    scale = 1.0 if kind in _LOG_DENSITIES else sizes.max(initial=0, where=np.isfinite(sizes))
    close = np.isclose(saved, found, _VALUE_TOLERANCE, _VALUE_TOLERANCE * scale, equal_nan=True)
    # Among many draws, one may lie on a step of the site to within rounding.
    misses = np.atleast_1d(~close)
    spare = kind in ("value", "energies") and len(misses) > _MANY // 2
    return misses.any(tuple(range(1, misses.ndim))).sum() <= spare
