"""Saved fits: one ``.npz`` of plain arrays and a JSON header. See docs/saving.md for the format."""

import contextlib
import dataclasses
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np
from numpyro.infer import initialization

from ..core.arguments import key_words
from ..core.arrays import Arrays
from ..core.problem import Call
from ..core.solution import Report
from ..modelling import lowering
from ..modelling.trace import Transformed
from . import fingerprint, schema
from .record import Record
from .schema import FORMAT

_STRATEGIES = tuple(
    f"init_to_{s}" for s in ("feasible", "mean", "median", "sample", "uniform", "value")
)
# Entries that keep their own precision.
_HOST = ("/log_weight", "/step_sizes", "/free_energy", ".step_size", ".curvature")
_FIRST_CHECKSUM = 4  # the first format that has one


def write(fit: Record, path: str | os.PathLike[str]) -> None:
    """Write to a temporary neighbour, which then replaces ``path`` and keeps its permissions."""
    target = Path(path).resolve()
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            dump(fit, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def dump(fit: Record, file: BinaryIO) -> None:
    """Write a fit to an open file."""
    problem, call = fit.problem, fit.problem.call
    assert call is not None
    strategy, options = _describe(problem.strategy, problem.start is not None and not problem.init)
    header = {
        "format": FORMAT,
        "settings": fit.settings,
        "failure": fit.failure,
        "checks": [
            {name: getattr(report, name) for name in schema.CHECKS} for report in fit.checks
        ],
        "phases": len(fit.others),
        "structure": fingerprint.structure(problem),
        "arguments": fingerprint.of_arguments(call),
        "unrecorded": [],
        "call": {"periodic": call.periodic, "learn_params": call.learn_params},
        "strategy": strategy,
        "key": str(jax.random.key_impl(fit.rng_key)),
    }
    groups = {
        "samples": fit.samples,
        "statistics": fit.statistics,
        "strategy": options,
        "fingerprint": fingerprint.of_model(problem, fit.positions, fit.paths[0].field),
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
        "header": np.asarray(json.dumps(header, default=float)),
        "positions": fit.positions,
        "rng_key": key_words(fit.rng_key),
    }
    np.savez(file, allow_pickle=False, checksum=_checksum(arrays), **arrays)


def read(file: BinaryIO, name: str, call: Call, strategy: Any = None) -> dict[str, Any]:
    """The fields of the ``Fit`` in a file, which must have come from this call.

    ``strategy`` is the init strategy, if the file could not hold it.
    """
    with _undamaged(name):
        arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        header = json.loads(str(arrays["header"]))
        newer = header["format"] > FORMAT
    if newer:
        raise ValueError(
            f"{name} has format {header['format']}, newer than this release's {FORMAT}. "
            "Upgrade numpyro_vpsa."
        )
    with _undamaged(name):
        checked = "checksum" in arrays or header["format"] >= _FIRST_CHECKSUM
        if checked and str(arrays.pop("checksum")) != _checksum(arrays):
            raise ValueError("its contents do not match their checksum")
        header, arrays = schema.migrated(header, arrays)
        x64 = jax.config.jax_enable_x64 or arrays["positions"].dtype == np.float64
        fields = _fields(header, arrays, np.float64 if x64 else np.float32)
        call = dataclasses.replace(call, **header["call"])
        if isinstance(call.model, Transformed) and call.model.learning_rate == "loo":
            rate = header["settings"].get("learning_rate", 1.0)
            call = dataclasses.replace(
                call, model=dataclasses.replace(call.model, learning_rate=rate)
            )
        temperature, known = float(header["settings"]["temperature"]), header["strategy"]
        strategy = strategy or _strategy(known, _group(arrays, "strategy"))
        saved = fingerprint.Saved(
            header["structure"],
            header["arguments"],
            _group(arrays, "fingerprint"),
            header["unrecorded"],
        )
    with jax.enable_x64(x64):
        problem = lowering.from_model(call, temperature, strategy)
        fingerprint.require_match(name, saved, Record(problem, **fields))
    if known == "custom" and strategy is None:
        problem = dataclasses.replace(problem, start=None)
    return fields | {"problem": problem}


@contextlib.contextmanager
def _undamaged(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # zip, zlib, NumPy and JSON each have errors of their own
        raise ValueError(
            f"{name} is truncated, damaged, or not a saved fit ({error!r})."
        ) from error


def _fields(header: dict[str, Any], arrays: Arrays, dtype: type) -> dict[str, Any]:
    # The compiled code computes in one precision. Weights and schedules stay on the host.
    cast = {
        name: array.astype(dtype, copy=False)
        if array.dtype.kind == "f" and not name.endswith(_HOST)
        else array
        for name, array in arrays.items()
        if name.startswith(("paths/", "phases/", "positions"))
    }
    layout, chains = schema.PATHS[header["settings"]["dynamics"]], len(header["checks"])
    samples = _group(arrays, "samples")
    draws = {array.shape[:2] for array in (cast["positions"], *samples.values())}
    latents = {name for name, _ in header["structure"]["shapes"][:1]}
    if len(draws) > 1 or len(cast["positions"]) != chains or not latents <= samples.keys():
        raise ValueError("its draws are incomplete")
    return {
        "paths": [schema.record(cast, layout, f"paths/{i}/") for i in range(chains)],
        "checks": [Report(**report) for report in header["checks"]],
        "others": tuple(
            schema.record(cast, schema.PHASE, f"phases/{i}/") for i in range(header["phases"])
        ),
        "positions": cast["positions"],
        "samples": samples,
        "statistics": _group(arrays, "statistics"),
        "rng_key": jax.random.wrap_key_data(jax.device_put(arrays["rng_key"]), impl=header["key"]),
        "settings": header["settings"],
        "failure": header["failure"],
    }


def _group(arrays: Arrays, prefix: str) -> Arrays:
    return {
        k.removeprefix(f"{prefix}/"): v for k, v in arrays.items() if k.startswith(f"{prefix}/")
    }


def _checksum(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        array = np.asarray(array)
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _describe(strategy: Any, known: bool) -> tuple[str | None, Arrays]:
    """The name and options of one of NumPyro's init strategies. Any other is ``custom``."""
    if strategy is None or not known:
        return None if known else "custom", {}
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
