"""The ArviZ adapter, for its 0.x and 1.x lines."""

from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np

from . import prediction
from .arguments import key_words

if TYPE_CHECKING:
    from .fit import Fit


def convert(
    fit: "Fit",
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
    if not problem.energy.layout.subsampled and (observed := problem.observed()):
        groups["observed_data"] = observed
    if log_likelihood:
        groups["log_likelihood"] = prediction.pointwise_log_likelihood(fit)
    attrs = {
        "inference_library": "numpyro_vpsa",
        "inference_library_version": version("numpyro_vpsa"),
        "model_kind": "interacting" if fit.interacting else "ordinary",
        "rng_key": key_words(fit.rng_key).tolist(),
        "failure": fit.failure or "",
    }
    return build(groups, problem.energy.layout.dims, attrs | fit.settings, coords, dims)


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
