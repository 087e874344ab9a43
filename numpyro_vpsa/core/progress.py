"""What a run shows of its progress, and the way an interrupt reaches running chains."""

import sys
import threading
from concurrent.futures import CancelledError

from tqdm.auto import tqdm

_FORMAT = "{desc}{n_fmt} passes [{elapsed}{postfix}]"  # how many it will take is not known


class Monitor:
    """Shared by the chains of one run. It names the phase, and counts passes over particles.

    Where the output is no terminal, it writes one plain line for each phase instead.
    """

    def __init__(self, total: int = 0, visible: bool = False) -> None:
        self._bar = tqdm(bar_format=_FORMAT, desc="compiling: ", disable=None if visible else True)
        self._logging, self._phases = visible and self._bar.disable, set[str]()
        self._total, self._drawn = total, 0
        self._closed, self._lock = threading.Event(), threading.Lock()

    def phase(self, name: str) -> None:
        with self._lock:
            self._bar.set_description(name)
            if self._logging and name not in self._phases:
                print(f"VPSA: {name}", file=sys.stderr, flush=True)
            self._phases.add(name)

    def count(self, draws: int) -> None:
        with self._lock:
            self._drawn += draws
            self._bar.set_postfix_str(f"{self._drawn}/{self._total} draws", refresh=False)

    def tick(self) -> None:
        """Called between compiled calls; ends the calling chain if the run was abandoned."""
        if self._closed.is_set():
            raise CancelledError
        self._bar.update()

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is not None:
            self._closed.set()
        self._bar.close()
