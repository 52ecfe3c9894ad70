"""Each notebook's time and peak memory on one CPU, with every child process counted. Linux only.

    python benchmarks/notebooks.py [NOTEBOOK ...]

Memory is the sum of proportional set sizes, so that a library which several processes share
counts once, as it does against a container's limit.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from shutil import copy

import psutil


def measure(notebook: Path) -> tuple[float, float]:
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryDirectory() as folder:
        process = psutil.Popen(
            [sys.executable, "-m", "jupyter", "execute", copy(notebook, folder)],
            stderr=subprocess.DEVNULL,
        )
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = (process, *process.children(recursive=True))
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            time.sleep(0.25)
    if process.returncode:
        sys.exit(f"{notebook.name} failed")
    return time.perf_counter() - started, peak / 1e9


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    for path in [*map(Path, sys.argv[1:])] or sorted(
        Path(__file__).parents[1].glob("notebooks/*.ipynb")
    ):
        seconds, gigabytes = measure(path)
        print(f"{path.stem:<34}{seconds:6.0f} s{gigabytes:7.2f} GB", flush=True)
