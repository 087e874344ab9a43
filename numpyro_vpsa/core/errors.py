"""How a run says that its checks failed."""

from typing import Any


class ConvergenceError(RuntimeError):
    """The checks still failed at the end of the budget. The message gives a cause and a remedy.

    Attributes:
        fit: What was drawn, for diagnosis. Under ``MCMC`` it is None.
    """

    def __init__(self, message: str, fit: Any = None) -> None:
        super().__init__(message)
        self.fit = fit


class ConvergenceWarning(UserWarning):
    """Stands in for ``ConvergenceError`` under ``on_failure="warn"``."""
