"""Findings about a model that does not lower, does not run or is wrong."""

from collections.abc import Iterator

from explorer.analysis.findings.finding import Finding
from explorer.analysis.index import Index
from explorer.record import units
from explorer.record.run import Failure

_WITH_A_KERNEL = {
    "sort": "`topk` with k set to the whole length gives the same values and indices",
    "median": "`topk` of half the length gives it as its last value",
    "kthvalue": "`topk` with `largest=False` gives it as its last value",
}
_INPUT_ADVICE = {
    "bound": "Give the axis a maximum when you export: `torch.export.Dim('length', max=...)`.",
    "memory_order": (
        "Pass the input in the exported order (`.contiguous()`), or export with an example laid "
        "out as your real inputs are."
    ),
    "signature": "Export with inputs like the real ones; mark axes that vary in `dynamic_shapes`.",
}


def find(index: Index) -> Iterator[Finding]:
    record = index.record
    for mismatch in {(each.kind, each.symbol): each for each in record.mismatches}.values():
        message = f"In check input {mismatch.input}, {mismatch.message}."
        yield Finding(f"input_{mismatch.kind}", "error", message, _INPUT_ADVICE[mismatch.kind])
    if record.failure and record.failure.kind != "input":
        yield _from_failure(index, record.failure)
    wrong = record.failure and record.failure.kind == "wrong_numbers"
    if (state := _lost_state(index)) and not wrong and not record.checks:
        yield Finding("buffer_state", "warning", state[0], state[1], fix="init_buffers")
    if calls := [call for call in record.aten if call.training]:
        site, ops = calls[0].site, tuple(op.id for call in calls for op in index.pieces_of[call.id])
        message = (
            f"The model is in training mode: {units.short_op(calls[0].op)} at {site.describe()} "
            "behaves as it does in training."
        )
        advice = (
            "Call `model.eval()` before exporting, and pass `training=self.training` to "
            "functional calls."
        )
        yield Finding("training_mode", "warning", message, advice, ops, site.file, site.line)


def _lost_state(index: Index) -> tuple[str, str] | None:
    record = index.record
    stored = {
        name for part in (record.program.parts if record.program else ()) for name in part.names
    }
    names = [
        c.name
        for c in record.constants
        if c.all_zero is False and not c.partition and c.name not in stored
    ]
    if not names or not record.program:
        return None
    message = (
        "ExecuTorch does not store the starting value of a mutated buffer, and "
        f"{units.listing(names)} does not start at zero."
    )
    return message, "The fix stores the starting values in the file."


def _from_failure(index: Index, failure: Failure) -> Finding:
    record = index.record
    headline = failure.message.partition("\n")[0]
    op = None if failure.op_id is None else record.ops[failure.op_id]
    op_ids: tuple[int, ...] = () if op is None else (op.id,)
    kind, advice, fix = failure.kind, "", None
    delegate = index.partition_of.get(op.id) if op else None
    keep = "The fix keeps this kind of op on the CPU."
    if failure.kind == "wrong_numbers":
        alone = record.divergence and record.divergence.wrong_undelegated
        if state := _lost_state(index):
            headline, advice, fix = f"The outputs are wrong. {state[0]}", state[1], "init_buffers"
        elif op and delegate and not alone:
            advice, fix = keep, f"keep_on_cpu:{op.op}"
        elif op:
            advice = "Write this line with other ops, or in a wider dtype."
    elif failure.kind == "missing_out_variant":
        advice = "Register an out variant for the op, or write it with ops that have one."
        if op and "quantize" in op.op:
            advice, fix = (
                "The fix fuses it into a quantised op, and loads the kernels for those.",
                "fuse_quantization",
            )
    elif failure.kind == "missing_kernel" and op:
        op_ids = tuple(each.id for each in index.cpu_ops if each.op == op.op)
        other = _WITH_A_KERNEL.get(units.short_op(op.op))
        advice = (
            f"Change that line: {other}."
            if other
            else "Write that line with other ops, or link a kernel for it into your runtime."
        )
        if "quantize" in op.op:
            advice, fix = "The fix loads ExecuTorch's quantised kernels.", "fuse_quantization"
    elif failure.kind == "missing_fallback":
        missing = (k for codegen in record.codegen for k in codegen.kernels if k.supported is False)
        op_ids = tuple(dict.fromkeys(op_id for kernel in missing for op_id in kernel.op_ids))
        advice = (
            "Give the backend a decomposition for the op or a kernel for it, or write that line "
            "with other ops."
        )
    else:
        kind, headline = "failure", f"{failure.stage} failed in {failure.step}: {headline}"  # type: ignore[assignment]
        if "triton_kernel_mode" in failure.message:
            advice, fix = (
                "The fix leaves attention to Inductor. Converting the model to bfloat16 also "
                "works.",
                "option:triton_kernel_mode=OFF",
            )
        elif op and (delegate or "was not decomposed or delegated" in headline):
            advice, fix = keep, f"keep_on_cpu:{op.op}"
        elif "was specialised" in headline:
            advice = (
                "Export that axis at a fixed length and pad the input, or write this line so "
                "that it does not depend on the length."
            )
    if op and op.site.describe() not in headline:
        headline = f"{headline.rstrip('.')} ({units.short_op(op.op)} at {op.site.describe()})."
    return Finding(kind, "error", headline, advice, op_ids, failure.file, failure.line, fix)
