"""Saved fits: one ``.npz`` of plain arrays and a JSON header. See docs/saving.md for the format."""

import dataclasses
import hashlib
import json
import os
import secrets
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpyro.infer import initialization

from ..core.arguments import key_words
from ..core.arrays import Arrays
from ..core.field import Field
from ..core.problem import Call, Problem
from ..core.solution import Report
from ..core.target import Kind
from ..modelling import lowering
from ..solvers.landmarks import gram
from . import schema
from .record import Record
from .schema import FORMAT

_STRATEGIES = tuple(
    f"init_to_{s}" for s in ("feasible", "mean", "median", "sample", "uniform", "value")
)
# Entries that keep their own precision.
_HOST = ("/log_weight", "/step_sizes", "/free_energy", ".step_size", ".curvature")
_FINGERPRINT_DRAWS, _FINGERPRINT_SHIFT = 4, 0.1  # the shift keeps two paired draws apart
# Computed values differ in their last digits between machines and versions, and data do not.
_DATA_TOLERANCE, _VALUE_TOLERANCE = 1e-6, 1e-3


def write(fit: Record, path: str | os.PathLike[str]) -> None:
    """Write to a temporary neighbour, which then replaces ``path``."""
    strategy, options = _describe(fit.problem.strategy, fit.problem.start is not None)
    header = {
        "format": FORMAT,
        "settings": fit.settings,
        "failure": fit.failure,
        "checks": [
            {name: getattr(report, name) for name in schema.CHECKS} for report in fit.checks
        ],
        "phases": len(fit.others),
        "structure": _structure(fit.problem),
        "arguments": _digest(fit.problem.call),
        "strategy": strategy,
    }
    groups = {
        "samples": fit.samples,
        "statistics": fit.statistics,
        "strategy": options,
        "fingerprint": _fingerprint(fit.problem, fit.positions, fit.paths[0].field),
    }
    arrays: dict[str, Any] = {
        f"{g}/{name}": v for g, group in groups.items() for name, v in group.items()
    }
    for chain, chain_path in enumerate(fit.paths):
        arrays |= schema.entries(
            chain_path, schema.PATHS[fit.settings["dynamics"]], f"paths/{chain}/"
        )
    for number, minimum in enumerate(fit.others):
        arrays |= schema.entries(minimum, schema.PHASE, f"phases/{number}/")
    arrays |= {
        "header": json.dumps(header, default=float),
        "positions": fit.positions,
        "rng_key": key_words(fit.rng_key),
    }
    target = Path(path).resolve()
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            np.savez(file, allow_pickle=False, **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | os.PathLike[str], call: Call) -> dict[str, Any]:
    """The fields of the ``Fit`` in a file, which must have come from this call."""
    header, arrays = _open(path)
    dtype = jax.dtypes.canonicalize_dtype(float)

    def group(prefix: str) -> Arrays:
        return {
            k.removeprefix(f"{prefix}/"): v for k, v in arrays.items() if k.startswith(f"{prefix}/")
        }

    strategy = _strategy(header["strategy"], group("strategy"))
    problem = lowering.from_model(call, header["settings"]["temperature"], strategy)
    if header["strategy"] == "custom":
        problem = dataclasses.replace(problem, start=None)
    layout = schema.PATHS[header["settings"]["dynamics"]]
    # The compiled code computes in the present precision. Weights and schedules stay on the host.
    cast = {
        name: array.astype(dtype, copy=False)
        if array.dtype.kind == "f" and not name.endswith(_HOST)
        else array
        for name, array in arrays.items()
        if name.startswith(("paths/", "phases/"))
    }
    paths = [schema.record(cast, layout, f"paths/{i}/") for i in range(len(header["checks"]))]
    positions = arrays["positions"].astype(dtype, copy=False)
    if (structure := _structure(problem)) != header["structure"]:
        raise ValueError(
            f"{path} was saved from a different model or data of another shape. Its sites were "
            f"{header['structure']}, and these are {structure}."
        )
    if _digest(call) != header["arguments"]:
        raise ValueError(
            f"{path} was saved with different data: the model's arguments have changed."
        )
    _compare(path, group("fingerprint"), _fingerprint(problem, positions, paths[0].field))
    return {
        "problem": problem,
        "paths": paths,
        "checks": [Report(**report) for report in header["checks"]],
        "others": tuple(
            schema.record(cast, schema.PHASE, f"phases/{i}/") for i in range(header["phases"])
        ),
        "positions": positions,
        "samples": group("samples"),
        "statistics": group("statistics"),
        "rng_key": jax.random.wrap_key_data(jax.device_put(arrays["rng_key"])),
        "settings": header["settings"],
        "failure": header["failure"],
    }


def _open(path: str | os.PathLike[str]) -> tuple[dict[str, Any], Arrays]:
    with open(path, "rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            header = json.loads(str(arrays["header"]))
            number = header["format"]
        except (zipfile.BadZipFile, EOFError, KeyError, OSError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is truncated, damaged, or not a saved fit ({error!r})."
            ) from error
    if number > FORMAT:
        raise ValueError(
            f"{path} has format {number}, newer than this release's {FORMAT}. Upgrade numpyro_vpsa."
        )
    return schema.migrated(header, arrays)


def _describe(strategy: Any, known: bool) -> tuple[str | None, Arrays]:
    """The name and options of one of NumPyro's init strategies. Any other is ``custom``."""
    if strategy is None and known:
        return None, {}
    function, options = (
        (strategy.func, dict(strategy.keywords))
        if isinstance(strategy, partial)
        else (strategy, {})
    )
    if not any(function is getattr(initialization, name) for name in _STRATEGIES):
        return "custom", {}
    options = options.pop("values", options)
    return function.__name__, {name: np.asarray(value) for name, value in options.items()}


def _strategy(name: str | None, options: Arrays) -> Any:
    if name not in _STRATEGIES:
        return None
    if name == "init_to_value":
        return initialization.init_to_value(values=options)
    return getattr(initialization, str(name))(
        **{key: value.item() for key, value in options.items()}
    )


def _structure(problem: Problem) -> dict[str, Any]:
    layout = problem.target.layout
    shapes = [[name, list(shape)] for name, shape in (*layout.latents.shapes, *layout.means.shapes)]
    return {"shapes": shapes, "pairs": list(layout.pairs)}


def _digest(call: Call | None) -> str:
    """A digest of the numbers among the arguments, whatever their container, type or order."""
    assert call is not None
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves((call.args, dict(call.kwargs)))]
    with np.errstate(over="ignore"):
        numbers = [leaf.astype(np.float32).ravel() for leaf in leaves if leaf.dtype.kind in "fiub"]
    values = np.sort(np.concatenate([np.zeros(0, np.float32), *numbers])) + np.float32(0)
    return hashlib.sha256(values[~np.isnan(values)].astype("<f4").tobytes()).hexdigest()


def _fingerprint(problem: Problem, positions: np.ndarray, field: Field) -> Arrays:
    """What the model computes at a few draws. Unlike its code, that outlasts library upgrades."""
    points = positions[0, :_FINGERPRINT_DRAWS]
    values = {f"observed/{name}": value for name, value in problem.observed().items()}
    for kind in (Kind.ENERGY, Kind.LIKELIHOOD, Kind.FEATURE):
        values |= {
            f"{kind}/{name}": value for name, value in problem.values(kind, points, field).items()
        }
    if problem.target.layout.pairs:
        values[f"pair/{problem.target.layout.pairs[0]}"] = gram(
            problem.target, field, points, positions[-1, -_FINGERPRINT_DRAWS:] + _FINGERPRINT_SHIFT
        )
    return values


def _compare(path: object, saved: Arrays, found: Arrays) -> None:
    for key in sorted(
        saved.keys() | found.keys(), key=lambda key: (not key.startswith("observed/"), key)
    ):
        kind, site = key.split("/", 1)
        tolerance = _DATA_TOLERANCE if kind == "observed" else _VALUE_TOLERANCE
        same = key in saved and key in found and saved[key].shape == found[key].shape
        if not same or not np.allclose(
            saved[key], found[key], tolerance, tolerance * (kind != "observed"), True
        ):
            cause = (
                "different data" if kind == "observed" else "a different model or different data"
            )
            raise ValueError(f"{path} was saved with {cause}: site {site!r} has changed.")
