"""The ArviZ adapter, for its 0.x and 1.x lines."""

from importlib.metadata import version
from typing import Any

import numpy as np

from ..core.arguments import key_words
from . import predict
from .record import Record


def convert(
    fit: Record,
    coords: dict[str, Any] | None,
    dims: dict[str, list[str]] | None,
    log_likelihood: bool,
) -> Any:
    """Gather a fit's groups, and build the container."""
    problem, statistics = fit.problem, fit.statistics
    groups = {"posterior": fit.samples}
    if "diverging" in statistics:
        groups["sample_stats"] = {
            "diverging": statistics["diverging"],
            "acceptance_rate": statistics["accept_prob"],
            "lp": -statistics["potential_energy"],
        }
    value, error = fit.pooled_free_energy()
    if known := not np.isnan(value):
        by_draw = np.broadcast_to(fit.free_energies[:, None], fit.positions.shape[:2])
        groups["sample_stats"]["free_energy"] = by_draw
    if not problem.target.layout.subsampled and (observed := problem.observed()):
        groups["observed_data"] = observed
    if log_likelihood:
        groups["log_likelihood"] = predict.pointwise_log_likelihood(fit)
    attrs = {
        "inference_library": "numpyro_vpsa",
        "inference_library_version": version("numpyro_vpsa"),
        "model_kind": "interacting" if problem.target.layout.interacting else "ordinary",
        "rng_key": key_words(fit.rng_key).tolist(),
        "failure": fit.failure or "",
    }
    if known:
        attrs |= {"free_energy": value, "free_energy_error": error}
        attrs |= {"log_evidence": -value} if fit.has_evidence else {}
    return build(groups, problem.target.layout.dims, attrs | fit.settings, coords, dims)


def build(
    groups: dict[str, dict[str, np.ndarray]],
    plates: tuple[tuple[str, tuple[str | None, ...]], ...],
    attrs: dict[str, Any],
    coords: dict[str, Any] | None = None,
    dims: dict[str, list[str]] | None = None,
) -> Any:
    """Build a container from arrays shaped ``(chains, draws, ...)``."""
    import arviz  # slow to import, and only needed here

    names = {
        site: [axis or f"{site}_dim_{i}" for i, axis in enumerate(axes)] for site, axes in plates
    }
    options = {"coords": coords, "dims": names | (dims or {})}
    if arviz.__version__.startswith("0."):
        data = arviz.from_dict(**groups, **options)
    else:
        data = arviz.from_dict(groups, **options)
    data.attrs.update(attrs)
    data["posterior"].attrs.update(attrs)
    return data
