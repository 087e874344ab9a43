"""empirical_bayes, against solutions on a grid."""

import pickle
import re
from types import SimpleNamespace

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_distribution, context, draws, dual_solution, grid_cdf, run
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.infer import Predictive
from scipy import optimize, special, stats

from numpyro_vpsa import VPSA, ConvergenceError, ConvergenceWarning, empirical_bayes
from numpyro_vpsa.api.learning_rate import best_fit
from numpyro_vpsa.core.gathers import without_idle_gathers
from numpyro_vpsa.core.jaxprs import primitives_in
from numpyro_vpsa.core.target import Kind
from numpyro_vpsa.solvers.first_params import learning_start
from numpyro_vpsa.solvers.simplex import optimal_law

RNG, COUNT = np.random.default_rng(0), 16
UNIT = RNG.permutation(np.repeat(np.arange(COUNT), RNG.integers(2, 7, COUNT)))
T = RNG.normal(size=len(UNIT))
Y = RNG.choice([-2.0, 2.0], COUNT)[UNIT] + 0.7 * T + RNG.normal(size=len(UNIT))
GRID = np.linspace(-15, 15, 1501)
BASE = stats.norm.logpdf(GRID, 0, 3) + np.log(GRID[1] - GRID[0])


def model(unit, t, y=None):
    slope = sample("slope", dist.Normal(0.0, 10.0))
    with plate("unit", COUNT):
        x = sample("x", dist.Normal(0.0, 3.0))
        deterministic("odds", jnp.exp(x))
    with plate("row", len(t)):
        sample("y", dist.Normal(deterministic("fitted", x[unit] + slope * t)), obs=y)


def likelihoods(slope, unit=UNIT, t=T, y=Y):
    return stats.norm.logpdf(y, GRID[:, None] + slope * t) @ (unit[:, None] == np.arange(COUNT))


def law(slope, rates):
    """The weights on the grid and the free energy, where each unit has a rate of its own."""
    logs, r = likelihoods(slope)[:, rates > 0], rates[rates > 0]
    peaks = logs.max(0)

    def penalty(g):
        return np.sum(r * (np.log(r / -g) - 1 + peaks)), -r / g, r / g**2

    weights, value = dual_solution(BASE, np.exp(logs - peaks), penalty, -r)
    return weights, value - stats.norm.logpdf(slope, 0, 10)


def exact(rates):
    slope = optimize.minimize_scalar(
        lambda s: law(s, rates)[1], bounds=(0, 2), options={"xatol": 2e-3}
    ).x
    return slope, *law(slope, rates)


@pytest.mark.parametrize("rate", [0.01, 1.0, 100.0])
def test_the_law_on_fixed_points_from_a_start_that_misses_a_group(rate):
    rates, logs = rate * np.r_[0, 3, np.ones(COUNT - 2)], likelihoods(0.7)
    start = special.softmax(stats.norm.logpdf(GRID, 2, 0.3))
    found = optimal_law(np.where(GRID > 14, -np.inf, BASE), np.exp(logs), rates, start)
    weights, value = law(0.7, rates)
    assert found.settled and not found.weights[GRID > 14].any()
    assert found.value == pytest.approx(value + stats.norm.logpdf(0.7, 0, 10), abs=1e-3)
    np.testing.assert_allclose(found.weights.cumsum(), weights.cumsum(), atol=5e-3)


@pytest.fixture(scope="module")
def fit():
    return run(empirical_bayes(model, "unit"), UNIT, T, Y)


def test_the_population_and_the_shared_value(fit):
    slope, weights, value = exact(ones := np.ones(COUNT))
    curvature = sum(law(slope + h, ones)[1] - value for h in (-0.1, 0.1)) / 0.01
    assert float(fit.params["slope"]) == pytest.approx(slope, abs=0.1 / curvature**0.5)
    assert float(fit.standard_errors["slope"]) == pytest.approx(curvature**-0.5, rel=0.05)
    assert fit.free_energy.mean() == pytest.approx(value, abs=0.05)
    assert set(fit.get_samples()) == {"x", "odds"}
    assert_distribution(draws(fit), grid_cdf(GRID, weights))


def test_a_small_rate_gives_the_parametric_model():
    fit = run(empirical_bayes(model, "unit", 1e-3), UNIT, T, Y)
    weighted = np.linalg.solve(np.eye(len(Y)) + 9 * (UNIT[:, None] == UNIT), T)
    precision = weighted @ T + 0.01
    assert float(fit.params["slope"]) == pytest.approx(
        weighted @ Y / precision, abs=0.1 / precision**0.5
    )
    assert float(fit.standard_errors["slope"]) == pytest.approx(precision**-0.5, rel=0.05)


def test_a_large_rate_reaches_the_npmle():
    fit = run(empirical_bayes(model, "unit", 100.0), UNIT, T, Y)
    matrix, weights = np.exp(likelihoods(float(fit.params["slope"]))), np.exp(BASE)
    for _ in range(3000):
        weights *= (matrix / (weights @ matrix)).mean(1)
    reached = fit.mean_fields["unit_log_density"].sum(1).mean()
    assert reached == pytest.approx(np.log(weights @ matrix).sum(), abs=0.2)


def test_each_unit_has_its_own_posterior(fit):
    slope, weights, _ = exact(np.ones(COUNT))
    posteriors = special.softmax(likelihoods(slope).T + np.log(weights + 1e-300), 1)
    sites, found = fit.unit_draws(KEY), fit.unit_posteriors()
    np.testing.assert_allclose(sites["x"].mean(0), posteriors @ GRID, atol=0.08)
    np.testing.assert_allclose(found["odds"]["mean"], posteriors @ np.exp(GRID), rtol=0.1)
    assert found["fitted"]["sd"].shape == Y.shape
    forecast = Predictive(model, sites)(KEY, np.array([3]), np.array([10.0]))["y"]
    assert forecast.mean() == pytest.approx(posteriors[3] @ GRID + 10 * slope, abs=0.15)


def test_new_units_near_the_population_and_far_from_it(fit):
    new = np.array([0, 1, 1]), np.zeros(3), np.array([1.5, 9.0, 9.5])
    slope, weights, _ = exact(np.ones(COUNT))
    logs = likelihoods(slope, *new).T + np.log(weights + 1e-300)
    np.testing.assert_allclose(
        fit.unit_draws(KEY, *new)["x"].mean(0), special.softmax(logs, 1) @ GRID, atol=0.15
    )
    np.testing.assert_allclose(
        fit.log_predictive_density(*new)["unit"], special.logsumexp(logs, 1), atol=0.15
    )


def test_loo_agrees_with_refits_and_compares(fit):
    loo = fit.loo()
    found = loo.loo_i if az.__version__.startswith("0.") else loo.elpd_i
    for unit in range(0, COUNT, 3):
        slope, weights, _ = exact(1.0 * (np.arange(COUNT) != unit))
        held_out = special.logsumexp(likelihoods(slope)[:, unit], b=weights)
        assert float(found[unit]) == pytest.approx(held_out, abs=0.1)
    parametric = run(empirical_bayes(model, "unit", 1e-3), UNIT, T, Y).loo()
    assert list(az.compare({"normal": parametric, "free": loo}).index) == ["free", "normal"]


def test_the_bootstrap_agrees_with_refits(fit):
    rng, refits = np.random.default_rng(1), []
    for _ in range(40):
        slope, weights, _ = exact(1.0 * rng.multinomial(COUNT, np.full(COUNT, 1 / COUNT)))
        refits.append([slope, weights @ GRID])
    found = fit.bootstrap(KEY, 100)
    for ours, theirs in zip(
        (found.params["slope"], found.samples["x"].mean(1)), np.transpose(refits), strict=True
    ):
        assert stats.ks_2samp(ours, theirs).pvalue > 1e-3
        assert ours.std() == pytest.approx(theirs.std(), rel=0.45)  # 3.4 errors of that ratio


def test_the_rate_that_loo_chooses_beats_its_neighbours():
    fit = run(empirical_bayes(model, "unit", "loo"), UNIT, T, Y, num_chains=1)

    def score(rate):
        others = [
            law(float(fit.params["slope"]), rate * (np.arange(COUNT) != i))[0] for i in range(COUNT)
        ]
        return special.logsumexp(
            likelihoods(float(fit.params["slope"])).T, 1, np.array(others)
        ).sum()

    assert score(fit.learning_rate) > max(score(fit.learning_rate * 3.0**k) for k in (-1, 1)) - 0.5
    assert pickle.loads(pickle.dumps(fit)).learning_rate == fit.learning_rate


def test_loo_says_when_a_better_rate_could_not_be_fitted():
    def fit_at(rate):
        if not 0.5 < rate < 5:
            raise ConvergenceError("stalled", None)
        return SimpleNamespace(failure=None, rate=rate)

    with pytest.warns(ConvergenceWarning, match="chose 3, but 9 may") as caught:
        assert best_fit(fit_at, lambda fit: fit.rate).rate == 3
    assert len(caught) == 1


def test_the_summary_and_the_plot(fit, capsys):
    fit.print_summary()
    shown = " ".join(capsys.readouterr().out.split())
    assert all(
        text in shown
        for text in ("16 units in plate 'unit'", "Shared by all units", "sampling_error")
    )
    np.testing.assert_allclose(fit.summary()["x"]["sampling_error"], draws(fit).std() / 4, 1e-3)
    assert "degrees of freedom" not in shown
    ticks = fit.plot_population().axes[1].lines[0].get_xdata()
    np.testing.assert_array_equal(ticks, fit.unit_posteriors()["x"]["mean"])


# The transform alone, at one particle.

WIDE, COVARIATE = RNG.normal(size=(4, 3)), np.arange(4.0)
LONG = RNG.permutation(12)


def wide(x):
    sample("y", dist.Normal(x[:, None]), obs=WIDE)


def long(x):
    sample("y", dist.Normal(x[LONG // 3]), obs=WIDE.ravel()[LONG])


def by_indicators(x):
    sample("y", dist.Normal(np.eye(4)[LONG // 3] @ x), obs=WIDE.ravel()[LONG])


def two_sites_and_a_mask(x):
    factor("first", dist.Normal(x).log_prob(WIDE[:, 0]))
    with handlers.mask(mask=np.arange(3)[:, None] > 0):
        sample("rest", dist.Normal(x), obs=np.where(np.arange(3) > 0, WIDE, np.nan).T)


def units(prior=None):
    with plate("unit", 4):
        return sample("x", prior or dist.Normal())


def unit_densities(model, x=0.3):
    problem = VPSA(empirical_bayes(model, "unit")).prepare((), {})
    field = problem.target.empty_field()
    return problem.values(Kind.FEATURE, np.float32([[x]]), field)["unit_log_density"][0]


@pytest.mark.parametrize("observe", [wide, long, by_indicators, two_sites_and_a_mask])
def test_every_layout_of_the_rows_gives_the_same_units(observe):
    found = unit_densities(lambda: observe(units()))
    np.testing.assert_allclose(found, stats.norm.logpdf(WIDE, 0.3).sum(1), 1e-5)


@pytest.mark.parametrize("family", [dist.Normal, dist.LogNormal])
def test_a_covariate_in_the_prior_moves_into_the_likelihood(family):
    x = COVARIATE + 2 * 0.3
    expected = stats.norm.logpdf(WIDE.T, np.exp(x) if family is dist.LogNormal else x).sum(0)
    np.testing.assert_allclose(
        unit_densities(lambda: wide(units(family(COVARIATE, 2.0)))), expected, 1e-5
    )


def crossed():
    scale = sample("scale", dist.HalfNormal())
    with plate("item", 3):
        item = sample("item_effect", dist.Normal(0.0, scale))
    sample("y", dist.Normal(units()[:, None] + item), obs=WIDE)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (crossed, "'item_effect'.*crossed effects"),
        (lambda: wide(jnp.cumsum(units())), r"'y'\[1, 0\] depends on more than one unit"),
        (lambda: wide(units(dist.Gamma(1 + COVARIATE))), "'x' differs between units"),
        (lambda: wide(sample("x", dist.Normal().expand([4]))), "unit='unit' is not among"),
        (units, "no observed site"),
    ],
)
def test_models_that_are_refused(model, message):
    with pytest.raises(ValueError, match=message):
        unit_densities(model)


def test_an_intercept_beside_the_populations_centre_is_refused():
    def model():
        wide(
            sample("intercept", dist.Normal()) + units(dist.Normal(sample("centre", dist.Normal())))
        )

    with pytest.raises(ValueError, match=r"cannot identify.*'intercept' and 'centre'"):
        run(empirical_bayes(model, "unit"))


def test_only_idle_gathers_are_removed():
    index, x = np.array([2, 0, 1, 1]), jnp.array([1.0, 2.0])

    def idle(x):
        rows = jnp.exp(jnp.broadcast_to(x, (3, 2))) @ jnp.ones((2, 2)) + x
        return rows[index], rows[index, 1], rows.T[0][index]

    def needed(x):
        rows = jnp.broadcast_to(x, (3, 2))
        return (rows + jnp.arange(3.0)[:, None])[index], rows[index, index % 2]

    for function, count in ((idle, 0), (needed, 2)):
        jax.tree.map(np.testing.assert_array_equal, without_idle_gathers(function)(x), function(x))
        assert [*primitives_in(jax.make_jaxpr(without_idle_gathers(function))(x).jaxpr)].count(
            "gather"
        ) == count


def test_labels_that_are_text_are_named():
    with pytest.raises((TypeError, IndexError), match="there is some in argument 0"):
        run(empirical_bayes(model, "unit"), UNIT.astype(str), T, Y)


def regressions(design, y, covariate=None):
    noise = sample("noise", dist.HalfNormal(100.0))
    shift = 0 if covariate is None else sample("between", dist.Normal(0.0, 50.0)) * covariate
    with plate("unit", len(y)):
        x = sample("x", dist.Normal(0.0, 5.0).expand([3]).to_event(1))
        mean = jnp.sum(design * x[:, None], -1) + shift
        sample("y", dist.Normal(mean, noise).to_event(1), obs=y)


def distant_units():
    rng = np.random.default_rng(2)
    design = np.dstack([np.ones((COUNT, 8)), rng.normal(size=(COUNT, 8, 2))])
    return design, np.sum(design * rng.normal(0, 5, (COUNT, 1, 3)), -1) + rng.normal(
        size=(COUNT, 8)
    )


def test_a_covariate_that_each_units_bump_undoes_is_loud():
    with pytest.raises(ConvergenceError, match="absorbs the shared value 'between'"):
        run(
            empirical_bayes(regressions, "unit"),
            *distant_units(),
            np.linspace(-1, 1, COUNT)[:, None],
        )


def test_many_effects_start_near_the_noise_that_they_leave(capsys):
    design, y = distant_units()
    # Units this far apart each get a narrow bump, a share 1 / COUNT of whose fit is still noise.
    squares = sum(np.linalg.lstsq(a, b)[1][0] for a, b in zip(design, y, strict=True))
    exact = np.sqrt(squares / (y.size - 3))
    solver = VPSA(empirical_bayes(regressions, "unit"), num_chains=1, progress_bar=False)
    start = learning_start(solver.prepare((design, y), {}), context()).field.params
    fit = solver.run(KEY, design, y)
    error = fit.standard_errors["noise"]
    assert abs(np.exp(start[0]) - exact) < error / 2
    assert abs(fit.params["noise"] - exact) < error / 5
    fit.print_summary()
    # A bump's mass answers to its unit and to the entropy, which leaves it a little less than one.
    assert re.search(f"takes 1[345] degrees of freedom from {COUNT} units", capsys.readouterr().out)
