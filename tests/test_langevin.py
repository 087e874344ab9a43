"""Algorithm 1, for NumPyro models and for general estimators."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import FALSE_ALARM, KEY, assert_moments, draws, limit, normal, run, spring
from scipy import stats

from numpyro_vpsa import ConvergenceError, Langevin, mean_field, pairwise_energy, simulate
from numpyro_vpsa.core import replay, target
from numpyro_vpsa.core.arguments import Purpose, generator, key_words
from numpyro_vpsa.solvers.euler import Streams


def test_matches_the_papers_loop_on_the_same_noise():
    eta, steps, count, temperature = 0.05, 530, 5, 0.7  # more steps than one block of witnesses

    def init(key):
        return {"x": 1 + jax.random.normal(key)}

    def model():
        pairwise_energy(
            "bump",
            lambda a, b: 2 * jnp.exp(-((a - b) ** 2) / 2),
            numpyro.sample("x", dist.Normal()),
        )

    dynamics = Langevin(eta, steps, init=init)
    fit = run(model, num_chains=1, num_samples=count, temperature=temperature, dynamics=dynamics)

    def start_and_noise(rng, size):
        streams, indices = Streams.new(rng), jnp.arange(size)
        start = jax.vmap(lambda i: init(jax.random.fold_in(streams.start, i))["x"])(indices)
        noise = jax.lax.map(
            lambda k: replay.uniforms(streams.noise, indices, k, 1), jnp.arange(steps)
        )
        return np.array(start, float), stats.norm.ppf(noise[:, 0])

    path_rng = generator([*key_words(KEY), 1], Purpose.PATH, 0)
    replay.new_stream(path_rng)  # spent on inspecting the start
    y, w = start_and_noise(path_rng, steps)
    x, z = start_and_noise(generator([*key_words(KEY), 1], Purpose.DRAWS), count)

    def estimate(x, y):
        return -x + 2 * (x - y) * np.exp(-((x - y) ** 2) / 2)

    sigma = np.sqrt(2 * temperature)
    for k in range(steps):
        x = x + eta * estimate(x, y[k]) + sigma * np.sqrt(eta) * z[k]
        y[k + 1 :] += eta * estimate(y[k + 1 :], y[k]) + sigma * np.sqrt(eta) * w[k, k + 1 :]
    np.testing.assert_allclose(draws(fit), x, atol=1e-3)


def test_neither_the_path_nor_a_draw_depends_on_counts_or_blocks(monkeypatch):
    few, many = (
        run(spring, num_chains=1, num_samples=n, dynamics=Langevin(0.1, 40)) for n in (10, 700)
    )
    np.testing.assert_array_equal(few.paths[0].records.landmarks, many.paths[0].records.landmarks)
    np.testing.assert_array_equal(draws(few), draws(many)[:10])
    monkeypatch.setattr(target, "block_size", lambda *_: 16)
    np.testing.assert_allclose(
        draws(run(spring, num_chains=1, num_samples=700, dynamics=Langevin(0.1, 40))),
        draws(many),
        atol=1e-5,
    )


@pytest.mark.parametrize("witnesses", [1, 4])
def test_variances_within_and_between_paths(witnesses):
    eta, b, chains, count = 0.2, 1.0, 150, 500
    fit = run(
        spring, b, num_chains=chains, num_samples=count, dynamics=Langevin(eta, 50, witnesses)
    )
    x = np.asarray(fit.get_samples(group_by_chain=True)["x"], float)
    within = 2 * eta / (1 - (1 - eta * (1 + b)) ** 2)
    between = (eta * b) ** 2 * within / witnesses / (1 - (1 - eta) ** 2) + within / count
    assert abs(x.var(1, ddof=1).mean() / within - 1) < limit() * np.sqrt(2 / x.size)
    low, high = stats.chi2.interval(1 - FALSE_ALARM, chains)
    assert low < np.sum(x.mean(1) ** 2) / between < high
    assert fit.summary()["x"]["mcse"] == pytest.approx(np.sqrt(between / chains), rel=0.25)


def test_snapshots_at_zero_temperature_follow_gradient_descent():
    dynamics = Langevin(0.1, 20, init=lambda key: {"x": 2.0}, save_at=[1.0, 0.0, 0.5])
    fit = run(spring, temperature=0, num_chains=2, num_samples=3, dynamics=dynamics)
    expected = 2 * 0.9 ** np.array([10, 0, 5])
    np.testing.assert_allclose(fit.get_snapshots()["x"], np.tile(expected[:, None], 6), rtol=1e-5)
    assert "still moving" in fit.checks[0].remark


def subsampled(z, y):
    w = normal(1)[0]
    with numpyro.plate("data", len(y), subsample_size=5) as rows:
        numpyro.sample("y", dist.Normal(mean_field("f", w * z[rows]), 2.0), obs=y[rows])


def test_a_minibatch_is_shared_and_unbiased():
    z = jnp.linspace(-1, 2, 20)
    y = 2 * z + jnp.cos(3 * z)
    fit = run(subsampled, z, y, num_chains=40, num_samples=200, dynamics=Langevin(0.02, 300))
    x = np.asarray(fit.get_samples(group_by_chain=True)["x"], float)[..., 0]
    assert abs(x.mean() - z @ y / (4 + z @ z)) < limit() * stats.sem(x.mean(1))
    # The batch moves all of a path's particles alike, so it adds nothing to their spread.
    assert abs(x.var(1, ddof=1).mean() * (1 - 0.01) - 1) < limit() * np.sqrt(2 / x.size)
    with pytest.raises(ValueError, match=r"'data'.*Langevin"):
        run(subsampled, z, y)


def cubic_loss():
    numpyro.factor("loss", -(mean_field("m", normal(1)[0]) ** 4))


def nested():
    x = normal(1)[0]
    numpyro.factor("loss", -mean_field("v", (x - mean_field("m", x) / 2) ** 2))


@pytest.mark.parametrize("model", [cubic_loss, nested])
def test_one_biased_witness_is_refused(model):
    with pytest.raises(ValueError, match=r"'m'.*num_witnesses"):
        run(model, dynamics=Langevin(0.01, 10))
    assert np.isfinite(draws(run(model, dynamics=Langevin(0.01, 10, 16)))).all()


def test_an_unstable_step_raises():
    with pytest.raises(ConvergenceError, match="Lower step_size"):
        run(spring, dynamics=Langevin(5.0, 100))


def test_transient_law_of_a_rotating_drift():
    a, b = np.array([[-0.5, -2.0], [2.0, -0.5]]), np.array([[0.0, 0.6], [-0.3, 0.1]])
    eta, sigma, witnesses = 0.01, np.array([0.5, 1.0]), 64

    def drift(t, x, y, xi):
        u, v = (jnp.stack([p["u"], p["v"]]) for p in (x, y))
        return dict(zip("uv", a @ u + b @ v + xi * t, strict=True))

    def init(key):
        return dict(
            zip("uv", jnp.array([3.0, 0.0]) + 0.2 * jax.random.normal(key, (2,)), strict=True)
        )

    result = simulate(
        KEY,
        drift,
        init,
        sigma=dict(zip("uv", sigma, strict=True)),
        step_size=eta,
        num_steps=150,
        num_samples=4000,
        num_witnesses=witnesses,
        xi=lambda key: 1 + 0.01 * jax.random.normal(key),
        save_at=[0.5, 1.5],
    )
    mean, covariance, laws = np.array([3.0, 0.0]), 0.04 * np.eye(2), []
    for k in range(150):
        mean = mean + eta * ((a + b) @ mean + k * eta)
        covariance = (np.eye(2) + eta * a) @ covariance @ (np.eye(2) + eta * a).T + eta * np.diag(
            sigma**2
        )
        laws.append((mean, np.sqrt(np.diag(covariance))))
    again = result.replay(jax.random.key(1), 3000)
    assert result.path["u"].shape == (150, witnesses)
    np.testing.assert_allclose(result.times, [0.5, 1.5])
    for simulation in (result, again):
        for row, step in enumerate([49, 149]):
            assert_moments(
                np.column_stack([simulation.snapshots[n][row] for n in "uv"]), *laws[step]
            )
    assert not np.isin(again.samples["u"], result.samples["u"]).mean() > 0.01


def test_mean_field_variational_inference():
    """Each coordinate feels the others through a witness, so its variance is 1 / Aᵢᵢ."""
    a, c = np.array([[2.0, 0.9, 0.0], [0.9, 1.0, 0.3], [0.0, 0.3, 4.0]]), np.array([1.0, -1.0, 0.5])
    diagonal, eta = np.diag(a), 0.02

    def drift(t, x, y, xi):
        return -diagonal * (x - c) - (a - np.diag(diagonal)) @ (y - c)

    result = simulate(
        KEY,
        drift,
        lambda key: jnp.zeros(3),
        sigma=2**0.5,
        step_size=eta,
        num_steps=600,
        num_samples=2000,
        num_witnesses=128,
    )
    assert_moments(result.samples, c, (diagonal * (1 - eta * diagonal / 2)) ** -0.5)
    assert np.abs(np.corrcoef(result.samples.T) - np.eye(3)).max() * 2000**0.5 < limit(3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"save_at": [0.25]}, "multiples of step_size"),
        ({"sigma": -1.0}, "sigma"),
        ({"sigma": {"a": 1.0}}, "sigma"),
        ({"drift": lambda t, x, y, xi: x[0]}, "drift must return"),
        ({"num_steps": 0}, "num_steps"),
    ],
)
def test_simulate_names_bad_arguments(changes, message):
    good = {
        "drift": lambda t, x, y, xi: -x,
        "init": lambda key: jnp.ones(2),
        "sigma": 1.0,
        "step_size": 0.1,
        "num_steps": 5,
    }
    with pytest.raises(ValueError, match=message):
        simulate(KEY, **good | changes)
