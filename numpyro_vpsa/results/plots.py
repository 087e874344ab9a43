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


def marginals(samples: dict[str, dict[str, Any]], sites: list[str], max_panels: int) -> Any:
    """Overlaid histograms of the first coordinates, from each method's draws."""
    first = next(iter(samples.values()))
    indices = ((name, index) for name in sites for index in np.ndindex(first[name].shape[1:]))
    entries = list(islice(indices, max_panels))
    figure, axes = _grid(len(entries), _COLUMNS)
    for ax, (name, index) in zip(axes, entries, strict=True):
        draws = {method: np.asarray(values[name])[:, *index] for method, values in samples.items()}
        finite = {method: values[np.isfinite(values)] for method, values in draws.items()}
        ends = np.concatenate([np.quantile(v, _SHOWN) for v in finite.values() if v.size])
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
        ax.set_xlabel(summary.label(name, index), parse_math=False)
    axes[0].set_ylabel("density")
    axes[0].legend()
    return figure


def _grid(count: int, columns: int) -> tuple[Any, list[Any]]:
    from matplotlib import pyplot

    columns = min(columns, count)
    rows = -(-count // columns)
    figure = pyplot.figure(figsize=(_PANEL[0] * columns, _PANEL[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, 1 + i) for i in range(count)]
