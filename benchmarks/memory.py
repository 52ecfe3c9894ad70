"""The peak memory of a process with all its children. Linux only."""

import contextlib
import time

import psutil


def peak_bytes(process: psutil.Popen, every: float) -> int:
    """Wait for it to end. What several share counts once, as it does in a container's limit."""
    peak = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = (process, *process.children(recursive=True))
            peak = max(peak, sum(each.memory_full_info().pss for each in family))
        time.sleep(every)
    return peak
