"""Summaries of draws and checks, as numbers and as text."""

from collections.abc import Sequence

import numpy as np
from numpyro import diagnostics

from .checks import Report

Arrays = dict[str, np.ndarray]


def summarise(samples: Arrays, reports: list[Report], prob: float) -> dict[str, Arrays]:
    """Summarise sites shaped ``(chains, draws, ...)``."""
    require_probability(prob)
    chains, draws = next(iter(samples.values())).shape[:2]
    if draws < 4:
        raise ValueError(f"A summary needs at least 4 draws per chain, and this fit has {draws}.")
    samples = {name: values.astype(float) for name, values in samples.items() if values.size}
    with np.errstate(all="ignore"):
        summary = diagnostics.summary(samples, prob)
    shared = sum(report.field_error**2 for report in reports) / chains**2
    for name, columns in summary.items():
        independent = columns["std"] ** 2 / (chains * draws)
        if not np.isnan(shared):
            columns["mcse"] = np.sqrt(independent + shared * columns["std"] ** 2)
        else:
            # The paths' error was not measured, so only the gaps between chains can show it.
            between = samples[name].mean(1).var(0, ddof=1) / chains if chains > 1 else np.nan
            columns["mcse"] = np.sqrt(np.maximum(independent, between))
    return summary


def require_probability(prob: float) -> None:
    if not 0 < prob < 1:
        raise ValueError(f"prob must lie between 0 and 1, but is {prob}.")


def format_summary(summary: dict[str, Arrays]) -> str:
    """One row per coordinate."""
    rows = [
        [label(name, index), *(values[index] for values in columns.values())]
        for name, columns in summary.items()
        for index in np.ndindex(columns["mean"].shape)
    ]
    return format_table(["", *next(iter(summary.values()))], rows)


def format_checks(reports: list[Report], failure: str | None) -> str:
    """One row per chain, then the verdict."""
    names = ["memory", "divergence_rate", "field_error", "stability", "witnesses", "steps"]
    rows = [
        [chain, *(getattr(report, name) for name in names)] for chain, report in enumerate(reports)
    ]
    remarks = " ".join(dict.fromkeys(report.remark for report in reports if report.remark))
    return (
        f"{format_table(['chain', *names], rows)}\n\n{failure or remarks or 'All checks passed.'}"
    )


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Right-aligned columns."""
    cells = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in cells)


def label(name: str, index: tuple[int, ...]) -> str:
    """``name[0,1]``."""
    return f"{name}[{','.join(map(str, index))}]" if index else name


def _cell(value: object) -> str:
    if not isinstance(value, float | np.floating):
        return str(value)
    number = float(value)
    if np.isnan(number):
        return "-"
    return f"{number:.0f}" if 1e3 <= abs(number) < 1e7 else f"{number:#.4g}"
