"""What a backend provides where ExecuTorch cannot run its programs, or its device is absent."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from explorer.record.measurements import Profile
from explorer.record.run import Record


class CannotRun(Exception):
    """This machine has no way to run the program, which is not the program's fault."""


class Runner(Protocol):
    """A program on disk. It is sent to a child process, and used only there."""

    def load(self, methods: Collection[str]) -> dict[str, Callable[[Any], Any]]:
        """One fresh instance of the program: each method, as a function of its flat inputs."""

    def trace(self, calls: Sequence[tuple[str, Any]]) -> Any:
        """Call each method with its inputs, on a fresh instance. Returns what the profiler saw."""


class OwnRuntime(Protocol):
    """A backend's own way to run and profile a program. `title` is shown beside its timings."""

    title: str

    def write(self, manager: Any, folder: Path) -> Runner:
        """Put an emitted program in the folder. Raises `CannotRun` for one that it cannot run."""

    def instrumenting(self) -> AbstractContextManager[object]:
        """A program lowered inside this can be traced."""

    def profile(self, record: Record, method: str, trace: Any, picked: Sequence[int]) -> Profile:
        """Join some calls in what `Runner.trace` returned, by their places, to the record."""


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
