"""How often the mean ± 1.96 × ArviZ's own MCSE covers the truth, on interacting Gaussian models."""

import argparse

import arviz as az
import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC

from numpyro_vpsa import VPSA, mean_field, pairwise_energy


def spring() -> None:
    """Attraction, which multiplies the witnesses' noise."""
    x = numpyro.sample("x", dist.Normal())
    pairwise_energy("spring", lambda a, b: 5 * (a - b) ** 2 / 2, x)


def pinned() -> None:
    """A stiff field whose noise no control variate removes. The law is still a standard normal."""
    x = numpyro.sample("x", dist.Normal())
    numpyro.sample("y", dist.Normal(mean_field("m", jnp.tanh(4 * x)), 0.05), obs=0.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    seeds = parser.parse_args().seeds
    print("| model | interface | draws per chain | covered |\n|---|---|---|---|")
    plan = [(model, "run", count) for model in (spring, pinned) for count in (1000, 20_000)]
    for model, interface, count in [*plan, (pinned, "MCMC", 4000)]:
        covered = 0
        for key in map(jax.random.key, range(seeds)):
            if interface == "run":
                data = VPSA(model, num_samples=count, progress_bar=False).run(key).to_arviz()
            else:
                mcmc = MCMC(
                    VPSA(model),
                    num_warmup=0,
                    num_samples=count,
                    num_chains=4,
                    chain_method="vectorized",
                    progress_bar=False,
                )
                mcmc.run(key)
                data = az.from_numpyro(mcmc)
            covered += abs(data.posterior["x"].mean().item()) < 1.96 * az.mcse(data)["x"].item()
        print(f"| {model.__name__} | {interface} | {count:,} | {covered} of {seeds} |", flush=True)


if __name__ == "__main__":
    main()
