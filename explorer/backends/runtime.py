"""What a backend provides where ExecuTorch cannot run its programs, or its device is absent."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from explorer.record.measurements import Profile
from explorer.record.run import Record


class CannotRun(Exception):
    """This machine has no way to run the program, which is not the program's fault."""


class Runner(Protocol):
    """A program on disk. It is sent to a child process, and used only there."""

    def load(self, method: str) -> Callable[[Any], Any]:
        """A fresh instance of the method, as a function of its flat inputs."""

    def trace(self, method: str, inputs: Any, calls: int) -> Any:
        """Call the method so many times, and return what the profiler saw."""


class OwnRuntime(Protocol):
    """A backend's own way to run and profile a program. `title` is shown beside its timings."""

    title: str

    def write(self, manager: Any, folder: Path) -> Runner:
        """Put an emitted program in the folder. Raises `CannotRun` for one that it cannot run."""

    def instrumenting(self) -> AbstractContextManager[object]:
        """A program lowered inside this can be traced."""

    def profile(self, record: Record, method: str, trace: Any) -> Profile:
        """Join what `Runner.trace` returned to the record."""


class StandIn(Protocol):
    """Takes a device's place, far enough to generate code for it.

    Attributes:
        activity: What is shown while the preview is made.
        limit: Why the stages after `codegen` are unavailable.
    """

    @property
    def activity(self) -> str: ...

    @property
    def limit(self) -> str: ...

    def install(self) -> None:
        """This need not be undone: it is called in a child process."""
