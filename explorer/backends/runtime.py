"""Ways to run a backend's program without its device or ExecuTorch's runtime."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from explorer.capture.hooks import Hooks
from explorer.capture.targets import Target
from explorer.record.graph import Suggestion
from explorer.record.measurements import Profile
from explorer.record.run import Record

if TYPE_CHECKING:
    from torch.fx import Node

    from explorer.capture.pass_hooks import OnPass


class CannotRun(Exception):
    """This machine has no way to run the program, which is not the program's fault."""


class Runner(Protocol):
    """Loads and traces a program on disk. It is pickled, and used only in a child process."""

    def load(self, methods: Collection[str]) -> dict[str, Callable[[Any], Any]]:
        """Load the program afresh. Returns each method as a function of its flat inputs."""

    def trace(self, calls: Sequence[tuple[str, Any]]) -> Any:
        """Call each method with its inputs, on a fresh instance. Returns what the profiler saw."""


class OwnRuntime(Protocol):
    """A backend's own way to run and profile a program. `title` is shown beside its timings."""

    title: str

    def write(self, manager: Any, folder: Path) -> Runner:
        """Put an emitted program in the folder. Raises `CannotRun` for one that it cannot run."""

    def instrumenting(self) -> AbstractContextManager[object]:
        """A context in which to lower the program again, so that `Runner.trace` can profile it."""

    def profile(self, record: Record, method: str, trace: Any, picked: Sequence[int]) -> Profile:
        """A method's profile, from the calls at the `picked` positions in a `Runner.trace`."""


class StandIn(Protocol):
    """Takes a device's place, far enough to generate code for it."""

    @property
    def activity(self) -> str:
        """The progress text to show while the preview is made."""

    @property
    def limit(self) -> str:
        """Why the stages after `codegen` are unavailable."""

    def install(self) -> None:
        """Make the device seem present. This runs in a child process, and need not be undone."""


class Simulator:
    """Runs a backend's graphs in eager mode, computing each node as its runtime would.

    Attributes:
        after_passes: The first function that the backend's `preprocess` calls after its passes.
            With None, no pass is replayed, and only a partition's narrower `precision` is
            simulated, on its graph as the backend was given it.
        clamps_constants: Whether a constant beyond that dtype's range is clamped, and does not
            become infinite.
        in_float32: How to have the backend compute in float32 instead.
        by_design: The passes that are meant to change the numbers, each with how.
        meta_keys: The keys of a node's `meta` that `call` reads.
    """

    after_passes: Target | None = None
    clamps_constants = True
    in_float32: Suggestion | None = None
    by_design: ClassVar[Mapping[str, str]] = {}
    meta_keys: tuple[str, ...] = ()

    def catch_passes(self, hooks: Hooks, on_pass: "OnPass") -> None:
        """Hook the backend's passes, so that `on_pass` runs each, from a program to a program."""
        raise NotImplementedError

    def call(self, node: "Node", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Compute one node from the values of its arguments."""
        function: Any = node.target
        return function(*args, **kwargs)

    def trusts(self, op: str) -> bool:
        """Whether `call` is known to compute what the runtime does, for an op that a pass made."""
        return op.partition(".")[0] in (
            "aten", "dim_order_ops", "operator", "quantized_decomposed", "torchao",
        )  # fmt: skip
