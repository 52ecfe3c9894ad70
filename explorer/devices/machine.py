"""This machine: its hardware and library versions, its load, and a lock for timing alone."""

import contextlib
import datetime
import fcntl
import importlib.metadata
import os
import platform
import re
import time
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

import psutil

from explorer.record.run import Record
from explorer.util.tempfiles import temp_root

# The torch release that each supported ExecuTorch release is built against.
PAIRS = {"1.5": "2.14", "1.6": "2.15"}
_warned: set[str] = set()


class OtherLoad:
    """Measures how busy other programs keep this machine, from the moment that it is made."""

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


class MachineLock:
    """A file lock that lets one of a user's explorer processes time a model undisturbed.

    Each process holds it shared inside `with`. The system releases it if the process dies.
    """

    def __enter__(self) -> "MachineLock":
        path = temp_root() / f"executorch-explorer-{os.getuid()}.lock"
        self._file = os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        fcntl.flock(self._file, fcntl.LOCK_SH)
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._file)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Wait until no other process holds the lock, and hold it exclusively for the block."""
        fcntl.flock(self._file, fcntl.LOCK_UN)
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_SH)


def version(distribution: str) -> str:
    """An installed distribution's version, or an empty string if it is not installed."""
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return ""


def versions() -> dict[str, str]:
    """The versions of the explorer, ExecuTorch, torch and Python."""
    found = {name: version(name) for name in ("executorch-explorer", "executorch", "torch")}
    return {**found, "python": platform.python_version()}


def describe() -> dict[str, str]:
    """This machine's system, processor and core count, with an id derived from them."""
    hardware = {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _cpu_name(),
        "cores": str(os.cpu_count()),
    }
    return {**hardware, "id": uuid.uuid5(uuid.NAMESPACE_OID, repr(hardware)).hex[:8]}


def _cpu_name() -> str:
    """The processor's name. Linux on Arm gives only a part number."""
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    found = re.search(r"^(?:model name|CPU part)\s*: (.*)$", text, re.MULTILINE)
    return found[1].strip() if found else platform.processor()


def new_record(title: str) -> Record:
    """An empty record of a run made here and now."""
    created = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    return Record(title, created, versions(), describe(), shortcuts=())


def pair_problem(executorch: str, torch: str) -> str | None:
    """Why this pair of ExecuTorch and torch versions is not supported, or None if it is."""

    def series(text: str) -> str:
        return ".".join(text.split(".")[:2])

    supported = " or ".join(f"ExecuTorch {a} with torch {b}" for a, b in PAIRS.items())
    if not executorch or not torch:
        return f"{'ExecuTorch' if torch else 'torch'} is not installed. Install {supported}."
    if (needed := PAIRS.get(series(executorch))) is None:
        return f"ExecuTorch {executorch} is untested with the explorer, which supports {supported}."
    if series(torch) != needed:
        return (
            f"ExecuTorch {executorch} is built for torch {needed}, not {torch}: `pip install "
            f"'torch=={needed}.*'`."
        )
    return None


def warn_about_pair() -> None:
    """Warn, once for each process, if the installed ExecuTorch and torch are not supported."""
    problem = pair_problem(version("executorch"), version("torch"))
    if problem and problem not in _warned:
        _warned.add(problem)
        warnings.warn(problem, RuntimeWarning, stacklevel=5)
