"""What a backend's package provides, beyond what capture asks of it.

Every installed backend is loaded to list the names, so the module that defines one imports torch
and ExecuTorch only inside its methods.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from explorer.backends.blobs import Blob, ReadBytes
from explorer.backends.calls import Call
from explorer.backends.options import Option
from explorer.backends.runtime import OwnRuntime, StandIn
from explorer.backends.simulator import Simulator
from explorer.capture.adapter import Adapter
from explorer.capture.hooks import Hooks
from explorer.capture.targets import Target
from explorer.errors import WrongType, unknown
from explorer.record.passes import DelegateNode
from explorer.record.quantization import Layer, Objection
from explorer.record.run import Failure, Record


@dataclass(frozen=True)
class Ability:
    """How far something gets on this machine, and how to get the rest."""

    works: bool
    detail: str


@dataclass(frozen=True)
class EventLabel:
    """What the name of one of a delegate's ETDump events says.

    Attributes:
        name: How it is shown.
        role: A `kernel` does ops' work, and `overhead` does none. A `total` wraps other events.
            An `estimate` was not measured.
        ticks_a_second: The rate of its clock, where that is not the runtime's.
    """

    name: str
    role: Literal["kernel", "overhead", "total", "estimate"] = "kernel"
    ticks_a_second: float | None = None


class Backend(Adapter):
    """All that the explorer knows of one ExecuTorch backend. Every member has a default.

    Attributes:
        backend_id: The name of its `BackendDetails` subclass.
        partitioner_class: The module and name of its partitioner, to know one that a user made.
        rank: Its place in lists of backends.
        device: Where torch runs the eager model that it is timed against.
        uses_gpu: Its delegates do, whatever `device` is.
        runtime_modules: Imported before its programs are run.
        tagging_options: The options that decide which ops are delegated.
        exact_options: The options that never change the outputs beyond rounding. `optimize` tries
            an offered `option:` fix only for one of these.
        hook_targets: The upstream functions that it hooks, for `doctor` to check.
        can_keep_on_cpu: Whether `keep_on_cpu` works for it.
        takes_leftovers: It runs on any CPU, so it is offered for the ops that others leave.
        runs_alone: Its programs cannot hold another backend's delegates.
        scales_each_row: A dynamically quantised `linear` gets a scale for each row of its input,
            where the graph asks for one scale in all.
        schemes: The names that `quantize` may be, of `int8`, `int8_dynamic` and `8da4w`.
        withdrawn_schemes: Why it does not take a scheme that a user may expect of it.
    """

    backend_id = ""
    partitioner_class = ""
    rank = 100
    device = "cpu"
    uses_gpu = False
    runtime_modules: tuple[str, ...] = ()
    tagging_options: tuple[str, ...] = ()
    exact_options: tuple[str, ...] = ()
    hook_targets: tuple[Target, ...] = ()
    can_keep_on_cpu = False
    scales_each_row = False
    withdrawn_schemes: ClassVar[dict[str, str]] = {}
    takes_leftovers = False
    runs_alone = False
    schemes: tuple[str, ...] = ()

    def options(self) -> Sequence[Option]:
        return ()

    def checked(self, given: Mapping[str, Any] | None) -> dict[str, Any]:
        """The options in plain form. Raises for one that it does not have, or a wrong value."""
        if not isinstance(given, Mapping | None):
            raise WrongType(f"options for {self.name} must be a dict, not {type(given).__name__}")
        known = {option.name: option for option in self.options()}
        for name in given or {}:
            if name not in known:
                raise unknown(f"{self.name} option", name, known)
        return {name: known[name].checked(value) for name, value in (given or {}).items()}

    def partitioner(self, options: dict[str, Any], method: str) -> Call | None:
        """How to make its partitioner. None runs every op on ExecuTorch's own kernels."""
        return None

    def compile_config(self) -> Call | None:
        """The edge config that it needs, used when the caller gives none."""
        return None

    def around_lowering(self, options: dict[str, Any]) -> Call | None:
        """How to make a context manager for the options that no partitioner can carry."""
        return None

    def keep_on_cpu(self, partitioner: Any, op: str) -> Call:
        """How to make a partitioner like this one that leaves an op alone: `OP` or `OP#NUMBER`."""
        from explorer.backends.keep_off import keeping_on_cpu

        name, _, number = op.partition("#")
        which = (int(number),) if number else ()
        return Call(keeping_on_cpu, (partitioner, name, *which), pasted=True)

    def quantizer(self, scheme: str) -> Call:
        """How to make its PT2E quantiser for `int8` or `int8_dynamic`."""
        raise NotImplementedError

    def object_to(self, layer: Layer) -> Objection | None:
        """For a quantised layer that it declined or failed on: what is wrong with its scheme."""
        return None

    def reuse_setup(self, hooks: Hooks, kept: dict[Any, Any]) -> None:
        """Skip set-up that is not needed, or that an earlier lowering did and left in `kept`."""

    def cannot_lower(self) -> str | None:
        """Why this machine cannot even tag for it."""
        return None

    def stand_in(self, options: dict[str, Any]) -> StandIn | None:
        """What can take the place of its device, where that is absent."""
        return None

    def explain_failure(self, failure: Failure) -> Failure:
        """The failure, with what the backend knows of its cause."""
        return failure

    def known_fault(self, record: Record, failure: Failure) -> Failure | None:
        """The failure in plain words, where the graph shows that it is one of the backend's own."""
        return None

    def simulator(self) -> Simulator | None:
        return None

    def runtime(self) -> OwnRuntime | None:
        """Its own way to run a program, where ExecuTorch has none."""
        return None

    def run_without_explorer(self, options: dict[str, Any]) -> Call | None:
        """For a reproducer, where its partitioner is ours: how to make `run(program, inputs)`."""
        return None

    def read_blob(self, read: ReadBytes) -> Blob | None:
        """The graph in one of its delegates, for a `.pte` that came with no model."""
        return None

    def kernel_ops(
        self, labels: Sequence[str], nodes: Sequence[DelegateNode]
    ) -> list[tuple[int, ...]]:
        """The ops behind each of a delegate call's ETDump events; none where that is not known."""
        return [() for _ in labels]

    def read_label(self, label: str) -> EventLabel:
        return EventLabel(label)

    def converts_layout(self, label: str) -> bool:
        """Whether such an ETDump event can be a change of a tensor's layout."""
        return False

    def ability(self, runtime_backends: Collection[str]) -> Ability:
        """How far it gets here, given the ids of the backends in ExecuTorch's runtime."""
        if problem := self.cannot_lower():
            return Ability(False, problem)
        if not self.backend_id or self.backend_id in runtime_backends:
            return Ability(True, "lowers and runs")
        flag = f"-DEXECUTORCH_BUILD_{self.name.upper()}=ON"
        return Ability(False, f"lowers; to run it, build ExecuTorch's Python runtime with {flag}")
