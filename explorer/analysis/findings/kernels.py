"""Findings about an AOTI backend's timed kernels."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from explorer.analysis import timing
from explorer.analysis.findings.finding import (
    Advice,
    Cost,
    Costs,
    Finding,
    Severity,
    advice_for,
    at_op,
)
from explorer.analysis.index import Index
from explorer.record.codegen import Buffer, Codegen, Kernel
from explorer.record.graph import Op, Suggestion
from explorer.util import units

_NOTABLE_SHARE, _COSTLY_SHARE = 0.03, 0.10
# Below this, a kernel's time is mostly the profiler's own, and threads cost more than they save.
_NEGLIGIBLE_MS, _WORTH_THREADS_MS = 0.02, 0.2
_MOST_COSTLY_KERNELS = 3
# Fallbacks into a tuned library, which generated code would not beat.
_LIBRARY_CALLS = ("mm", "linear", "conv", "attention")
_FREEZE = Suggestion(
    by_hand="Set Inductor's `freezing`, or convert the model to channels-last before exporting.",
    fix="inductor:freezing=true",
    advice="The fix converts the weights' layout once, and folds in batch norms and activations.",
)
_FUSE = Suggestion(
    by_hand="Set Inductor's `freezing`, without which it uses no quantised kernel.",
    fix="inductor:freezing=true",
    advice="The fix sets `freezing`, without which Inductor uses no quantised kernel.",
)
_BY_LIMIT = {
    "arithmetic": "Only less arithmetic makes it much faster: smaller sizes, or lower precision.",
    "memory": "Move fewer bytes: use a narrower dtype, or a larger batch to reuse each weight.",
    "neither": "Look at its code for costly functions, such as exp or erf, or for short loops.",
}


@dataclass(frozen=True)
class _Launch:
    codegen: Codegen
    kernel: Kernel
    ms: float
    lead: Op
    position: int

    def ms_in(self, step: Index) -> float:
        return step.kernel_ms.get((self.codegen.partition, self.position), 0.0)


def costly_kernels(index: Index) -> Iterator[Finding]:
    """The AOTI kernels that take much of the time, and why. Each is in one finding at most."""
    if index.total_ms <= 0:
        return
    groups: dict[tuple[str, object], list[_Launch]] = defaultdict(list)
    for launch in _launches(index):
        lead = launch.lead
        groups[
            _kind(index, launch), (launch.kernel.kind, lead.op, lead.site.file, lead.site.line)
        ].append(launch)
    plain = 0
    for (kind, _), launches in sorted(groups.items(), key=lambda item: -_ms(item[1])):
        cost = _cost(index, launches)
        least = _NOTABLE_SHARE if kind == "copy_kernel" else _COSTLY_SHARE
        plain += kind == "costly_kernel"
        is_wanted = kind != "costly_kernel" or plain <= _MOST_COSTLY_KERNELS
        if is_wanted and cost.share >= least and _ms(launches) >= _NEGLIGIBLE_MS:
            yield _finding(index, kind, launches, cost)


def _launches(index: Index) -> Iterator[_Launch]:
    for codegen in index.record.codegen:
        for position, kernel in enumerate(codegen.kernels):
            if kernel.op_ids and (ms := index.kernel_ms.get((codegen.partition, position))):
                yield _Launch(codegen, kernel, ms, index.record.ops[kernel.op_ids[0]], position)


def _ms(launches: list[_Launch]) -> float:
    return sum(launch.ms for launch in launches)


def _cost(index: Index, launches: list[_Launch]) -> Cost:
    return Costs(index).measured(lambda step: sum(each.ms_in(step) for each in launches))


def _kind(index: Index, launch: _Launch) -> str:
    kernel = launch.kernel
    if _dequantizes_a_weight(launch):
        return "dequantized_weight"
    if kernel.kind == "fallback":
        words = kernel.name.removesuffix("_out").split("_")
        is_tuned = any(word.endswith(_LIBRARY_CALLS) or word.startswith("conv") for word in words)
        return "costly_kernel" if is_tuned else "costly_fallback"
    if not kernel.flops and not _relaid_bytes(launch):
        return "copy_kernel"
    if kernel.vectorised is False:
        return "scalar_kernel"
    has_threads = any(timing.threads > 1 for timing in index.record.timings)
    if kernel.threaded is False and has_threads and launch.ms >= _WORTH_THREADS_MS:
        return "single_thread_kernel"
    return "costly_kernel"


def _finding(index: Index, kind: str, launches: list[_Launch], cost: Cost) -> Finding:
    slowest = max(launches, key=lambda launch: launch.ms)
    lead = slowest.lead
    times = f", launched {len(launches)} times," if len(launches) > 1 else ""
    subject = f"{lead.describe()}{times}"
    bound = timing.bound(slowest.kernel, slowest.ms, index.record.peaks)
    message, text = _words(kind, subject, slowest, bound)
    severity: Severity = "warning"
    if kind == "costly_kernel" or cost.share < _COSTLY_SHARE:
        severity = "info"
    op_ids = tuple(dict.fromkeys(op_id for each in launches for op_id in each.kernel.op_ids))
    advice = advice_for(index, _FUSE) if kind == "dequantized_weight" else Advice(text)
    return at_op(lead, kind, severity, message, advice, op_ids, cost)


def _words(kind: str, subject: str, launch: _Launch, bound: timing.Bound | None) -> tuple[str, str]:
    """The message and the advice."""
    kernel, options = launch.kernel, dict(launch.codegen.options)
    if kind == "dequantized_weight":
        return f"{subject} makes floats of a weight on every call, so its layer runs in float.", ""
    if kind == "copy_kernel":
        moved = units.size(kernel.bytes_moved or 0)
        return (
            f"The kernel for {subject} computes nothing: it only copies, moving {moved}.",
            "Produce the value in the layout that the next op takes, or drop the transpose or cat.",
        )
    if kind == "costly_fallback":
        return (
            f"{subject} calls ATen's {kernel.name}, which Inductor cannot fuse with others.",
            "Write it with ops that Inductor generates, or give it a `decomposition_table` entry.",
        )
    if kind == "scalar_kernel":
        advice = "Indexing by a tensor, a strided inner axis or an unusual dtype can cause this."
        if "cpp.simdlen" in options:
            advice = "Remove the Inductor option cpp.simdlen."
        return f"The loop for {subject} uses no SIMD instructions.", advice
    if kind == "single_thread_kernel":
        advice = "Inductor parallelises only outer axes that are long enough and independent."
        if "cpp.threads" in options:
            advice = "Remove the Inductor option cpp.threads."
        return f"The loop for {subject} runs on one thread.", advice
    message = f"{subject} is among the costliest kernels."
    if bound is None:
        return message, ""
    if bound.limit == "neither" and kernel.kind == "fallback":
        return (
            f"{message} {bound}",
            "A library call this far below both peaks has too little work or too few threads.",
        )
    return f"{message} {bound}", _BY_LIMIT[bound.limit]


def _weights_read(launch: _Launch) -> list[Buffer]:
    weights = {name for each in launch.codegen.weights for name in (each.name, each.source)}
    return [each for each in launch.kernel.buffers if each.role == "read" and each.name in weights]


def _dequantizes_a_weight(launch: _Launch) -> bool:
    """Whether a kernel reads a weight of 8-bit integers, and writes floats of the same shape."""
    written = (each for each in launch.kernel.buffers if each.role == "write")
    floats = {each.shape for each in written if "float" in each.dtype}
    return any(e.dtype.endswith("int8") and e.shape in floats for e in _weights_read(launch))


def _relaid_bytes(launch: _Launch) -> int:
    """What a generated kernel moves in copying convolution weights to another layout."""
    kernel, read = launch.kernel, _weights_read(launch)
    written = {each.shape: each.strides for each in kernel.buffers if each.role == "write"}
    copied = (each for each in read if written.get(each.shape, each.strides) != each.strides)
    return 2 * sum(each.bytes for each in copied) if kernel.kind == "generated" else 0


def relaid_weights(index: Index) -> Iterator[Finding]:
    """Convolution weights that are copied to another layout on every call.

    The cost is each kernel's time, in proportion to the bytes that the copy moves.
    """
    if index.total_ms <= 0:
        return
    launches = list(_launches(index))
    convolutions = [each for each in launches if units.short_op(each.lead.op).startswith("conv")]
    moved = [(launch, size) for launch in launches if (size := _relaid_bytes(launch))]
    parts = [(each, min(1.0, size / (each.kernel.bytes_moved or size))) for each, size in moved]
    cost = Costs(index).measured(lambda step: sum(e.ms_in(step) * part for e, part in parts))
    if not convolutions or cost.share < _NOTABLE_SHARE or (cost.ms or 0) < _NEGLIGIBLE_MS:
        return
    lead = max(convolutions, key=lambda launch: launch.ms).lead
    copied = units.size(sum(size for _, size in moved) // 2)
    message = (
        f"{copied} of weights are copied to another layout on every call, for convolutions such as "
        f"the one at {lead.site.describe()}."
    )
    op_ids = tuple(dict.fromkeys(launch.lead.id for launch in convolutions))
    advice = advice_for(index, _FREEZE)
    yield at_op(lead, "relaid_weights", "warning", message, advice, op_ids, cost)
