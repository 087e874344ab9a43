"""Statistics of witnesses, and the verdicts drawn from them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .layout import Layout

MEMORY_LIMIT = 0.15
_TAIL_LIMIT = 32  # columns; among more, some rare event would always seem to be remembered


@dataclass(frozen=True)
class Report:
    """What one chain's checks found. A check that does not apply is NaN."""

    failure: str | None = None  # the cause and a remedy
    remark: str | None = None  # a check that did not hold, under a dynamics that only reports
    memory: float = np.nan  # largest correlation between a particle's start and its end
    divergence_rate: float = np.nan
    acceptance_rate: float = np.nan
    field_error: float = 0.0  # standard error that the witnesses leave in a mean, in sd
    stability: float = np.nan  # least eigenvalue of I + feedback; negative on a saddle
    witnesses: int = 0
    steps: int = 0  # of the budget
    history: dict[str, list[float]] = field(default_factory=dict)


class Mixing(NamedTuple):
    """How a batch of particles at the end of a path compares with its start."""

    memory: float
    memory_limit: float
    slowest: int  # the probe that remembers most
    drifting: int | None  # a probe whose mean has moved

    @property
    def forgotten(self) -> bool:
        return self.memory <= self.memory_limit


def path_tolerance(num_samples: int) -> float:
    """The error a path may have, in sd: a third of its draws' Monte Carlo error.

    ArviZ cannot see an error that all draws share. At this size its 95% intervals still
    cover 93.7% of the time.
    """
    return 1 / (3 * np.sqrt(max(num_samples, 250)))


def probes(*batches: np.ndarray) -> list[np.ndarray]:
    """Test functions, for each column: its robust z-score, the square of that, and its two tails.

    The last batch sets the scale. Far out the score grows as a logarithm, so a heavy tail or a
    small distant mode counts for much but a single particle does not dominate.
    """
    scores = [3 * np.arcsinh(z / 3) for z in _robust_scores(*batches)]
    if scores[0].shape[1] > _TAIL_LIMIT:
        return [np.hstack([z, z**2]) for z in scores]
    sample = np.sort(scores[-1][:: max(1, len(scores[-1]) // 512)], 0)
    low, high = sample[len(sample) // 16], sample[-len(sample) // 16]
    return [np.hstack([z, z**2, z < low, z > high]) for z in scores]


def heavy_tailed(points: np.ndarray) -> bool:
    """Whether some coordinate's tails are at least as heavy as a Student t(2)'s."""
    return bool(np.mean(np.abs(_robust_scores(points)[0]) > 6, 0).max() > 0.015)


def _robust_scores(*batches: np.ndarray) -> list[np.ndarray]:
    sample = batches[-1][:: max(1, len(batches[-1]) // 512)]
    low, middle, high = np.sort(sample, 0)[(len(sample) * np.array([0.16, 0.5, 0.84])).astype(int)]
    scale = np.where(high > low, (high - low) / 2, 1)
    return [((batch - middle) / scale).astype(np.float32, copy=False) for batch in batches]


def standardised(columns: np.ndarray) -> np.ndarray:
    """Columns with mean zero and unit variance; a constant one becomes zero."""
    centred = columns - columns.mean(0)
    return centred / np.maximum(np.sqrt(_mean_product(centred, centred)), 1e-6)


def compare(start: np.ndarray, end: np.ndarray, distinct: int) -> Mixing:
    """Test that particles have forgotten their start, and that their law has stopped moving.

    Rows are particles, of which ``distinct`` had different starts.
    """
    before, after = probes(start, end)
    extreme = _expected_maximum(before.shape[1])
    memories = np.abs(_mean_product(standardised(before), standardised(after)))
    memories[(start == end).all(0).tolist() * (len(memories) // start.shape[1])] = 1.0
    change = after - before
    drifts = np.abs(change.mean(0)) / (change.std(0) + 1e-6) * np.sqrt(distinct)
    return Mixing(
        memory=float(memories.max()),
        memory_limit=MEMORY_LIMIT + extreme / np.sqrt(len(end)),
        slowest=int(memories.argmax()),
        drifting=int(drifts.argmax()) if drifts.max() > extreme + 2 else None,
    )


def describe(probe: int, columns: int, layout: Layout) -> str:
    """Name the site behind a probe; columns after the coordinates mix several sites."""
    column = probe % columns
    if column >= layout.latents.size:
        return "the joint distribution"
    return f"site {layout.latents.owner(column)!r}"


def beyond_precision(positions: np.ndarray, gradients: np.ndarray, layout: Layout) -> str | None:
    """Test that rounding is finer than the target. If not, it can pass for a confining wall."""
    x, steepness = positions[:512], np.median(np.abs(gradients[:128]), 0)
    span = np.maximum(np.abs(x).mean(0), 30 * np.abs(x - x.mean(0)).mean(0))
    grain = span * steepness * np.finfo(x.dtype).eps
    if grain.max() < 0.4:
        return None
    name = layout.latents.owner(int(grain.argmax()))
    return (
        f"Site {name!r} spans more than {x.dtype} can resolve. "
        "The target may be improper: give every latent a proper prior. If it is proper, centre "
        "and rescale the data, or call numpyro.enable_x64()."
    )


def disagreement(clouds: list[np.ndarray], layout: Layout) -> str | None:
    """Test that independent chains found the same law, from a cloud of witnesses each."""
    if len(clouds) < 2:
        return None
    count = min(len(cloud) for cloud in clouds)
    pooled = np.concatenate([cloud[:: len(cloud) // count][:count] for cloud in clouds])
    values = probes(pooled)[0].reshape(len(clouds), count, -1)
    means = values.mean(1)
    # Resampling leaves duplicates, so a cloud is worth about half its size.
    error = np.sqrt(values.var(1).mean(0) / min(count / 2, 1024)) + 1e-6
    gaps = np.abs(means - means.mean(0)).max(0) / error
    # A small mode that one chain missed barely moves a mean, but lies far outside its range.
    ends = [(cloud.min(0), cloud.max(0)) for cloud in clouds]
    strays = np.max([(np.abs(pooled - (a + b) / 2) > b - a).sum(0) for a, b in ends], 0)
    if strays.max() > 8 * len(clouds):
        gaps = strays
    elif gaps.max() <= _expected_maximum(means.size) + 2.5:
        return None
    where = describe(int(gaps.argmax()), pooled.shape[1], layout)
    if layout.interacting:
        return (
            f"The chains settled in different phases, which differ in {where}: the free energy "
            "has several minima. Read each chain on its own with on_failure='warn' and "
            "get_samples(group_by_chain=True), or break the symmetry in the model."
        )
    return (
        f"The chains disagree about {where}, as when they find different modes. Identify the "
        "model (by an ordering constraint, say), or choose a mode with init_strategy."
    )


def _mean_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", a, b) / len(a)


def _expected_maximum(count: int) -> float:
    """About the largest of so many absolute standard normal variates."""
    return float(np.sqrt(2 * np.log(2 * count)))
