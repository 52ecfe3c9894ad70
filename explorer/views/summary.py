"""The top of a run's page: its verdict, its headline figures and its findings."""

import difflib
import textwrap
from collections.abc import Iterator

from explorer.analysis import estimates, summary, timing
from explorer.analysis.claims import claims, is_wrong
from explorer.analysis.findings import findings
from explorer.analysis.findings.finding import Finding
from explorer.analysis.gaps import gaps
from explorer.analysis.headline import headline
from explorer.analysis.index import Index
from explorer.analysis.quantization import deciding_sqnr, scores
from explorer.analysis.state import buffers, tokens_equal
from explorer.record.measurements import Check, Timing
from explorer.record.quantization import worst_logits, worst_sqnr
from explorer.record.run import Record
from explorer.util import units
from explorer.views import schema
from explorer.views.blocks import code, present
from explorer.views.facts import device_facts, need_facts, text_facts
from explorer.views.schema import CodeBlock, Stat, Summary
from explorer.views.source import line_text
from explorer.views.stages.quantize import LAYER_KEYS
from explorer.views.words import file_and_line, kl_legend, recipe_name, sqnr_legend

_MOST_LATENCY_TILES, _MOST_CHANGED_LINES = 3, 8
# A profiled call that differs from the latency by more than this share is pointed out.
_NOTABLE_OVERHEAD = 0.05
_ACCURACY, _OUTPUTS = ("quantize", "Accuracy against float"), ("verify", "Outputs")
_ESTIMATES, _TIMINGS = ("codegen", "Cycles and memory"), ("benchmark", "End to end")


def run_summary(index: Index) -> Summary:
    """The verdict, claims, tiles and finding cards of a run."""
    verdict = headline(index)
    return Summary(
        subtitle=recipe_name(index.record),
        chosen=index.record.chosen,
        tone=verdict.tone,
        verdict=verdict.text,
        claims=[
            schema.Claim(name=each.claim, status=each.status, detail=each.detail)
            for each in claims(index).values()
        ],
        gaps=[f"{gap.stage}: {gap}" for gap in gaps(index)],
        stats=list(_stats(index)),
        legend=" ".join(filter(None, (_legend(index.record), _overhead(index)))),
        facts=[*text_facts(index), *device_facts(index.record), *need_facts(index)],
        findings=finding_cards(index),
    )


def _stats(index: Index) -> Iterator[Stat]:
    known = summary.figures(index)
    ops = sum(not op.converts for op in index.record.ops)
    if index.record.is_bare:
        left = _not_delegated(len(index.cpu_ops))
        yield Stat(
            label="Delegates",
            value=f"{len(index.record.partitions):,}",
            note=left,
            table=("tag", "Partitions"),
        )
    elif ops and known.ops and known.cpu_ops is not None:
        declined = sum(not op.converts for op in index.cpu_ops)
        share = f"{ops - declined:,} of {units.count(ops, 'op')}"
        yield Stat(
            label="Delegated",
            value=f"{100 * (ops - declined) // ops}%",
            note=share,
            table=("tag", "Ops"),
        )
        left = _not_delegated(declined, known.cpu_ops - declined)
        yield Stat(
            label="Partitions",
            value=f"{known.partitions:,}",
            note=left,
            table=("tag", "Partitions"),
        )
    if program := index.record.program:
        size = units.size(program.file_bytes)
        yield Stat(
            label="File size", value=size, note=program.describe_arenas(), table=("emit", "File")
        )
    found = index.record.quantization
    logits = worst_logits(found.accuracy) if found else None
    if found and worst_sqnr(found.accuracy) is not None:
        basis = "measured" if found.measured else "simulated in eager"
        if not found.can_be_judged:
            basis += ", no held-out input"
        if logits:
            yield Stat(
                label="KL from float",
                value=units.number(logits.kl or 0),
                note=basis,
                table=_ACCURACY,
            )
        if (sqnr := deciding_sqnr(found)) is not None:
            yield Stat(
                label="SQNR against float", value=units.decibels(sqnr), note=basis, table=_ACCURACY
            )
    elif mismatch := _unmeasurable_mismatch(index):
        yield Stat(label="Outputs", value="wrong", note=mismatch.detail, table=_OUTPUTS)
    elif known.max_abs_error is not None:
        wrong = is_wrong(index)
        note = "outside tolerance" if wrong else "within tolerance"
        yield Stat(
            label="Largest error",
            value=units.number(known.max_abs_error),
            note=note,
            table=_OUTPUTS,
        )
    if found:
        counted = (logits.tokens, "token") if logits else (found.input_count, "input")
        basis = f"on {units.count(*counted)}" + (
            "" if found.can_be_judged else ", no held-out input"
        )
        for name, text in scores(found).items():
            value, _, against = text.partition(" (")
            yield Stat(
                label=name.capitalize(), value=value, note=against[:-1] or basis, table=_ACCURACY
            )
    yield from _state_stats(index)
    yield from _estimate_stats(index)
    record = index.record
    own = [each for each in record.timings if each.contender == record.contender]
    labelled = [each for each in own if each.label][:_MOST_LATENCY_TILES]
    yield from (_latency(record, each) for each in labelled or own[:1])
    if record.device and own:
        yield from _load_and_memory(own)


def _estimate_stats(index: Index) -> Iterator[Stat]:
    if total := estimates.total(index):
        note = ", ".join(
            filter(None, (units.duration(total.ms), estimates.what_is_left_out(index)))
        )
        yield Stat(
            label="Cycles (estimated)", value=f"{total.cycles:,}", note=note, table=_ESTIMATES
        )
        flash = f"and {units.size(total.flash_bytes)} of flash"
        yield Stat(
            label="SRAM (estimated)",
            value=units.size(total.sram_bytes),
            note=flash,
            table=_ESTIMATES,
        )


def _load_and_memory(own: list[Timing]) -> Iterator[Stat]:
    """One tile for the runner's peak memory and the time to load, as far as they are known."""
    load_ms = own[0].load_ms
    if peak := max(each.peak_bytes or 0 for each in own):
        note = "of the runner" if load_ms is None else f"loads in {units.duration(load_ms)}"
        yield Stat(label="Peak memory", value=units.size(peak), note=note, table=_TIMINGS)
    elif load_ms is not None:
        yield Stat(
            label="Load time", value=units.duration(load_ms), note="on the device", table=_TIMINGS
        )


def _not_delegated(ops: int, quantise_ops: int = 0) -> str:
    counts = ((ops, "op"), (quantise_ops, "quantise op"))
    named = [units.count(number, noun) for number, noun in counts if number > 0]
    return f"{' and '.join(named)} not delegated" if named else "all ops delegated"


def _legend(record: Record) -> str:
    found = record.quantization
    if found is None:
        return ""
    legends = [kl_legend(found.max_kl)] if worst_logits(found.accuracy) else []
    if deciding_sqnr(found) is not None:
        legends.append(sqnr_legend(found.min_sqnr_db))
    return " ".join(legends)


def _overhead(index: Index) -> str:
    """A sentence on why the ops' times do not add up to the latency, if they do not."""
    record = index.record
    own = {e.subject: timing.median(e) for e in record.timings if e.contender == record.contender}
    differing = [
        f"{units.duration(each.total_ms)}{f' for {each.name}' if len(own) > 1 else ''}"
        for each in index.profiles
        if (latency := own.get((each.method, each.label)))
        and abs(each.total_ms - latency) > _NOTABLE_OVERHEAD * latency
    ]
    if not differing:
        return ""
    return (
        f"Costs and op times are from other, profiled calls, which took {units.listing(differing)}."
    )


def _unmeasurable_mismatch(index: Index) -> Check | None:
    """The first wrong output that has no numeric error to show, as with a wrong shape or a NaN."""
    wrong = (e for e in (*index.own_checks, *index.step_checks) if e.ran and e.ok is False)
    return next((each for each in wrong if each.max_abs_error is None or each.nan_mismatches), None)


def _state_stats(index: Index) -> Iterator[Stat]:
    tokens = tokens_equal(index)
    if kept := buffers(index):
        size, copied = sum(each.bytes for each in kept), sum(each.most_copied or 0 for each in kept)
        note = (
            f"{units.size(copied)} copied per call" if copied else units.count(len(kept), "buffer")
        )
        yield Stat(
            label="Cache" if tokens else "State",
            value=units.size(size),
            note=note,
            table=("emit", "State"),
        )
    found = index.record.quantization
    # Top-1 agreement is the same figure, on more tokens.
    if tokens and not (
        found and (logits := worst_logits(found.accuracy)) and logits.tokens >= tokens[1]
    ):
        note = "the float model's" if index.record.quantization else "eager's"
        yield Stat(
            label="Tokens",
            value=f"{tokens[0]} of {tokens[1]}",
            note=f"same as {note}",
            table=("verify", "Steps"),
        )


def _latency(record: Record, own: Timing) -> Stat:
    def written(each: Timing) -> str:
        rate = timing.tokens_per_second(each)
        return f"{units.number(rate)} tokens/s" if rate else units.duration(timing.median(each))

    name = "float" if record.quantization and record.quantization.has_float else "eager"
    eager = (t for t in record.timings if (t.contender, t.subject) == ("eager", own.subject))
    notes = [f"{name} {written(each)}" for each in eager] or ["median"]
    if own.busy:
        notes.insert(0, "busy machine")
    elif timing.is_noisy(own):
        notes.insert(0, "noisy")
    name = own.label or "latency"
    label = f"{name[0].upper()}{name[1:]} on {'device' if record.device else 'host'}"
    return Stat(label=label, value=written(own), note="; ".join(notes), table=_TIMINGS)


def finding_cards(index: Index) -> list[schema.Finding]:
    """A card for each of the run's findings."""
    return [_card(index, finding) for finding in findings(index)]


def _card(index: Index, finding: Finding) -> schema.Finding:
    fix = finding.advice.fix
    return schema.Finding(
        severity=finding.severity,
        message=finding.message,
        advice=finding.advice.text,
        cost=str(finding.cost) if finding.cost else None,
        minor=finding.severity == "info" and bool(finding.cost and finding.cost.is_minor),
        source=line_text(index.record, finding.file, finding.line),
        where=file_and_line(finding.file, finding.line),
        # The detail pane opens on the first op, so the one that the message names leads.
        ops=sorted(finding.op_ids, key=lambda op_id: op_id != finding.named_op_id),
        evidence=finding.evidence,
        item=None if finding.layer is None else f"{LAYER_KEYS}:{finding.layer}",
        step=finding.cost.step if finding.cost else None,
        fix=fix,
        code=_fix_code(index.record, fix) if fix else [],
    )


def _fix_code(record: Record, fix: str) -> list[CodeBlock]:
    """The fix as an argument, as the lines that it changes if they are few, and as a script."""
    plain, script = (record.scripts.get(each, "").strip() for each in ("", fix))
    lines = script.splitlines()
    edits = difflib.SequenceMatcher(None, plain.splitlines(), lines, autojunk=False).get_opcodes()
    new = ("\n".join(lines[start:end]) for kind, _, _, start, end in edits if kind != "equal")
    changed = "\n".join(textwrap.dedent(each).strip("\n") for each in new if each.strip())
    listings = {
        "The argument for explore()": f"fixes={[*record.fixes, fix]!r}",
        "The new lines in your own script": changed * (changed.count("\n") < _MOST_CHANGED_LINES),
        "The whole lowering, with the fix": script,
    }
    return present(code(text, "python", title=title, copy=True) for title, text in listings.items())
