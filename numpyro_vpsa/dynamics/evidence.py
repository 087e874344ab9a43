"""How well the batches of witnesses that were averaged into a field pin it down."""

from typing import NamedTuple

import numpy as np

from .interaction import Proposal

# The variance of a lattice's mean falls as about this power of its size, and faster in one
# dimension. It sets only the weights and the next batch's size; the errors are measured.
_LATTICE_POWER = 1.3


class Evidence(NamedTuple):
    """A weight for averaging, and the ``error`` and ``noise`` of a ``Proposal`` that remain."""

    worth: float
    power: float
    error: float
    noise: float

    @staticmethod
    def of(step: Proposal) -> "Evidence":
        witnesses = step.testimony.witnesses
        power = _LATTICE_POWER if witnesses.weighted else 1.0
        return Evidence(len(witnesses.position) ** power, power, step.error, step.noise)

    def explains(self, step: Proposal, tolerance: float) -> bool:
        """Whether a step is no larger than its own error and that of the field before it."""
        return (
            step.effect <= max(4 * np.hypot(step.error, self.error), tolerance)
            and step.size <= max(2.5 * np.hypot(step.noise, self.noise), 0.1)
            and not step.testimony.stray
        )

    def averaged(self, new: "Evidence") -> "Evidence":
        """The evidence for the mean of two independent fields, weighted by their worth."""
        worth = self.worth + new.worth
        shares = np.array([self.worth, new.worth]) / worth
        error, noise = np.sqrt(shares**2 @ np.square([self[2:], new[2:]]))
        return Evidence(worth, new.power, float(error), float(noise))

    @property
    def total_error(self) -> float:
        """Noise spread over many directions bends the law only at second order."""
        return max(self.error, self.noise / 16, self.noise**2 / 4)

    def needed(self, tolerance: float) -> float:
        """How many witnesses one more batch needs, to bring the error within the tolerance."""
        missing = self.worth * (1.15 * (self.total_error / tolerance) ** 2 - 1)
        return max(missing, 0.0) ** (1 / self.power)
