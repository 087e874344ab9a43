"""What this process may use, which in a container or under ``ulimit`` is less than there is."""

from pathlib import Path
from typing import Any

import jax
import joblib
import psutil

_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def cores() -> int:
    """The cores that affinity and any quota allow."""
    return joblib.cpu_count()


def devices() -> list[Any]:
    """The device that ``jax.default_device`` has chosen, or else all of this process's."""
    chosen = jax.config.jax_default_device
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def on_cpu() -> bool:
    return devices()[0].platform == "cpu"


def memory() -> int:
    """The bytes that the machine, its control groups and the process's own limits allow."""
    limits = [psutil.virtual_memory().total]
    if psutil.LINUX:
        process = psutil.Process()
        limits += [process.rlimit(kind)[0] for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)]
        limits += _group_limits() if _MEMBERSHIP.exists() else []
    return min(limit for limit in limits if limit > 0)


def _group_limits() -> list[int]:
    """Of this process's control groups and their parents, in either version of the interface."""
    own = [Path(line.split(":", 2)[2].lstrip("/")) for line in _MEMBERSHIP.read_text().splitlines()]
    files = [
        file
        for group in {parent for path in own for parent in (path, *path.parents)}
        for file in (
            _GROUPS / group / "memory.max",
            _GROUPS / "memory" / group / "memory.limit_in_bytes",
        )
    ]
    texts = (file.read_text().strip() for file in files if file.is_file())
    return [int(text) for text in texts if text.isdigit()]
