"""The interface between the explorer and wherever a program runs.

Each request is one whole batch of plain data, so a device may be far away. Child processes import
this module, so it imports nothing slow.
"""

import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from explorer.backends.runtime import CannotRun
from explorer.errors import MachineFault

if TYPE_CHECKING:
    import torch

    from explorer.devices.program_files import ProgramFiles
    from explorer.record.measurements import DeviceInfo, Peaks

# A method's name and its inputs: a flat list for a program, and `(args, kwargs)` for eager.
MethodCall = tuple[str, Any]
# Milliseconds: for each repeat of some calls, the time of each call.
Samples = list[list[float]]
# Ends a generated text whose rest could not be read.
CUT_SHORT = " […]"


@dataclass(frozen=True)
class Result:
    """The outputs of one call, and its flat inputs as the call left them."""

    outputs: list[Any]
    inputs: list[Any]


class RunFailed(Exception):
    """The code that was run raised an error, or its process ended.

    Attributes:
        output: What the process wrote meanwhile. The runtime gives its reasons only there.
        died: Whether the process ended.
        signal: The name of the signal that killed it, if one did.
        results: The results of the batch's earlier calls.
    """

    def __init__(
        self,
        message: str,
        output: str,
        traceback: str = "",
        *,
        died: bool = False,
        signal: str = "",
    ) -> None:
        super().__init__(message)
        self.output, self.traceback, self.died, self.signal = output, traceback, died, signal
        self.results: list[Result] = []


class RunTimedOut(RunFailed):
    """A call was stopped after `seconds`."""

    def __init__(self, seconds: float, output: str) -> None:
        message = (
            f"The call did not finish within {seconds:g} s and was stopped; `timeout` sets the "
            "limit."
        )
        super().__init__(message, output, died=True)
        self.seconds = seconds


def death(status: int, output: str) -> RunFailed:
    """The failure of a process that ended with this status, which is negative for a signal."""
    if status >= 0:
        return RunFailed(f"The process exited with status {status}.", output, died=True)
    name = signal.Signals(-status).name
    hint = " The machine may have run out of memory." if name == "SIGKILL" else ""
    message = f"The process was killed by {name} ({signal.strsignal(-status)}).{hint}"
    return RunFailed(message, output, died=True, signal=name)


class DeviceFault(MachineFault):
    """A device cannot be reached or used. It is never the model's fault."""


@dataclass(frozen=True)
class Registered:
    """The backends and kernels that a runtime has, by their ids and names.

    Attributes:
        unavailable: The backends that it has but cannot start, as when there is no driver.
        log: What it wrote while its backends started, under their `runtime_environment`.
    """

    backends: set[str]
    kernels: set[str]
    unavailable: frozenset[str] = frozenset()
    log: str = ""


@dataclass(frozen=True)
class WarmUp:
    """The times of a load and of each first call, in milliseconds; and any peak memory."""

    load_ms: float
    first_call_ms: list[float]
    peak_bytes: int | None = None


@dataclass(frozen=True)
class Dump:
    """An ETDump. `calls` are the positions, among all traced calls, of the ones that it holds."""

    data: bytes
    calls: tuple[int, ...]


@dataclass(frozen=True)
class EagerFiles:
    """A model for torch to run.

    Attributes:
        sources: For each method, a pickled module or a `.pt2`.
        modules: The Python modules that register its ops.
        compiled: Whether to run it through `torch.compile`.
        torch_device: Where torch runs it.
    """

    sources: dict[str, Path]
    modules: tuple[str, ...]
    compiled: bool
    torch_device: str


@dataclass(frozen=True)
class Prompt:
    """A text for a language model to continue greedily, after so many beginning-of-text tokens."""

    text: str
    tokenizer: Path
    bos_tokens: int
    new_tokens: int


class Timed(Protocol):
    """A program or an eager model on a device, ready to be timed. Requests raise `RunFailed`."""

    def warm_up(self, calls: Sequence[MethodCall], seconds: float, *, has_state: bool) -> WarmUp:
        """Load the model, and repeat these calls for `seconds`. `time` then times the same calls.

        A model that `has_state` is loaded again whenever a call fails, since its cache may be full.
        """

    def time(self, seconds: float, most: int) -> Samples:
        """Repeat the calls for `seconds`: at least once, and at most `most` times."""

    def most_on_one_load(self) -> int:
        """The most repeats so far that ran in a row without a reload."""

    def gpu_activity_ms(self) -> float:
        """The summed time of the calls' CUDA kernels and copies, with the L2 cache flushed."""
        raise CannotRun("only torch's profiler measures GPU activity")


class Loaded(Timed, Protocol):
    """A program on a device. A request that its runner has no way to make raises `CannotRun`."""

    def registered(self) -> Registered | None:
        """The runtime's backends and kernels, with its libraries loaded; None if it cannot say."""

    def start_log(self) -> str:
        """What `Registered.log` would hold, for a runtime that cannot list its backends."""
        return ""

    def check_loads(self, method: str) -> None:
        """Load one method without calling it. Raises `RunFailed` if it does not load."""

    def run(self, calls: Sequence[MethodCall], *, lazily: bool = True) -> list[Result]:
        """Make these calls in order, on one fresh load of the program.

        A tensor that several calls take carries what earlier calls wrote to it. With `lazily`, each
        method is loaded at its first call, as an app's `Module` does; otherwise all are loaded
        first.
        """

    def generate(self, prompt: Prompt) -> tuple[str, int]:
        """Continue a prompt in `TextLLMRunner`. Returns the text, and the prompt's token count."""
        raise CannotRun("ExecuTorch ships its LLM runner only in its Python runtime")

    def trace(self, calls: Sequence[MethodCall]) -> Any:
        """Profile these calls on one fresh load.

        Returns a `Dump` for each method; or, under a backend's own runtime, that runtime's trace.
        """


class Device(Protocol):
    """A place where programs run and are timed. Close it to free what it holds.

    A *slot* is a named place for one program or model, so that several can be timed in turn.
    """

    @property
    def threads(self) -> int:
        """How many threads each program and eager model gets; 0 where that is not known."""

    def start(self, model: "torch.nn.Module | None", *, timed: bool) -> None:
        """Begin any slow set-up in the background. With `timed`, `model` will be timed in eager."""
        return None

    def report_to(self, progress: Callable[[str], None]) -> None:
        """Say from now on what slow work is under way, such as sending a file."""
        return None

    def describe(self) -> "DeviceInfo | None":
        """Reach the device and say what it is. None for this machine's Python runtime."""
        return None

    def check_connected(self) -> None:
        """Raise `DeviceFault` if an earlier request found the connection lost."""
        return None

    def wait_until_idle(self) -> None:
        """Wait for the background set-up to end, since it would disturb a timing."""
        return None

    def load(self, program: "ProgramFiles", slot: str = "program") -> Loaded:
        """Put a program on the device, in place of any other in this slot.

        Raises `CannotRun` for a program that this device has no way to run.
        """

    def load_eager(self, model: EagerFiles, slot: str) -> Timed:
        """Put a model on the device for torch to run, in place of any other in this slot."""
        raise CannotRun("this device does not run torch")

    def unload(self) -> None:
        """Empty every slot, to free memory."""

    def time_in_turn(
        self, programs: Sequence["ProgramFiles"], calls: Sequence[MethodCall], seconds: float
    ) -> list[Samples]:
        """Time these calls on each program, in many short alternating rounds.

        Returns each program's medians, by round and call. It goes on past `seconds` while the
        last two programs are too close to tell apart.
        """

    def peaks(self) -> "Peaks":
        """Measure the device's peak arithmetic and memory bandwidth."""
        raise CannotRun("this device does not run torch")

    def close(self) -> None:
        """End every process that the device started."""
