"""What each stage did with each op, for the detail pane and the graph."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from explorer.analysis import estimates
from explorer.analysis.decomposition import Decomposition, decompositions, tally
from explorer.analysis.index import Index
from explorer.analysis.passes import Fate, fates
from explorer.analysis.quantization import precisions
from explorer.analysis.tables.quantization import layer_rows
from explorer.plots.style import place_label
from explorer.record import graph
from explorer.record.graph import Refusal, short_path
from explorer.record.run import ALL_STAGES, Record
from explorer.util import units
from explorer.views.schema import CausedStoryLine, Op, OpFrame, Page, SourceFile, StoryLine
from explorer.views.words import op_label

# Lines of the detail pane, each with the id of the op that it is about.
_LinesByOp = Iterator[tuple[int, StoryLine]]


def with_ops(page: Page, index: Index) -> Page:
    """The page with this run's ops and source files, which give it a detail pane."""
    ops, files = _ops_and_files(index, index.record.ops, [])
    steps = list(index.by_label)
    return replace(page, ops=ops, op_count=len(ops), files=files, timed_steps=steps)


def with_earlier_ops(page: Page, index: Index, op_ids: Iterable[int]) -> Page:
    """A comparison's page with these ops of run a, which its detail pane can then show."""
    ops, files = _ops_and_files(index, [index.record.ops[each] for each in op_ids], page.files)
    # A link to a cause would lead to the op of run b that has its id.
    earlier = [
        replace(op, story=[StoryLine(stage=each.stage, text=each.text) for each in op.story])
        for op in ops
    ]
    return replace(page, earlier_ops=earlier, files=files)


def _ops_and_files(
    index: Index, ops: Sequence[graph.Op], known: Sequence[SourceFile]
) -> tuple[list[Op], list[SourceFile]]:
    """These ops, and the `known` files followed by theirs."""
    stacks = dict.fromkeys(op.site.frames for op in ops)
    paths = dict.fromkeys(frame.file for stack in stacks for frame in stack)
    files = [
        SourceFile(name=short_path(path), path=path, lines=index.record.sources.get(path, {}))
        for path in paths
    ]
    file_numbers = {path: number for number, path in enumerate(paths, len(known))}
    frames = {
        stack: [OpFrame(file=file_numbers[each.file], line=each.line) for each in stack]
        for stack in stacks
    }
    stories = _stories(index) if ops else {}
    return [_op(index, op, frames[op.site.frames], stories[op.id]) for op in ops], [*known, *files]


def _op(index: Index, op: graph.Op, frames: list[OpFrame], story: list[StoryLine]) -> Op:
    label = op_label(op.op)
    partition = index.partition_of.get(op.id)
    inputs = op.inputs
    if not inputs and op.parent is not None:
        # The graph hangs the first ops of a branch from the op that runs it.
        inputs = (op.parent,)
    return Op(
        op=label,
        origin=units.short_op(index.origin_op(op) or op.op),
        call=f"{op.name}: {units.tensor(op.out_dtype, op.out_shape)} = {label}({op.call})",
        module=op.site.module,
        frames=frames,
        place=place_label(index.place(op.id)),
        partition=partition.id if partition else None,
        inputs=inputs,
        times=[step.op_ms.get(op.id) for step in index.by_label.values() or [index]],
        story=story,
    )


def _stories(index: Index) -> defaultdict[int, list[StoryLine]]:
    record = index.record
    pass_fates = fates(index)
    lines = itertools.chain(
        _quantize(index),
        _export_and_decompose(index),
        _tag(index),
        _preprocess(record, pass_fates),
        _codegen(record),
        _compiled(index),
        _emit(record, pass_fates),
        _verify(record),
        _benchmark(index),
    )
    stories = defaultdict(list)
    for op_id, line in lines:
        stories[op_id].append(line)
    for story in stories.values():
        story.sort(key=lambda line: ALL_STAGES.index(line.stage))
    return stories


def _quantize(index: Index) -> _LinesByOp:
    for row in layer_rows(index):
        text = f"{row.reason}; computes in {precisions(index)[row.op_ids[0]]}" if row.op_ids else ""
        if row.local_sqnr_db is not None:
            text += f"; local SQNR {units.decibels(row.local_sqnr_db)} (higher is better)"
        for op_id in row.op_ids:
            yield op_id, StoryLine(stage="quantize", text=text)


def _export_and_decompose(index: Index) -> _LinesByOp:
    for each in decompositions(index):
        decision = _decision(each)
        if each.note:
            decision += f"; {each.note}"
        for op in each.pieces:
            yield op.id, StoryLine(stage="export", text=each.call.op)
            yield op.id, StoryLine(stage="decompose", text=decision)


def _decision(each: Decomposition) -> str:
    if each.decision == "kept":
        return f"not decomposed, because {each.decided_by} asked to keep it"
    if each.decision == "core":
        return "already Core ATen"
    if each.decision == "unchanged":
        return "not Core ATen, but has no decomposition"
    return f"decomposed by {each.decided_by} into {tally(op.op for op in each.pieces)}"


def _tag(index: Index) -> _LinesByOp:
    for refusal in index.record.refusals:
        yield refusal.op_id, _refusal_line(refusal)
    for op_id, partition in index.partition_of.items():
        yield op_id, StoryLine(stage="tag", text=f"delegated in {partition.id}")


def _refusal_line(refusal: Refusal) -> StoryLine:
    if refusal.partitioner == "portable":
        text = f"{refusal.reason} ({refusal.kind})"
    else:
        text = f"declined by {refusal.partitioner} ({refusal.kind}): {refusal.reason}"
    if refusal.cause_op_id is None:
        return StoryLine(stage="tag", text=text)
    return CausedStoryLine(stage="tag", text=text, cause=refusal.cause_op_id)


def _preprocess(record: Record, pass_fates: dict[int, list[Fate]]) -> _LinesByOp:
    for op_id, op_fates in pass_fates.items():
        for fate in op_fates:
            if fate.stage == "preprocess":
                yield op_id, StoryLine(stage="preprocess", text=fate.words)
    for conversion in record.conversions:
        text = f"{conversion.kind} copy of {units.size(conversion.bytes)}: {conversion.description}"
        for op_id in conversion.op_ids:
            yield op_id, StoryLine(stage="preprocess", text=text)


def _codegen(record: Record) -> _LinesByOp:
    lowered_to = defaultdict(list)
    for node in (node for codegen in record.codegen for node in codegen.post_grad):
        for op_id in node.op_ids:
            lowered_to[op_id].append(node.op)
    for op_id, pieces in lowered_to.items():
        yield op_id, StoryLine(stage="codegen", text=f"lowered by Inductor to {tally(pieces)}")
    for kernel in (kernel for codegen in record.codegen for kernel in codegen.kernels):
        text = f"{kernel.kind} kernel {kernel.name}"
        if kernel.supported is False:
            text = f"missing {text}"
        for op_id in kernel.op_ids:
            yield op_id, StoryLine(stage="codegen", text=text)


def _compiled(index: Index) -> _LinesByOp:
    lowered_to = defaultdict(list)
    for listing in index.record.listings:
        for line in listing.lines:
            for op_id in line.ids:
                lowered_to[op_id, listing.language].append(line.target)
    for (op_id, language), pieces in lowered_to.items():
        yield op_id, StoryLine(stage="codegen", text=f"in {language}: {tally(pieces)}")
    for each in estimates.grouped(index, "op"):
        if each.op:
            memory = f"{units.size(each.sram_bytes)} of SRAM in use"
            if each.flash_bytes:
                memory += f", {units.size(each.flash_bytes)} of weights in flash"
            text = f"{units.count(each.cycles, 'cycle')}, {memory} (estimated)"
            yield each.op.id, StoryLine(stage="codegen", text=text)


def _emit(record: Record, pass_fates: dict[int, list[Fate]]) -> _LinesByOp:
    for op_id, op_fates in pass_fates.items():
        for fate in op_fates:
            if fate.stage == "emit" and not fate.metadata_only:
                yield op_id, StoryLine(stage="emit", text=fate.words)
    if record.program is None:
        return
    for tensor in record.program.tensors:
        if tensor.op_id is not None:
            where = f"{units.size(tensor.bytes)} at offset {tensor.offset:,}"
            text = f"writes {where}, live from step {tensor.first} to {tensor.last}"
            yield tensor.op_id, StoryLine(stage="emit", text=text)


def _verify(record: Record) -> _LinesByOp:
    if record.divergence is None:
        return
    for probe in record.divergence.probes:
        text = "matches eager" if probe.ok else "wrong"
        if probe.max_abs_error is not None:
            text += f", largest error {units.number(probe.max_abs_error)}"
        yield probe.op_id, StoryLine(stage="verify", text=text)


def _benchmark(index: Index) -> _LinesByOp:
    for name, step in index.by_label.items() or [("", index)]:
        for op_id, ms in step.op_ms.items():
            is_shared = step.time_kind(op_id) == "shared"
            basis = "an equal share of a fused kernel's time" if is_shared else "measured"
            text = f"{units.duration(ms)} ({basis})" if ms else "too short for the profiler"
            yield op_id, StoryLine(stage="benchmark", text=f"{name}: {text}" if name else text)
