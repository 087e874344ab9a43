"""NumPyro's SVGD, run on a problem's energy."""

import time
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from ..core import replay
from ..core.empirical import empirical_field, field_of
from ..core.field import Field
from ..core.problem import Problem
from ..core.target import Target
from ..results import arviz
from ..solvers.adaptive import require_full_data

_STEPS_PER_CALL = 25  # so that Ctrl-C is seen promptly
_FIRST_RATE, _LAST_RATE = 0.3, 0.001  # of Adam: from a third of a prior sd to a fine finish


@dataclass(frozen=True, repr=False, eq=False)
class SVGDFit:
    """SVGD's particles, which read as one chain."""

    problem: Problem
    positions: np.ndarray
    samples: dict[str, np.ndarray]
    compile_seconds: float
    run_seconds: float

    def get_samples(self, group_by_chain: bool = False) -> dict[str, jax.Array]:
        """Constrained latent and deterministic sites, with a row per particle."""
        return jax.device_put(
            {name: v[None] if group_by_chain else v for name, v in self.samples.items()}
        )

    def to_arviz(self) -> Any:
        """Convert to the installed ArviZ's container."""
        posterior = {name: values[None] for name, values in self.samples.items()}
        return arviz.build(
            {"posterior": posterior},
            self.problem.target.layout.plates,
            {"inference_library": "numpyro"},
        )


def run_svgd(
    problem: Problem,
    rng: np.random.Generator,
    particles: int,
    steps: int,
    optimizer: Any = None,
    kernel: Any = None,
) -> SVGDFit:
    """Run SVGD from NumPyro's default start, uniform on (−2, 2) in unconstrained space.

    On the model itself SVGD would drop the Jacobians and fail on a simplex. So it is given
    one flat site, with the unconstrained energy as a factor.
    """
    from numpyro.contrib.einstein import SVGD, RBFKernel  # slow to import

    require_full_data(problem.target, "SVGD")

    def flat_model(target: Target, field: Field) -> None:
        x = numpyro.sample("x", dist.Normal().expand([target.dimension]).to_event(1).mask(False))
        value, gradient = target.value_and_grad(jax.lax.stop_gradient(x), field)
        # The loop over landmarks has no reverse derivative, so the gradient is handed over.
        numpyro.factor(
            "energy", -(value + gradient @ (x - jax.lax.stop_gradient(x))) / target.temperature
        )

    optimizer = optimizer or numpyro.optim.Adam(
        lambda step: _FIRST_RATE * (_LAST_RATE / _FIRST_RATE) ** (step / steps)
    )
    guide = {"init_loc_fn": numpyro.infer.init_to_uniform}
    svgd = SVGD(flat_model, optimizer, kernel or RBFKernel(), particles, guide)

    def advance(target: Target, state: Any, count: jax.Array) -> Any:
        def update(_: jax.Array, state: Any) -> Any:
            field = empirical_field(target, svgd.get_params(state)["x_auto_loc"])
            return svgd.update(state, target, field)[0]

        return jax.lax.fori_loop(0, count, update, state)

    started, target = time.perf_counter(), problem.target
    state = svgd.init(
        jnp.asarray(replay.new_stream(rng)), target, jax.device_put(target.empty_field())
    )
    compiled = jax.jit(advance).lower(target, state, 0).compile()
    ready = time.perf_counter()
    for begin in range(0, steps, _STEPS_PER_CALL):
        state = jax.block_until_ready(compiled(target, state, min(_STEPS_PER_CALL, steps - begin)))
    positions, finished = np.asarray(svgd.get_params(state)["x_auto_loc"]), time.perf_counter()
    samples = problem.samples(positions, field_of(target, positions))
    return SVGDFit(problem, positions, samples, ready - started, finished - ready)
