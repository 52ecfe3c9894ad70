"""Builds the explorer's runner for an architecture, against ExecuTorch's wheel, and caches it."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import executorch.exir

from explorer.devices import machine
from explorer.devices.device import DeviceFault
from explorer.util.tempfiles import temporary

RUNNER = "runner"
# The architectures that ExecuTorch has a Linux wheel for.
ARCHITECTURES = ("x86_64", "aarch64")
_SOURCE = Path(__file__).with_name("runner.cpp")
_LIBRARIES = tuple(
    f"libexecutorch{each}.so"
    for each in (
        "", "_threadpool", "_etdump", "_kernels_optimized", "_kernels_quantized", "_backend_xnnpack"
    )
)  # fmt: skip
_FLAGS = (
    "-std=c++17", "-O2", "-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED",
    # Kernels and backends register themselves as they load, and nothing else refers to them.
    "-Wl,--no-as-needed",
)  # fmt: skip


def runner_folder(architecture: str, progress: Callable[[str], None]) -> Path:
    """The folder that holds the runner and its libraries, which is built if it is not cached."""
    version, compiler = machine.version("executorch"), _compiler(architecture)
    made_from = repr((_SOURCE.read_bytes(), version, compiler, _FLAGS, _LIBRARIES)).encode()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "executorch-explorer"
    folder = cache / f"runner-{architecture}-{hashlib.sha256(made_from).hexdigest()[:12]}"
    if all((folder / name).is_file() for name in (RUNNER, *_LIBRARIES)):
        return folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with temporary(Path(tempfile.mkdtemp(dir=cache))) as work:
            wheel = _wheel(architecture, version, work, progress)
            progress(f"building the runner for {architecture}")
            _compile(compiler, wheel, work)
            folder.mkdir(exist_ok=True)
            # File by file, since another process may be building the same runner.
            for name in (*_LIBRARIES, RUNNER):
                (work / name).replace(folder / name)
    except OSError as error:
        raise DeviceFault(
            f"the runner could not be built in {cache} ({error}); "
            "XDG_CACHE_HOME names another folder"
        ) from error
    return folder


def _is_native(architecture: str) -> bool:
    return (platform.system(), platform.machine()) == ("Linux", architecture)


def _compiler(architecture: str) -> list[str]:
    cross = f"{architecture}-linux-gnu-g++"
    named = shlex.split(os.environ.get(f"CXX_{architecture}", ""))
    if _is_native(architecture):
        choices = [named, shlex.split(os.environ.get("CXX", "")), ["c++"], ["g++"], ["clang++"]]
    else:
        choices = [named, [cross]]
    if found := next((each for each in choices if each and shutil.which(each[0])), None):
        return found
    package = (
        "g++" if _is_native(architecture) else f"g++-{architecture.replace('_', '-')}-linux-gnu"
    )
    raise DeviceFault(
        f"the runner for {architecture} needs a C++ compiler on this machine: install Debian's "
        f"{package} or its like, or name one in CXX_{architecture}"
    )


def _wheel(architecture: str, version: str, work: Path, progress: Callable[[str], None]) -> Path:
    """The folder of ExecuTorch's package for that architecture, with its headers and libraries."""
    if _is_native(architecture):
        return Path(executorch.exir.__file__).parents[1]
    progress(f"downloading ExecuTorch {version} for {architecture}")
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    wanted = [
        f"--platform=manylinux_2_28_{architecture}",
        f"executorch=={version.partition('+')[0]}",
    ]
    _run(
        [*download, "--dest", str(work), *wanted],
        f"pip could not get ExecuTorch for {architecture}",
    )
    with zipfile.ZipFile(next(work.glob("*.whl"))) as wheel:
        needed = ("executorch/include/", "executorch/lib/")
        wheel.extractall(work, [name for name in wheel.namelist() if name.startswith(needed)])
    return work / "executorch"


def _compile(compiler: list[str], wheel: Path, work: Path) -> None:
    for name in _LIBRARIES:
        shutil.copyfile(wheel / "lib" / name, work / name)
    include = wheel / "include"
    headers = [f"-I{include}", f"-I{include / 'executorch/runtime/core/portable_type/c10'}"]
    libraries = [f"-L{work}", *(f"-l:{name}" for name in _LIBRARIES), "-ldl"]
    command = [*compiler, *_FLAGS, *headers, str(_SOURCE), *libraries, "-o", str(work / RUNNER)]
    _run(command, f"{compiler[0]} could not build the runner")


def _run(command: list[str], failure: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [""]
        raise DeviceFault(
            f"{failure}: {next((e for e in lines if 'error' in e.lower()), lines[-1])}"
        )
