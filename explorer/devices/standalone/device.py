"""A `Device` whose programs run in a standalone runner, through a shell."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from explorer.arguments import Settings
from explorer.arguments.address import Address
from explorer.backends.runtime import CannotRun
from explorer.devices import elf
from explorer.devices.device import Device, DeviceFault, Loaded, MethodCall, Samples
from explorer.devices.in_turn import medians_in_turn
from explorer.devices.program_files import ProgramFiles
from explorer.devices.standalone import building
from explorer.devices.standalone.executor_runner.program import ExecutorRunner
from explorer.devices.standalone.own_runner import OwnRunner
from explorer.devices.standalone.shell import Shell
from explorer.record.measurements import DeviceInfo

# A 64-bit kernel often runs its 32-bit programs too.
_ALSO_RUNS = {"aarch64": "arm", "x86_64": "i686"}
_DESCRIBE = (
    "uname -s; uname -m; getconf _NPROCESSORS_CONF || nproc; "
    "getprop ro.product.model 2>/dev/null; cat /proc/cpuinfo 2>/dev/null; true"
)


class Closable(Loaded, Protocol):
    """A program in a runner."""

    def close(self) -> None:
        """End any process that holds it."""


class Runner(Protocol):
    """A runner on one device.

    Attributes:
        title: What it is, for the record.
        threads: How many it uses; 0 where it chooses, and has not said.
    """

    title: str
    threads: int

    def open(self, programs: Sequence[ProgramFiles]) -> Sequence[Closable]:
        """Make these programs ready for requests. Several are about to be timed in turn."""


class StandaloneDevice(Device):
    """The device that `settings` name. It connects at the first request."""

    def __init__(self, settings: Settings) -> None:
        assert settings.device is not None
        self._settings, self._address = settings, Address.of(settings.device)
        self._progress: Callable[[str], None] = lambda _: None
        self._shell = Shell(self._address, lambda text: self._progress(text))
        self._slots: dict[str, tuple[ProgramFiles, Closable]] = {}
        self._ready: tuple[DeviceInfo, Runner] | DeviceFault | None = None

    @property
    def threads(self) -> int:
        return self._connected()[1].threads

    def report_to(self, progress: Callable[[str], None]) -> None:
        self._progress = progress

    def describe(self) -> DeviceInfo:
        return self._connected()[0]

    def check_connected(self) -> None:
        self._shell.check_connected()

    def load(self, program: ProgramFiles, slot: str = "program") -> Loaded:
        if slot not in self._slots or self._slots[slot][0] is not program:
            if slot in self._slots:
                self._slots.pop(slot)[1].close()
            self._slots[slot] = program, self._open([program])[0]
        return self._slots[slot][1]

    def unload(self) -> None:
        while self._slots:
            self._slots.popitem()[1][1].close()

    def time_in_turn(
        self, programs: Sequence[ProgramFiles], calls: Sequence[MethodCall], seconds: float
    ) -> list[Samples]:
        self.unload()
        opened = self._open(programs)
        try:
            for each in opened:
                each.warm_up(calls, 0, has_state=True)
            return medians_in_turn([each.time for each in opened], seconds)
        finally:
            for each in opened:
                each.close()

    def close(self) -> None:
        self._shell.close()

    def _open(self, programs: Sequence[ProgramFiles]) -> Sequence[Closable]:
        if own := next((each.own_runtime for each in programs if each.own_runtime), None):
            raise CannotRun(
                f"this backend runs only in {own.title} on the host; leave out `device`"
            )
        return self._connected()[1].open(programs)

    def _connected(self) -> tuple[DeviceInfo, Runner]:
        """Connect once. A fault is kept, so that a search does not wait for it again and again."""
        if self._ready is None:
            try:
                self._ready = self._connect()
            except DeviceFault as fault:
                self._ready = fault
        if isinstance(self._ready, DeviceFault):
            raise self._ready
        return self._ready

    def _connect(self) -> tuple[DeviceInfo, Runner]:
        self._progress(f"connecting to {self._address}")
        self._shell.connect()
        system, architecture, cores, rest = (
            self._shell.run(_DESCRIBE).decode(errors="replace").split("\n", 3)
        )
        runner = self._runner(system, architecture)
        found = DeviceInfo(
            str(self._address), f"{system} {architecture}", _processor(rest), cores, runner.title
        )
        return found, runner

    def _runner(self, system: str, architecture: str) -> Runner:
        settings, shell = self._settings, self._shell
        paths = settings.library_paths
        for file in (*paths, *([Path(settings.runner)] if settings.runner else [])):
            self._check_architecture(file, architecture)
        # They keep their names, since one may need another.
        libraries = [f"./{file.name}" for file in paths]
        for file in paths:
            shell.send(file, file.name)
        threads = settings.threads or 0
        if settings.runner:
            path = Path(settings.runner)
            return ExecutorRunner(shell, path, libraries, settings.timeout, threads)
        if system != "Linux" or architecture not in building.ARCHITECTURES:
            raise DeviceFault(
                f"{self._address} is {system} on {architecture}, and the explorer's runner is for "
                "Linux on x86_64 or aarch64; give your own executor_runner as `runner`"
            )
        folder = building.runner_folder(architecture, self._progress)
        return OwnRunner(shell, folder, libraries, settings.timeout, threads)

    def _check_architecture(self, file: Path, architecture: str) -> None:
        built_for = elf.architecture(elf.header(file))
        runs = (architecture, _ALSO_RUNS.get(architecture, architecture))
        if built_for and not any(each.startswith(built_for) for each in runs):
            raise DeviceFault(
                f"{file.name} is built for {built_for}, and {self._address} is {architecture}"
            )


def _processor(text: str) -> str:
    """A phone's model, a board's, or else the processor's name. Arm's Linux has a part number."""
    first = text.partition("\n")[0]
    names = (
        re.search(rf"^{key}\s*: (.+)$", text, re.M) for key in ("Model", "model name", "CPU part")
    )
    known = (found[1].strip() for found in names if found)
    return first.strip() if first and ":" not in first else next(known, "")
