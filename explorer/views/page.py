"""The whole page for a run."""

import gzip
from collections.abc import Callable

from explorer.analysis import summary
from explorer.analysis.findings import findings
from explorer.analysis.findings.finding import Finding
from explorer.analysis.index import CPU, Index
from explorer.plots import style
from explorer.record.bulk import without_collections
from explorer.record.etrun import encode_json
from explorer.record.graph import short_path
from explorer.record.run import Failure, Stage
from explorer.views import blocks, codegen, graph_stages, lineage, passes, program_stages
from explorer.views.blocks import Block, code, folded, note, table

_PANELS: dict[str, Callable[[Index], list[Block | None]]] = {
    "export": graph_stages.export,
    "decompose": graph_stages.decompose,
    "tag": graph_stages.tag,
    "preprocess": passes.preprocess,
    "codegen": codegen.codegen,
    "emit": program_stages.emit,
    "verify": program_stages.verify,
    "benchmark": program_stages.benchmark,
}


def packed(page: Block) -> bytes:
    return gzip.compress(encode_json(page), compresslevel=5, mtime=0)


def frame(title: str, steps: list[Block], index: Index | None = None) -> Block:
    """A page with no summary. With `index`, its ops can be selected."""
    names = {CPU, "portable", "eager", "torch.compile"}
    if index:
        names |= {
            index.record.contender,
            *index.record.backends,
            *(p.backend for p in index.record.partitions),
        }
    files = lineage.all_files(index) if index else []
    return {
        "title": title,
        "summary": None,
        "steps": steps,
        "start": steps[0]["name"],
        "colours": {name: style.colour(name) for name in sorted(names)},
        "ops": lineage.ops(index) if index else [],
        "opCount": len(index.record.ops) if index else 0,
        "files": [
            {"name": short_path(f), "path": f, "lines": index.record.sources.get(f, {})}
            for f in files
            if index
        ],
        "footer": [],
    }


def lone_step(name: str, lead: list[Block | None], tabs: list[Block | None]) -> Block:
    return {
        "name": name,
        "status": "ok",
        "seconds": 0,
        "detail": "",
        "reached": True,
        "lead": blocks.present(lead),
        "tabs": blocks.present(tabs),
    }


def of_stage(index: Index, stage: str) -> Block:
    return frame(index.record.title, [_step(index, index.record.stage(stage))], index)


def outline(index: Index) -> Block:
    """The summary and the stages' statuses, without their panels."""
    record, found = index.record, findings(index)
    tone, verdict = summary.verdict(index, found)
    return {
        "title": record.title,
        "steps": [
            lone_step(stage.stage, [], []) | _status(stage) for stage in record.stages.values()
        ],
        "summary": {
            "subtitle": record.contender + "".join(f", with {fix}" for fix in record.fixes),
            "tone": tone,
            "verdict": verdict,
            "stats": summary.stats(index),
            "findings": [_finding(index, finding) for finding in found],
        },
    }


@without_collections()
def of_run(index: Index) -> Block:
    record = index.record
    steps = [_step(index, stage) for stage in record.stages.values()]
    shown = [step["name"] for step in steps if step["tabs"]]
    start = (
        "codegen"
        if "codegen" in shown
        else "tag"
        if "tag" in shown
        else shown[-1]
        if shown
        else "export"
    )
    return frame(record.title, steps, index) | {
        "summary": outline(index)["summary"],
        "start": record.failure.stage
        if record.failure and record.failure.stage in _PANELS
        else start,
        "footer": _footer(index),
    }


def _finding(index: Index, finding: Finding) -> Block:
    ops = index.record.ops
    # The op at the finding's line goes first, so that the detail pane opens on it.
    ordered = sorted(
        finding.op_ids,
        key=lambda i: (
            (ops[i].site.file, ops[i].site.line) != (finding.file, finding.line),
            -index.op_ms.get(i, 0),
        ),
    )
    fix = finding.fix
    return {
        "severity": finding.severity,
        "message": finding.message,
        "advice": finding.advice,
        "cost": finding.cost and str(finding.cost),
        "source": index.record.sources.get(finding.file or "", {})
        .get(finding.line or 0, "")
        .strip(),
        "where": finding.file and f"{short_path(finding.file)}:{finding.line}",
        "ops": ordered,
        "fix": fix,
        "code": code(
            index.record.scripts[fix].strip(),
            "python",
            f"explore(..., fixes={[*index.record.fixes, fix]!r}), or in your own script:",
            copy=True,
        )
        if fix
        else None,
    }


def _failure(index: Index, failure: Failure) -> list[Block | None]:
    source = index.record.sources.get(failure.file or "", {}).get(failure.line or 0, "").strip()
    facts = {
        "step": failure.step,
        "partition": failure.partition,
        "op": failure.op,
        "module": failure.module,
        "line": failure.file and f"{short_path(failure.file)}:{failure.line}   {source}",
    }
    ops = [] if failure.op_id is None else [failure.op_id]
    return [
        {
            "type": "failure",
            "message": failure.message,
            "facts": [fact for fact in facts.items() if fact[1]],
            "ops": ops,
        },
        folded("Full traceback", code(failure.traceback.strip(), "text", copy=True)),
    ]


def _step(index: Index, stage: Stage) -> Block:
    record, lead = index.record, []
    if record.failure and record.failure.stage == stage.stage:
        lead += _failure(index, record.failure)
    elif not stage.reached:
        lead.append(note("This stage was not reached."))
    else:
        tone = {"failed": "error", "unavailable": "warning", "interrupted": "warning"}.get(
            stage.status, "plain"
        )
        prefix = "" if stage.status == "ok" else f"{stage.status.capitalize()}: "
        text = prefix + stage.description
        lead.append(
            note(
                text.rstrip(".") + "." * bool(text),
                "warning" if stage.stage == "benchmark" and index.timed_wrong_outputs else tone,
            )
        )
    lead += [note(str(gap), "warning") for gap in record.gaps if gap.stage == stage.stage][:5]
    if stage.stage == "tag":
        lead.append(graph_stages.strip(index))
    if stage.stage == "codegen":
        lead.append(codegen.preview_note(index))
    return lone_step(stage.stage, lead, _PANELS[stage.stage](index)) | _status(stage)


def _status(stage: Stage) -> Block:
    return {
        "stage": stage.stage,
        "status": stage.status,
        "seconds": stage.seconds,
        "detail": stage.description,
        "reached": stage.reached,
    }


def _footer(index: Index) -> list[Block]:
    record = index.record
    facts = {
        "created": record.created,
        **record.options,
        **record.versions,
        **{f"machine {k}": v for k, v in record.machine.items()},
    }
    return blocks.present(
        [
            folded(
                "Options, versions and machine",
                table("name, value:code", ((pair, ()) for pair in facts.items() if pair[1])),
            ),
            folded(
                "This lowering as plain ExecuTorch code",
                code(record.scripts.get("", "").strip(), "python", copy=True),
            ),
            folded(
                f"Upstream's log ({len(record.log):,} entries)", code("\n".join(record.log), "text")
            ),
        ]
    )
