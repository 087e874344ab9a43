"""Run independent chains side by side: a path each, then its draws."""

import dataclasses
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import cache
from itertools import islice
from typing import Any, TypeVar

import jax
import numpy as np
import psutil
from threadpoolctl import ThreadpoolController

from . import checks
from .arguments import generator
from .checks import Report
from .dynamics.base import Dynamics, Path, Replayed
from .problem import Problem
from .progress import Monitor

T = TypeVar("T")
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

        return map(list, zip(*side_by_side(make, range(chains)), strict=True))

    paths, reports = make_paths(problem, 0)
    failed = any(report.failure for report in reports)
    if not failed and not problem.energy.layout.interacting and verdict(problem, paths, reports):
        # Each chain is sound but they found different modes, so start all from all of them.
        found = np.concatenate([path.cloud for path in paths])
        paths, reports = make_paths(dataclasses.replace(problem, found=found), 1)
    monitor.phase("drawing")

    def draws(chain: int) -> Replayed:
        return draw(problem, paths[chain], generator(words, DRAWS, chain), count, monitor)

    return paths, reports, side_by_side(draws, range(chains))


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
    names = [name for name in program.outputs("value/") if name[6:] not in problem.population_sites]
    samples = {name[6:]: program.empty(name, total) for name in names}

    def run(chain: int) -> None:
        start, path = sum(counts[:chain]), paths[chain]
        blocks = path.replay(problem, generator(words, REPLAYS, chain), counts[chain], monitor.tick)
        while batch := list(islice(blocks, 32)):
            positions = np.concatenate([block.positions for block in batch])
            for name, rows in problem.samples(positions, path.field).items():
                samples[name][start : start + len(rows)] = rows
            start += len(positions)

    with Monitor() as monitor:
        side_by_side(run, range(chains))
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


def side_by_side(
    task: Callable[[int], T], chains: Iterable[int], devices: list[Any] | None = None
) -> list[T]:
    """Run a task per chain in threads, dealt over the devices.

    Compiled calls release the interpreter, so chains overlap. The calling thread only
    waits, which lets an interrupt through at once.
    """
    devices, x64 = devices or jax.local_devices(), jax.config.jax_enable_x64

    def run(chain: int) -> T:
        with jax.enable_x64(x64), jax.default_device(devices[chain % len(devices)]):
            return task(chain)

    pool = ThreadPoolExecutor(max(psutil.cpu_count() or 1, len(devices)))
    try:
        # The matrices are small, and BLAS threads would spin against the chains.
        with _blas().limit(limits=1, user_api="blas"):
            futures = [pool.submit(run, chain) for chain in chains]
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
            return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()
