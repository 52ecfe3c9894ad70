"""Findings: errors first, then by cost. Rules look at the graph, never at a model's names."""

import dataclasses

from explorer.analysis.findings import errors, size, speed
from explorer.analysis.findings.finding import Finding
from explorer.analysis.index import Index


def proposed(index: Index) -> list[Finding]:
    """With every fix that a rule proposes, whether or not this run's recipe can take it."""
    found = [*errors.find(index), *speed.find(index), *size.find(index)]

    def rank(finding: Finding) -> tuple[bool, bool, float]:
        return (
            finding.severity != "error",
            finding.severity == "info",
            -(finding.cost.share if finding.cost else 1.0 * (finding.kind == "training_mode")),
        )

    return sorted(found, key=rank)


def findings(index: Index) -> list[Finding]:
    """A fix is offered only where the run holds the code for it."""
    scripts = index.record.scripts
    return [f if f.fix in scripts else dataclasses.replace(f, fix=None) for f in proposed(index)]
