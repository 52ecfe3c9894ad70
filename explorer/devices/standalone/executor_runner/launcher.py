"""Starts `executor_runner`, moves its files, and tells its own faults from the program's.

The runner aborts on any error, and only its log says whose it is.
"""

import contextlib
import io
import itertools
import os
import re
import shlex
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from explorer.backends.runtime import CannotRun
from explorer.devices import elf
from explorer.devices.device import (
    DeviceFault,
    RunFailed,
    RunTimedOut,
)
from explorer.devices.standalone.shell import Process, Shell
from explorer.util import units
from explorer.util.tempfiles import temp_root

RUNNER = "executor_runner"
# Starting is not a call, so `timeout` does not bound it.
_START_SECONDS = 60.0
_LONGEST_LOG = 2**20
# How a program's file begins: ELF, a script, and thin or universal Mach-O.
_PROGRAMS = (elf.MAGIC, b"#!", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
_FLAG = re.compile(r"^\s+-(\w+) \(", re.M)
_NOT_LINKED = re.compile(
    r".*(?:loading shared libraries|cannot be preloaded|CANNOT LINK|symbol lookup error"
    r"|version `.*' not found).*"
)
_THREADS = re.compile(r"threadpool with num threads = ([1-9]\d*)")
_REFUSED = re.compile(r"(Loading|Execution) of method (.*) failed with status (0x\w+)")
_GAVE_UP = re.compile(r"main\(\), assert failed.*?: (.*)|assert failed.*(input_shapes.*)")
# A scalar that differs from the exported one is refused by the runtime, as it is from an app.
_OTHER_SCALAR = "should have the same value"
# What the shell and logcat write, even of a runner that logs nothing.
_NOT_THE_RUNNERS = re.compile(r".*(?:Abort|ABRT).*|-+ beginning of .*")
_NOT_WRITTEN = re.compile(r"Failed to (?:open output|open ETDump) file")


class Launcher:
    """Starts the user's `executor_runner` on one device. Raises `DeviceFault` if it is not usable.

    Attributes:
        flags: The names of the flags that this build has.
        threads: As they were asked for, or 0; and once it has logged that, how many it uses.
    """

    def __init__(
        self, shell: Shell, path: Path, libraries: Sequence[str], timeout: float, threads: int
    ) -> None:
        self.shell, self.timeout, self._name = shell, timeout, path.name
        self._numbers = itertools.count()
        with path.open("rb") as file:
            # The device's shell would take any other file for a script, and run its lines.
            if not file.read(4).startswith(_PROGRAMS):
                raise DeviceFault(f"{path.name} is not an {RUNNER}: it is not a program")
        if shell.address.kind == "local" and os.access(path, os.X_OK):
            # A copy would not find libraries that are named relative to the file.
            shell.run(f"ln -s {shlex.quote(str(path.resolve()))} {RUNNER}")
        else:
            shell.send(path, RUNNER, executable=True)
        # LD_PRELOAD is split at spaces and colons, which a library's own name may have.
        self._links = {f"./preload{at}.so": each for at, each in enumerate(libraries)}
        self._environment = self._preloading() if libraries else {}
        self.flags = self._read_flags()
        self.threads = threads if "cpu_threads" in self.flags else 0
        self._asked_threads = self.threads or -1
        traces = ", which always traces, so its times include the tracer's cost"
        self.title = f"your {RUNNER}{traces if 'etdump_path' in self.flags else ''}"

    def require(self, flag: str, purpose: str) -> None:
        """Raise `CannotRun` if this build lacks a flag. `purpose` says what needs it."""
        if flag not in self.flags:
            raise CannotRun(f"this {RUNNER} has no --{flag}, which {purpose} needs")

    def start(self, environment: Mapping[str, str] | None = None, /, **flags: object) -> Process:
        """Start a process with those of these flags that this build has."""
        # A build with a tracer always writes its dump somewhere.
        usual = {"cpu_threads": self._asked_threads, "print_output": "none"}
        flags = usual | {"etdump_path": "/dev/null"} | flags
        words = (f"--{name}={value}" for name, value in flags.items() if name in self.flags)
        return self.shell.start(
            [f"./{RUNNER}", *words], {**self._environment, **(environment or {})}
        )

    def finish(self, process: Process, seconds: float, limit: float) -> tuple[str, str]:
        """Wait for a process, and return what it printed and logged. Raises if it failed.

        It is stopped after `seconds`, and the error then names `limit`.
        """
        printed = self._printed(process, seconds, limit)
        if process.end() != 0:
            raise self.why_it_ended(process)
        log = process.log(_LONGEST_LOG)
        self.shell.stop(process)
        if threads := _THREADS.search(log):
            self.threads = int(threads[1])
        return printed, log

    def why_it_ended(self, process: Process) -> Exception:
        """The error of a process that failed. Only the program's own is a `RunFailed`."""
        error = self.shell.why_it_ended(process)
        log = error.output
        if unlinked := _NOT_LINKED.search(log):
            return self._does_not_start(unlinked[0])
        if _NOT_WRITTEN.search(log) or error.signal == "SIGXFSZ":
            return self.out_of_space()
        if _OTHER_SCALAR in log:
            return RunFailed("Failed to set the inputs, error: 0x12", log)
        if lack := _lack(error):
            return CannotRun(f"the {RUNNER} on {self.shell.address} {lack}")
        if refused := _REFUSED.search(log):
            verb = "load" if refused[1] == "Loading" else "execute"
            return RunFailed(f"Failed to {verb} {refused[2]}, error: {refused[3]}", log)
        return error

    def out_of_space(self) -> DeviceFault:
        """The fault behind a file that is missing or short. The runner checks no write."""
        return DeviceFault(
            f"the {RUNNER} could not write its outputs, so {self.shell.address} may be out of "
            "disk space; TMPDIR on the device names another folder"
        )

    def new_stem(self) -> str:
        """A start for the names of one request's files."""
        return f"request{next(self._numbers)}"

    def put(self, stem: str, contents: Sequence[bytes]) -> None:
        """Write the files `STEM.0`, `STEM.1` and so on, with one command."""
        if not contents:
            return
        sizes = [len(each) for each in contents]
        script = (
            f"cat > {stem}.all || exit 1; at=1; i=0; for n in {' '.join(map(str, sizes))}; do "
            f"tail -c +$at {stem}.all | head -c $n > {stem}.$i || exit 1; "
            f"at=$((at + n)); i=$((i + 1)); done; wc -c < {stem}.all; rm {stem}.all"
        )
        with tempfile.TemporaryFile(dir=temp_root()) as file:
            file.writelines(contents)
            file.seek(0)
            if int(self.shell.run(script, file, sum(sizes))) != sum(sizes):
                raise DeviceFault(f"only a part of the inputs arrived at {self.shell.address}")

    def take(self, stem: str, size: int, once: str = "true") -> dict[str, bytes]:
        """Fetch the files `STEM-*`, by the rest of their names, and remove them and the inputs.

        It does nothing unless the shell command `once` succeeds. `size` sets the time limit.
        """
        script = (
            f'if {once}; then for f in {stem}-*; do [ -f "$f" ] || continue; '
            f'echo "$f" $(wc -c < "$f"); cat "$f"; done; rm -f {stem}-* {stem}.*; fi'
        )
        reply, files = io.BytesIO(self.shell.run(script, size=size)), {}
        while line := reply.readline():
            name, count = line.decode().split()
            files[name.removeprefix(f"{stem}-")] = reply.read(int(count))
        return files

    def remove(self, stem: str) -> None:
        """Remove a request's files, if the device can still be reached."""
        with contextlib.suppress(DeviceFault):
            self.shell.run(f"rm -f {stem}-* {stem}.*")

    def _preloading(self) -> dict[str, str]:
        links = self._links
        linking = "".join(f"ln -s {shlex.quote(to)} {link} && " for link, to in links.items())
        folders = os.fsdecode(self.shell.run(f'{linking}printf %s "$LD_LIBRARY_PATH"'))
        return {"LD_PRELOAD": ":".join(links), "LD_LIBRARY_PATH": f".:{folders}".rstrip(":")}

    def _printed(self, process: Process, seconds: float, limit: float) -> str:
        deadline = time.monotonic() + seconds
        try:
            process.skip_login_output(deadline)
            return process.read_to_end(deadline).decode(errors="replace")
        except EOFError:
            return ""
        except TimeoutError:
            raise self.shell.stop_overdue(process, limit) from None
        except KeyboardInterrupt:
            with contextlib.suppress(DeviceFault):
                self.shell.kill(process)
            raise

    def _read_flags(self) -> set[str]:
        process = self.shell.start([f"./{RUNNER}", "--help"], self._environment)
        try:
            printed = self._printed(process, _START_SECONDS, _START_SECONDS)
        except RunTimedOut:
            raise self._does_not_start(f"--help took over {_START_SECONDS:g} s") from None
        # The status says little, since gflags exits with 1 after its help.
        status, ended = process.end() or 0, self.shell.why_it_ended(process)
        flags = set(_FLAG.findall(printed))
        if unlinked := _NOT_LINKED.search(ended.output):
            raise self._does_not_start(unlinked[0])
        if not flags and (status > 1 or ended.signal):
            said = ended.output.strip().rpartition("\n")[2][:200] or str(ended)
            raise self._does_not_start(f"{said.rstrip('.')}. Is it built for that system?")
        if lacking := [e for e in ("model_path", "inputs", "output_file") if e not in flags]:
            what = f"too old an {RUNNER}" if "model_path" in flags else f"not an {RUNNER}"
            raise DeviceFault(f"{self._name} is {what}: its --help lists no --{lacking[0]}")
        return flags

    def _does_not_start(self, why: str) -> DeviceFault:
        for link, library in self._links.items():
            why = why.replace(link, library)
        is_missing = re.search(r"loading shared libraries|library .* not found", why)
        advice = "; `libraries` sends a library with it" if is_missing else ""
        return DeviceFault(f"{self._name} does not start on {self.shell.address}: {why}{advice}")


def _lack(error: RunFailed) -> str | None:
    """What the runner lacks, if that and not the program made it fail."""
    log, refused = error.output, _REFUSED.search(error.output)
    if backend := re.search(r"Backend (\S+) is not registered", log):
        return (
            f"was built without {backend[1]}. Build it with that backend; `libraries` can add one "
            "only to a runner that links ExecuTorch as a shared library"
        )
    if backend := re.search(r"Backend (\S+) is not available", log):
        return f"has {backend[1]}, but that is not available there: a driver may be missing"
    if kernels := sorted(set(re.findall(r"Missing operator: \[\d+\] (\S+)", log))):
        return (
            f"has no kernel for {units.listing(kernels, 5)}. A selective build may have left that "
            "out; without `device`, the run shows whether ExecuTorch has one"
        )
    if refused and "Memory allocation failed" in log:
        pool = "method" if refused[1] == "Loading" else "temp"
        return (
            f"has too small a fixed memory pool for this program: enlarge {pool}_allocator_pool in "
            "its source. An app that uses `Module` has no such limit"
        )
    if "Failed to parse model file" in log:
        return "cannot read this program, so it may be from an older ExecuTorch"
    if not refused and (gave_up := _GAVE_UP.search(log)):
        return f"gave up before or after the call: {gave_up[1] or gave_up[2]}"
    if error.signal == "SIGABRT" and not _NOT_THE_RUNNERS.sub("", log).strip():
        return (
            "aborted and logged nothing, so the fault may be the program's or the runner's. Build "
            "it with -DEXECUTORCH_ENABLE_LOGGING=ON"
        )
    return None
