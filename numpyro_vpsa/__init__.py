"""Mean-field inference for NumPyro, by virtual particle stochastic approximation.

Only the names exported here are public.
"""

from .compare import Comparison, compare_svgd
from .discrepancy import kernel_gradient_discrepancy
from .dynamics.adaptive import Adaptive
from .dynamics.langevin import Langevin
from .dynamics.stein import Stein
from .errors import ConvergenceError, ConvergenceWarning
from .finite import finite_population
from .fit import Fit, load
from .predictive import predictively_oriented
from .primitives import mean_field, pairwise_energy
from .simulation import Simulation, simulate
from .vpsa import VPSA

__all__ = [
    "VPSA",
    "Adaptive",
    "Comparison",
    "ConvergenceError",
    "ConvergenceWarning",
    "Fit",
    "Langevin",
    "Simulation",
    "Stein",
    "compare_svgd",
    "finite_population",
    "kernel_gradient_discrepancy",
    "load",
    "mean_field",
    "pairwise_energy",
    "predictively_oriented",
    "simulate",
]
