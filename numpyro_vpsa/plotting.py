"""Figures. Matplotlib is imported when one is asked for."""

from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from . import checks, tables

if TYPE_CHECKING:
    from .compare import Comparison
    from .fit import Fit


def diagnostics(fit: "Fit") -> Any:
    """One panel per recorded quantity, and one line per chain."""
    from matplotlib import pyplot

    panels = [("step", "memory", "Memory of the start", "largest correlation", "linear")]
    if "strength" in fit.checks[0].history:
        panels = [
            ("field step", "strength", "Warm-up", "share of the interaction", "log"),
            (
                "field step",
                "field change",
                "Field settling",
                "change per update (sd of log density)",
                "log",
            ),
            *panels,
        ]
    figure, axes = pyplot.subplots(
        1, len(panels), figsize=(4 * len(panels), 3.2), squeeze=False, layout="constrained"
    )
    for ax, (steps, name, title, unit, scale) in zip(axes[0], panels, strict=True):
        for chain, report in enumerate(fit.checks):
            x, y = (
                report.history.get(steps, [report.steps]),
                report.history.get(name, [report.memory]),
            )
            ax.plot(x, y, marker=".", linewidth=1, label=f"chain {chain}")
        ax.set(title=title, xlabel="step", ylabel=unit, yscale=scale)
    ax.axhline(checks.MEMORY_LIMIT, color="grey", linestyle="--", label="limit, before noise")
    ax.set_ylim(bottom=0)
    ax.legend(fontsize="small")
    return figure


def marginals(comparison: "Comparison", max_panels: int) -> Any:
    """Overlaid histograms of the first coordinates."""
    from matplotlib import pyplot

    sites = comparison.moments["vpsa"]
    entries = list(
        islice(((n, i) for n in sites for i in np.ndindex(sites[n]["mean"].shape)), max_panels)
    )
    columns = min(4, len(entries))
    rows = -(-len(entries) // columns)
    figure, axes = pyplot.subplots(
        rows, columns, figsize=(3.4 * columns, 2.8 * rows), squeeze=False, layout="constrained"
    )
    samples = {method: fit.get_samples() for method, fit in comparison.fits.items()}
    for ax, (name, index) in zip(axes.flat, entries, strict=False):
        draws = {method: np.asarray(values[name])[:, *index] for method, values in samples.items()}
        finite = {method: values[np.isfinite(values)] for method, values in draws.items()}
        ends = np.concatenate([np.quantile(v, [0.002, 0.998]) for v in finite.values() if v.size])
        for method, values in finite.items():
            if values.size:
                bins = int(np.clip(1.5 * np.sqrt(values.size), 10, 50))
                ax.hist(
                    values,
                    bins,
                    range=(ends.min(), ends.max()),
                    density=True,
                    alpha=0.5,
                    label=method.upper(),
                )
        ax.set_xlabel(tables.label(name, index), parse_math=False)
    for ax in axes.flat[len(entries) :]:
        ax.set_visible(False)
    axes[0, 0].set_ylabel("density")
    axes[0, 0].legend()
    return figure
