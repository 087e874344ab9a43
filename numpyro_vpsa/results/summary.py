"""Summaries of draws and checks, as numbers and as text."""

from collections.abc import Sequence

import numpy as np
from numpyro import diagnostics

from ..core.arrays import Arrays
from ..core.layout import Population
from ..core.solution import Report
from .record import Record

_LEAST_DRAWS = 4  # that NumPyro can split into halves for R-hat
_OVERFIT = 0.25  # degrees of freedom for each unit
_PLAIN_NUMBERS = 1e3, 1e7  # the range that prints whole, and shorter than with an exponent


def summarise(
    samples: Arrays, reports: list[Report], prob: float, population: Population | None
) -> dict[str, Arrays]:
    """Summarise sites shaped ``(chains, draws, ...)``."""
    require_probability(prob)
    chains, draws = next(iter(samples.values())).shape[:2]
    if draws < _LEAST_DRAWS:
        raise ValueError(
            f"A summary needs at least {_LEAST_DRAWS} draws per chain, and this fit has {draws}."
        )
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
        if population:
            columns["sampling_error"] = columns["std"] / np.sqrt(population.size)
    return summary


def require_probability(prob: float) -> None:
    if not 0 < prob < 1:
        raise ValueError(f"prob must lie between 0 and 1, but is {prob}.")


def format_sites(fit: Record, summary: dict[str, Arrays]) -> str:
    """The table of the draws, and of the shared values if any were learnt."""
    population, errors = fit.problem.target.layout.population, fit.shared_errors()
    parts = [format_summary(summary)]
    if population:
        parts = [
            f"The population of {population.size} units in plate {population.plate!r}, "
            f"at learning rate {fit.problem.target.learning_rate:.3g}. "
            "These sites vary between units:",
            *parts,
            "std and the interval describe how units differ. mcse is only the error of computing\n"
            "the mean. Its error from having just these units is at least sampling_error,\n"
            "and fit.bootstrap measures it.",
        ]
    if values := fit.shared_values():
        shared = {n: {"estimate": v, "standard_error": errors[n]} for n, v in values.items()}
        parts += [f"Shared by all {'units' if population else 'draws'}:", format_summary(shared)]
        parts += _overfitting(fit.checks[0], population.size) if population else []
    return "\n\n".join(parts)


def _overfitting(report: Report, units: int) -> list[str]:
    """A population that follows single units biases the shared values, as fixed effects do."""
    freedom = report.history.get("freedom", [0])[-1]
    text = (
        f"The population takes {freedom:.0f} degrees of freedom from {units} units, so it fits "
        "some of their noise.\nA shared noise scale then comes out too small, which its standard "
        "error does not show.\nTo estimate one, lower the learning rate, or pass 'loo' for it."
    )
    return [text] * (freedom > _OVERFIT * units)


def format_summary(summary: dict[str, Arrays]) -> str:
    """One row per coordinate."""
    rows = [
        [label(name, index), *(values[index] for values in columns.values())]
        for name, columns in summary.items()
        for index in np.ndindex(next(iter(columns.values())).shape)
    ]
    return format_table(["", *next(iter(summary.values()))], rows)


def format_checks(fit: Record) -> str:
    """One row per chain, then the free energy and the verdict."""
    names = [
        "free_energy",
        "memory",
        "divergence_rate",
        "field_error",
        "stability",
        "witnesses",
        "steps",
    ]
    rows = [[i, *(getattr(report, name) for name in names)] for i, report in enumerate(fit.checks)]
    remarks = " ".join(dict.fromkeys(report.remark for report in fit.checks if report.remark))
    parts = [format_table(["chain", *names], rows), _free_energy(fit)]
    return "\n\n".join(filter(None, [*parts, fit.failure or remarks or "All checks passed."]))


def _free_energy(fit: Record) -> str:
    value, error = fit.pooled_free_energy()
    if np.isnan(value):
        return ""
    # Two digits of the error, but none that single precision could not have computed.
    digits = int(np.clip(1 - np.floor(np.log10(max(error, 1e-6 * abs(value), 1e-12))), 0, 8))
    text = f"Free energy {value:.{digits}f} ± {error:.{digits}f}"
    if fit.has_evidence:
        text += f" (log evidence {-value:.{digits}f})"
    others = ", ".join(f"{float(other.free_energy):.{digits}f}" for other in fit.others)
    return f"{text}. Other phases have {others}." if others else f"{text}."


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
    return (
        f"{number:.0f}"
        if _PLAIN_NUMBERS[0] <= abs(number) < _PLAIN_NUMBERS[1]
        else f"{number:#.4g}"
    )
