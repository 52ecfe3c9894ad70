"""Findings about a model that does not lower, does not run or is wrong."""

from collections.abc import Iterator

from explorer.analysis import evidence
from explorer.analysis.findings.arguments import for_guard
from explorer.analysis.findings.finding import Advice, Finding, advice_for, rewrite_for
from explorer.analysis.findings.precision import cause_of_failure
from explorer.analysis.findings.state import AGAINST_A_RESET, MAKE_IT_A_BUFFER, to_share_state
from explorer.analysis.index import Index
from explorer.record.graph import Op, Suggestion, short_path
from explorer.record.run import STATE_CAUSES, Failure, Record
from explorer.util import units

_WITH_A_KERNEL = {
    "sort": "`topk` with k set to the whole length gives the same values and indices",
    "median": "`topk` of half the length gives the median as its last value",
    "kthvalue": "`topk` with `largest=False` gives the k-th value as its last",
}
_STORE_STATE = Suggestion(
    by_hand="Add `InitializedMutableBufferPass` to the passes of your `ExecutorchBackendConfig`.",
    fix="init_buffers",
    advice="The fix stores the starting values in the file.",
)
_NO_GRAD = Suggestion(
    by_hand="Export and lower under `torch.no_grad()`.",
    fix="no_grad",
    advice="The fix lowers the model under `torch.no_grad()`.",
)
_NEEDS_OUT_VARIANT = "Register an out variant for the op, or write it with ops that have one."
_NEEDS_KERNEL = "Write that line with other ops, or link a kernel for it into your runtime."
_NEEDS_FALLBACK = (
    "Give the backend a decomposition for the op or a kernel for it, or write that line with "
    "other ops."
)
_REPORT_IT = "Write that line with other ops. `explorer.reduce` writes a script for a bug report."
_SEARCH_ON = (
    "The search for the failing line ran out of time. Raise `search_seconds`, or use "
    "`explorer.reduce`."
)
_TRIED: dict[str | None, str] = {
    "cures": " (tried: the failure is gone)",
    "fails otherwise": " (tried: this failure is gone, but another follows)",
    None: "",
}
_NOT_TRIED = "This was not tried."
_NEEDS_FIXED_AXIS = (
    "Export that axis at a fixed length and pad the input, or write this line so that it does not "
    "depend on the length."
)


def failure_finding(index: Index) -> Iterator[Finding]:
    """The run's failure as a finding. A failure that an input caused has a rule of its own."""
    if (failure := index.record.failure) and failure.kind != "input":
        yield _from_failure(index, failure)


def unstored_state(index: Index) -> Iterator[Finding]:
    """Mutated buffers whose starting values the file lacks, in a run that was not verified."""
    if (lost := _lost_state(index)) and not index.record.checks:
        advice = advice_for(index, _STORE_STATE)
        yield Finding(kind="buffer_state", severity="warning", message=lost, advice=advice)


def training_mode(index: Index) -> Iterator[Finding]:
    """Ops that were exported in training mode, such as a dropout that drops."""
    if calls := [call for call in index.record.aten if call.training]:
        site = calls[0].site
        yield Finding(
            kind="training_mode",
            severity="warning",
            message=(
                f"The model is in training mode: {units.short_op(calls[0].op)} at "
                f"{site.describe()} behaves as it does in training."
            ),
            advice=Advice(
                "Call `model.eval()` before exporting, and pass `training=self.training` to "
                "functional calls."
            ),
            op_ids=tuple(op.id for call in calls for op in index.pieces_of[call.id]),
            file=site.file,
            line=site.line,
            ranks_first=True,
        )


def _lost_state(index: Index) -> str | None:
    """A sentence on the buffers whose starting values are not in the file."""
    record = index.record
    if not record.program:
        return None
    stored = {name for part in record.program.parts for name in part.names}
    names = [
        each.name
        for each in record.constants
        if each.all_zero is False and not each.partition and each.name not in stored
    ]
    if not names:
        return None
    return (
        "ExecuTorch does not store the starting value of a mutated buffer, and "
        f"{units.listing(names)} does not start at zero."
    )


def _from_failure(index: Index, failure: Failure) -> Finding:
    op = None if failure.op_id is None else index.record.ops[failure.op_id]
    message = _message(index, failure)
    if failure.op and (where := _where(failure, op)) and where not in message:
        name = units.short_op(failure.op)
        place = where if name in failure.named_ops else f"{name} at {where}"
        message = f"{message.rstrip('.')} ({place})."
    if failure.raised_at or failure.called_from:
        caller = f", which your {at.describe()} calls" if (at := failure.called_from) else ""
        message = f"{message.rstrip('.')} ({_where(failure, op)}{caller})."
    if failure.raised_at:
        message += f" The error is raised later, at {failure.raised_at.describe()}."
    message = f"{failure.shown} {message}".lstrip()
    if failure.op and (reduction := index.record.reduction) and not reduction.finished:
        message += " The search ran out of time, so the cause may be at another of its ops."
    advice = advice_for(index, _suggestion(index, failure, op))
    if op and advice.fix is None and failure.cause not in STATE_CAUSES:
        rewrite, record = rewrite_for(index, [op.id]), index.record
        if rewrite and rewrite.fix not in (*record.tried_fixes, *record.tried_on_part):
            advice = rewrite
    if cause := cause_of_failure(index):
        text = f"This follows from how the model is quantised. {cause.advice.text}"
        advice = Advice(text, cause.advice.fix)
    if advice.text and not _was_tried(index.record, failure, advice):
        advice = Advice(f"{advice.text} {_NOT_TRIED}", advice.fix)
    if made_up := evidence.failed_on_generated(index):
        given = f"`run.generated_input()` gives the made-up input ({made_up.input_name})."
        advice = Advice(f"{advice.text} {given}".strip(), advice.fix)
        if not made_up.ran and failure.cause != "size_guard":
            purpose = index.generated[made_up.method, made_up.input].purpose
            message += f" The input was made up, with {purpose}; eager accepts it."
    raised = failure.message if failure.explanation or _is_only_shown(failure) else ""
    return Finding(
        kind=_kind(failure),
        severity="error",
        message=message,
        advice=advice,
        op_ids=_ops_at_fault(index, failure, op),
        file=failure.file,
        line=failure.line,
        evidence="\n\n".join(filter(None, (reduction_sentence(index.record), raised))),
        ranks_first=failure.cause in ("unshared_state", "size_guard"),
    )


def _was_tried(record: Record, failure: Failure, advice: Advice) -> bool:
    """Whether the advice was tried, or is not a change to the model or to its lowering."""
    if failure.cause in ("hung", "not_written", "fails_in_eager") or advice.text == _SEARCH_ON:
        return True
    is_known = failure.suggestion and failure.suggestion.tried
    return bool(is_known or advice.fix in record.tried_fixes)


def _is_only_shown(failure: Failure) -> bool:
    """Whether an experiment is all that explains an error, whose text is then only evidence."""
    return bool(failure.shown) and failure.kind == "error" and not failure.explanation


def _where(failure: Failure, op: Op | None) -> str | None:
    if op:
        return op.site.describe()
    return failure.file and f"{short_path(failure.file)}:{failure.line}"


def _suggestion(index: Index, failure: Failure, op: Op | None) -> Suggestion:
    """The failure's own advice, then any fix that avoids the backend; or else advice by cause."""
    known = failure.suggestion
    if known and index.record.tried_fixes.get(known.fix or "") == "cures":
        return known
    for fix, outcome in index.record.tried("decompose").items():
        if fix in index.record.scripts:
            return _decompose(index, fix, outcome, known or _by_cause(index, failure, op))
    is_the_backends = failure.cause in ("backend_limit", "faulty_pass", "wrong_delegate")
    if known and op and not known.fix and is_the_backends:
        around = _keep_on_cpu(index, op)
        if around.fix in index.record.scripts:
            return Suggestion(known.by_hand, around.fix, f"{known.by_hand} {around.advice}")
    return known or _by_cause(index, failure, op)


def _message(index: Index, failure: Failure) -> str:
    if failure.cause == "needs_no_grad":
        return "A buffer is set from a value that requires grad, which `to_executorch` refuses."
    is_unexplained = failure.cause in (None, "wrong_state")
    if failure.kind == "wrong_numbers" and is_unexplained and (lost := _lost_state(index)):
        return f"The outputs are wrong. {lost}"
    is_plain = failure.explanation or failure.cause in (*STATE_CAUSES, "other_export")
    if _is_only_shown(failure):
        return f"The error comes from {failure.step}, in {failure.stage}."
    if failure.kind == "error" and not is_plain:
        return f"{failure.stage} failed in {failure.step}: {failure.headline}"
    return failure.summary


def _kind(failure: Failure) -> str:
    if failure.cause and failure.cause in (*STATE_CAUSES, "size_guard"):
        return failure.cause
    return "failure" if failure.kind == "error" else failure.kind


def _ops_at_fault(index: Index, failure: Failure, op: Op | None) -> tuple[int, ...]:
    if failure.kind == "missing_fallback":
        kernels = (kernel for codegen in index.record.codegen for kernel in codegen.kernels)
        missing = (kernel for kernel in kernels if kernel.supported is False)
        return tuple(dict.fromkeys(op_id for kernel in missing for op_id in kernel.op_ids))
    if op is None:
        return ()
    if failure.kind == "missing_kernel":
        return tuple(each.id for each in index.cpu_ops if each.op == op.op)
    return (op.id,)


def _by_cause(index: Index, failure: Failure, op: Op | None) -> Suggestion:
    if failure.cause == "frozen_attribute":
        return MAKE_IT_A_BUFFER
    if failure.cause == "unshared_state":
        return to_share_state(index)
    if failure.cause == "state_reset":
        return Suggestion(AGAINST_A_RESET)
    if failure.cause == "size_guard":
        return Suggestion(for_guard(index.record.size_guards[0]))
    if failure.cause == "needs_no_grad":
        return _NO_GRAD
    if failure.kind == "wrong_numbers":
        return _for_wrong_numbers(index, op)
    if failure.kind == "missing_out_variant":
        if op and op.quantisation:
            text = "The fix fuses it into a quantised op, and loads the quantised kernels."
            if any(_is_padded(each) and op.id in each.inputs for each in index.cpu_ops):
                text += " It drops `padding_idx`, which blocks fusion and is unused in inference."
            return Suggestion(_NEEDS_OUT_VARIANT, "fuse_quantization", text)
        return Suggestion(_NEEDS_OUT_VARIANT)
    if failure.cause == "not_written":
        return Suggestion("Free some disk space, or give `pte` another path.")
    if failure.kind == "missing_kernel":
        return _for_missing_kernel(op)
    if failure.kind == "missing_fallback":
        return Suggestion(_NEEDS_FALLBACK)
    if failure.cause == "specialised_axis":
        return Suggestion(_NEEDS_FIXED_AXIS)
    if op and (op.id in index.partition_of or failure.cause == "kept_not_delegated"):
        return _keep_on_cpu(index, op)
    if (reduction := index.record.reduction) and not reduction.finished and not failure.op:
        return Suggestion(_SEARCH_ON)
    return Suggestion(_REPORT_IT if failure.op and not index.record.is_bare else "")


def _is_padded(op: Op) -> bool:
    """An embedding's third argument is its `padding_idx`."""
    return units.short_op(op.op) == "embedding" and op.call.count(",") > 1


def _for_wrong_numbers(index: Index, op: Op | None) -> Suggestion:
    if _lost_state(index):
        return _STORE_STATE
    if op is None:
        return Suggestion("")
    divergence = index.record.divergence
    if op.id in index.partition_of and not (divergence and divergence.wrong_undelegated):
        return _keep_on_cpu(index, op)
    return Suggestion("Write this line with other ops, or in a wider dtype.")


def _for_missing_kernel(op: Op | None) -> Suggestion:
    if op and op.quantisation:
        text = "The fix loads ExecuTorch's quantised kernels."
        return Suggestion(_NEEDS_KERNEL, "fuse_quantization", text)
    if op and (other := _WITH_A_KERNEL.get(units.short_op(op.op))):
        return Suggestion(f"Change that line: {other}.")
    return Suggestion(_NEEDS_KERNEL)


def _decompose(index: Index, fix: str, outcome: str, other: Suggestion) -> Suggestion:
    named = {each.partition(".")[0] for each in fix.partition(":")[2].split(",")}
    called = dict.fromkeys(units.short_op(each.op) for each in index.record.aten)
    ops = units.listing([f"`{each}`" for each in called if each in named])
    text = f"The fix writes {ops} with other ops{_TRIED[outcome]}."
    if cost := index.record.rewrite_cost:
        taken = f"{units.duration(cost.ms)}, {units.percent(cost.share)} of a profiled call"
        text += f" Those lines then take {taken if cost.ms else 'too little time to measure'}."
    return Suggestion(other.by_hand, fix, text)


def _keep_on_cpu(index: Index, op: Op) -> Suggestion:
    tried = index.record.tried("keep_on_cpu").items()
    fix, outcome = next(reversed(tried), (f"keep_on_cpu:{op.op}", None))
    if outcome == "fails alike":
        return Suggestion(f"Not delegating the op was tried, and fails the same way. {_REPORT_IT}")
    kinds = "these kinds" if "," in fix else "this kind"
    return Suggestion(
        by_hand="Have the partitioner skip this op, or write that line with other ops.",
        fix=fix,
        advice=f"The fix stops {kinds} of op from being delegated{_TRIED[outcome]}.",
    )


def reduction_sentence(record: Record, *, names_ops: bool = True) -> str:
    """A sentence on the smallest set of ops that reproduces the failure, if one was sought."""
    if (found := record.reduction) is None:
        return ""
    effort = f"{units.count(found.attempts, 'lowering')}, {units.number(found.seconds)} s"
    if not found.aten_ids:
        ending = "in any part of the graph" if found.finished else "before `search_seconds` ran out"
        return f"The failure was not reproduced {ending} ({effort})."
    calls = [record.aten[each] for each in found.aten_ids]
    names = units.listing([f"{units.short_op(c.op)} at {c.site.describe()}" for c in calls], 5)
    share = f"{len(calls):,} of {units.count(len(record.aten), 'op')}"
    more = "" if found.finished else " Fewer ops may be enough: `search_seconds` ran out."
    return (
        f"The same failure remains in {share} ({effort}){f': {names}' if names_ops else ''}.{more}"
    )
