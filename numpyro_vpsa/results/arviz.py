"""The ArviZ adapter, for its 0.x and 1.x lines."""

from collections.abc import Collection, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np

from ..core.arguments import Purpose, generator, key_words
from ..core.arrays import Arrays
from ..core.layout import Plates
from ..core.target import Kind
from . import predict
from .record import Record
from .resampling import HeldOut

_SAMPLE_DIMS = ["chain", "draw"]
_GOOD_K = 0.7  # ArviZ's own limit, which its record has to have
_ABOUT_DATA = ("observed_data", "log_likelihood", "posterior_predictive")
_FIXED = ("observed_data", "constant_data")  # groups without the sample dimensions


def convert(
    fit: Record,
    coords: dict[str, Any] | None,
    dims: dict[str, list[str]] | None,
    log_likelihood: bool,
    posterior_predictive: bool,
) -> Any:
    """Gather a fit's groups, and build the container."""
    problem, statistics, layout = fit.problem, fit.statistics, fit.problem.target.layout
    groups = {"posterior": fit.samples}
    if "diverging" in statistics:
        groups["sample_stats"] = {
            "diverging": statistics["diverging"],
            "acceptance_rate": statistics["accept_prob"],
            "lp": -statistics["potential_energy"],
        }
    value, error = fit.pooled_free_energy()
    if known := not np.isnan(value):
        by_draw = np.broadcast_to(fit.free_energy[:, None], fit.positions.shape[:2])
        groups["sample_stats"]["free_energy"] = by_draw
    observed = {} if layout.subsampled else problem.observed()
    if observed:
        groups["observed_data"] = observed
    if log_likelihood:
        groups["log_likelihood"] = predict.pointwise_log_likelihood(fit)
    if posterior_predictive:
        rng = generator(key_words(fit.rng_key), Purpose.PREDICTIONS)
        groups["posterior_predictive"] = predict.replicated_data(fit, rng)
    if params := fit.shared_values():
        errors = {f"{name}_standard_error": v for name, v in fit.shared_errors().items()}
        groups["constant_data"] = params | errors
    attrs = {
        "inference_library": "numpyro_vpsa",
        "inference_library_version": version("numpyro_vpsa"),
        "model_kind": "interacting" if layout.interacting else "ordinary",
        "rng_key": key_words(fit.rng_key).tolist(),
        "failure": fit.failure or "",
    }
    if known:
        attrs |= {"free_energy": value, "free_energy_error": error}
        attrs |= {"log_evidence": -value} if fit.has_evidence else {}
    present = problem.constants(Kind.PRESENT, fit.paths[0].field) if observed else {}
    return build(groups, layout.plates, attrs | fit.settings, coords, dims, present)


def elpd(held_out: HeldOut, draws: int) -> Any:
    """ArviZ's record of a leave-one-out estimate. No ratio is smoothed, so it has no Pareto k."""
    import arviz
    import xarray

    logs = held_out.without
    pointwise, shapes = (
        xarray.DataArray(v, {"unit": range(len(v))}) for v in (logs, np.nan * logs)
    )
    total, error = logs.sum(), np.sqrt(len(logs) * logs.var())
    shared: dict[str, Any] = {
        "n_samples": draws,
        "n_data_points": len(logs),
        "warning": held_out.doubtful,
    }
    freedom = held_out.within.sum() - total
    if arviz.__version__.startswith("0."):
        entries = {"elpd_loo": total, "se": error, "p_loo": freedom} | shared
        entries |= {"loo_i": pointwise, "pareto_k": shapes, "scale": "log", "good_k": _GOOD_K}
        return arviz.ELPDData(list(entries.values()), list(entries))
    from arviz_stats.utils import ELPDDataLOO

    return ELPDDataLOO(
        elpd=total,
        se=error,
        p=freedom,
        scale="log",
        good_k=_GOOD_K,
        elpd_i=pointwise,
        **shared,
    )


def build(
    groups: Mapping[str, Arrays],
    plates: Sequence[Plates],
    attrs: dict[str, Any],
    coords: dict[str, Any] | None = None,
    dims: dict[str, list[str]] | None = None,
    present: Arrays | None = None,
) -> Any:
    """Build a container from arrays shaped ``(chains, draws, ...)``.

    ``present`` says, for a masked site, which entries of its batch to keep.
    """
    import arviz  # slow to import, and only needed here
    import xarray

    sites, coords, dims = {site.site: site for site in plates}, coords or {}, dims or {}
    frames = {name for site in plates for name, _, _ in site.frames}
    axis_names = _legal(frames, _SAMPLE_DIMS)
    taken = {*_SAMPLE_DIMS, *axis_names.values(), *(n for names in dims.values() for n in names)}
    names = _legal({name for group in groups.values() for name in group}, taken)
    labels = {axis_names.get(name, name): values for name, values in coords.items()}

    def variable(group: str, name: str, values: np.ndarray) -> Any:
        leading = [] if group in _FIXED else _SAMPLE_DIMS
        site = sites.get(name) if group != "sample_stats" else None
        if site and group == "log_likelihood":
            site = site._replace(event_dim=0)
        kept: Any = (present or {}).get(name) if group in _ABOUT_DATA else None
        if masked := site is not None and kept is not None and not kept.all():
            events = values.shape[values.ndim - (site.event_dim or 0) :]
            values = np.broadcast_to(values, (*values.shape[: len(leading)], *kept.shape, *events))
        shape = values.shape[len(leading) :]
        plated = [axis_names.get(axis) for axis in _plate_axes(site, shape)]
        given = [*dims.get(name, ())][: len(shape)]
        axes = given + [a or f"{names[name]}_dim_{i}" for i, a in enumerate(plated)][len(given) :]
        axes = [*leading, *axes]
        ticks = {a: labels.get(a, np.arange(n)) for a, n in zip(axes, values.shape, strict=True)}
        array = xarray.DataArray(values, ticks, axes)
        if not masked:
            return array
        return _without_masked(
            array, axes[len(leading) :][: kept.ndim], kept, f"{names[name]}_kept"
        )

    datasets = {
        group: xarray.Dataset(
            {names[name]: variable(group, name, np.asarray(v)) for name, v in arrays.items()},
            attrs=attrs if group == "posterior" else {},
        )
        for group, arrays in groups.items()
    }
    old = arviz.__version__.startswith("0.")
    data = arviz.InferenceData(**datasets) if old else xarray.DataTree.from_dict(datasets)
    data.attrs.update(attrs)
    return data


def _legal(names: Collection[str], taken: Collection[str]) -> dict[str, str]:
    """Distinct names without a slash, which xarray reads as a path. Legal ones stay as they are."""
    legal = {name: name for name in names if "/" not in name and name not in taken}
    for name in sorted(set(names) - legal.keys()):
        new = name.replace("/", ".")
        while new in taken or new in legal.values():
            new += "_"
        legal[name] = new
    return legal


def _plate_axes(site: Plates | None, shape: tuple[int, ...]) -> list[str]:
    """The plate of each axis, or "" where it has none or where that is unclear.

    A deterministic site's event has whatever rank puts its plates on axes of their own sizes.
    """
    if site is None:
        return [""] * len(shape)
    namings = []
    for rank in range(len(shape) + 1) if site.event_dim is None else [site.event_dim]:
        places = {len(shape) - rank + dim: (name, size) for name, dim, size in site.frames}
        naming = [
            places[i][0] if places.get(i, ("", -1))[1] == n else "" for i, n in enumerate(shape)
        ]
        namings.append(naming)
    most = max(sum(map(bool, naming)) for naming in namings)
    best = [naming for naming in namings if sum(map(bool, naming)) == most]
    return best[0] if len(best) == 1 else [""] * len(shape)


def _without_masked(array: Any, axes: list[str], kept: np.ndarray, name: str) -> Any:
    """With one dimension for the kept entries, labelled as they were or by their flat index."""
    import xarray

    indices = np.nonzero(kept)
    ticks = array[axes[0]].values[indices[0]] if len(axes) == 1 else np.flatnonzero(kept)
    picks = {axis: xarray.Variable(name, index) for axis, index in zip(axes, indices, strict=True)}
    return array.drop_vars(axes).isel(picks).assign_coords({name: ticks})
