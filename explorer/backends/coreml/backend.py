"""The `Backend` for Core ML."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from explorer.backends import (
    Backend,
    Call,
    EventLabel,
    Failure,
    Hooks,
    Option,
    Preprocessing,
    Record,
    Simulator,
    Suggestion,
    UpstreamCall,
    units,
)
from explorer.backends.coreml import targets

if TYPE_CHECKING:
    from explorer.backends import Listener, OnPass

_OPTIONS = (
    Option(
        "minimum_deployment_target",
        "choice",
        None,
        "The oldest system to run on; by default, the oldest that has the model's ops",
        ("iOS15", "iOS16", "iOS17", "iOS18", "iOS26"),
    ),
    Option(
        "compute_unit",
        "choice",
        "ALL",
        "What Core ML may run it on",
        ("ALL", "CPU_ONLY", "CPU_AND_GPU", "CPU_AND_NE"),
    ),
    Option(
        "compute_precision",
        "choice",
        "FLOAT16",
        "The Neural Engine needs float16",
        ("FLOAT16", "FLOAT32"),
    ),
    Option("take_over_mutable_buffer", "bool", True, "Keep state in Core ML, which needs iOS 18"),
)
_STATE_NEEDS_IOS18 = "State model is supported only >= iOS18"
_STATE_IN_EXECUTORCH = Suggestion(
    "Pass `take_over_mutable_buffer=False` to `CoreMLPartitioner`, or set "
    "`minimum_deployment_target` to iOS 18.",
    "option:take_over_mutable_buffer=false",
    "The fix leaves the state to ExecuTorch, and keeps the target. To have Core ML hold it, set "
    "`minimum_deployment_target` to `iOS18` instead.",
)


class _Float16(Simulator):
    """Rounds the model's own ops to float16. MIL itself runs only in Core ML."""

    # coremltools takes a constant beyond 1e38, as in an attention mask, to mean infinity.
    clamps_constants = False
    in_float32 = Suggestion(
        "Set `compute_precision` to `FLOAT32`, which the Neural Engine does not run.",
        "option:compute_precision=FLOAT32",
        "The fix computes in float32, which the Neural Engine does not run.",
    )


class Coreml(Backend):
    """ExecuTorch's Core ML backend. It lowers on Linux too, and runs only on Apple's systems."""

    title, colour, rank = "Core ML", "#44aa99", 22
    backend_id = "CoreMLBackend"
    partitioner_class = (
        "executorch.backends.apple.coreml.partition.coreml_partitioner.CoreMLPartitioner"
    )
    packages, extra = ("coremltools",), "executorch-explorer[coreml]"
    tagging_options = exact_options = ("take_over_mutable_buffer",)
    hook_targets = targets.ALL
    can_keep_on_cpu = True
    schemes = ("int8",)
    runs_only_on = "Apple's systems"

    def options(self) -> Sequence[Option]:
        return _OPTIONS

    def partitioner(self, options: dict[str, Any], method: str) -> Call:
        from explorer.backends.coreml.lowering import partitioner_call

        return partitioner_call(options)

    def quantizer(self, scheme: str) -> Call:
        from explorer.backends.coreml.lowering import coreml_quantizer

        return Call(coreml_quantizer, pasted=True)

    def listener(self, record: Record, name: str, partitioner: Any) -> "Listener":
        from explorer.backends.coreml.refusals import CoremlListener

        return CoremlListener(record, name, partitioner)

    def precision(self, compile_specs: list[Any]) -> str | None:
        from executorch.backends.apple.coreml.compiler import CoreMLBackend

        precision = CoreMLBackend.model_compute_precision_from_compile_specs(compile_specs)
        return "float16" if precision.name == "FLOAT16" else None

    def catch_passes(self, hooks: Hooks, backend_class: Any, on_pass: "OnPass") -> None:
        from explorer.backends import PassCall

        def run_pass(call: UpstreamCall, program: Any) -> Any:
            return on_pass(PassCall(call.receiver, program, call))

        hooks.wrap(targets.RUN_PASS, run_pass)

    def watch_preprocess(self, hooks: Hooks, work: Preprocessing) -> None:
        from explorer.backends.coreml import mil

        mil.watch(hooks, work)

    def simulator(self) -> Simulator:
        return _Float16()

    def read_label(self, label: str) -> EventLabel:
        """Core ML times only the whole model, and divides that by its cost model."""
        return EventLabel(label, "estimate", ticks_a_second=1e9)

    def known_fault(self, record: Record, failure: Failure) -> Failure | None:
        state = [e for e in record.constants if e.kind == "mutated buffer" and e.partition]
        if _STATE_NEEDS_IOS18 not in failure.message or not state:
            return None
        site = record.site_of_writers(state)
        names = units.listing([f"`{name}`" for name in dict.fromkeys(e.name for e in state)])
        lead = (
            f"The model writes to {names}, which the partitioner takes over as Core ML state. "
            "That needs iOS 18 as the deployment target."
        )
        placed = record.failure_at(failure, state[0].written_by)
        placed = dataclasses.replace(placed, file=site.file, line=site.line, module=site.module)
        return placed.restated(lead, "backend_limit", _STATE_IN_EXECUTORCH)
