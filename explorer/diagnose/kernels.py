"""Finds the ops to decompose so that every op of a model has a kernel, and tries that as a fix."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from executorch.exir import EdgeCompileConfig, to_edge
from executorch.exir.dialects.edge.op.api import to_variant
from executorch.exir.verification.verifier import EXIRATenDialectVerifier, SpecViolationError
from torch.fx import Node
from torchgen.model import SchemaKind

from explorer.capture.exported import mark_origins
from explorer.capture.log_capture import silenced
from explorer.capture.watcher import Watcher
from explorer.devices.host.pte_runner import registered
from explorer.diagnose import families
from explorer.diagnose.attempts import Attempts
from explorer.diagnose.case import Case
from explorer.diagnose.costly_ops import cost_of_lines
from explorer.fx import marks, nodes
from explorer.fx.programs import all_detached
from explorer.recipe import fixes
from explorer.recipe.decompositions import BY_HAND
from explorer.recipe.fixes.decompose import Decompose, can_decompose, decompose, table_for
from explorer.recipe.fixes.fix import undelegated_ops
from explorer.record.run import Failure, FixOutcome, Record


def lacks_kernel(failure: Failure) -> bool:
    """Whether the failure is that its op has no kernel, or cannot be given one."""
    return failure.kind in ("missing_kernel", "missing_out_variant") or failure.cause == "not_core"


def try_decomposing(case: Case) -> None:
    """Lower again with the failing op decomposed, and every other op that has no kernel."""
    record, failure = case.record, case.record.failure
    assert failure is not None
    call = _failing_call(case, failure)
    if call is None or not any(map(can_decompose, (call, failure.op or call))):
        return
    case.stages.begin(failure.stage, "looking for a decomposition")
    with Watcher.unobserved(), silenced():
        names = _ops_to_decompose(case, failure, call)
    if not names:
        return
    attempts, fix = Attempts(case, failure), str(Decompose.of(names))
    case.stages.begin(failure.stage, f"trying {fix}")
    until = "benchmark" if case.until == "benchmark" else "verify"
    attempt = attempts.of_whole(fixes.applied(attempts.recipe, [fix]), until)
    if not attempts.says_nothing(attempt):
        record.tried_fixes[fix] = _outcome(record, attempt, names)
        lines = {each.site.frames for each in record.aten if each.op in names}
        record.rewrite_cost = cost_of_lines(attempt, lines)


def _outcome(record: Record, attempt: Record, decomposed: list[str]) -> FixOutcome:
    """A failure that is left counts against the fix, unless it is in what the fix left alone."""
    if (left := attempt.failure) is None:
        return "cures"
    if families.explained(left).cause == "not_flattened":
        return "fails otherwise"
    origin = None if left.op_id is None else attempt.ops[left.op_id].origin
    at = (left.op if origin is None else attempt.aten[origin].op, left.file, left.line)
    others = {(e.op, e.site.file, e.site.line) for e in record.aten if e.op not in decomposed}
    return "fails otherwise" if at in others else "fails alike"


def _failing_call(case: Case, failure: Failure) -> str | None:
    """The op of the model that led to the failure, if that is in a kernel or for want of one."""
    if failure.cause == "not_core" and failure.op_id is None:
        return failure.op
    if failure.op_id is None or not (lacks_kernel(failure) or failure.stage == "verify"):
        return None
    record = case.record
    op = record.ops[failure.op_id]
    if op.origin is None or op.quantisation or op not in undelegated_ops(record):
        return None
    return record.aten[op.origin].op


def _ops_to_decompose(case: Case, failure: Failure, failing: str) -> list[str]:
    """The ops of the fix: none, unless they give the failing call kernels."""
    record = case.record
    lacking = _without_kernels(case, [])
    if record.partitions:
        left = {
            record.aten[op.origin].op for op in undelegated_ops(record) if op.origin is not None
        }
        lacking = {call: ops for call, ops in lacking.items() if call in left}
    # A kernel that refuses its arguments, or is wrong, is as good as none.
    first = lacking.pop(failing, None) or [failure.op or failing]
    if not (names := _down_to_kernels(case, failing, first)):
        return []
    for call, ops in lacking.items():
        if case.budget.has_time():
            names += _down_to_kernels(case, call, ops)
    return list(dict.fromkeys(names))


def _down_to_kernels(case: Case, call: str, lacking: list[str]) -> list[str]:
    """The ops to decompose so that `call` ends in kernels alone: none, if it cannot."""
    names: list[str] = []
    while lacking:
        wanted = [call] if call in BY_HAND and not names else dict.fromkeys((call, *lacking))
        if not (new := [each for each in wanted if each not in names and can_decompose(each)]):
            return []
        names += new
        try:
            lacking = _without_kernels(case, names).get(call, [])
        except Exception:
            # A decomposition may need a fixed size, or a value that export does not know.
            return []
    return names


def _without_kernels(case: Case, decomposed: list[str]) -> dict[str, list[str]]:
    """By op of the model, the ops with no kernel that it ends in once these are decomposed."""
    programs = all_detached(case.artefacts.programs, graph=True)
    mark_origins(programs)
    if decomposed:
        programs = {name: decompose(each, table_for(decomposed)) for name, each in programs.items()}
    edge = to_edge(programs, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    graphs = (edge.exported_program(name).graph_module for name in programs)
    found = defaultdict(list)
    for node in _lacking(node for graph in graphs for _, node in nodes.walk(graph)):
        if (origin := marks.origin(node)) is not None:
            found[case.record.aten[origin].op].append(nodes.op_name(node.target))
    return found


@functools.cache
def _kernel_of(op: Any) -> str:
    """The name of an op's out variant, found as an edge op finds it.

    Upstream's other way, `convert.to_out_variant`, fails an assertion on `pow`.
    """
    return str(to_variant(op, SchemaKind.out).name())


def _lacking(calls: Iterable[Node]) -> Iterable[Node]:
    """The calls that the edge dialect refuses, or that this host's runtime cannot make."""
    verifier, kernels = EXIRATenDialectVerifier(), registered().kernels
    for node in calls:
        op = nodes.aten_target(node.target)
        is_torchs = getattr(op, "namespace", "") in ("aten", "prims")
        if not (is_torchs and nodes.tensors(node.meta.get("val"))):
            continue
        try:
            verifier.check_valid_op(op)
            has_kernel = _kernel_of(op) in kernels
        except (SpecViolationError, RuntimeError):
            has_kernel = False
        # The kernel for convolutions takes only those of one or two axes.
        if not has_kernel or (op.__name__ == "convolution.default" and node.meta["val"].dim() == 5):
            yield node
