"""The `Backend` for Core ML."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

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
)
from explorer.backends.coreml import faults, targets

if TYPE_CHECKING:
    from explorer.backends import Listener, OnPass

_OPTIONS = (
    Option(
        "minimum_deployment_target",
        "choice",
        None,
        "The oldest system to run on; by default iOS 15, or 17 with `quantize`",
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
    schemes = ("int8", "int8_affine")
    options_when_quantized: ClassVar[dict[str, Any]] = {"minimum_deployment_target": "iOS17"}
    runs_only_on = "Apple's systems"

    def options(self) -> Sequence[Option]:
        return _OPTIONS

    def partitioner(self, options: dict[str, Any], method: str) -> Call:
        from explorer.backends.coreml.lowering import partitioner_call

        return partitioner_call(options)

    def quantizer(self, scheme: str) -> Call:
        from explorer.backends.coreml.lowering import coreml_quantizer

        ranges = "affine" if scheme == "int8_affine" else "symmetric"
        return Call(coreml_quantizer, (ranges,), pasted=True)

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
        return faults.explained(record, failure)
