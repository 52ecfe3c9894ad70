"""Findings: errors first, then by cost. Rules look at the graph, never at a model's names."""

import traceback
from collections.abc import Callable, Iterable

from explorer.analysis.findings import (
    arguments,
    calibration,
    errors,
    kernels,
    largest,
    precision,
    size,
    speed,
    state,
)
from explorer.analysis.findings.finding import Finding
from explorer.analysis.index import Index, once_for_each_run
from explorer.record.run import Gap

Rule = Callable[[Index], Iterable[Finding]]
# Each rule, with the stage whose data it reads and what it looks for.
RULES: tuple[tuple[Rule, str, str], ...] = (
    (arguments.find, "export", "the inputs"),
    (arguments.unserved_sizes, "export", "dynamic sizes"),
    (calibration.scale_findings, "quantize", "calibration"),
    (precision.find, "quantize", "quantised layers"),
    (errors.find, "verify", "errors"),
    (precision.float16_loss, "verify", "the loss in float16"),
    (state.unshared, "emit", "state that methods share"),
    (state.cache_copies, "emit", "copies of a cache"),
    (state.all_logits, "tag", "a language model's head"),
    (speed.cpu_causes, "tag", "ops on the CPU"),
    (speed.data_only_partitions, "tag", "partitions that only move data"),
    (speed.layout_conversions, "preprocess", "layout conversions"),
    (arguments.absent_ops, "tag", "ops to keep on the CPU"),
    (arguments.ignored_arguments, "preprocess", "options and skipped passes"),
    (kernels.find, "codegen", "kernels"),
    (largest.delegated_constant_work, "benchmark", "constant work in the delegates"),
    (largest.delegated_time, "benchmark", "time in the delegates"),
    (largest.file_bytes, "emit", "large constants"),
    (largest.arena_bytes, "emit", "large tensors"),
    (size.inflated_arenas, "emit", "the arena"),
    (size.duplicated_weights, "emit", "weights stored twice"),
)
_SEVERITIES = ("error", "warning", "info")
# These have no cost to measure, and matter more than any that has.
_ALTER_RESULTS = (
    "training_mode", "input_repeated", "input_example_order", "pass_not_found", "unshared_state",
    "float16_overflow", "float16_loss", "size_guard", "axis_capped",
)  # fmt: skip


def findings(index: Index) -> list[Finding]:
    return _applied(index)[0]


def broken_rules(index: Index) -> list[Gap]:
    """A rule that raises loses its own findings, and nothing else."""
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
    share = finding.cost.share if finding.cost else 0.0
    return _SEVERITIES.index(finding.severity), -1.0 if finding.kind in _ALTER_RESULTS else -share
