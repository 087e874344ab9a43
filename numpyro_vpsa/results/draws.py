"""Replay draws from stored paths."""

from collections.abc import Sequence

import jax
import numpy as np

from ..core import parallel
from ..core.arguments import Purpose, generator
from ..core.arrays import Arrays
from ..core.errors import ConvergenceError
from ..core.problem import Problem
from ..core.progress import Monitor
from ..core.solution import Cause, Finding, Path, Replayed
from ..core.target import Kind
from .messages import explain

_SEGMENT_BYTES = 2**25  # of one task's draws, which bounds the memory beyond the result
_SEGMENT_DRAWS = 1024, 2**19  # fewer waste their blocks; more leave threads idle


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


def resample(problem: Problem, paths: list[Path], words: np.ndarray, total: int) -> Arrays:
    """Replay ``total`` constrained draws, shared evenly among the paths."""
    program, chains = problem.target.program, len(paths)
    counts = [total // chains + (chain < total % chains) for chain in range(chains)]
    size = int(np.clip(_SEGMENT_BYTES // problem.bytes_per_draw, *_SEGMENT_DRAWS))
    segments = [
        (c, at, min(size, counts[c] - at))
        for c in range(chains)
        for at in range(0, counts[c], size)
    ]
    samples = {name: program.empty((Kind.VALUE, name), total) for name in problem.sample_sites}

    def run(number: int) -> Arrays:
        chain, offset, count = segments[number]
        rng = generator(words, Purpose.REPLAYS, chain, offset)
        draws = draw(problem, paths[chain], rng, count, monitor)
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


def spoilt(draws: Sequence[Replayed]) -> str | None:
    """A last guard, for the rare draw that goes where no virtual particle went."""
    finite = all(np.isfinite(chain.positions).all() for chain in draws)
    return None if finite else explain(Finding(Cause.OVERFLOW))
