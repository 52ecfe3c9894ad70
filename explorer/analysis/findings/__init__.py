"""Findings: errors first, then by cost. Rules look at the graph, never at a model's names.

To add a finding, write a function from an `Index` to its findings, and list it in `RULES`.
"""

import traceback
from collections.abc import Callable, Iterable

from explorer.analysis.findings import (
    arguments,
    calibration,
    delegates,
    errors,
    kernels,
    npu,
    precision,
    size,
    speed,
    state,
)
from explorer.analysis.findings.finding import Finding
from explorer.analysis.index import Index, once_for_each_run
from explorer.record.run import Gap

Rule = Callable[[Index], Iterable[Finding]]
# Each rule, with the stage whose data it reads and what it looks for; a gap names those two if the
# rule raises. Findings that rank alike keep this order.
RULES: tuple[tuple[Rule, str, str], ...] = (
    (arguments.unsuitable_inputs, "export", "the inputs"),
    (arguments.unserved_sizes, "export", "dynamic sizes"),
    (calibration.scale_findings, "quantize", "calibration"),
    (calibration.kept_integers, "quantize", "integer arithmetic"),
    (precision.layer_findings, "quantize", "quantised layers"),
    (errors.failure_finding, "verify", "errors"),
    (errors.unstored_state, "verify", "the starting values of buffers"),
    (errors.training_mode, "verify", "training mode"),
    (state.refused_by_the_runner, "verify", "the LLM runner"),
    (precision.float16_loss, "verify", "the loss in float16"),
    (state.unshared, "emit", "state that methods share"),
    (state.cache_copies, "emit", "copies of a cache"),
    (state.cache_capacity, "decompose", "attention over a cache"),
    (state.all_logits, "tag", "a language model's head"),
    (speed.non_delegated_ops, "tag", "ops not delegated"),
    (speed.data_only_partitions, "tag", "partitions that only move data"),
    (speed.layout_conversions, "preprocess", "layout conversions"),
    (arguments.absent_ops, "tag", "the ops that `keep_on_cpu` names"),
    (arguments.unmatched_blocklists, "tag", "the ops that a blocklist names"),
    (delegates.known_faults, "preprocess", "known faults of a delegate's runtime"),
    (arguments.ignored_arguments, "preprocess", "options and skipped passes"),
    (kernels.costly_kernels, "codegen", "kernels"),
    (kernels.relaid_weights, "codegen", "the layout of weights"),
    (npu.sram_shortages, "codegen", "SRAM"),
    (npu.costly_layers, "codegen", "cycles"),
    (speed.delegated_constant_work, "benchmark", "constant work in the delegates"),
    (speed.delegated_time, "benchmark", "time in the delegates"),
    (size.large_constants, "emit", "large constants"),
    (size.weights_left_inside, "emit", "external weights"),
    (size.large_tensors, "emit", "large tensors"),
    (size.inflated_arenas, "emit", "the arena"),
    (size.duplicated_weights, "emit", "weights stored twice"),
)
_SEVERITIES = ("error", "warning", "info")


def findings(index: Index) -> list[Finding]:
    """The findings of every rule, by severity and then by cost."""
    return _applied(index)[0]


def broken_rules(index: Index) -> list[Gap]:
    """A gap for each rule that raised. Such a rule loses its own findings, and nothing else."""
    return _applied(index)[1]


@once_for_each_run
def _applied(index: Index) -> tuple[list[Finding], list[Gap]]:
    found: list[Finding] = []
    broken = []
    for rule, stage, subject in RULES:
        try:
            found += rule(index)
        except Exception as error:
            detail = f"{type(error).__name__}: {error}"
            broken.append(
                Gap(stage, f"Any finding about {subject}", detail, traceback.format_exc())
            )
    return sorted(found, key=_rank), broken


def _rank(finding: Finding) -> tuple[int, float]:
    share = finding.cost.share if finding.cost else finding.byte_share
    return _SEVERITIES.index(finding.severity), -1.0 if finding.ranks_first else -share
