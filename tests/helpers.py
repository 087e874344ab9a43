"""Small models and statistical assertions that the tests share."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats

from numpyro_vpsa import VPSA, mean_field, pairwise_energy
from numpyro_vpsa.solvers.state import Context

KEY = jax.random.key(0)
FALSE_ALARM = 1e-4  # the chance that exact draws fail one assertion
Z = np.linspace(-2, 2, 30)
Y = np.sin(1.5 * Z)


def run(model, *args, key=KEY, **options):
    return VPSA(model, progress_bar=False, **options).run(key, *args)


def context(seed=0, num_samples=1000):
    return Context(np.random.default_rng(seed), num_samples, lambda: None, lambda _: None)


def draws(fit, name="x"):
    return np.asarray(fit.get_samples()[name], float)


def limit(comparisons=1):
    """The standard errors that the worst of so many comparisons may reach."""
    return stats.norm.isf(FALSE_ALARM / 2 / comparisons)


def assert_moments(x, mean, sd):
    """The mean and the variance of i.i.d. draws are right, in Monte Carlo standard errors."""
    z = (np.asarray(x, float) - mean) / sd
    z = z.reshape(len(z), -1)
    errors = [z.mean(0), ((z**2).mean(0) - 1) / (z**2).std(0)]
    assert np.abs(errors).max() * np.sqrt(len(z)) < limit(2 * z.shape[1])


def assert_distribution(x, cdf):
    assert stats.kstest(np.ravel(x), cdf).pvalue > FALSE_ALARM


def grid_cdf(grid, weights):
    edges = np.append(grid - (grid[1] - grid[0]) / 2, grid[-1] + (grid[1] - grid[0]) / 2)
    return lambda x: np.interp(x, edges, np.append(0, np.cumsum(weights)))


def dual_solution(log_base, features, penalty, start):
    """The law ∝ base · exp(−g · features) on weighted points, and its free energy.

    ``penalty(g)`` gives the value, slope and diagonal curvature of the loss's conjugate.
    Newton's method minimises that plus ``log Z(g)``, whose least value is minus the free energy.
    """

    def objective(g):
        logs = log_base - features @ g
        return logs.max() + np.log(np.exp(logs - logs.max()).sum()) + penalty(g)[0]

    g = start
    for _ in range(300):
        weights = special.softmax(log_base - features @ g)
        mean, rows = weights @ features, weights > 1e-9
        covariance = (features[rows].T * weights[rows]) @ features[rows] - np.outer(mean, mean)
        _, slope, curvature = penalty(g)
        step, level = np.linalg.solve(covariance + np.diag(curvature), mean - slope), objective(g)
        if step @ (mean - slope) < 1e-4:
            return weights, -level
        with np.errstate(invalid="ignore"):
            while not objective(g + step) < level:
                step /= 2
        g = g + step
    raise AssertionError("The reference did not converge.")


def normal(size, scale=1.0, loc=0.0, name="x"):
    return numpyro.sample(name, dist.Normal(loc, scale).expand([size]).to_event(1))


def flat(size):
    return numpyro.sample("x", dist.ImproperUniform(dist.constraints.real_vector, (), (size,)))


def spring(b=1.0, centre=0.0):
    """The law is Normal(centre, temperature / (1 + b))."""
    x = numpyro.sample("x", dist.Normal(centre, 1.0))
    pairwise_energy("spring", lambda u, v: b * (u - v) ** 2 / 2, x)


def network(z, y=None):
    w = normal(2, 2.0)
    f = mean_field("f", 5 * jnp.tanh(w[0] * z + w[1]))
    numpyro.deterministic("doubled", 2 * f)
    numpyro.deterministic("slope", w[0])
    with numpyro.plate("data", len(z)):
        numpyro.sample("y", dist.Normal(f, 1.0), obs=y)


def line(z, y=None):
    x = numpyro.sample("x", dist.Normal(0.0, 3.0))
    with numpyro.plate("data", len(z)):
        mu = numpyro.deterministic("mu", x * jnp.asarray(z))
        numpyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def line_posterior(z, y):
    precision = 1 / 9 + z @ z
    return z @ y / precision, precision**-0.5


def funnel():
    normal(9, jnp.exp(numpyro.sample("v", dist.Normal(0.0, 3.0)) / 2))


def improper():
    numpyro.sample("y", dist.Normal(flat(2).sum(), 1.0), obs=1.0)
