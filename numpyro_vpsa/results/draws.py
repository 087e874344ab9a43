"""Replay draws from stored paths."""

from collections.abc import Sequence

import jax
import numpy as np

from ..core import parallel
from ..core.arguments import Purpose, generator
from ..core.arrays import Arrays, stack
from ..core.errors import ConvergenceError
from ..core.problem import Problem
from ..core.progress import Monitor
from ..core.solution import Cause, Finding, Path, Replayed
from ..core.target import Kind
from ..solvers import checks
from ..solvers.langevin import wall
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
        samples, _, failure = examined(problem, [paths[chain]], [draws])
        if failure and failure.cause is not Cause.SATURATED:  # that is for the whole fit to judge
            raise ConvergenceError(str(explain(failure)))
        return {name: rows[0] for name, rows in samples.items()}

    with Monitor() as monitor:
        for (chain, offset, count), values in zip(
            segments, parallel.in_waves(run, len(segments)), strict=True
        ):
            start = sum(counts[:chain]) + offset
            for name, rows in values.items():
                samples[name][start : start + count] = rows
    return samples


def examined(
    problem: Problem, paths: Sequence[Path], drawn: Sequence[Replayed]
) -> tuple[Arrays, Arrays, Finding | None]:
    """The constrained draws and their statistics by chain, and what a last look at them finds.

    A rare draw goes where no virtual particle went.
    """
    target, adjusted = problem.target, "accept_prob" in drawn[0].statistics
    outputs = [(Kind.VALUE, name) for name in problem.sample_sites]
    outputs += target.outputs(Kind.RESOLVED) + (() if adjusted else target.outputs(Kind.ENERGY))
    pairs = zip(drawn, paths, strict=True)
    values = [problem.evaluate(outputs, chain.positions, path.field) for chain, path in pairs]

    def of(kind: Kind) -> Arrays:
        own = [output for output in outputs if output[0] == kind]
        rows = (
            values[0][o][None] if len(values) == 1 else np.stack([v[o] for v in values])
            for o in own
        )
        return dict(zip((name for _, name in own), rows, strict=True))

    statistics, failure = stack([chain.statistics for chain in drawn]), None
    for name, resolved in of(Kind.RESOLVED).items():
        if adjusted and (share := 1 - float(resolved.mean())) > checks.SATURATED:
            failure = Finding(Cause.SATURATED, share, checks.SATURATED, name)
    failure = wall(of(Kind.ENERGY)) or failure
    if not all(np.isfinite(chain.positions).all() for chain in drawn):
        failure = Finding(Cause.OVERFLOW)
    return of(Kind.VALUE), statistics, failure
