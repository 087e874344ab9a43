"""The progress bar, and the way an interrupt reaches running chains."""

import threading
from concurrent.futures import CancelledError

from tqdm.auto import tqdm


class Monitor:
    """Shared by the chains of one run. It counts draws, and names the current phase."""

    def __init__(self, total: int = 0, visible: bool = False) -> None:
        self._bar = tqdm(total=total, unit="draw", desc="compiling", disable=not visible)
        self._closed = threading.Event()

    def phase(self, name: str) -> None:
        self._bar.set_description(name)

    def count(self, draws: int) -> None:
        self._bar.update(draws)

    def tick(self) -> None:
        """Called between compiled calls; ends the calling chain if the run was abandoned."""
        if self._closed.is_set():
            raise CancelledError

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is not None:
            self._closed.set()
        self._bar.close()
