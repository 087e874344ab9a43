"""The benchmark's models, and the accuracy gate."""

import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_vpsa import mean_field, pairwise_energy

LEVELS = np.arange(1, 20) / 20
Draws = dict[str, np.ndarray]


class Case(NamedTuple):
    """A model, and each site's ``mean``, ``sd`` and quantiles if they are known."""

    model: Callable[..., None]
    args: tuple[Any, ...] = ()
    interacting: bool = True
    reference: dict[str, Any] | None = None
    large: bool = False


def _normal(size: int, scale: float = 1.0, name: str = "x") -> Any:
    return numpyro.sample(name, dist.Normal(0.0, scale).expand([size]).to_event(1))


def _gas(size: int, strength: float) -> None:
    def bump(a: Any, b: Any) -> Any:
        return strength * jnp.exp(-jnp.sum((a - b) ** 2) / 2)

    pairwise_energy("gas", bump, _normal(size))


def _network(z: np.ndarray, y: np.ndarray, noise: float) -> None:
    x = _normal(z.shape[1] + 1)
    output = mean_field("output", 4 * jnp.tanh(x[0] + z @ x[1:] / z.shape[1] ** 0.5))
    numpyro.sample("y", dist.Normal(output, noise), obs=y)


def _logistic(z: np.ndarray, y: np.ndarray) -> None:
    numpyro.sample("y", dist.Bernoulli(logits=z @ _normal(z.shape[1], 2.0)), obs=y)


def _hierarchy(y: np.ndarray) -> None:
    centre = numpyro.sample("centre", dist.Normal(0.0, 10.0))
    spread, noise = numpyro.sample("scales", dist.HalfNormal(5.0).expand([2]))
    groups = numpyro.sample("x", dist.Normal(centre, spread).expand([y.shape[1]]))
    numpyro.sample("y", dist.Normal(groups, noise), obs=y)


def own_cases() -> dict[str, Case]:
    """Cases on simulated data. Their references come from long runs."""
    rng = np.random.default_rng(7)

    def network(rows: int, inputs: int, noise: float, large: bool) -> Case:
        z, teacher = rng.normal(size=(rows, inputs)), rng.normal(size=(inputs, 8))
        y = 4 * np.tanh(z @ teacher / inputs**0.5).mean(1) + noise * rng.normal(size=rows)
        return Case(_network, (z, y, noise), large=large)

    def logistic(rows: int, inputs: int, large: bool) -> Case:
        z = rng.normal(size=(rows, inputs)) + 0.5 * rng.normal(size=(rows, 1))
        y = rng.logistic(size=rows) < z @ rng.normal(size=inputs) * 2 / inputs**0.5
        return Case(_logistic, (z, y.astype(int)), False, large=large)

    groups = 5 + 2 * rng.normal(size=997) + rng.normal(size=(3, 997))
    return {
        "gas_2d": Case(_gas, (2, 30.0)),
        "network_2x100": network(100, 2, 0.5, False),
        "logistic_200x5": logistic(200, 5, False),
        "gas_10d": Case(_gas, (10, 200.0), large=True),
        "network_20x2000": network(2000, 20, 3.0, True),
        "logistic_10000x50": logistic(10000, 50, True),
        "hierarchy_1000": Case(_hierarchy, (groups,), False, large=True),
        "noisy_network_20x2000": network(2000, 20, 8.0, True),
    }


def folder_cases(folder: Path, groups: tuple[str, ...] = ("models",)) -> dict[str, Case]:
    """Cases from every ``*_cases.py`` below a folder.

    A mean-field module has ``models()``, with the answers for site ``x`` in a JSON file of the
    same name. An ordinary one has ``MODELS`` and ``load(name) → (model, data, reference)``.
    """
    cases = {}
    for path in sorted(folder.rglob("*_cases.py")):
        sys.path.insert(0, str(path.parent))
        module = importlib.import_module(path.stem)
        if hasattr(module, "models"):
            answers = json.loads(path.with_suffix(".json").read_text())
            models = {k: v for group in groups for k, v in getattr(module, group, dict)().items()}
            for name, model in models.items():
                quantiles = np.transpose(answers[name]["quantiles_05_to_95"])
                cases[name] = Case(model, reference={"x": answers[name] | {"quantiles": quantiles}})
        else:
            for name in getattr(module, "MODELS", ()):
                model, data, reference = module.load(name)
                cases[name] = Case(model, (data,), False, reference)
    return cases


def summarise(draws: Draws) -> dict[str, Any]:
    """A reference from many draws."""
    sites = {}
    for name, values in draws.items():
        quantiles = np.quantile(values, LEVELS, axis=0)
        sites[name] = {
            "mean": values.mean(0, float),
            "sd": values.std(0, float),
            "quantiles": quantiles,
        }
        sites[name] |= {"q05": quantiles[0], "q50": quantiles[9], "q95": quantiles[-1]}
    return sites


def error(case: Case, draws: Draws) -> float:
    """The worst error, as a multiple of what the gate allows. At most 1 passes."""
    assert case.reference is not None
    ratios = []
    for name, site in case.reference.items():
        shape = np.shape(site["mean"])
        x = np.asarray(draws[name], float).reshape(-1, *shape)
        gap = np.abs(x.mean(0) - site["mean"]) / site["sd"]
        if case.interacting:
            ratios += [gap / 0.07, np.abs(x.std(0) / site["sd"] - 1) / 0.08]
            limits = [(q, level, 0.035) for q, level in zip(site["quantiles"], LEVELS, strict=True)]
        else:
            ratios.append(gap / 0.1)
            limits = [
                (site["q05"], 0.05, 0.022),
                (site["q50"], 0.5, 0.045),
                (site["q95"], 0.95, 0.022),
            ]
        ratios += [np.abs((x <= np.asarray(q)).mean(0) - level) / most for q, level, most in limits]
    return float(np.nan_to_num(np.max([np.max(ratio) for ratio in ratios]), nan=np.inf))
