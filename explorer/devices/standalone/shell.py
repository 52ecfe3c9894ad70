"""A POSIX shell on a device, reached through the user's own `ssh` or `adb`.

All that the explorer puts there is in one private folder. A shell on the device keeps that folder,
and ends its processes and removes it once its standard input closes, however this process ended.
"""

import contextlib
import itertools
import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO

from explorer.arguments.address import Address
from explorer.devices.device import DeviceFault, RunFailed, RunTimedOut, death
from explorer.util import units
from explorer.util.files import digest
from explorer.util.tempfiles import temp_root, temporary_folder

# Long enough to type a password. Any later command has only to reach a device that is connected.
_CONNECT_SECONDS, _ANSWER_SECONDS = 120.0, 20.0
# A slow link gets a second for each of these.
_SLOWEST_BYTES_A_SECOND = 50_000
# The programs of a search would otherwise fill a small disk.
_MOST_PROGRAM_FILES = 8
_LONGEST_OUTPUT, _LONGEST_SOCKET_PATH = 20_000, 85
# A login script may print, so our own output begins at this line. The exit status follows it too.
_MARK = "explorer-mark"
_STATUS = re.compile(rf"\n?{_MARK} (\d+)\n")
_KEEPER = (
    'd=$(mktemp -d "${{TMPDIR:-{temp}}}/explorer.XXXXXX") || exit 1; '
    """trap 'kill -9 $(cat "$d"/*.pid 2>/dev/null) 2>/dev/null; rm -rf "$d"' EXIT; """
    'trap exit HUP INT TERM PIPE; echo {mark}; echo "$d"; read -r _'
)

_LAUNCH = 'echo $$ > "$0.pid"; exec env "$@"'
# A runtime that is built for Android logs there, and not to standard error.
_LOGCAT = "logcat -d -v tag --pid=$(cat {name}.pid) -s ExecuTorch >&2 2>/dev/null; "


class Process:
    """A command on the device, with pipes to its standard input and output."""

    def __init__(
        self, command: list[str], *, keeps_terminal: bool, stdin: IO[bytes] | None = None
    ) -> None:
        self._log = tempfile.TemporaryFile("a+b", dir=temp_root())  # noqa: SIM115
        self._popen = subprocess.Popen(
            command,
            bufsize=0,
            stdin=stdin or subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=not keeps_terminal,
        )
        assert self._popen.stdout is not None
        self._stdout, self._unread, self._log_start = self._popen.stdout, bytearray(), 0

    def write(self, data: bytes, deadline: float) -> None:
        """Send bytes. Raises `EOFError` if the command has ended, or `TimeoutError`."""
        assert self._popen.stdin is not None
        descriptor, left = self._popen.stdin.fileno(), memoryview(data)
        os.set_blocking(descriptor, False)
        while left:
            _wait_for(descriptor, select.POLLOUT, deadline)
            try:
                left = left[os.write(descriptor, left) :]
            except BrokenPipeError:
                raise EOFError from None

    def read(self, size: int, deadline: float) -> bytes:
        """Exactly `size` bytes. Raises `EOFError` if the command ends first, or `TimeoutError`."""
        while len(self._unread) < size:
            self._fill(deadline)
        data = bytes(self._unread[:size])
        del self._unread[:size]
        return data

    def read_line(self, deadline: float) -> str:
        """The next line, without its end."""
        while b"\n" not in self._unread:
            self._fill(deadline)
        return self.read(self._unread.index(b"\n") + 1, deadline)[:-1].decode(errors="replace")

    def read_to_end(self, deadline: float) -> bytes:
        """All that the command still writes."""
        with contextlib.suppress(EOFError):
            while True:
                self._fill(deadline)
        return self.read(len(self._unread), deadline)

    def skip_login_output(self, deadline: float) -> None:
        """Read up to the start of the command's own output."""
        while not self.read_line(deadline).endswith(_MARK):
            pass

    def forget_log(self) -> None:
        """Leave what the command has logged so far out of `log`."""
        self._log_start = os.fstat(self._log.fileno()).st_size

    def log(self, most: int = _LONGEST_OUTPUT) -> str:
        """The end of the command's standard error, and of ssh's or adb's."""
        return _STATUS.sub("", self._raw_log(most))

    def end(self, seconds: float = _ANSWER_SECONDS) -> int | None:
        """Close its input and wait. Returns its exit status; None if the device never sent one."""
        if self._popen.stdin:
            self._popen.stdin.close()
        try:
            self._popen.wait(seconds)
        except subprocess.TimeoutExpired:
            self._popen.kill()
            self._popen.wait()
        found = _STATUS.search(self._raw_log(_LONGEST_OUTPUT))
        return int(found[1]) if found else None

    def close(self) -> None:
        """Free its files, without waiting for the command."""
        if not self._log.closed:
            self.end(0)
            self._stdout.close()
            self._log.close()

    def _fill(self, deadline: float) -> None:
        _wait_for(self._stdout.fileno(), select.POLLIN, deadline)
        if not (chunk := self._stdout.read(2**20)):
            raise EOFError
        self._unread += chunk

    def _raw_log(self, most: int) -> str:
        end = os.fstat(self._log.fileno()).st_size
        start = max(self._log_start, end - most)
        return os.pread(self._log.fileno(), end - start, start).decode(errors="replace")


class Shell(contextlib.ExitStack):
    """A connection to one device. Closing it leaves nothing there. Faults raise `DeviceFault`.

    Args:
        progress: Told of each file that is sent.
    """

    def __init__(self, address: Address, progress: Callable[[str], None]) -> None:
        super().__init__()
        self.address, self._progress = address, progress
        self._options: list[str] = []
        self._folder, self._lost = "", ""
        self._numbers = itertools.count()
        self._names: dict[Process, str] = {}
        # The files that are there, by name, with the most recently used last.
        self._programs: dict[str, None] = {}
        self._others: set[str] = set()
        self._digests: dict[tuple[Path, int, int], str] = {}

    def connect(self) -> None:
        """Reach the device, and make the private folder."""
        kind = self.address.kind
        if kind != "local" and shutil.which(kind) is None:
            raise DeviceFault(f"{self.address} needs the command `{kind}`, which is not on PATH")
        sharing = self._ssh_sharing() if kind == "ssh" else []
        self._options = ["-M", "-o", "ControlPersist=no", *sharing] if sharing else []
        temp = "/data/local/tmp" if kind == "adb" else "/tmp"
        keeper = self._process(_KEEPER.format(temp=temp, mark=_MARK))
        self._options = ["-o", "ControlMaster=no", *sharing] if sharing else []
        self.callback(keeper.close)
        self.callback(keeper.end)
        self.callback(self._close_processes)
        deadline = time.monotonic() + _CONNECT_SECONDS
        try:
            keeper.skip_login_output(deadline)
            self._folder = keeper.read_line(deadline)
        except TimeoutError:
            keeper.end(0)
            raise DeviceFault(f"{self.address} did not answer in {_CONNECT_SECONDS:g} s") from None
        except EOFError:
            keeper.end()
            if "mktemp" in keeper.log():
                raise self._not_written("a folder", keeper.log()) from None
            raise DeviceFault(f"{self.address} cannot be reached: {_said(keeper.log())}") from None

    def check_connected(self) -> None:
        """Raise if an earlier request found the connection lost."""
        if self._lost:
            raise DeviceFault(self._lost)

    def run(self, script: str, stdin: IO[bytes] | None = None, size: int = 0) -> bytes:
        """Run a script of ours in the private folder, and return its output.

        `size` is how many bytes it takes or gives, which sets its time limit.
        """
        deadline = time.monotonic() + _ANSWER_SECONDS + size / _SLOWEST_BYTES_A_SECOND
        with contextlib.closing(self._in_folder(script, stdin)) as process:
            try:
                process.skip_login_output(deadline)
                output = process.read_to_end(deadline)
            except TimeoutError:
                raise self._lose("it stopped answering") from None
            except EOFError:
                output = b""
            if (status := process.end()) is None:
                raise self._lose(_said(process.log()))
            if status:
                raise self._not_written("a file", process.log())
        return output

    def send(self, path: Path, name: str, *, executable: bool = False) -> None:
        """Put a file in the private folder under this name, unless it is there already."""
        if name not in self._others:
            self._put(path, name, executable=executable)
            self._others.add(name)

    def send_program(self, path: Path) -> str:
        """Put a `.pte` or a `.ptd` there, unless one with the same bytes is. Returns its name."""
        if self.address.kind == "local":
            return str(path)
        stat = path.stat()
        if (key := (path, stat.st_mtime_ns, stat.st_size)) not in self._digests:
            self._digests[key] = digest(path)
        name = self._digests[key] + (".pte" if path.suffix.lower() == ".pte" else ".ptd")
        if name not in self._programs:
            while len(self._programs) >= _MOST_PROGRAM_FILES:
                del self._programs[oldest := next(iter(self._programs))]
                self.run(f"rm -f {oldest}")
            self._put(path, name)
        self._programs.pop(name, None)
        self._programs[name] = None
        return name

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> Process:
        """Start a runner in the private folder. End it with `stop`."""
        name = str(next(self._numbers))
        settings = shlex.join(f"{key}={value}" for key, value in environment.items())
        launch = f"sh -c {shlex.quote(_LAUNCH)} {name} {settings}"
        logcat = _LOGCAT.format(name=name) if self.address.kind == "adb" else ""
        # The prefix is set on the device, to start the runner through `taskset` or an emulator.
        process = self._in_folder(
            f"ulimit -c 0; {launch} $ET_EXPLORER_PREFIX {shlex.join(command)}; "
            f"s=$?; {logcat}rm -f {name}.pid; exit $s"
        )
        self._names[process] = name
        return process

    def stop(self, process: Process) -> None:
        """End a runner that is idle, or has ended."""
        process.end()
        process.close()
        self._names.pop(process, None)

    def why_it_ended(self, process: Process) -> RunFailed:
        """The failure of a runner that has ended. Raises if the connection was lost instead."""
        status, log = process.end(), process.log()
        self.stop(process)
        if status is None:
            raise self._lose(_said(log))
        is_signal = status - 128 in set(signal.Signals)
        return death(128 - status if is_signal else status, log)

    def stop_overdue(self, process: Process, seconds: float) -> RunTimedOut:
        """Kill a runner that is past its time. Raises if it is the device that does not answer."""
        log = process.log()
        self.kill(process)
        return RunTimedOut(seconds, log)

    def kill(self, process: Process) -> None:
        """End a runner that may be busy, unless it has been stopped already."""
        if (name := self._names.pop(process, None)) is not None:
            with contextlib.closing(process):
                self.run(f"kill -9 $(cat {name}.pid) 2>/dev/null; true")

    def _put(self, path: Path, name: str, *, executable: bool = False) -> None:
        size, quoted = path.stat().st_size, shlex.quote(f"./{name}")
        self._progress(f"sending {path.name} ({units.size(size)}) to {self.address}")
        after = f" && chmod +x {quoted}" if executable else ""
        # A file that is cut short by a full disk would only keep the disk full.
        script = f"cat > {quoted}{after} || {{ rm -f {quoted}; exit 1; }}; wc -c < {quoted}"
        with path.open("rb") as file:
            if int(self.run(script, file, size)) != size:
                raise self._lose(f"only a part of {path.name} arrived")

    def _in_folder(self, script: str, stdin: IO[bytes] | None = None) -> Process:
        self.check_connected()
        # ssh connects anew after a break, when the folder has gone. No status is sent then.
        enter = f"cd {shlex.quote(self._folder)} || {{ echo 'its folder has gone' >&2; exit 1; }}"
        whole = f'echo {_MARK}; {enter}; ({script}); echo "{_MARK} $?" >&2'
        return self._process(whole, stdin)

    def _process(self, script: str, stdin: IO[bytes] | None = None) -> Process:
        # The login shell on the device may not be a POSIX one.
        remote, address = f"sh -c {shlex.quote(script)}", self.address
        commands = {
            "local": ["/bin/sh", "-c", script],
            "ssh": [*self._ssh(*self._options), remote],
            "adb": [
                "adb",
                *(["-s", address.target] if address.target else []),
                "shell",
                "-T",
                remote,
            ],
        }
        # ssh asks for passwords, and about unknown hosts, on the terminal.
        return Process(commands[address.kind], keeps_terminal=address.kind == "ssh", stdin=stdin)

    def _ssh(self, *options: str) -> list[str]:
        port = ["-p", str(self.address.port)] if self.address.port else []
        return ["ssh", "-T", *options, *port, "--", self.address.target]

    def _ssh_sharing(self) -> list[str]:
        """Options that send every command over one connection, unless the user has their own."""
        configured = subprocess.run(self._ssh("-G"), capture_output=True, check=False).stdout
        socket = str(self.enter_context(temporary_folder()) / "ssh")
        if re.search(rb"^controlpath ", configured, re.M) or len(socket) > _LONGEST_SOCKET_PATH:
            return []
        return ["-S", socket.replace("%", "%%")]

    def _close_processes(self) -> None:
        for process in self._names:
            process.close()

    def _lose(self, why: str) -> DeviceFault:
        self._lost = self._lost or f"the connection to {self.address} was lost: {why}"
        return DeviceFault(self._lost)

    def _not_written(self, what: str, log: str) -> DeviceFault:
        is_full = re.search("No space left|quota exceeded|File too large|size limit", log, re.I)
        lead = "is out of disk space" if is_full else f"could not write {what}"
        advice = "TMPDIR on the device names another folder"
        return DeviceFault(f"{self.address} {lead} ({_said(log)}); {advice}")


def _wait_for(descriptor: int, event: int, deadline: float) -> None:
    watching = select.poll()
    watching.register(descriptor, event)
    if not watching.poll(min(max(0.0, deadline - time.monotonic()), 2e6) * 1000):
        raise TimeoutError


def _said(log: str) -> str:
    """The last line of a tool's error output; or adb's own, which lines of advice may follow."""
    if from_adb := re.findall(r"^(?:adb|error): .*", log, re.M):
        log = from_adb[-1]
    return log.strip().rpartition("\n")[2].strip().rstrip(".") or "it gave no reason"
