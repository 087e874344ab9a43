"""VP-SVGD (Das and Nagaraj, 2023): the SVGD flow, with virtual particles as its witnesses."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from ..arguments import require_count, require_number
from ..checks import Report
from ..energy import Array, Energy, Field
from ..problem import Problem
from ..progress import Monitor
from ..stein_kernels import KERNELS, profile, require_kernel, stein_sums
from . import euler
from .adaptive import Adaptive, require_full_data
from .base import Replayed
from .chain import Chain
from .empirical import scores, scores_in_blocks
from .euler import Euler, Streams
from .langevin import audit, initial_law, replay_draws

# For exact draws the squared discrepancy averages one floor, and seldom exceeds five.
_DISCREPANCY_LIMIT = 8.0


@dataclass(frozen=True)
class Stein:
    """The deterministic flow ``ẋ = E[k(x, Y) b(Y) + ∇_Y k(x, Y)]``, with score ``b = −∇e / τ``.

    A stored path is a transport map from μ₀. It suits smooth targets of a few dimensions,
    and raises ``ConvergenceError`` if its kernel discrepancy shows that it has not converged.

    With ``step_size``, the flow runs as written from ``init`` or the init strategy. Without,
    a short warm-up fits a Gaussian: the flow runs in its whitened coordinates with falling
    steps, and starts from it unless ``init`` is given.

    Args:
        step_size: η.
        num_steps: T.
        num_witnesses: Virtual particles that testify at each step.
        init: As for ``Langevin``.
        save_at: As for ``Langevin``. It needs ``step_size``.
        kernel: ``"rbf"`` for ``exp(−r² / 2)`` or ``"imq"`` for ``(1 + r²)^(−1/2)``.
        bandwidth: The unit of the distance r. By default the root of the dimension.
    """

    step_size: float | None = None
    num_steps: int = 400
    num_witnesses: int = 32
    init: Callable[[jax.Array], dict[str, Any]] | None = None
    save_at: Sequence[float] | None = None
    kernel: str = "imq"
    bandwidth: float | None = None

    def __post_init__(self) -> None:
        require_count("num_steps", self.num_steps)
        require_count("num_witnesses", self.num_witnesses)
        require_kernel(self.kernel)
        if self.bandwidth is not None:
            require_number("bandwidth", self.bandwidth)
        if self.step_size is not None:
            euler.steps_at(
                self.save_at, require_number("step_size", self.step_size), self.num_steps
            )
        elif self.save_at is not None:
            raise ValueError("save_at needs a step_size, which sets the flow's clock.")

    def paths(
        self, problem: Problem, rng: np.random.Generator, num_samples: int, monitor: Monitor
    ) -> Iterator[tuple["SteinPath", Report]]:
        """Yield independent paths, which do not depend on ``num_samples``."""
        energy = problem.energy
        require_full_data(energy, "Stein")
        if self.num_witnesses == 1 and energy.layout.interacting:
            raise ValueError(
                "Stein needs num_witnesses > 1 here: the witnesses' scores need a field."
            )
        while True:
            path = self._blank(problem, rng, monitor)
            monitor.phase("recording the path")
            transition = euler.record_path(
                path.transition(),
                Partial(_testify, energy, path.frame),
                path.initial_law(problem),
                Streams.new(rng),
                witnesses=self.num_witnesses,
                block=256,
                tick=monitor.tick,
            )
            cloud, field, report = audit(
                problem, transition, path.initial_law(problem), rng, monitor
            )
            if not report.failure:
                report = _judge(problem, cloud, report)
            yield (
                path._replace(cloud=cloud, field=field, records=jax.device_get(transition.records)),
                report,
            )

    def _blank(self, problem: Problem, rng: np.random.Generator, monitor: Monitor) -> "SteinPath":
        size, dtype = problem.energy.dimension, problem.energy.dtype
        centre, root = np.zeros(size), np.eye(size)
        if self.step_size is None:
            chain = Chain(problem, rng, monitor, Adaptive().max_steps)
            chain.run(1)
            centre, root = _moments(chain.ensemble.cloud)
            step_sizes = np.interp(np.linspace(0, 1, self.num_steps), [0, 0.5, 1], [0.5, 0.5, 0.01])
        else:
            step_sizes = np.full(self.num_steps, float(self.step_size))
        bandwidth = np.sqrt(size) if self.bandwidth is None else self.bandwidth
        frame = Frame(
            *(np.asarray(a, dtype) for a in (centre, root, np.linalg.inv(root), bandwidth))
        )
        saved = euler.steps_at(self.save_at, self.step_size or 1.0, self.num_steps)
        gaussian = self.step_size is None and self.init is None
        empty = problem.energy.empty_field()
        return SteinPath(
            np.zeros(0), empty, None, frame, step_sizes, saved, KERNELS.index(self.kernel), gaussian
        )


class Frame(NamedTuple):
    """Whitened coordinates ``u = inverse (x − centre)``, and the bandwidth in them."""

    centre: Array
    root: Array
    inverse: Array
    bandwidth: Array


class SteinPath(NamedTuple):
    """Each step's witnesses and their scores, in the frame's coordinates."""

    cloud: np.ndarray
    field: Field
    records: Array  # (T, 2, d, witnesses)
    frame: Frame
    step_sizes: np.ndarray
    saved_steps: np.ndarray
    kernel: int  # an index into KERNELS
    gaussian_start: bool

    @property
    def saved_fields(self) -> list[Field]:
        return [self.field] * len(self.saved_steps)

    def transition(self) -> Euler:
        drift = Partial(_FLOWS[int(self.kernel)], self.frame)
        return Euler(
            drift, self.records, *euler.schedule(self.step_sizes, self.frame.centre.dtype), None
        )

    def initial_law(self, problem: Problem) -> Partial:
        return Partial(_draw_gaussian, self.frame) if self.gaussian_start else initial_law(problem)

    def replay(
        self, problem: Problem, rng: np.random.Generator, count: int, tick: Callable[[], None]
    ) -> Iterator[Replayed]:
        """Yield ``count`` draws, a block at a time."""
        init = self.initial_law(problem)
        return replay_draws(problem, self.transition(), init, self.saved_steps, rng, count, tick)


def _flow(kernel: str) -> Callable[..., jax.Array]:
    def velocity(frame: Frame, _: Array, x: Array, record: Array) -> jax.Array:
        gap = ((frame.inverse @ (x - frame.centre))[:, None] - record[0]) / frame.bandwidth
        value, slope, _ = profile(kernel, jnp.sum(gap**2, 0))
        return frame.root @ jnp.mean(value * record[1] - 2 * slope * gap / frame.bandwidth, 1)

    return velocity


_FLOWS = [_flow(kernel) for kernel in KERNELS]


def _testify(energy: Energy, frame: Frame, witnesses: Array, _: Array) -> jax.Array:
    return jnp.stack(
        [frame.inverse @ (witnesses - frame.centre).T, (scores(energy, witnesses) @ frame.root).T]
    )


def _draw_gaussian(frame: Frame, key: Array) -> jax.Array:
    return frame.centre + frame.root @ jax.random.normal(key, frame.centre.shape)


def _moments(cloud: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of a cloud, and a factor of its covariance."""
    covariance = np.atleast_2d(np.cov(cloud.T))
    ridge = np.diag(1e-9 * np.diag(covariance) + 1e-30)
    return cloud.mean(0, float), np.linalg.cholesky(covariance + ridge)


def _judge(problem: Problem, cloud: np.ndarray, report: Report) -> Report:
    """Compare the discrepancy of virtual particles with the floor that their number sets."""
    centre, root = _moments(cloud)
    width = np.sqrt(len(centre))
    b = scores_in_blocks(problem.energy, cloud, problem.block())
    whitened = np.linalg.solve(root, (cloud - centre).T).T / width
    total, floor = stein_sums(
        whitened.astype(cloud.dtype), (b @ root * width).astype(cloud.dtype), "imq"
    )
    if total <= _DISCREPANCY_LIMIT * floor:
        return replace(report, remark=None)
    failure = (
        f"The Stein flow has not converged: its squared discrepancy is {total / floor:.3g} times "
        "that of exact draws. Raise num_steps or num_witnesses, or use the default dynamics."
    )
    return replace(report, failure=failure)
