"""How much of the machine other programs use while something is timed."""

import contextlib
import time

import psutil


class OtherLoad:
    """Measures from when it is made."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._seconds = _others_cpu_seconds()

    def share(self) -> float:
        """The share of all cores that went to other programs, or to other virtual machines."""
        available = (time.monotonic() - self._started) * (psutil.cpu_count() or 1)
        return round(min(1.0, max(0.0, (_others_cpu_seconds() - self._seconds) / available)), 3)


def _others_cpu_seconds() -> float:
    machine, process = psutil.cpu_times(), psutil.Process()
    seconds: float = machine.user + machine.nice + machine.system + getattr(machine, "steal", 0.0)
    for ours in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            times = ours.cpu_times()
            seconds -= times.user + times.system + times.children_user + times.children_system
    return seconds
