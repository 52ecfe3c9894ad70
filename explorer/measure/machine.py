"""The machine and library versions that a run was made with."""

import datetime
import importlib.metadata
import os
import platform
import re
import uuid
import warnings
from pathlib import Path

from explorer.record.run import Record

# The torch release that each supported ExecuTorch release is built against.
PAIRS = {"1.5": "2.14", "1.6": "2.15"}
_warned: set[str] = set()


def version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return ""


def versions() -> dict[str, str]:
    found = {name: version(name) for name in ("executorch-explorer", "executorch", "torch")}
    return {**found, "python": platform.python_version()}


def describe() -> dict[str, str]:
    hardware = {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _cpu_name(),
        "cores": str(os.cpu_count()),
    }
    return {**hardware, "id": uuid.uuid5(uuid.NAMESPACE_OID, repr(hardware)).hex[:8]}


def _cpu_name() -> str:
    """Linux on Arm gives a part number in place of a name."""
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    found = re.search(r"^(?:model name|CPU part)\s*: (.*)$", text, re.MULTILINE)
    return found[1].strip() if found else platform.processor()


def new_record(title: str) -> Record:
    """An empty record of a run made here and now."""
    created = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    return Record(title, created, versions(), describe())


def pair_problem(executorch: str, torch: str) -> str | None:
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
    problem = pair_problem(version("executorch"), version("torch"))
    if problem and problem not in _warned:
        _warned.add(problem)
        warnings.warn(problem, RuntimeWarning, stacklevel=4)
