"""The paper's claims for Algorithm 1: the error against T and against n, and the cost.

Both examples are linear here, so the law given a path is normal and its KL divergence from
the minimiser follows from its mean and variance.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_vpsa import simulate

SIGMA, START, PATHS = 2**0.5, 3.0, 24
Z = np.linspace(-1, 1, 16)
TARGETS = Z + 0.3 * np.cos(3 * Z)


class Example(NamedTuple):
    drift: Callable[..., Any]
    mean: float
    variance: float  # of the minimiser, and so its log-Sobolev constant


def _pair_drift(t: Any, x: Any, y: Any, xi: Any) -> Any:
    """V = x² / 2 and W = (x − y)² / 8, which is a weak interaction."""
    return -x - (x - y) / 4


def _network_drift(t: Any, x: Any, y: Any, row: Any) -> Any:
    """A neuron h(x, z) = x z under the squared loss with λ = 1, where ξ picks one row."""
    z = jnp.asarray(Z)[row]
    return -2 * (y * z - jnp.asarray(TARGETS)[row]) * z - x


EXAMPLES = {
    "pair energy": Example(_pair_drift, 0.0, 0.8),
    "network": Example(_network_drift, 2 * np.mean(Z * TARGETS) / (1 + 2 * np.mean(Z**2)), 1.0),
}


def _run(example: Example, seed: int, steps: int, count: int, step_size: float) -> np.ndarray:
    result = simulate(
        jax.random.key(seed),
        example.drift,
        lambda key: START + jax.random.normal(key),
        sigma=SIGMA,
        step_size=step_size,
        num_steps=steps,
        num_samples=count,
        xi=lambda key: jax.random.randint(key, (), 0, len(Z)),
    )
    return np.asarray(result.samples, float)


def _step_size(example: Example, steps: int) -> float:
    """Remarks 3 and 4: η = 8 C log(3 E₀ / ε) / (σ² T), here aiming at ε = T^(−1/2)."""
    excess = (START - example.mean) ** 2 / (2 * example.variance)
    return 8 * example.variance * np.log(3 * excess * steps**0.5) / (SIGMA**2 * steps)


def _divergence(example: Example, x: np.ndarray) -> float:
    ratio = x.var() / example.variance
    return (ratio - 1 - np.log(ratio) + (x.mean() - example.mean) ** 2 / example.variance) / 2


def _seconds(function: Callable[..., Any], *args: Any) -> float:
    function(*args)
    start = time.perf_counter()
    jax.block_until_ready(function(*args))
    return time.perf_counter() - start


@jax.jit
def _particle_system(x: jax.Array, steps: int) -> jax.Array:
    def step(k: jax.Array, x: jax.Array) -> jax.Array:
        drift = jax.vmap(lambda a: _bump_drift(0, a, x, None).mean())(x)
        return (
            x
            + 0.01 * drift
            + 0.1 * SIGMA * jax.random.normal(jax.random.fold_in(jax.random.key(0), k), x.shape)
        )

    return jax.lax.fori_loop(0, steps, step, x)


def _bump_drift(t: Any, x: Any, y: Any, xi: Any) -> Any:
    return -x + (x - y) * jnp.exp(-((x - y) ** 2) / 2)


def main() -> None:
    print("| example | T | n | mean KL |\n|---|---|---|---|")
    for name, example in EXAMPLES.items():
        for steps, count in [
            (100, 20_000),
            (400, 20_000),
            (1600, 20_000),
            (100, 2000),
            (100, 200_000),
        ]:
            draws = (
                _run(example, seed, steps, count, _step_size(example, steps))
                for seed in range(PATHS)
            )
            divergence = np.mean([_divergence(example, x) for x in draws])
            print(
                f"| {name} | {steps} | {count:,} | {divergence:.2g} |",
                flush=True,
            )
    print("\n| T | n | Algorithm 1, s | particle system, s |\n|---|---|---|---|")
    bump = Example(_bump_drift, 0, 0)
    for steps, count in [
        (500, 1000),
        (500, 4000),
        (500, 16_000),
        (500, 64_000),
        (4000, 100),
        (16_000, 100),
    ]:
        ours = _seconds(_run, bump, 0, steps, count, 0.01)
        theirs = (
            f"{_seconds(_particle_system, jnp.zeros(count), steps):.2g}" if count <= 4000 else ""
        )
        print(f"| {steps:,} | {count:,} | {ours:.2g} | {theirs} |", flush=True)


if __name__ == "__main__":
    main()
