"""Run independent chains side by side: a path each, then its draws."""

import dataclasses
from typing import Any

import jax
import numpy as np

from . import checks, parallel
from .arguments import generator
from .checks import Report
from .dynamics.base import Dynamics, Path, Replayed
from .errors import ConvergenceError
from .problem import Problem
from .progress import Monitor

_SEGMENT_BYTES = 2**25
PATH, DRAWS, REPLAYS, PREDICTIONS, COMPARISON = range(5)  # each purpose has its own generators


def run_chains(
    problem: Problem,
    dynamics: Dynamics,
    words: np.ndarray,
    chains: int,
    count: int,
    monitor: Monitor,
) -> tuple[list[Path], list[Report], list[Replayed]]:
    """Make ``chains`` paths, with ``count`` draws from each."""

    def make_paths(problem: Problem, attempt: int) -> Any:
        def make(chain: int) -> tuple[Path, Report]:
            return next(
                dynamics.paths(problem, generator(words, PATH, chain, attempt), count, monitor)
            )

        return map(
            list,
            zip(*parallel.everywhere(make, range(chains), parallel.chain_devices()), strict=True),
        )

    paths, reports = make_paths(problem, 0)
    failed = any(report.failure for report in reports)
    if not failed and not problem.energy.layout.interacting and verdict(problem, paths, reports):
        # Each chain is sound but they found different modes, so start all from all of them.
        found = np.concatenate([path.cloud for path in paths])
        paths, reports = make_paths(dataclasses.replace(problem, found=found), 1)
    monitor.phase("drawing")

    def draws(chain: int) -> Replayed:
        return draw(problem, paths[chain], generator(words, DRAWS, chain), count, monitor)

    return paths, reports, parallel.everywhere(draws, range(chains), parallel.chain_devices())


def draw(
    problem: Problem, path: Path, rng: np.random.Generator, count: int, monitor: Monitor
) -> Replayed:
    """Replay ``count`` draws into arrays that are allocated once."""
    result, start = None, 0
    for block in path.replay(problem, rng, count, monitor.tick):
        result = result or jax.tree.map(lambda a: np.empty((count, *a.shape[1:]), a.dtype), block)
        for whole, part in zip(jax.tree.leaves(result), jax.tree.leaves(block), strict=True):
            whole[start : start + len(part)] = part
        start += len(block.positions)
        monitor.count(len(block.positions))
    assert result is not None
    return result


def resample(
    problem: Problem, paths: list[Path], words: np.ndarray, total: int
) -> dict[str, np.ndarray]:
    """Replay ``total`` constrained draws, shared evenly among the paths."""
    program, chains = problem.energy.program, len(paths)
    counts = [total // chains + (chain < total % chains) for chain in range(chains)]
    size = int(np.clip(_SEGMENT_BYTES // problem.bytes_per_draw, 1024, 2**19))
    segments = [
        (c, at, min(size, counts[c] - at))
        for c in range(chains)
        for at in range(0, counts[c], size)
    ]
    names = [name.removeprefix("value/") for name in program.outputs("value/")]
    samples = {
        n: program.empty(f"value/{n}", total) for n in names if n not in problem.population_sites
    }

    def run(number: int) -> dict[str, np.ndarray]:
        chain, offset, count = segments[number]
        draws = draw(
            problem, paths[chain], generator(words, REPLAYS, chain, offset), count, monitor
        )
        if failure := spoilt([draws]):
            raise ConvergenceError(failure)
        return problem.samples(draws.positions, paths[chain].field)

    with Monitor() as monitor:
        for (chain, offset, count), values in zip(
            segments, parallel.in_waves(run, len(segments)), strict=True
        ):
            start = sum(counts[:chain]) + offset
            for name, rows in values.items():
                samples[name][start : start + count] = rows
    return samples


def spoilt(draws: list[Replayed]) -> str | None:
    """A last guard, for the rare draw that goes where no witness went."""
    if all(np.isfinite(chain.positions).all() for chain in draws):
        return None
    return "Some draws became NaN or infinite. Lower step_size, or use the default dynamics."


def verdict(problem: Problem, paths: list[Path], reports: list[Report]) -> str | None:
    """Why the chains cannot be trusted, if they cannot."""
    failed = [chain for chain, report in enumerate(reports) if report.failure]
    if failed:
        return (
            f"{len(failed)} of {len(reports)} chains did not converge. {reports[failed[0]].failure}"
        )
    if any(np.isnan(report.field_error) for report in reports):
        return None  # with no measure of the paths' own error, their gaps prove nothing
    return checks.disagreement([path.cloud for path in paths], problem.energy.layout)
