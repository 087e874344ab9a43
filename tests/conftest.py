import jax
import matplotlib
import pytest
from helpers import Y, Z, line, network, run

matplotlib.use("Agg")


@pytest.fixture(scope="session")
def line_fit():
    return run(line, Z, Y)


@pytest.fixture(scope="session")
def network_fit():
    return run(network, Z, Y)


@pytest.fixture(scope="module", autouse=True)
def _free_compiled_code():
    """Hundreds of compiled models would exhaust the process's memory maps."""
    yield
    jax.clear_caches()
