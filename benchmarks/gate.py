"""The accuracy gate over several seeds, on a folder of cases with known answers."""

import argparse
from pathlib import Path

import jax

from numpyro_vpsa import VPSA

from .cases import error, folder_cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    print("| case | passed | worst error ÷ gate |\n|---|---|---|")
    for name, case in folder_cases(options.folder, ("models", "predictive_models")).items():
        sampler = VPSA(case.model, progress_bar=False)
        fits = (
            sampler.run(jax.random.key(1000 + seed), *case.args) for seed in range(options.seeds)
        )
        errors = [error(case, fit.get_samples()) for fit in fits]
        passed = sum(value <= 1 for value in errors)
        print(f"| {name} | {passed} of {options.seeds} | {max(errors):.2f} |", flush=True)


if __name__ == "__main__":
    main()
