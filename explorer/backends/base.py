"""`Backend`, the class that tells the explorer about one ExecuTorch backend.

Every installed backend is loaded to list the names, so the module that defines one imports torch
and ExecuTorch only inside its methods.
"""

import importlib.util
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, final

from explorer.backends.blobs import Blob, ReadBytes
from explorer.backends.calls import Call
from explorer.backends.options import Option
from explorer.backends.runtime import OwnRuntime, Simulator, StandIn
from explorer.capture.adapter import Adapter
from explorer.capture.hooks import Hooks
from explorer.capture.targets import Target
from explorer.errors import WrongType, unknown
from explorer.record.delegates import Driver
from explorer.record.passes import DelegateNode
from explorer.record.quantization import Layer, Objection
from explorer.record.run import Failure, Record
from explorer.util import units


@dataclass(frozen=True)
class Ability:
    """One line of `doctor`: whether something works on this machine, and if not, what it needs."""

    works: bool
    detail: str


@dataclass(frozen=True)
class EventLabel:
    """The meaning of one of a delegate's ETDump events, read from its label.

    Attributes:
        name: The name to show.
        role: A `kernel` does ops' work, and `overhead` does none. A `total` wraps other events.
            An `estimate` was not measured.
        ticks_a_second: The rate of the event's clock, where that is not the runtime's.
    """

    name: str
    role: Literal["kernel", "overhead", "total", "estimate"] = "kernel"
    ticks_a_second: float | None = None


class Backend(Adapter):
    """Describes one ExecuTorch backend to the explorer. Every member has a default.

    `Adapter` has the members that capture calls: `title`, `colour`, `listener`, `precision`,
    `catch_passes` and `watch_preprocess`. The groups here are those of `docs/adding-a-backend.md`.

    Attributes:
        backend_id: The name of its `BackendDetails` subclass.
        partitioner_class: Its partitioner's qualified name, to recognise one that a user made.
        rank: Its place in lists of backends, lowest first.
        packages: The top-level modules that it needs, beyond ExecuTorch's own requirements.
        extra: What to give `pip install` to get those.
        tagging_options: The names of the options that decide which ops are delegated.
        exact_options: The options that never change the outputs beyond rounding. `optimize` tries
            an offered `option:` fix only for one of these.
        shortcut_targets: The upstream functions that `reuse_setup` relies on.
        preprocess_is_pure: Whether its `preprocess` never goes back to a graph from before a pass,
            so that a pass which changes nothing need not copy the graph.
        can_keep_on_cpu: Whether the fix `keep_on_cpu` works for it.
        reads_weight_tags: Whether it stores a weight with a `delegate_constant_tag` in a `.ptd`.
        is_fallback: Whether to offer it for the ops that other backends do not delegate.
        runs_alone: Whether its programs cannot hold another backend's delegates.
        hook_targets: The upstream functions that it hooks, for `doctor` to check.
        schemes: The names that `quantize` may be: `int8`, `int8_dynamic`, `8da4w` or its own.
        withdrawn_schemes: For each scheme that a user may expect it to have, why it does not.
        options_when_quantized: The defaults that its options have with any of `schemes`.
        quantizer_takes_partitioner: Whether the call from `quantizer` is to be given the
            partitioner as its first argument, for a quantiser that depends on the target.
        quantizes_with_guards: False if its quantiser fails on a module that checks its inputs.
        scales_each_row: Whether it gives a dynamically quantised `linear` a scale for each row of
            the input, where the graph asks for one scale in all.
        suits_llm_ops: Whether a language model does best with ExecuTorch's own attention, cache and
            embedding kernels between its delegates, as it does where those run on the CPU.
        device: The torch device on which the eager model is timed against it.
        uses_gpu: Whether its delegates run on a GPU, whatever `device` is.
        runtime_modules: The modules to import before its programs are run.
        runtime_environment: The variables that make its runtime log what `driver` reads.
        why_unavailable: Why a runtime that has the backend may be unable to start it.
        runs_only_on: Where its programs run, if no build of the runtime elsewhere can have it.
    """

    # Identity

    backend_id = ""
    partitioner_class = ""
    rank = 100
    packages: tuple[str, ...] = ()
    extra = ""

    # Options and lowering

    tagging_options: tuple[str, ...] = ()
    exact_options: tuple[str, ...] = ()
    shortcut_targets: tuple[Target, ...] = ()
    preprocess_is_pure = False
    can_keep_on_cpu = False
    reads_weight_tags = False
    is_fallback = False
    runs_alone = False

    def options(self) -> Sequence[Option]:
        """The options that a user may give this backend."""
        return ()

    @final
    def checked(self, given: Mapping[str, Any] | None) -> dict[str, Any]:
        """A user's options as plain data. Raises for an unknown name or a wrong value."""
        if not isinstance(given, Mapping | None):
            raise WrongType(f"options for {self.name} must be a dict, not {type(given).__name__}")
        known = {option.name: option for option in self.options()}
        for name in given or {}:
            if name not in known:
                raise unknown(f"{self.name} option", name, known)
        options = {name: known[name].checked(value) for name, value in (given or {}).items()}
        self.check_options(options)
        return options

    def check_options(self, options: dict[str, Any]) -> None:
        """Raise `WrongValue` for options that are each valid, but do not go together."""

    def partitioner(self, options: dict[str, Any], method: str) -> Call | None:
        """The call that makes the partitioner for one method; None to delegate nothing."""
        return None

    def compile_config(self) -> Call | None:
        """The call that makes the `EdgeCompileConfig` to use when the user gives none."""
        return None

    def around_lowering(self, options: dict[str, Any]) -> Call | None:
        """The call that makes a context manager, for options that no partitioner can carry."""
        return None

    def keep_on_cpu(self, partitioner: Any, op: str) -> Call:
        """The call that stops a partitioner from delegating an op, given as `OP` or `OP#NUMBER`."""
        from explorer.backends import keep_off

        name, number = keep_off.name_and_number(op)
        return Call(keep_off.keeping_on_cpu, (partitioner, name, *number), pasted=True)

    def reuse_setup(self, hooks: Hooks, kept: dict[Any, Any]) -> None:
        """Skip set-up that is not needed, or that an earlier lowering did and left in `kept`."""

    # Observing the lowering

    hook_targets: tuple[Target, ...] = ()

    def read_blob(self, read: ReadBytes) -> Blob | None:
        """The graph in one of this backend's delegates, for a `.pte` that came with no model."""
        return None

    # Quantisation

    schemes: tuple[str, ...] = ()
    withdrawn_schemes: ClassVar[dict[str, str]] = {}
    options_when_quantized: ClassVar[dict[str, Any]] = {}
    scales_each_row = suits_llm_ops = quantizer_takes_partitioner = False
    quantizes_with_guards = True

    def quantizer(self, scheme: str) -> Call:
        """The call that makes the PT2E quantiser for one of `schemes`. `8da4w` needs none."""
        raise NotImplementedError(
            f"the backend {self.name} lists the scheme {scheme!r}, but does not define `quantizer`"
        )

    def object_to(self, layer: Layer) -> Objection | None:
        """What is wrong with the scheme of a quantised layer that was declined or that failed."""
        return None

    # Running and profiling

    device = "cpu"
    uses_gpu = False
    runtime_modules: tuple[str, ...] = ()
    runtime_environment: ClassVar[dict[str, str]] = {}
    why_unavailable = "it reports that it is not available on this device"
    runs_only_on = ""

    def driver(self, log: str) -> Driver | None:
        """The driver that the backend runs on, read from what the runtime wrote as it started."""
        return None

    def runtime(self) -> OwnRuntime | None:
        """The backend's own way to run a program, where ExecuTorch has no runtime for it."""
        return None

    def read_label(self, label: str) -> EventLabel:
        """The meaning of the delegate's ETDump event that has this label."""
        return EventLabel(label)

    def kernel_ops(
        self, labels: Sequence[str], nodes: Sequence[DelegateNode]
    ) -> list[tuple[int, ...]]:
        """The ids of the ops behind each ETDump event of one delegate call; empty where unknown."""
        return [() for _ in labels]

    def converts_layout(self, label: str) -> bool:
        """Whether the ETDump event with this label can be a change of a tensor's layout."""
        return False

    # Failures

    def known_fault(self, record: Record, failure: Failure) -> Failure | None:
        """The failure explained, where the graph shows a known fault of this backend; else None."""
        return None

    def explain_failure(self, failure: Failure) -> Failure:
        """The failure with what its message tells the backend. `known_fault` is asked first."""
        return failure

    def explain_file_failure(self, record: Record, failure: Failure) -> Failure:
        """The failure of a `.pte` that came with no model, with what the backend knows of it."""
        return failure

    def simulator(self) -> Simulator | None:
        """The simulator that runs the backend's graphs in eager mode after each of its passes."""
        return None

    def run_without_explorer(self, options: dict[str, Any]) -> Call | None:
        """The call that makes a reproducer's `run(program, inputs)`.

        Only a backend whose partitioner is not part of ExecuTorch needs one.
        """
        return None

    # What this machine lacks

    @final
    def lacks_packages(self) -> str | None:
        """Which of `packages` are not installed, and how to get them; None if all are."""
        missing = [name for name in self.packages if importlib.util.find_spec(name) is None]
        if not missing:
            return None
        return f'it needs {units.listing(missing)}: run `pip install "{self.extra or missing[0]}"`'

    def cannot_lower(self) -> str | None:
        """Why this machine cannot even run the partitioner; None if it can."""
        return None

    def stand_in(self, options: dict[str, Any]) -> StandIn | None:
        """A stand-in for the backend's device, where this machine has none."""
        return None

    def ability(self, runtime_backends: Collection[str]) -> Ability:
        """The backend's line in `doctor`, given the ids of the backends in ExecuTorch's runtime."""
        if problem := self.lacks_packages() or self.cannot_lower():
            return Ability(False, problem)
        if not self.backend_id or self.backend_id in runtime_backends:
            return Ability(True, "lowers and runs")
        if self.runs_only_on:
            return Ability(False, f"lowers; its programs run only on {self.runs_only_on}")
        flag = f"-DEXECUTORCH_BUILD_{self.name.upper()}=ON"
        return Ability(False, f"lowers; to run it, build ExecuTorch's Python runtime with {flag}")
