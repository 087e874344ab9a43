"""VP-SVGD, the discrepancy, and the comparison with NumPyro's SVGD."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, draws, grid_cdf, normal, run, spring
from scipy import stats

from numpyro_vpsa import (
    ConvergenceError,
    ConvergenceWarning,
    Stein,
    compare_svgd,
    kernel_gradient_discrepancy,
)

SCALES = np.logspace(-2, 2, 5)
COVARIANCE = SCALES[:, None] * (0.2 * np.eye(5) + 0.8) * SCALES


def gamma():
    numpyro.sample("x", dist.Gamma(3.0, 1.0))


@pytest.mark.parametrize(
    ("model", "kernel", "mean", "sd"),
    [
        (
            lambda: numpyro.sample("x", dist.MultivariateNormal(np.full(5, 7.0), COVARIANCE)),
            "rbf",
            7,
            SCALES,
        ),
        (lambda: numpyro.sample("x", dist.Gamma(3.0, 1.0).expand([5])), "imq", 3, 3**0.5),
        (
            lambda: numpyro.sample("x", dist.Gumbel().expand([2])),
            "rbf",
            np.euler_gamma,
            np.pi / 6**0.5,
        ),
        (spring, "imq", 0, 0.5**0.5),
    ],
)
def test_defaults_reach_smooth_targets(model, kernel, mean, sd):
    x = draws(run(model, dynamics=Stein(kernel=kernel)))
    assert np.abs((x.mean(0) - mean) / sd).max() < 0.1
    assert np.abs(x.std(0) / sd - 1).max() < 0.1


def test_an_unconverged_flow_raises():
    with pytest.raises(ConvergenceError, match="discrepancy"):
        run(gamma, dynamics=Stein(0.01, 10, init=lambda key: {"x": 9 + jax.random.uniform(key)}))


def test_particles_and_virtual_particles_approach_the_pde():
    """∂ρ/∂t = ∇·(ρ (K ∗ (∇ρ + ρ ∇V))), with K(x) = exp(−x²/4) / √(4π) and V = x²/2."""
    height, times = (4 * np.pi) ** -0.5, [2.0, 6.0]

    def velocity(x, y, mass):
        gap = x[:, None] - y
        return height * np.exp(-(gap**2) / 4) * (gap / 2 - y) @ mass

    faces = np.linspace(-6, 7, 651)
    grid, dx, dt = (faces[1:] + faces[:-1]) / 2, faces[1] - faces[0], 0.01
    operator, mass, solutions = (
        velocity(faces[1:-1], grid, np.eye(650)),
        np.diff(stats.norm.cdf(faces, 2, 0.6)),
        [],
    )

    def change(mass):
        return -np.diff(np.pad(operator @ mass * (mass[1:] + mass[:-1]) / 2, 1)) / dx

    for step in range(1, 601):
        mass = mass + dt * change(mass + dt / 2 * change(mass))
        if step in (200, 600):
            solutions.append(grid_cdf(grid, mass))

    def distance(snapshots):
        return max(
            stats.kstest(np.ravel(x), cdf).statistic
            for x, cdf in zip(snapshots, solutions, strict=True)
        )

    def particle_system(count):
        x, kept = stats.norm.ppf((np.arange(count) + 0.5) / count, 2, 0.6), []
        for step in range(1, 301):
            x = x + 0.02 * velocity(x, x, np.full(count, 1 / count))
            kept += [x] * (step in (100, 300))
        return distance(kept)

    def virtual(steps, witnesses):
        # Our kernel has height 1, which runs the same flow on a faster clock.
        dynamics = Stein(
            6 * height / steps,
            steps,
            witnesses,
            lambda key: {"x": 2 + 0.6 * jax.random.normal(key, (1,))},
            [height * t for t in times],
            "rbf",
            2**0.5,
        )
        with pytest.warns(ConvergenceWarning, match="has not converged"):
            fit = run(
                lambda: normal(1),
                num_chains=1,
                num_samples=40000,
                dynamics=dynamics,
                on_failure="warn",
            )
        return distance(fit.get_snapshots()["x"])

    assert (
        stats.kstest(stats.norm.ppf(np.arange(1, 1000) / 1000, 2, 0.6), solutions[0]).statistic
        > 0.4
    )
    assert particle_system(400) < 0.01 < particle_system(10)
    assert virtual(240, 64) < 0.02 < virtual(6, 1)


@pytest.mark.parametrize("kernel", ["imq", "rbf"])
def test_kgd_is_the_stein_discrepancy_of_an_ordinary_model(kernel):
    x = np.random.default_rng(0).gamma(2.0, 1.5, (600, 2))

    def k(u, v):
        square = jnp.sum((u - v) ** 2) / 0.7**2
        return (1 + square) ** -0.5 if kernel == "imq" else jnp.exp(-square / 2)

    def stein_kernel(u, v):
        a, b = 3 - jnp.exp(u), 3 - jnp.exp(v)  # the score of log x
        mixed = jnp.trace(jax.jacfwd(jax.grad(k, 0), 1)(u, v))
        return k(u, v) * a @ b + a @ jax.grad(k, 1)(u, v) + b @ jax.grad(k, 0)(u, v) + mixed

    expected = (
        jax.jit(jax.vmap(jax.vmap(stein_kernel, (None, 0)), (0, None)))(np.log(x), np.log(x)).mean()
        ** 0.5
    )
    found = kernel_gradient_discrepancy(
        lambda: numpyro.sample("x", dist.Gamma(3.0, 1.0).expand([2])),
        {"x": x},
        kernel=kernel,
        bandwidth=0.7,
    )
    assert found == pytest.approx(float(expected), rel=1e-3)


def test_kgd_tells_exact_draws_from_shifted_and_shrunken_ones():
    x = np.random.default_rng(0).normal(0, 0.5**0.5, 5000)
    exact, shifted, shrunken = (
        kernel_gradient_discrepancy(spring, {"x": v}) for v in (x, x + 0.3, 0.7 * x)
    )
    assert min(shifted, shrunken) > 4 * exact


def test_kgd_names_bad_samples():
    for samples in ({}, {"x": -np.ones(5)}, {"x": np.ones((5, 2))}):
        with pytest.raises(ValueError, match="'x'"):
            kernel_gradient_discrepancy(gamma, samples)


def test_svgd_keeps_the_jacobian_and_takes_a_simplex():
    def model():
        gamma()
        numpyro.sample("$p", dist.Dirichlet(np.array([2.0, 3.0, 5.0])))

    result = compare_svgd(model, KEY, reference={"x": {"mean": 3.0, "sd": 3**0.5}})
    svgd = result.fits["svgd"]
    assert float(svgd.get_samples()["x"].mean()) == pytest.approx(3, abs=0.1)
    np.testing.assert_allclose(svgd.get_samples()["$p"].mean(0), [0.2, 0.3, 0.5], atol=0.02)
    assert len(az.summary(svgd.to_arviz(), kind="stats")) == 4
    assert result.metrics["vpsa"]["mean_error"] < 0.07
    assert all(
        word in str(result) for word in ("$p[2]", "svgd sd", "kgd", "compile_seconds", "sd_error")
    )
    figure = result.plot()
    figure.canvas.draw()
    assert [ax.get_xlabel() for ax in figure.axes] == ["x", "$p[0]", "$p[1]", "$p[2]"]


def test_svgd_feels_its_own_field():
    svgd = compare_svgd(spring, KEY, (3.0, 1.0), num_steps=1000).moments["svgd"]["x"]
    np.testing.assert_allclose([svgd["mean"], svgd["sd"]], [1, 0.5], atol=0.03)
