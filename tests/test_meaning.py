"""A model means what it means to NumPyro, on data as people pass them."""

from concurrent.futures import ThreadPoolExecutor

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from helpers import (
    KEY,
    Y,
    Z,
    assert_distribution,
    assert_moments,
    draws,
    grid_cdf,
    line,
    line_posterior,
    normal,
    run,
)
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from scipy import special

from numpyro_vpsa import VPSA, ConvergenceError, Langevin, Stein, mean_field, predictively_oriented


def checked(model, *args):
    return VPSA(model).prepare(args, {}).checked()


def test_handlers_around_a_run_apply_and_stay_with_the_fit():
    with handlers.seed(rng_seed=1), handlers.trace() as seen, handlers.condition(data={"y": Y}):
        fit = run(line, Z)
    assert not seen
    assert_moments(draws(fit), *line_posterior(Z, Y))
    np.testing.assert_allclose(fit.predict(KEY, Z)["y"][0], Y, 1e-6)


def test_handlers_around_a_run_reach_inside_a_transform_and_stop_at_a_block():
    with handlers.condition(data={"y": Y}):
        assert checked(predictively_oriented(line), Z).target.layout.means.size == len(Y)
        with handlers.block():
            assert checked(line, Z).target.layout.latents.names == ["x", "y"]
    with handlers.substitute(data={"x": 1.0}):
        assert checked(line, Z).target.layout.latents.names == ["y"]


def mixture(y, plated=True):
    x = sample("x", dist.Beta(1, 1))
    deterministic("odds", x / (1 - x))
    with plate("rows", len(y)) if plated else handlers.scale(scale=1.0):
        sample("y", dist.Normal(20.0 * sample("on", dist.Bernoulli(x))), obs=y)


def test_enumeration():
    y = np.array([0.0, 20.0, 20.0])
    fit = run(mixture, y)
    assert_moments(draws(fit), 0.6, 0.2)
    np.testing.assert_allclose(draws(fit, "odds"), draws(fit) / (1 - draws(fit)), 1e-3)
    with pytest.raises(ValueError, match="'y' has no plate"):
        checked(mixture, y, False)


def test_a_plate_is_known_by_its_scoped_name():
    def part(inside):
        with plate("units", 2):
            return mean_field("m", jnp.ones(2)) if inside else sample("x", dist.Normal())

    def model(scope):
        handlers.scope(part, "a")(False)
        handlers.scope(part, scope)(True)

    assert checked(model, "b").target.layout.means.names == ["b/m"]
    with pytest.raises(ValueError, match="plate 'a/units'"):
        checked(handlers.scope(in_units, "a"))


def in_units():
    with plate("units", 2):
        mean_field("m", sample("x", dist.Normal()))


def test_imputed_positive_values_under_two_plates():
    def model():
        with plate("rows", 2, dim=-2), plate("columns", 2, dim=-1):
            x = dist.LogNormal(1.0, 0.5)
            sample("y", x, obs=jnp.ones((2, 2)), obs_mask=jnp.array([True, False]))

    assert_moments(np.log(draws(run(model), "y")[..., 1]), 1, 0.5)


def test_an_adaptive_solver_that_gives_up_on_wild_proposals():
    def model():
        term, control = diffrax.ODETerm(lambda t, y, k: -k * y), diffrax.PIDController(1e-4, 1e-5)
        solution = diffrax.diffeqsolve(
            term,
            diffrax.Bosh3(),
            0,
            1,
            0.1,
            1.0,
            normal(1, 0.5)[0],
            stepsize_controller=control,
            max_steps=64,
        )
        sample("y", dist.Normal(solution.ys[0], 0.2), obs=0.5)

    grid = np.linspace(-2, 3, 2000)
    law = special.softmax(-2 * grid**2 - (np.exp(-grid) - 0.5) ** 2 / 0.08)
    assert_distribution(draws(run(model, num_chains=1)), grid_cdf(grid, law))


def test_a_backward_rule_inside_a_loss():
    gap = jax.custom_vjp(lambda m: m - 3)
    gap.defvjp(lambda m: (gap(m), None), lambda _, g: (g,))
    fit = run(lambda: factor("fit", -jnp.sum(gap(mean_field("m", normal(1))) ** 2)))
    assert_moments(draws(fit), 2, 1)


@pytest.mark.parametrize("dynamics", [Langevin(0.05, 50), Stein(0.1, 5)], ids=["Langevin", "Stein"])
def test_a_wall_is_named(dynamics):
    with pytest.raises(ConvergenceError, match="site 'wall' has zero density"):
        run(lambda: factor("wall", jnp.where(normal(1) < 1, 0, -jnp.inf)), dynamics=dynamics)


def test_langevin_diffuses_across_the_end_of_the_circle():
    dynamics = Langevin(0.01, 50, init=lambda key: {"x": -3.0})
    x = draws(run(lambda: sample("x", dist.VonMises(0.0, 1e-6)), dynamics=dynamics))
    assert np.abs(x).max() <= np.pi + 1e-6
    assert_moments(np.angle(np.exp(1j * (x + 3))), 0, 0.995)


def test_stein_says_when_its_law_is_wrong():
    with pytest.raises(ConvergenceError, match="not reached the target in site 'x'"):
        run(lambda: sample("x", dist.Exponential().expand([20])), dynamics=Stein(num_steps=250))


def bare_line(z, y):
    sample("y", dist.Normal(sample("x", dist.Normal(0.0, 3.0)) * z), obs=y)


@pytest.mark.parametrize(
    "form",
    [np.ndarray.tolist, pd.Series, pl.Series, np.ma.array, lambda v: pd.Series(v, dtype="Float64")],
)
def test_any_container_gives_the_same_problem(form):
    clean, other = (checked(bare_line, f(Z), f(Y)).target.program for f in (np.asarray, form))
    assert clean.code is other.code
    jax.tree.map(np.testing.assert_array_equal, clean, other)


def test_a_model_may_use_a_table_as_a_table():
    problem = checked(lambda t: bare_line(t["z"].values, t["y"]), pd.DataFrame({"z": Z, "y": Y}))
    np.testing.assert_allclose(problem.observed()["y"], Y, 1e-6)


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
def test_a_table_serves_as_columns_or_as_a_matrix(table):
    def columns(t):
        bare_line(normal(2, name="effects")[t["group"]] * t["z"], t["y"])

    def matrix(t, y):
        bare_line(normal(1, name="effects") @ jnp.asarray(t, float).T + jnp.ravel(t), y)

    rows = table({"z": Z, "y": Y, "group": np.arange(30) % 2, "note": ["text"] * 30})
    for problem in (checked(columns, rows), checked(matrix, table({"z": Z}), Y)):
        np.testing.assert_allclose(problem.observed()["y"], Y, 1e-6)
    with pytest.raises(ValueError, match="Two sites"):
        checked(lambda t: (columns(t), normal(1)), rows)


def looped(x, i):
    return scan(lambda total, j: (total + x[j], None), 0.0, i)[0]


@pytest.mark.parametrize(
    "lookup",
    [
        lambda x, i: x[i],
        lambda x, i: x[3],
        lambda x, i: x[-i - 1],
        lambda x, i: jax.jit(lambda x, i: x[i])(x, i),
        lambda x, i: jnp.zeros(3).at[i].add(x),
        lambda x, i: jax.ops.segment_sum(x, i, 3),
        looped,
    ],
)
def test_an_index_out_of_bounds_is_refused(lookup):
    with pytest.raises(ValueError, match=r"out of bounds by 1 at .*test_meaning"):
        checked(lambda i: factor("f", jnp.sum(lookup(normal(3), i))), np.array([1, 2, 3]))


def test_an_index_with_a_mode_or_from_a_latent_is_left_alone():
    def model(i):
        x = normal(3)
        clipped = x.at[i].get(mode="clip")
        dropped = jnp.zeros(3).at[i].add(x, mode="drop")
        factor("f", jnp.sum(clipped + dropped + x[-i] + jnp.bincount(i, x, length=3)))
        factor("g", x[(9 + x[0]).astype(int)])

    assert checked(model, np.array([1, 2, 3])).target.dimension == 3


def test_prediction_checks_its_indices_too():
    fit = run(lambda i, y=None: sample("y", dist.Normal(normal(2)[i]), obs=y), np.arange(2), Y[:2])
    with pytest.raises(ValueError, match="out of bounds"):
        fit.predict(KEY, np.array([2]))


TIMES = 1.7e9 + np.arange(30.0)


@pytest.mark.parametrize(
    ("z", "y", "message"),
    [
        (Z, Y[:, None], r"'y' observes shape \(30, 1\)"),
        (Z[:, None], Y, r"'y' observes shape \(30,\)"),
        (Z, np.arange(30) + 2**31, "'y' holds.*int32.*x64"),
        (np.arange(30) + 2**31, Y, "argument 0 holds.*int32.*x64"),
        (TIMES, Y, "argument 0 holds.*float32.*x64"),
        (Z, ["a"] * 30, "'y'.*array of numbers"),
    ],
)
def test_data_that_would_be_misread(z, y, message):
    with pytest.raises(ValueError, match=message):
        checked(line, z, y)


def test_large_values_that_the_model_mends_are_taken():
    assert checked(lambda t, y: line(t - t.mean(), y), TIMES, Y).target.dimension == 1


def huge_binomial():
    sample("y", dist.Binomial(10**9, sample("x", dist.Beta(1, 1))), obs=3 * 10**8)


def against_a_bound():
    sample("x", dist.Beta(5, 0.1))


@pytest.mark.parametrize("model", [huge_binomial, against_a_bound])
def test_what_float32_cannot_resolve_asks_for_x64(model):
    with pytest.raises(ConvergenceError, match="enable_x64"):
        run(model, num_chains=1)


def test_x64_then_resolves_it():
    with jax.enable_x64(True):
        assert_moments(draws(run(huge_binomial)), 0.3, (0.21 / 1e9) ** 0.5)


def test_fits_in_threads():
    with ThreadPoolExecutor(4) as pool:
        fits = list(pool.map(lambda k: run(line, Z, k * Y), range(8)))
    for k, fit in enumerate(fits):
        assert_moments(draws(fit), *line_posterior(Z, k * Y))


def test_prediction_keeps_fixed_keys_and_params_and_takes_every_row():
    def model(z, y=None):
        sample("first", dist.Normal(normal(1)), obs=None if y is None else y[:1])
        deterministic("drawn", jax.random.normal(numpyro.prng_key()))
        deterministic("set", numpyro.param("spread", jnp.std(z)))
        with plate("rows", len(z), subsample_size=2) as rows:
            deterministic("rows_seen", jnp.asarray(z)[rows])

    fit = run(model, Z, Y, dynamics=Langevin(0.1, 2), num_samples=4)
    predicted = fit.predict(KEY, Z[:5])
    for name in ("drawn", "set"):
        np.testing.assert_allclose(predicted[name], draws(fit, name), 1e-6)
    np.testing.assert_allclose(predicted["rows_seen"][0], Z[:5], 1e-6)
