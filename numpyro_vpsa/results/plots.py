"""Figures. Matplotlib is imported when one is asked for."""

from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..solvers import checks
from . import summary
from .record import Record

_PANEL = 3.6, 3.0  # inches
_COLUMNS = 4  # of panels
_SHOWN = 0.002, 0.998  # the quantiles that a histogram spans, so that outliers do not squash it
_BULK = 0.02, 0.98  # likewise, where a base law may be far wider than the population


class _Panel(NamedTuple):
    """The series of a report's history on each axis, and how to show them."""

    x: str
    y: str
    title: str
    unit: str
    scale: str = "linear"


_PATH = [
    _Panel("field step", "strength", "Tempering path", "strength", "log"),
    _Panel("field step", "log Z", "Normaliser", "log Z"),
    _Panel("field step", "effective size", "Cloud", "effective particles", "log"),
    _Panel(
        "field step",
        "field change",
        "Field settling",
        "change per stage (sd of log density)",
        "log",
    ),
]
_MEMORY = _Panel("step", "memory", "Memory of the start", "largest correlation")


def diagnostics(fit: Record) -> Any:
    """One panel per recorded quantity, and one line per chain."""
    panels = [panel for panel in _PATH if panel.y in fit.checks[0].history] + [_MEMORY]
    figure, axes = _grid(len(panels), 3)
    for ax, panel in zip(axes, panels, strict=True):
        for chain, report in enumerate(fit.checks):
            x = report.history.get(panel.x, [report.steps])
            y = report.history.get(panel.y, [report.memory if panel is _MEMORY else np.nan])
            ax.plot(x, y, marker=".", linewidth=1, label=f"chain {chain}")
        ax.set(title=panel.title, xlabel="step", ylabel=panel.unit, yscale=panel.scale)
    ax.axhline(checks.MEMORY, color="grey", linestyle="--", label="forgotten, but for noise")
    ax.set_ylim(bottom=0)
    ax.legend(fontsize="small")
    return figure


def history(curves: dict[str, np.ndarray], max_panels: int) -> Any:
    """A panel for each entry of each curve. Those with the fewest entries come first."""
    order, chains = curves["time"][0].argsort(), len(curves["time"])
    names = sorted(curves.keys() - {"time"}, key=lambda name: (curves[name].size, name))
    indices = ((name, index) for name in names for index in np.ndindex(curves[name].shape[2:]))
    entries, times = list(islice(indices, max_panels)), curves["time"][0, order]
    figure, axes = _grid(len(entries), _COLUMNS)
    for ax, (name, index) in zip(axes, entries, strict=True):
        rows = curves[name][:, :, *index][:, order]
        ax.plot(times, mean := rows.mean(0))
        if chains > 1:
            band = 2 * rows.std(0, ddof=1) / np.sqrt(chains)
            ax.fill_between(times, mean - band, mean + band, alpha=0.3)
        ax.set_xlabel("time")
        ax.set_ylabel(summary.label(name, index), parse_math=False)
    return figure


def marginals(samples: dict[str, dict[str, Any]], sites: list[str], max_panels: int) -> Any:
    """Overlaid histograms of the first coordinates, from each method's draws."""
    labelled = {method.upper(): values for method, values in samples.items()}
    figure, panels = _histograms(labelled, sites, max_panels, _SHOWN)
    panels[0][0].legend()
    return figure


def population(
    draws: dict[str, Any], base: dict[str, Any], estimates: dict[str, Any], max_panels: int
) -> Any:
    """The fitted law of each coordinate over its base law, with a tick for each unit."""
    sites = [name for name in draws if name in estimates]
    figure, panels = _histograms({"base law": base, "population": draws}, sites, max_panels, _BULK)
    for ax, name, index in panels:
        ticks = estimates[name][:, *index]
        ax.plot(
            ticks, 0 * ticks, "k|", markersize=12, clip_on=False, label="units' posterior means"
        )
    panels[0][0].legend(fontsize="small")
    return figure


def _histograms(
    samples: dict[str, dict[str, Any]], sites: list[str], max_panels: int, span: tuple[float, float]
) -> tuple[Any, list[tuple[Any, str, tuple[int, ...]]]]:
    first = next(iter(samples.values()))
    indices = ((name, index) for name in sites for index in np.ndindex(first[name].shape[1:]))
    entries = list(islice(indices, max_panels))
    figure, axes = _grid(len(entries), _COLUMNS)
    for ax, (name, index) in zip(axes, entries, strict=True):
        draws = {label: np.asarray(values[name])[:, *index] for label, values in samples.items()}
        finite = {label: v[np.isfinite(v)] for label, v in draws.items() if np.isfinite(v).any()}
        ends = np.concatenate([np.quantile(values, span) for values in finite.values()])
        for label, values in finite.items():
            bins = int(np.clip(1.5 * np.sqrt(values.size), 10, 50))
            ax.hist(
                values, bins, range=(ends.min(), ends.max()), density=True, alpha=0.5, label=label
            )
        ax.set_xlabel(summary.label(name, index), parse_math=False)
    axes[0].set_ylabel("density")
    return figure, [(ax, *entry) for ax, entry in zip(axes, entries, strict=True)]


def _grid(count: int, columns: int) -> tuple[Any, list[Any]]:
    from matplotlib import pyplot

    columns = min(columns, count)
    rows = -(-count // columns)
    figure = pyplot.figure(figsize=(_PANEL[0] * columns, _PANEL[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, 1 + i) for i in range(count)]
