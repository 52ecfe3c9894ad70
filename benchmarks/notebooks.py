"""Each notebook's time and peak memory on one CPU, with every child process counted. Linux only.

python benchmarks/notebooks.py [NOTEBOOK ...]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from shutil import copy

import psutil
from memory import peak_bytes


def measure(notebook: Path) -> tuple[float, float]:
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        process = psutil.Popen(
            [sys.executable, "-m", "jupyter", "execute", copy(notebook, folder)],
            stderr=subprocess.DEVNULL,
        )
        peak = peak_bytes(process, every=0.25)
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
