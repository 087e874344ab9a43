"""Saved fits: one ``.npz`` of plain arrays and a JSON header. See docs/saving.md for the format."""

import dataclasses
import hashlib
import json
import os
import secrets
import zipfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args, get_type_hints

import jax
import numpy as np
from numpyro.infer import initialization

from .arguments import key_words
from .checks import Report
from .dynamics.adaptive import AdaptivePath
from .dynamics.landmarks import gram
from .dynamics.langevin import LangevinPath
from .dynamics.stein import SteinPath
from .energy import Field
from .model import Call
from .problem import Problem

if TYPE_CHECKING:
    from .fit import Fit

FORMAT = 2
_PATHS = {"Adaptive": AdaptivePath, "Langevin": LangevinPath, "Stein": SteinPath}
_STRATEGIES = tuple(
    f"init_to_{s}" for s in ("feasible", "mean", "median", "sample", "uniform", "value")
)
Arrays = dict[str, np.ndarray]


def write(fit: "Fit", path: str | os.PathLike[str]) -> None:
    """Write to a temporary neighbour, which then replaces ``path``."""
    strategy, options = _describe(fit.problem.strategy, fit.problem.start is not None)
    header = {
        "format": FORMAT,
        "settings": fit.settings,
        "failure": fit.failure,
        "checks": [dataclasses.asdict(report) for report in fit.checks],
        "structure": _structure(fit.problem),
        "arguments": _digest(fit.problem.call),
        "strategy": strategy,
    }
    groups = {
        "samples": fit.samples,
        "statistics": fit.statistics,
        "strategy": options,
        "fingerprint": _fingerprint(fit.problem, fit.positions, fit.paths[0].field),
    } | {f"paths/{chain}": _flatten(path) for chain, path in enumerate(fit.paths)}
    arrays: dict[str, Any] = {
        f"{g}/{name}": v for g, group in groups.items() for name, v in group.items()
    }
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
    problem = Problem.from_model(call, header["settings"]["temperature"], strategy)
    if header["strategy"] == "custom":
        problem = dataclasses.replace(problem, start=None)
    kind = _PATHS[header["settings"]["dynamics"]]
    paths = [_unflatten(kind, group(f"paths/{i}"), "", dtype) for i in range(len(header["checks"]))]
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
    if number == 1 and header["settings"]["dynamics"] == "Adaptive":
        # Its step sizes were verified for the plain leapfrog, which is that of no curvature.
        arrays |= {
            f"paths/{i}/tuning.curvature": np.zeros(()) for i in range(len(header["checks"]))
        }
    return header, arrays


def _flatten(node: Any, prefix: str = "") -> Arrays:
    """Name the arrays of nested named tuples, as in ``tuning.metric.scale``."""
    if not hasattr(node, "_fields"):
        return {} if node is None else {prefix[:-1]: np.asarray(node)}
    return {
        k: v
        for name, child in node._asdict().items()
        for k, v in _flatten(child, f"{prefix}{name}.").items()
    }


def _unflatten(kind: Any, arrays: Arrays, prefix: str, dtype: np.dtype) -> Any:
    if (leaf := arrays.get(prefix[:-1])) is not None:
        return leaf.astype(dtype, copy=False) if leaf.dtype.kind == "f" else leaf
    if not any(name.startswith(prefix) for name in arrays):
        return None
    kind = next(option for option in (kind, *get_args(kind)) if hasattr(option, "_fields"))
    return kind(
        *(
            _unflatten(hint, arrays, f"{prefix}{name}.", dtype)
            for name, hint in get_type_hints(kind).items()
        )
    )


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
    layout = problem.energy.layout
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
    points = positions[0, :4]
    values = {f"observed/{name}": value for name, value in problem.observed().items()}
    for prefix in ("energy/", "likelihood/", "feature/"):
        values |= {
            prefix + name: value for name, value in problem.values(prefix, points, field).items()
        }
    if problem.energy.layout.pairs:
        values[f"pair/{problem.energy.layout.pairs[0]}"] = gram(
            problem.energy, field, points, positions[-1, -4:] + 0.1
        )
    return values


def _compare(path: object, saved: Arrays, found: Arrays) -> None:
    for key in sorted(
        saved.keys() | found.keys(), key=lambda key: (not key.startswith("observed/"), key)
    ):
        kind, site = key.split("/", 1)
        # Computed values differ in their last digits between machines and versions.
        tolerance = 1e-6 if kind == "observed" else 1e-3
        same = key in saved and key in found and saved[key].shape == found[key].shape
        if not same or not np.allclose(
            saved[key], found[key], tolerance, tolerance * (kind != "observed"), True
        ):
            cause = (
                "different data" if kind == "observed" else "a different model or different data"
            )
            raise ValueError(f"{path} was saved with {cause}: site {site!r} has changed.")
